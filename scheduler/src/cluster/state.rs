//! The cluster's state, and how an event changes it.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use tightknit_topology::{Topology, Weights};

use super::{Allocation, AllocationId, Event, NodeName, State};
use crate::solver::Solvers;
use crate::{GpuSet, Solver};

/// Every node and allocation that the scheduler knows.
#[derive(Debug, Default)]
pub struct Cluster {
    weights: Option<Weights>,
    solvers: Solvers,
    pub(super) nodes: BTreeMap<NodeName, Node>,
    /// The node of each UUID, in lower case.
    pub(super) uuids: HashMap<String, NodeName>,
    allocations: HashMap<AllocationId, Allocation>,
    pub(super) last_sequence: u64,
    live: BTreeMap<u64, AllocationId>,
    /// In the order of service.
    pub(super) waiting: BTreeMap<(Reverse<i32>, u64), AllocationId>,
    /// By release sequence.
    pub(super) released: BTreeMap<u64, AllocationId>,
    lease_ends: HashMap<AllocationId, Duration>,
    pub(super) leases: BTreeSet<(Duration, AllocationId)>,
}

#[derive(Debug, Clone)]
pub(super) struct Node {
    pub topology: Arc<Topology>,
    pub solver: Arc<Solver>,
    pub held: GpuSet,
}

impl Node {
    pub fn free(&self) -> GpuSet {
        self.solver.gpus() - self.held
    }
}

/// The state is one that no sequence of decisions leads to, so its source is damaged.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct BrokenInvariant(String);

impl Cluster {
    /// An empty cluster. With `weights`, they replace those that each node's topology carries.
    pub fn new(weights: Option<Weights>) -> Self {
        Self { weights, ..Self::default() }
    }

    /// Whether a node of this name is registered.
    pub fn has_node(&self, name: &NodeName) -> bool {
        self.nodes.contains_key(name)
    }

    /// The solver of a node, which knows its links' weights.
    pub fn solver(&self, name: &NodeName) -> Option<&Solver> {
        Some(&self.nodes.get(name)?.solver)
    }

    /// An allocation, live or lately released.
    pub fn allocation(&self, id: &AllocationId) -> Option<&Allocation> {
        self.allocations.get(id)
    }

    /// The allocations that are not released, oldest first, from this sequence number on.
    pub fn live_from(&self, sequence: u64) -> impl Iterator<Item = &Allocation> {
        self.live.range(sequence..).map(|(_, id)| &self.allocations[id])
    }

    /// When the next lease ends.
    pub fn poll_deadline(&self) -> Option<Duration> {
        self.leases.first().map(|&(end, _)| end)
    }

    /// Changes the state by one event.
    pub fn apply(&mut self, event: Event) {
        match event {
            Event::Node(name, topology) => self.set_node(name, topology),
            Event::NodeRemoved(name) => drop(self.remove_node(&name)),
            Event::Allocation(allocation) => {
                self.remove_allocation(&allocation.id);
                self.insert_allocation(allocation);
            }
            Event::Lease(id, end) => {
                self.remove_lease(&id);
                self.lease_ends.insert(id.clone(), end);
                self.leases.insert((end, id));
            }
            Event::Forgotten(id) => self.remove_allocation(&id),
        }
    }

    /// Checks that every held GPU exists and has one owner, and that the nodes agree.
    pub fn check(&self) -> Result<(), BrokenInvariant> {
        let mut held: HashMap<&NodeName, GpuSet> = HashMap::new();
        for allocation in self.live_from(0) {
            for container in allocation.held() {
                let existing = self.nodes.get(&container.node).map(|node| node.solver.gpus());
                let so_far = held.entry(&container.node).or_default();
                if let Some(gpu) =
                    (container.gpus - (existing.unwrap_or_default() - *so_far)).lowest()
                {
                    return Err(BrokenInvariant(format!(
                        "allocation {} holds GPU {gpu} of node {}, which is missing or has another owner",
                        allocation.id, container.node
                    )));
                }
                *so_far |= container.gpus;
            }
        }
        let disagrees = |(name, node): &(&NodeName, &Node)| {
            node.held != held.get(name).copied().unwrap_or_default()
        };
        match self.nodes.iter().find(disagrees) {
            Some((name, _)) => {
                Err(BrokenInvariant(format!("node {name} and its allocations disagree")))
            }
            None => Ok(()),
        }
    }

    /// A node's topology under the cluster's weights.
    pub(super) fn weighed(&self, topology: &Arc<Topology>) -> Arc<Topology> {
        match &self.weights {
            Some(weights) => Arc::new(Topology::clone(topology).with_weights(weights)),
            None => Arc::clone(topology),
        }
    }

    fn remove_node(&mut self, name: &NodeName) -> Option<Node> {
        let node = self.nodes.remove(name)?;
        for (_, uuid) in uuids(&node.topology) {
            self.uuids.remove(&uuid.to_ascii_lowercase());
        }
        Some(node)
    }

    fn set_node(&mut self, name: NodeName, topology: Arc<Topology>) {
        let old = self.remove_node(&name);
        self.uuids
            .extend(uuids(&topology).map(|(_, uuid)| (uuid.to_ascii_lowercase(), name.clone())));
        let solver = self.solvers.share(&self.weighed(&topology));
        let held = old.map_or(GpuSet::EMPTY, |old| old.held);
        self.nodes.insert(name, Node { topology, solver, held });
    }

    fn insert_allocation(&mut self, allocation: Allocation) {
        let id = allocation.id.clone();
        for container in allocation.held() {
            if let Some(node) = self.nodes.get_mut(&container.node) {
                node.held |= container.gpus;
            }
        }
        match allocation.release_sequence {
            Some(order) => self.released.insert(order, id.clone()),
            None => self.live.insert(allocation.sequence, id.clone()),
        };
        if allocation.state == State::Queued {
            self.waiting.insert(place_in_line(&allocation), id.clone());
        }
        self.last_sequence = self.last_sequence.max(allocation.sequence);
        self.allocations.insert(id, allocation);
    }

    fn remove_allocation(&mut self, id: &AllocationId) {
        let Some(allocation) = self.allocations.remove(id) else { return };
        for container in allocation.held() {
            if let Some(node) = self.nodes.get_mut(&container.node) {
                node.held -= container.gpus;
            }
        }
        match allocation.release_sequence {
            Some(order) => self.released.remove(&order),
            None => self.live.remove(&allocation.sequence),
        };
        self.waiting.remove(&place_in_line(&allocation));
        self.remove_lease(id);
    }

    fn remove_lease(&mut self, id: &AllocationId) {
        if let Some(end) = self.lease_ends.remove(id) {
            self.leases.remove(&(end, id.clone()));
        }
    }

    /// An allocation that one of the indexes names.
    pub(super) fn indexed(&self, id: &AllocationId) -> &Allocation {
        &self.allocations[id]
    }
}

fn place_in_line(allocation: &Allocation) -> (Reverse<i32>, u64) {
    (Reverse(allocation.demand.priority), allocation.sequence)
}

/// The known UUIDs of a node, each with its GPU's index.
pub(super) fn uuids(topology: &Topology) -> impl Iterator<Item = (usize, &str)> {
    topology.gpus().enumerate().filter_map(|(index, gpu)| Some((index, gpu.uuid.as_deref()?)))
}
