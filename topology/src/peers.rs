//! What a P2P test found, and how it changes a topology's links.

use crate::device::Gpu;
use crate::error::Error;
use crate::graph::{LinkTest, Topology};
use crate::link::LinkType;
use crate::warning::Warning;

/// The highest bandwidth that a test or a document may give.
pub(crate) const MAX_MEGABYTES_PER_SECOND: u32 = 100_000_000;

/// Measurements this close differ by noise, which must not hide that two links are alike.
const NOISE_PERCENT: u32 = 3;

/// One test's results, with a row and a column for each GPU.
#[derive(Debug)]
pub(crate) struct P2pTest {
    pub gpus: Vec<Gpu>,
    /// Whether a GPU can reach another's memory directly; empty if the test does not say.
    pub access: Vec<Vec<Option<bool>>>,
    /// The measured bandwidths; empty if the test measures none.
    pub megabytes_per_second: Vec<Vec<u32>>,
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
        let speeds = topology.links().filter_map(|(a, b, _)| self.slower_direction(a, b));
        let groups = SpeedGroups::new(speeds.collect());
        topology.apply_link_tests(|a, b| LinkTest {
            p2p: worse_cell(&self.access, a, b),
            megabytes_per_second: self.slower_direction(a, b).map(|speed| groups.mean_for(speed)),
        });
        Ok(())
    }

    fn slower_direction(&self, a: usize, b: usize) -> Option<u32> {
        let speeds = &self.megabytes_per_second;
        if speeds.is_empty() {
            return None;
        }
        Some(speeds[a][b].min(speeds[b][a]))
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

/// Groups of speeds that differ only by noise, the slowest group first.
struct SpeedGroups(Vec<SpeedGroup>);

struct SpeedGroup {
    fastest: u32,
    mean: u32,
}

impl SpeedGroups {
    fn new(mut speeds: Vec<u32>) -> Self {
        speeds.sort_unstable();
        let mut groups = Vec::new();
        let mut rest = speeds.as_slice();
        while let Some(&slowest) = rest.first() {
            let noise = slowest * NOISE_PERCENT / 100;
            let (members, faster) =
                rest.split_at(rest.partition_point(|&speed| speed - slowest <= noise));
            let total: u64 = members.iter().copied().map(u64::from).sum();
            let mean = (total / members.len() as u64) as u32;
            groups.push(SpeedGroup { fastest: members[members.len() - 1], mean });
            rest = faster;
        }
        Self(groups)
    }

    /// The mean of the group that `speed`, one of the grouped speeds, is in.
    fn mean_for(&self, speed: u32) -> u32 {
        let index = self.0.partition_point(|group| group.fastest < speed);
        self.0[index].mean
    }
}
