use std::sync::Arc;
use std::time::Duration;

use tightknit_topology::{Domains, Topology};

use super::serving::Step;
use super::{
    Allocation, AllocationId, AllocationSpec, Health, NodeFilter, NodeName, NodeSettings, Queues,
    Report,
};

/// Something asked of the cluster.
#[derive(Debug, Clone)]
pub enum Command {
    /// Adds a node, or replaces its topology.
    Register(NodeName, Arc<Topology>),
    /// The same for an agent: a new node takes no job before its first report.
    RegisterByAgent(NodeName, Arc<Topology>),
    /// Replaces a node's labels and what it admits.
    Configure(NodeName, NodeSettings),
    /// Removes a node, none of whose GPUs may be allocated.
    Remove(NodeName),
    /// Takes an agent's word on its node.
    Report(NodeName, Report),
    /// Frees a node's held-back GPUs, and lifts the hold of a restore.
    Confirm(NodeName),
    /// Does the same, and goes on as if the node had never had an agent.
    ForgetAgent(NodeName),
    /// Replaces the domains.
    SetDomains(Option<Arc<Domains>>),
    /// Replaces the queues. Those with live allocations must stay.
    SetQueues(Arc<Queues>),
    /// Asks for GPUs under a new id.
    Allocate(AllocationId, AllocationSpec),
    /// Replaces the nodes that the pods of a waiting allocation fit. It keeps its place in line.
    SetNodeFilter(AllocationId, Arc<NodeFilter>),
    /// Starts a lease afresh.
    Renew(AllocationId),
    /// Ends an allocation, granted or waiting. Repeating it does nothing.
    Release(AllocationId),
    /// Ends the leases, notices and hold-outs that are due. Send it at
    /// [`Cluster::poll_deadline`](super::Cluster::poll_deadline).
    Tick,
    /// Starts every lease and notice afresh after recovery, so that downtime counts against none.
    Resume,
    /// Takes one step for the waiting allocations.
    Serve,
}

/// A change of state.
#[derive(Debug, Clone, PartialEq, Eq)]
#[allow(clippy::large_enum_variant, reason = "most events are the large one")]
pub enum Event {
    /// A node has this topology now.
    Node(NodeName, Arc<Topology>),
    /// A node has these settings now.
    NodeSettings(NodeName, NodeSettings),
    /// A node has this health now.
    Health(NodeName, Health),
    /// A node's agent counts as silent from this time. It need not be stored: [`Command::Resume`] sets it again.
    Heartbeat(NodeName, Duration),
    /// A node is gone, with its settings and health.
    NodeRemoved(NodeName),
    /// These are the domains now.
    Domains(Option<Arc<Domains>>),
    /// These are the queues now.
    Queues(Arc<Queues>),
    /// An allocation stands like this now.
    Allocation(Allocation),
    /// A lease ends at this time. It need not be stored: [`Command::Resume`] sets it again.
    Lease(AllocationId, Duration),
    /// A released allocation is no longer remembered.
    Forgotten(AllocationId),
    /// The plans for waiting allocations change. It need not be stored: they are made again.
    Plan(Plan),
}

/// A change to the reservation, or to what preemption has promised.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Plan(pub(super) Step);

impl From<Step> for Event {
    fn from(step: Step) -> Self {
        Self::Plan(Plan(step))
    }
}
