//! What a P2P test found, and how it changes a topology's links.

use crate::device::Gpu;
use crate::error::Error;
use crate::graph::{LinkTest, Topology};
use crate::link::LinkType;
use crate::observation::Observation;
use crate::warning::Warning;

/// The highest bandwidth that a test or a document may give.
pub(crate) const MAX_MEGABYTES_PER_SECOND: u32 = 100_000_000;
/// Stands for a direction that a test has left out.
pub(crate) const NOT_MEASURED: u32 = 0;

/// One test's results, with a row and a column for each GPU.
#[derive(Debug, Default)]
pub(crate) struct P2pTest {
    pub gpus: Vec<Gpu>,
    /// Whether a GPU can reach another's memory directly; empty if the test does not say.
    pub access: Vec<Vec<Option<bool>>>,
    /// The measured bandwidths; empty if the test measures none.
    pub megabytes_per_second: Vec<Vec<u32>>,
    /// What else the test shows, for the doctor.
    pub observations: Vec<Observation>,
}

impl P2pTest {
    /// A node with the test's GPUs, for when nothing else is known of it.
    pub fn bare_topology(&self, warnings: &mut Vec<Warning>) -> Result<Topology, Error> {
        warnings.push(Warning::new(
            "a P2P test does not name link types, so all are taken as SYS; \
             lay it over the node's `nvidia-smi topo -m` with --p2p",
        ));
        let label = |_, _| LinkType::CrossSocket.into();
        Topology::from_matrix(self.gpus.clone(), Vec::new(), label, warnings)
    }

    pub fn apply_to(&self, topology: &mut Topology) -> Result<(), Error> {
        let tested = self.gpus.len();
        let count = topology.gpu_count();
        if tested != count {
            let problem =
                format!("it covers {tested} GPUs but the node has {count}; run it on all of them");
            return Err(Error::invalid("the P2P test", problem));
        }
        topology.apply_link_tests(|a, b| LinkTest {
            p2p: worse_cell(&self.access, a, b),
            megabytes_per_second: self.slower_direction(a, b),
        });
        Ok(())
    }

    fn slower_direction(&self, a: usize, b: usize) -> Option<u32> {
        let speeds = &self.megabytes_per_second;
        if speeds.is_empty() {
            return None;
        }
        [speeds[a][b], speeds[b][a]].into_iter().filter(|&speed| speed != NOT_MEASURED).min()
    }
}

/// The lesser of a pair's two cells, of those that are known. The matrix may be empty.
pub(crate) fn worse_cell<T: Ord + Copy>(
    matrix: &[Vec<Option<T>>],
    a: usize,
    b: usize,
) -> Option<T> {
    if matrix.is_empty() {
        return None;
    }
    [matrix[a][b], matrix[b][a]].into_iter().flatten().min()
}
