//! The flags that describe the node on which a command runs: its name and its GPUs.

use std::path::PathBuf;

use tightknit_agent::Gpus;

use super::health::HealthArgs;
use crate::failure::Failure;
use crate::{input, process};

#[derive(clap::Args)]
pub struct GpuArgs {
    /// Simulated GPUs to stand in for this machine's: any file that `topo` reads
    #[arg(long, value_name = "FILE")]
    topology: Option<PathBuf>,
    /// The model of the simulated GPUs, which a pasted matrix does not show
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
    /// While this file exists, it gives the state of simulated GPUs, as in
    /// `{faulty: [1], busy: [2], utilization: {2: 95}}`
    #[arg(long, value_name = "FILE")]
    simulated_state: Option<PathBuf>,
    #[command(flatten)]
    health: HealthArgs,
}

impl GpuArgs {
    pub fn gpus(self) -> Result<Gpus, Failure> {
        if let Some(path) = &self.topology {
            let mut topology = input::read_node(path)?.topology;
            if let Some(model) = &self.model {
                topology = topology.with_model(Some(model)).map_err(Failure::bad_input)?;
            }
            return Ok(Gpus::simulated(topology, self.simulated_state));
        }
        if self.simulated_state.is_some() {
            return Err(Failure::bad_input("--simulated-state is for the GPUs of --topology"));
        }
        if self.model.is_some() {
            return Err(Failure::bad_input("--model is for the GPUs of --topology"));
        }
        Ok(Gpus::real(self.health.xid_classes()?, self.health.probe_interval()))
    }
}

#[derive(clap::Args)]
pub struct NodeNameArg {
    /// This machine's name at the service [default: its host name]
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
}

impl NodeNameArg {
    pub fn name(&self) -> String {
        self.node.clone().unwrap_or_else(process::host_name)
    }
}
