//! The changes of state that commands and the scheduling cycle lead to.

use std::sync::Arc;
use std::time::Duration;

use tightknit_topology::{Domains, Topology};

use super::admission::{PlanChange, Step, UsageRecord};
use super::model::{
    AGENT_TIMEOUT, Allocation, AllocationId, Health, Measurement, NodeName, NodeSettings,
    NodeUtilization, Queues, RecentUsage,
};

/// A change of state. Each event replaces what it names as a whole, so the last one is all that
/// needs storing.
///
/// The service matches on every variant, so a new one does not compile until the service says how
/// it is stored.
#[derive(Debug, Clone, PartialEq, Eq)]
#[allow(clippy::large_enum_variant, reason = "most events are the large one")]
pub enum Event {
    /// A node has this topology.
    Node(NodeName, Arc<Topology>),
    /// A node has these settings.
    NodeSettings(NodeName, NodeSettings),
    /// A node has this health.
    Health(NodeName, Health),
    /// Measuring has found this of a node.
    Measurement(NodeName, Arc<Measurement>),
    /// A node is gone, with its settings and health.
    NodeRemoved(NodeName),
    /// These are the domains.
    Domains(Option<Arc<Domains>>),
    /// These are the queues.
    Queues(Arc<Queues>),
    /// A queue has this recent usage; `None` if the queue is gone or no longer counts its usage.
    RecentUsage(Arc<str>, Option<Arc<RecentUsage>>),
    /// An allocation stands like this.
    Allocation(Allocation),
    /// A released allocation is no longer remembered.
    Forgotten(AllocationId),

    /// A node's agent has reported, and counts as silent from this time on. The event need not be
    /// stored, since resuming sets the time again.
    Heartbeat(NodeName, Duration),
    /// A node's agent has measured its GPUs. The event need not be stored, since the agent's next
    /// report repeats it.
    Utilization(NodeName, NodeUtilization),
    /// A lease ends at this time. The event need not be stored, since resuming sets the time again.
    Lease(AllocationId, Duration),
    /// Every lease's end and every agent's deadline is this much later. The event need not be
    /// stored, since they are not.
    Postponed(Duration),
    /// The plan for the pending allocations changes. The event need not be stored, since the
    /// scheduling cycle makes the plan again.
    Plan(OpaquePlanChange),
}

/// A change to the reservations or the nominations, which only the core reads.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct OpaquePlanChange(pub(super) PlanChange);

impl Event {
    /// Whether the event leaves all that the scheduling cycle looks at as it was.
    pub(super) fn only_moves_deadlines(&self) -> bool {
        matches!(
            self,
            Self::Heartbeat(..) | Self::Utilization(..) | Self::Lease(..) | Self::Postponed(_)
        )
    }

    pub(super) fn plan(change: PlanChange) -> Self {
        Self::Plan(OpaquePlanChange(change))
    }

    pub(super) fn recent_usage((queue, usage): UsageRecord) -> Self {
        Self::RecentUsage(queue, usage)
    }

    pub(super) fn heartbeat(node: NodeName, now: Duration) -> Self {
        Self::Heartbeat(node, now.saturating_add(AGENT_TIMEOUT))
    }

    /// Starts an allocation's lease afresh; `None` if the lease has no end.
    pub(super) fn lease(allocation: &Allocation, now: Duration) -> Option<Self> {
        let ttl = Duration::from_secs(allocation.spec.ttl_seconds?.into());
        Some(Self::Lease(allocation.id.clone(), now.saturating_add(ttl)))
    }

    /// The events of a grant.
    pub(super) fn of_grant(granted: Allocation, now: Duration) -> Vec<Self> {
        match Self::lease(&granted, now) {
            Some(lease) => vec![Self::Allocation(granted), lease],
            None => vec![Self::Allocation(granted)],
        }
    }

    /// The events of a step of the scheduling cycle.
    pub(super) fn of_step(step: Step, now: Duration) -> Vec<Self> {
        match step {
            Step::Grant(granted) => Self::of_grant(granted, now),
            Step::GrantInstead { nominee, granted } => {
                let mut events = vec![Self::plan(PlanChange::DropNomination(nominee))];
                events.extend(Self::of_grant(granted, now));
                events
            }
            Step::Replan(change) => vec![Self::plan(change)],
            Step::Preempt { victims, change } => {
                let mut events: Vec<Self> = victims.into_iter().map(Self::Allocation).collect();
                events.push(Self::plan(change));
                events
            }
            Step::Spare(spared) => spared.into_iter().map(Self::Allocation).collect(),
        }
    }
}
