//! What can be asked of the cluster.

use std::sync::Arc;
use std::time::Duration;

use tightknit_topology::{Domains, Topology};

use super::model::{
    AllocationId, AllocationSpec, Measurement, NodeFilter, NodeName, NodeSettings, Queues, Report,
};

/// Something asked of the cluster.
#[derive(Debug, Clone)]
pub enum Command {
    /// Adds a node, or replaces its topology.
    Register(NodeName, Arc<Topology>),
    /// Registers a node for its agent. A new node then takes no job before the first report.
    RegisterByAgent(NodeName, Arc<Topology>),
    /// Replaces a node's labels, and whether it takes jobs.
    Configure(NodeName, NodeSettings),
    /// Replaces what measuring has found of a node.
    SetMeasurement(NodeName, Arc<Measurement>),
    /// Removes a node, none of whose GPUs may be allocated.
    Remove(NodeName),
    /// Takes an agent's report on its node.
    Report(NodeName, Report),
    /// Frees a node's held-back GPUs, and opens a node that is unconfirmed since a restore.
    Confirm(NodeName),
    /// Confirms a node, and goes on as if the node had never had an agent.
    ForgetAgent(NodeName),
    /// Replaces the domains.
    SetDomains(Option<Arc<Domains>>),
    /// Replaces the queues. Those with live allocations must stay.
    SetQueues(Arc<Queues>),
    /// Asks for GPUs under a new id.
    Allocate(AllocationId, AllocationSpec),
    /// Replaces the node filter of a pending external gang. The gang keeps its position.
    SetNodeFilter(AllocationId, Arc<NodeFilter>),
    /// Changes the priority of a pending or granted allocation.
    SetPriority(AllocationId, i32),
    /// Starts a lease afresh.
    Renew(AllocationId),
    /// Ends an allocation, granted or pending. Repeating the command does nothing.
    Release(AllocationId),
    /// Releases an allocation whose processes have ended, and whose GPUs their agents have since
    /// reported idle. The GPUs are not held back.
    ReleaseIdle(AllocationId),
    /// Fires the timers that are due: of leases, run limits, notices, hold-outs and agents. It
    /// also lets a search for victims go on. Send it at
    /// [`Cluster::poll_deadline`](super::Cluster::poll_deadline).
    Tick,
    /// A tick for a caller that has others waiting. It fires only timers that were due by this
    /// time, and only the first few of them. The deadline stays due while any are left.
    TickUpTo(Duration),
    /// Moves every lease, notice and agent's deadline on by the length of a pause that has just
    /// ended. Run limits and hold-outs stay as they are.
    Postpone(Duration),
    /// Starts every lease and agent's deadline after recovery, at its full length.
    Resume,
    /// Follows [`Self::Resume`] if it is known what was left of leases and agents' deadlines.
    SetTimeLeft(TimeLeft),
}

/// What is left of the deadlines that are not stored. It comes from
/// [`Cluster::time_left`](super::Cluster::time_left).
#[derive(Debug, Clone, Default)]
pub struct TimeLeft {
    pub(super) leases: Vec<(AllocationId, Duration)>,
    pub(super) agents: Vec<(NodeName, Duration)>,
}
