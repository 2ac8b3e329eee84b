//! The rules that ours is compared with. Each places one container at a time, on a node chosen by
//! its number of free GPUs alone.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use serde::Serialize;
use tightknit_topology::{LinkType, Topology, Weights};

use crate::cluster::node::Node;
use crate::cluster::placing::{Basis, Chooser, Inventory, Need, NodeId};
use crate::{GpuSet, Solver};

/// Both peers list every set, or every partition, and take seconds a call beyond this.
pub(super) const MAX_PEER_GPUS: usize = 16;

/// How GPUs are chosen.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Rule {
    /// Ours.
    Tightknit,
    /// The first node with room, and its lowest free indices.
    FirstFit,
    /// The fullest node with room, and its lowest free indices.
    BestFit,
    /// The fullest node with room, and the set that Hadoop's GPU plugin would take there.
    Hadoop,
    /// The fullest node with room, and the set that NVIDIA's best-effort allocator would take there.
    Nvidia,
}

impl Rule {
    /// All of them, ours first.
    pub const ALL: &[Self] =
        &[Self::Tightknit, Self::FirstFit, Self::BestFit, Self::Hadoop, Self::Nvidia];

    /// Its name, as in JSON.
    pub fn name(self) -> &'static str {
        match self {
            Self::Tightknit => "tightknit",
            Self::FirstFit => "first-fit",
            Self::BestFit => "best-fit",
            Self::Hadoop => "hadoop",
            Self::Nvidia => "nvidia",
        }
    }
}

#[derive(Debug)]
pub(super) struct Baseline {
    rule: Rule,
    /// By the address of the node's solver, which stands for its shape.
    sets: RefCell<FxHashMap<(usize, GpuSet, usize), GpuSet>>,
}

impl Baseline {
    pub fn new(rule: Rule) -> Self {
        Self { rule, sets: RefCell::default() }
    }

    fn set_on(&self, node: &Node, free: GpuSet, gpus: usize) -> GpuSet {
        let is_listable = node.topology.gpu_count() <= MAX_PEER_GPUS;
        let choose = || match self.rule {
            Rule::Hadoop if is_listable && gpus > 1 => hadoop(&node.topology, free, gpus),
            Rule::Nvidia if is_listable && gpus > 1 => nvidia(&node.topology, free, gpus),
            _ => free.iter().take(gpus).fold(GpuSet::EMPTY, GpuSet::with),
        };
        *self
            .sets
            .borrow_mut()
            .entry((Arc::as_ptr(&node.solver).addr(), free, gpus))
            .or_insert_with(choose)
    }
}

impl Chooser for Baseline {
    fn choose(
        &self,
        inventory: &Inventory,
        need: &Need,
        basis: Basis,
        containers: usize,
    ) -> Vec<(NodeId, GpuSet)> {
        let with_room = inventory.by_name().values().filter_map(|&id| {
            let node = &inventory[id];
            let free =
                (node.free().len() >= need.gpus).then(|| need.choice(node, basis) & node.free())?;
            (free.len() >= need.gpus).then_some((id, free))
        });
        let mut nodes = Vec::from_iter(with_room.take(if self.rule == Rule::FirstFit {
            containers
        } else {
            usize::MAX
        }));
        let mut taken = BTreeMap::<NodeId, GpuSet>::new();
        for _ in 0..containers {
            let fitting = nodes.iter_mut().filter(|(_, free)| free.len() >= need.gpus);
            let Some((id, free)) = fitting
                .min_by_key(|(_, free)| if self.rule == Rule::FirstFit { 0 } else { free.len() })
            else {
                break;
            };
            let set = self.set_on(&inventory[*id], *free, need.gpus);
            *free -= set;
            *taken.entry(*id).or_default() |= set;
        }
        taken.into_iter().collect()
    }
}

/// The sets of a size among some GPUs, lowest indices first.
fn subsets(mut among: GpuSet, size: usize) -> Vec<GpuSet> {
    if size == 0 {
        return vec![GpuSet::EMPTY];
    }
    let mut sets = Vec::new();
    while let Some(first) = among.pop().filter(|_| among.len() + 1 >= size) {
        sets.extend(subsets(among, size - 1).into_iter().map(|rest| rest.with(first)));
    }
    sets
}

/// The cheapest set under Hadoop's weights. The plugin's ties follow a hash; here the lowest indices win.
fn hadoop(topology: &Topology, free: GpuSet, gpus: usize) -> GpuSet {
    let solver = Solver::new(&topology.clone().with_weights(&Weights::hadoop()));
    subsets(free, gpus).into_iter().min_by_key(|&set| solver.cost(set)).unwrap_or(free)
}

/// The best group of the best partition of the free GPUs into groups of the size asked for.
fn nvidia(topology: &Topology, free: GpuSet, gpus: usize) -> GpuSet {
    // The allocator adds the PCIe path to the NVLinks. A matrix hides it, so it is taken from the socket.
    let half = topology.gpu_count().div_ceil(2).max(4);
    let pair = |(a, b): (usize, usize)| match topology.link(a, b).map(|link| link.kind()) {
        Some(LinkType::NvLink(count)) => {
            100 * u32::from(count.get().min(18)) + if a / half == b / half { 20 } else { 10 }
        }
        Some(LinkType::SingleSwitch) => 50,
        Some(LinkType::MultiSwitch) => 40,
        Some(LinkType::HostBridge) => 30,
        Some(LinkType::SameSocket) => 20,
        _ => 10,
    };
    let score = |set: GpuSet| set.pairs().map(pair).sum::<u32>();
    let (_, groups) = best_partition(free, gpus, &score, &mut FxHashMap::default());
    groups
        .into_iter()
        .filter(|group| group.len() == gpus)
        .rev()
        .max_by_key(|&group| score(group))
        .unwrap_or(free)
}

type Partition = (u32, Vec<GpuSet>);

/// What is left over forms one smaller group.
fn best_partition(
    among: GpuSet,
    size: usize,
    score: &impl Fn(GpuSet) -> u32,
    known: &mut FxHashMap<GpuSet, Partition>,
) -> Partition {
    let mut others = among;
    let Some(first) = others.pop() else { return (0, Vec::new()) };
    if let Some(partition) = known.get(&among) {
        return partition.clone();
    }
    let sizes = [size, among.len() % size].into_iter().filter(|&size| size > 0);
    let partitions = sizes.flat_map(|size| subsets(others, size - 1)).map(|rest| {
        let (total, groups) = best_partition(others - rest, size, score, known);
        (total + score(rest.with(first)), [vec![rest.with(first)], groups].concat())
    });
    let best = partitions
        .reduce(|best, next| if next.0 > best.0 { next } else { best })
        .unwrap_or_default();
    known.insert(among, best.clone());
    best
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
