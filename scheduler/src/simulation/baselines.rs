//! The rules that ours is compared with. Each places one container at a time, on a node chosen by
//! its number of free GPUs alone.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use serde::Serialize;

use super::peers::{self, MAX_PEER_GPUS};
use crate::GpuSet;
use crate::cluster::{Access, Chooser, Inventory, Node, NodeId, NodeQuery};

/// How GPUs are chosen.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Rule {
    /// Ours.
    Tightknit,
    /// The first node that fits, and its lowest free indices.
    FirstFit,
    /// The fullest node that fits, and its lowest free indices.
    BestFit,
    /// The fullest node that fits, and the set that Hadoop's GPU plugin would take there.
    Hadoop,
    /// The fullest node that fits, and the set that NVIDIA's best-effort allocator would take.
    Nvidia,
}

impl Rule {
    /// Every rule, ours first.
    pub const ALL: &[Self] =
        &[Self::Tightknit, Self::FirstFit, Self::BestFit, Self::Hadoop, Self::Nvidia];

    /// The rule's name, as in JSON.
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

/// Stands in for the core's own choice of nodes and GPUs.
#[derive(Debug)]
pub(super) struct Baseline {
    rule: Rule,
    chosen_sets: RefCell<FxHashMap<SetQuery, GpuSet>>,
}

/// All that the choice of a set on one node depends on.
#[derive(Debug, PartialEq, Eq, Hash)]
struct SetQuery {
    /// The address of the node's solver, which nodes of one topology share.
    solver_address: usize,
    free: GpuSet,
    gpus: usize,
}

/// A node with the GPUs that a container could still have on it.
struct Candidate {
    node: NodeId,
    free: GpuSet,
}

impl Baseline {
    pub fn new(rule: Rule) -> Self {
        Self { rule, chosen_sets: RefCell::default() }
    }

    /// The nodes that can hold a container, by name.
    fn candidates(
        &self,
        inventory: &Inventory,
        query: &NodeQuery,
        access: Access,
        containers: usize,
    ) -> Vec<Candidate> {
        let mut candidates = Vec::new();
        for &id in inventory.by_name().values() {
            // First fit never gets past one node for each container.
            if self.rule == Rule::FirstFit && candidates.len() == containers {
                break;
            }
            let node = &inventory[id];
            // This test is much cheaper than the next.
            if node.free().len() < query.gpus {
                continue;
            }
            let free = query.available_gpus(node, access.on(node)) & node.free();
            if free.len() >= query.gpus {
                candidates.push(Candidate { node: id, free });
            }
        }
        candidates
    }

    fn choose_set(&self, node: &Node, free: GpuSet, gpus: usize) -> GpuSet {
        let query = SetQuery { solver_address: Arc::as_ptr(&node.solver).addr(), free, gpus };
        let weighs_links = gpus > 1 && node.topology.gpu_count() <= MAX_PEER_GPUS;
        let mut chosen_sets = self.chosen_sets.borrow_mut();
        *chosen_sets.entry(query).or_insert_with(|| match self.rule {
            Rule::Hadoop if weighs_links => peers::hadoop(&node.topology, free, gpus),
            Rule::Nvidia if weighs_links => peers::nvidia(&node.topology, free, gpus),
            _ => free.take_lowest(gpus),
        })
    }
}

impl Chooser for Baseline {
    fn choose(
        &self,
        inventory: &Inventory,
        query: &NodeQuery,
        access: Access,
        containers: usize,
    ) -> Vec<(NodeId, GpuSet)> {
        let mut candidates = self.candidates(inventory, query, access, containers);
        let mut taken = BTreeMap::<NodeId, GpuSet>::new();
        for _ in 0..containers {
            let mut fitting =
                candidates.iter_mut().filter(|candidate| candidate.free.len() >= query.gpus);
            let chosen = match self.rule {
                Rule::FirstFit => fitting.next(),
                _ => fitting.min_by_key(|candidate| candidate.free.len()),
            };
            let Some(chosen) = chosen else { break };
            let set = self.choose_set(&inventory[chosen.node], chosen.free, query.gpus);
            chosen.free -= set;
            *taken.entry(chosen.node).or_default() |= set;
        }
        taken.into_iter().collect()
    }
}
