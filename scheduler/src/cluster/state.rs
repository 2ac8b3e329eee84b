//! The cluster's state, and how to read it.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;
use tightknit_topology::{Domains, Topology, Weights};

use super::placing::{Chooser, Inventory, NodeId};
use super::queues::Shares;
use super::serving::{Claims, Job, Line};
use super::timers::Timers;
use super::{Allocation, AllocationId, NodeName, NodeStatus, QueueStatus, Queues};
use crate::Solver;

/// Every node, queue and allocation that the scheduler knows.
#[derive(Debug, Default)]
pub struct Cluster {
    pub(crate) inventory: Inventory,
    pub(super) shares: Shares,
    pub(super) allocations: FxHashMap<AllocationId, Box<Allocation>>,
    pub(super) last_sequence: u64,
    /// By sequence.
    pub(super) live: BTreeMap<u64, AllocationId>,
    /// By release sequence.
    pub(super) released: BTreeMap<u64, AllocationId>,
    pub(super) line: Line,
    pub(super) claims: Claims,
    pub(super) timers: Timers,
    /// In a simulation: the rule that stands in for ours.
    pub(crate) chooser: Option<Box<dyn Chooser>>,
}

impl Cluster {
    /// An empty cluster. With `weights`, they replace those that each node's topology carries.
    pub fn new(weights: Option<Weights>) -> Self {
        Self { inventory: Inventory::new(weights), ..Self::default() }
    }

    /// Whether a node of this name is registered.
    pub fn has_node(&self, name: &NodeName) -> bool {
        self.inventory.id(name).is_some()
    }

    /// A node as it stands.
    pub fn node(&self, name: &NodeName) -> Option<NodeStatus<'_>> {
        self.inventory.id(name).map(|id| self.node_status(id))
    }

    /// The nodes in order of name, from this name on.
    pub fn nodes_from(&self, first: Option<&NodeName>) -> impl Iterator<Item = NodeStatus<'_>> {
        let range = (first.map_or(Bound::Unbounded, Bound::Included), Bound::Unbounded);
        self.inventory.by_name().range::<NodeName, _>(range).map(|(_, &id)| self.node_status(id))
    }

    /// The solver of a node, which knows its links' weights.
    pub fn solver(&self, name: &NodeName) -> Option<&Solver> {
        Some(&self.inventory.get(name)?.solver)
    }

    /// A node's topology under the weights that count here.
    pub fn weighted_topology(&self, name: &NodeName) -> Option<Topology> {
        Some(self.inventory.weighted(&self.inventory.get(name)?.topology).into_owned())
    }

    /// The domains, if any are set.
    pub fn domains(&self) -> Option<&Arc<Domains>> {
        self.inventory.domains()
    }

    /// The settings of the queues.
    pub fn queue_settings(&self) -> &Arc<Queues> {
        &self.shares.settings
    }

    /// The queues as they stand, each before those in it.
    pub fn queues(&self) -> impl Iterator<Item = &QueueStatus> {
        self.shares.iter().map(|queue| &queue.status)
    }

    /// The GPUs that the queues share: all but the withheld ones and those of NodeManagers.
    pub fn usable_gpus(&self) -> usize {
        self.inventory.usable_gpus()
    }

    /// An allocation, live or lately released.
    pub fn allocation(&self, id: &AllocationId) -> Option<&Allocation> {
        self.allocations.get(id).map(|allocation| &**allocation)
    }

    /// The allocations that are not released, oldest first, from this sequence number on.
    pub fn live_from(&self, sequence: u64) -> impl Iterator<Item = &Allocation> {
        self.live.range(sequence..).map(|(_, id)| &*self.allocations[id])
    }

    /// When [`Command::Tick`](super::Command::Tick) is next needed.
    pub fn poll_deadline(&self) -> Option<Duration> {
        self.timers.next().into_iter().chain(self.preemption_deadline()).min()
    }

    /// An allocation that one of the indexes names.
    pub(super) fn live(&self, sequence: u64) -> &Allocation {
        &self.allocations[&self.live[&sequence]]
    }

    pub(super) fn in_line(&self, job: &Job) -> &Allocation {
        self.live(job.sequence())
    }

    fn node_status(&self, id: NodeId) -> NodeStatus<'_> {
        let node = &self.inventory[id];
        NodeStatus {
            name: &node.name,
            topology: &node.topology,
            solver: &node.solver,
            settings: &node.settings,
            health: &node.health,
            free: node.free(),
            reserved: node.free() & (node.reserved | node.promised),
            holders: node.holders.iter().map(|holder| (&holder.id, holder.gpus)).collect(),
            domains: self
                .inventory
                .layout()
                .areas_of(id)
                .filter_map(|(_, area)| area.name.clone())
                .collect(),
        }
    }
}
