//! TEMPORARY-ALIAS: names that other crates still use.
#![allow(missing_docs)]

use tightknit_collectives::{Clique, Error};
use tightknit_topology::Topology;

use crate::GpuSource;
pub use crate::{
    AgentError as JobError, LocalRun as Job, TaskConfig as Launching, run_guard as guard,
};

pub enum Venue {
    Machine(Topology),
    Service(String, String, Option<Topology>),
}

impl From<Venue> for GpuSource {
    fn from(venue: Venue) -> Self {
        match venue {
            Venue::Machine(topology) => Self::Machine(topology),
            Venue::Service(url, node, topology) => Self::Service { url, node, topology },
        }
    }
}

pub fn sweep(clique: &mut Clique) -> Result<(usize, Vec<String>), Error> {
    let report = crate::verify_all_operations(clique)?;
    Ok((report.cases, report.wrong_cases))
}
