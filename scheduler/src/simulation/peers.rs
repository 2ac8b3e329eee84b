//! The sets that two other schedulers would choose on a node: Hadoop's GPU plugin, and NVIDIA's
//! best-effort allocator.

use rustc_hash::FxHashMap;
use tightknit_topology::{LinkType, Topology, Weights};

use crate::{GpuSet, Solver};

/// Both list every set, or every partition, and take seconds a call on nodes larger than this.
pub(super) const MAX_PEER_GPUS: usize = 16;

/// The cheapest set under Hadoop's weights. The plugin's ties follow a hash; here the lowest
/// indices win.
pub fn hadoop(topology: &Topology, free: GpuSet, gpus: usize) -> GpuSet {
    let solver = Solver::new(&topology.clone().with_weights(&Weights::hadoop()));
    subsets(free, gpus).into_iter().min_by_key(|&set| solver.cost(set)).unwrap_or(free)
}

/// The best group of the best partition of the free GPUs into groups of the size asked for.
pub fn nvidia(topology: &Topology, free: GpuSet, gpus: usize) -> GpuSet {
    let mut search = PartitionSearch { topology, group_size: gpus, known: FxHashMap::default() };
    let groups = search.best_partition(free).groups;
    let full_groups = groups.into_iter().filter(|group| group.len() == gpus);
    // Of equal groups `max_by_key` takes the last, so the reverse order gives the first.
    full_groups.rev().max_by_key(|&group| nvidia_score(topology, group)).unwrap_or(free)
}

/// The allocator's score of a set. The highest is the best.
fn nvidia_score(topology: &Topology, set: GpuSet) -> u32 {
    set.pairs().map(|(a, b)| nvidia_pair_score(topology, a, b)).sum()
}

fn nvidia_pair_score(topology: &Topology, a: usize, b: usize) -> u32 {
    const SAME_SOCKET: u32 = 20;
    const CROSS_SOCKET: u32 = 10;
    match topology.link(a, b).map(|link| link.kind()) {
        Some(LinkType::NvLink(count)) => {
            // The allocator adds the PCIe path to the NVLinks. A matrix hides that path, so each
            // half of the GPUs is taken to share a socket.
            let half = topology.gpu_count().div_ceil(2).max(4);
            let pcie = if a / half == b / half { SAME_SOCKET } else { CROSS_SOCKET };
            100 * u32::from(count.get().min(18)) + pcie
        }
        Some(LinkType::SingleSwitch) => 50,
        Some(LinkType::MultiSwitch) => 40,
        Some(LinkType::HostBridge) => 30,
        Some(LinkType::SameSocket) => SAME_SOCKET,
        _ => CROSS_SOCKET,
    }
}

#[derive(Clone, Default)]
struct Partition {
    /// The sum of the groups' scores.
    score: u32,
    groups: Vec<GpuSet>,
}

struct PartitionSearch<'a> {
    topology: &'a Topology,
    group_size: usize,
    known: FxHashMap<GpuSet, Partition>,
}

impl PartitionSearch<'_> {
    /// The best partition of `gpus` into groups. What is left over forms one smaller group.
    fn best_partition(&mut self, gpus: GpuSet) -> Partition {
        let Some(first) = gpus.lowest() else { return Partition::default() };
        if let Some(partition) = self.known.get(&gpus) {
            return partition.clone();
        }
        // Try each group that the first GPU can be in.
        let mut best: Option<Partition> = None;
        let leftover_size = gpus.len() % self.group_size;
        for size in [self.group_size, leftover_size] {
            if size == 0 {
                continue;
            }
            for others in subsets(gpus.without(first), size - 1) {
                let group = others.with(first);
                let mut partition = self.best_partition(gpus - group);
                partition.score += nvidia_score(self.topology, group);
                if best.as_ref().is_none_or(|best| partition.score > best.score) {
                    partition.groups.insert(0, group);
                    best = Some(partition);
                }
            }
        }
        let best = best.unwrap_or_default();
        self.known.insert(gpus, best.clone());
        best
    }
}

/// The sets of a size among some GPUs, lowest indices first.
fn subsets(mut among: GpuSet, size: usize) -> Vec<GpuSet> {
    if size == 0 {
        return vec![GpuSet::EMPTY];
    }
    let mut sets = Vec::new();
    while among.len() >= size
        && let Some(first) = among.pop()
    {
        sets.extend(subsets(among, size - 1).into_iter().map(|rest| rest.with(first)));
    }
    sets
}

#[cfg(test)]
mod tests {
    use super::*;

    fn set(list: &str) -> GpuSet {
        list.parse().unwrap()
    }

    #[test]
    fn hadoop_crosses_sockets_rather_than_a_pcie_switch() {
        let link = |a: usize, b: usize| {
            if a / 2 == b / 2 { LinkType::SingleSwitch } else { LinkType::CrossSocket }
        };
        assert_eq!(hadoop(&Topology::from_links(4, link).unwrap(), set("0-3"), 2), set("0,2"));
    }

    #[test]
    fn nvidia_gives_up_the_best_pair_for_the_best_partition() {
        let nvlinks = |a: usize, b: usize| if b == a + 1 { [2, 3, 2][a] } else { 0 };
        let chain = Topology::from_links(4, |a, b| {
            LinkType::nvlink(nvlinks(a, b)).unwrap_or(LinkType::CrossSocket)
        })
        .unwrap();
        assert_eq!(
            [nvidia(&chain, set("0-3"), 2), nvidia(&chain, set("0-2"), 2)],
            [set("0,1"), set("1,2")]
        );
    }
}
