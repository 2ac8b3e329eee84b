//! A request, and what came of it.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::names::{AllocationId, NodeName};
use super::node::Holder;
use super::placement_info::{Container, Cost, PlacementInfo, gpus_by_node};
use super::spec::AllocationSpec;
use super::state::State;
use crate::GpuSet;
use crate::resources::Booking;

/// A request, and what came of it. Times are in milliseconds.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Allocation {
    /// The id by which callers know the allocation.
    pub id: AllocationId,
    /// The number by which the core's indexes know it. Each new allocation has a higher one.
    pub sequence: u64,
    /// What the allocation asked for.
    #[serde(rename = "demand")]
    pub spec: AllocationSpec,
    /// Where the allocation is in its life.
    pub state: State,
    /// What was granted, in the order of ranks; empty before the grant and after the release.
    pub containers: Vec<Container>,
    /// The number of its release. Each release has a higher one.
    pub release_sequence: Option<u64>,
    /// When the allocation was asked for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub submitted_ms: Option<u64>,
    /// When the allocation was granted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub granted_ms: Option<u64>,
    /// When the allocation was released.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub released_ms: Option<u64>,
    /// The state at its release, if the allocation had expired or been preempted by then.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ended_as: Option<State>,
    /// What cut the allocation short. It is set when the allocation expires or is released.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub interruption: Option<Box<Interruption>>,
    /// How the grant compared with the alternatives.
    #[serde(rename = "grounds", default, skip_serializing_if = "Option::is_none")]
    pub placement: Option<Arc<PlacementInfo>>,
    /// The allocation's notice to give up its GPUs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub notice: Option<Box<Notice>>,
}

impl Allocation {
    /// A new allocation, before any decision on it.
    pub(in crate::cluster) fn queued(
        id: AllocationId,
        sequence: u64,
        spec: AllocationSpec,
        now: Duration,
    ) -> Self {
        Self {
            id,
            sequence,
            spec,
            state: State::Queued,
            containers: Vec::new(),
            release_sequence: None,
            submitted_ms: Some(millis(now)),
            granted_ms: None,
            released_ms: None,
            ended_as: None,
            interruption: None,
            placement: None,
            notice: None,
        }
    }

    /// This allocation once it is granted.
    pub(in crate::cluster) fn granted(
        &self,
        containers: Vec<Container>,
        placement: PlacementInfo,
        now: Duration,
    ) -> Self {
        let mut spec = self.spec.without_node_filter();
        // While it waited, a slice counted as its share of the smallest GPU that could hold it.
        let slices = containers.iter().filter_map(|container| container.slice.as_deref());
        if let Some(largest) = slices.map(|slice| slice.share.thousandths() as u32).max() {
            spec.container_charge = spec.container_charge.min(Some(largest));
        }
        Self {
            id: self.id.clone(),
            spec,
            state: State::Granted,
            containers,
            granted_ms: Some(millis(now)),
            interruption: None,
            placement: Some(Arc::new(placement)),
            notice: self.notice.clone(),
            ..*self
        }
    }

    /// This allocation once it is released.
    pub(in crate::cluster) fn released(
        &self,
        release_sequence: u64,
        interruption: Option<Interruption>,
        now: Duration,
    ) -> Self {
        let was_expired_or_preempted = matches!(self.state, State::Expired | State::Preempted);
        Self {
            id: self.id.clone(),
            spec: self.spec.without_node_filter(),
            state: State::Released,
            containers: Vec::new(),
            release_sequence: Some(release_sequence),
            released_ms: Some(millis(now)),
            ended_as: was_expired_or_preempted.then_some(self.state),
            interruption: interruption.map(Box::new),
            placement: self.placement.clone(),
            notice: None,
            ..*self
        }
    }

    pub(in crate::cluster) fn with_state(&self, state: State) -> Self {
        Self { state, ..self.clone() }
    }

    /// This allocation once its lease or its run limit has ended it.
    pub(in crate::cluster) fn expired(&self, by: Interruption) -> Self {
        Self { state: State::Expired, interruption: Some(Box::new(by)), ..self.clone() }
    }

    pub(in crate::cluster) fn with_notice(&self, notice: Option<Notice>) -> Self {
        Self { notice: notice.map(Box::new), ..self.clone() }
    }

    /// The cost of the grant. An allocation that was stored without a [`PlacementInfo`] has one
    /// container, whose cost counts.
    pub fn cost(&self) -> Option<Cost> {
        match &self.placement {
            Some(placement) => Some(placement.cost),
            None => self.containers.first().map(|only| only.cost),
        }
    }

    /// When `max_run_seconds` ends the allocation.
    pub(crate) fn run_end(&self) -> Option<Duration> {
        after(self.granted_ms?, self.spec.max_run_seconds?)
    }

    /// When the allocation stops waiting for an ideal set.
    pub(in crate::cluster) fn hold_out_end(&self) -> Option<Duration> {
        match self.spec.hold_out_seconds? {
            0 => None,
            seconds => after(self.submitted_ms?, seconds),
        }
    }

    /// When the allocation's notice runs out.
    pub(in crate::cluster) fn notice_end(&self) -> Option<Duration> {
        self.notice.as_deref().map(Notice::due)
    }

    /// The containers whose GPUs nobody else may have.
    pub(in crate::cluster) fn held_containers(&self) -> &[Container] {
        match self.state {
            State::Queued | State::Released => &[],
            State::Granted | State::Expired | State::Preempted => &self.containers,
        }
    }

    /// The GPUs that nobody else may have, by node.
    pub(in crate::cluster) fn held_gpus(&self) -> impl Iterator<Item = (&NodeName, GpuSet)> {
        gpus_by_node(self.held_containers())
    }

    /// The containers that nobody else may have, by node.
    pub(in crate::cluster) fn held_by_node(
        &self,
    ) -> impl Iterator<Item = (&NodeName, &[Container])> {
        let by_node = self.held_containers().chunk_by(|a, b| a.node == b.node);
        by_node.map(|containers| (&containers[0].node, containers))
    }

    /// The allocation as the node of some of its `containers` knows it.
    pub(in crate::cluster) fn holder_of(&self, containers: &[Container]) -> Holder {
        let amounts = self.spec.amounts.times(containers.len());
        let mut booking = Booking { amounts, ..Booking::default() };
        let mut mig_uuids = Vec::new();
        for container in containers {
            booking.gpus |= container.gpus;
            let Some(slice) = container.slice.as_deref() else { continue };
            if let Some(uuid) = &slice.mig_uuid {
                mig_uuids.push(Arc::clone(uuid));
            } else if let Some(gpu) = container.gpus.lowest() {
                booking.add_fraction(gpu, slice.share);
            }
        }
        let end = self.run_end().into_iter().chain(self.notice_end()).min();
        Holder {
            id: self.id.clone(),
            sequence: self.sequence,
            booking,
            mig_uuids,
            end,
            is_abandoned: self.state == State::Expired && end.is_none(),
            is_leaving: self.is_leaving(),
        }
    }

    /// Whether the allocation has been told to give its GPUs up, and still has them.
    pub(in crate::cluster) fn is_leaving(&self) -> bool {
        self.notice.is_some() && self.state != State::Released
    }
}

fn after(start_ms: u64, seconds: u32) -> Option<Duration> {
    Duration::from_millis(start_ms).checked_add(Duration::from_secs(seconds.into()))
}

/// A time as it is stored.
pub(crate) fn millis(time: Duration) -> u64 {
    time.as_millis().try_into().unwrap_or(u64::MAX)
}

/// An order to an allocation to give up its GPUs.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Notice {
    /// Why the allocation must leave.
    pub cause: Cause,
    /// When the allocation becomes [`State::Preempted`], in milliseconds.
    pub due_ms: u64,
    /// How long the allocation was given.
    pub grace_seconds: u32,
}

impl Notice {
    pub(in crate::cluster) fn new(cause: Cause, grace_seconds: u32, now: Duration) -> Self {
        let due_ms = millis(now).saturating_add(1000 * u64::from(grace_seconds));
        Self { cause, due_ms, grace_seconds }
    }

    pub(in crate::cluster) fn due(&self) -> Duration {
        Duration::from_millis(self.due_ms)
    }
}

/// Why an allocation has notice.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    /// One of its nodes is being drained.
    Drain,
    /// The named allocation, of the same queue, has a higher priority.
    Priority(AllocationId),
    /// The named allocation's queue takes back quota that it had lent.
    #[serde(rename = "share")]
    Reclaim(AllocationId),
    /// Its GPUs have done no work for its queue's `max_idle_seconds`.
    Idle,
}

impl Cause {
    /// Whether the notice is for a pending allocation, and so is withdrawn once none needs it.
    pub(in crate::cluster) fn is_preemption(&self) -> bool {
        matches!(self, Self::Priority(_) | Self::Reclaim(_))
    }
}

/// Why an allocation did not simply run until its user released it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Interruption {
    /// It had notice, whether it left in time or not.
    Notice(Cause),
    /// Its `max_run_seconds` passed.
    RunLimit,
    /// Its lease was not renewed.
    Lease,
    /// It was released while the agent of this node was silent.
    SilentAgent(NodeName),
    /// It was released while this GPU of this node was faulty.
    Fault(NodeName, usize),
}
