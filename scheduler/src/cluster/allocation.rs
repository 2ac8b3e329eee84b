//! A demand and what came of it.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{AllocationId, AllocationSpec, Level, NodeName};
use crate::GpuSet;

/// Where an allocation is in its life.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// Waiting for GPUs.
    Queued,
    /// Holding its GPUs.
    Granted,
    /// Its lease or its time ran out. Its job may still be running, so it keeps its GPUs until released.
    Expired,
    /// Its notice ran out. It too keeps its GPUs until released.
    Preempted,
    /// Ended, and remembered only so that a repeated request gets the same answer.
    Released,
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Queued => "queued",
            Self::Granted => "granted",
            Self::Expired => "expired",
            Self::Preempted => "preempted",
            Self::Released => "released",
        })
    }
}

/// A demand and what came of it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Allocation {
    /// Its id.
    pub id: AllocationId,
    /// Rises with each new allocation.
    pub sequence: u64,
    /// What it asked for.
    pub demand: AllocationSpec,
    /// Where it is in its life.
    pub state: State,
    /// What it was granted, in the order of ranks; empty until then, and once released.
    pub containers: Vec<Container>,
    /// Once released: rises with each release.
    pub release_sequence: Option<u64>,
    /// When it was asked for, in milliseconds.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub submitted_ms: Option<u64>,
    /// When it was granted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub granted_ms: Option<u64>,
    /// When it was released.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub released_ms: Option<u64>,
    /// Once released: whether it had expired or been preempted by then.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ended_as: Option<State>,
    /// Why it got these GPUs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub grounds: Option<Arc<PlacementInfo>>,
    /// Its notice to leave them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub notice: Option<Box<Notice>>,
}

impl Allocation {
    /// When `max_run_seconds` ends it.
    pub(crate) fn run_end(&self) -> Option<Duration> {
        after(self.granted_ms?, self.demand.max_run_seconds?)
    }

    pub(super) fn hold_out_end(&self) -> Option<Duration> {
        after(self.submitted_ms?, self.demand.hold_out_seconds.filter(|&seconds| seconds > 0)?)
    }

    /// The containers whose GPUs nobody else may have.
    pub(super) fn held(&self) -> &[Container] {
        if matches!(self.state, State::Queued | State::Released) { &[] } else { &self.containers }
    }

    /// Whether it has been told to give its GPUs up.
    pub(super) fn is_leaving(&self) -> bool {
        self.notice.is_some() && self.state != State::Released
    }

    pub(super) fn with_notice(&self, notice: Option<Notice>) -> Self {
        Self { notice: notice.map(Box::new), ..self.clone() }
    }
}

fn after(start_ms: u64, seconds: u32) -> Option<Duration> {
    Duration::from_millis(start_ms).checked_add(Duration::from_secs(seconds.into()))
}

pub(super) fn millis(time: Duration) -> u64 {
    time.as_millis().try_into().unwrap_or(u64::MAX)
}

/// The GPUs of one container, as they were when granted.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Container {
    /// Its node.
    pub node: NodeName,
    /// The indices of its GPUs.
    pub gpus: GpuSet,
    /// Their UUIDs in the same order, if all are known.
    pub uuids: Option<Vec<String>>,
    /// Whether the node's GPUs are simulated.
    pub simulated: bool,
    /// The sum of the weights of its pairs.
    pub cost: u64,
    /// Whether the allocation's GPUs on this node are proven the best that were free there.
    pub optimal: bool,
    /// The best such set costs at least this; for one of several containers, its own cost.
    pub lower_bound: u64,
    /// Its GPUs in the order of their ranks; empty if that is the order of their indices.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ring: Vec<usize>,
}

/// How a grant compared with the alternatives when it was made.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PlacementInfo {
    /// The sum of the weights of all pairs of its GPUs, between containers too.
    pub cost: u64,
    /// Whether nothing at its level could have had a better cost.
    pub optimal: bool,
    /// The best placement at its level costs at least this.
    pub lower_bound: u64,
    /// What holds it.
    pub level: Level,
    /// The name of that node or domain; `None` for the whole cluster.
    pub place: Option<Arc<str>>,
    /// What it would cost in an empty cluster.
    pub ideal_cost: u64,
    /// What would hold it there.
    pub ideal_level: Level,
    /// The next best node or domain at its level.
    pub runner_up: Option<RunnerUp>,
    /// For one container: the GPUs of its node that it could choose from.
    pub choice: Option<GpuSet>,
    /// The fields of [`AllocationSpec::prefers`] that could not be had.
    pub unmet: Vec<String>,
}

/// A placement that was not chosen.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RunnerUp {
    /// Its node or domain; `None` for the whole cluster.
    pub place: Option<Arc<str>>,
    /// Its cost.
    pub cost: u64,
    /// What decided against it.
    pub lost_on: LostOn,
}

/// Why one placement loses to another, in the order in which the grounds are tried.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LostOn {
    /// Its GPUs are simulated.
    Simulated,
    /// Its cost suits the policy less.
    Cost,
    /// It would leave less room in one piece for later jobs.
    Room,
    /// It is as good, and comes later.
    Order,
}

/// An allocation must give up its GPUs.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Notice {
    /// Why.
    pub cause: Cause,
    /// When it becomes [`State::Preempted`], in milliseconds.
    pub due_ms: u64,
    /// How long it was given.
    pub grace_seconds: u32,
}

impl Notice {
    pub(super) fn new(cause: Cause, grace_seconds: u32, now: Duration) -> Self {
        let due_ms = millis(now).saturating_add(1000 * u64::from(grace_seconds));
        Self { cause, due_ms, grace_seconds }
    }
}

/// Why an allocation has notice.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    /// One of its nodes is being drained.
    Drain,
    /// This allocation of its queue has a higher priority.
    Priority(AllocationId),
    /// This allocation's queue takes back a share that it had lent.
    Share(AllocationId),
}
