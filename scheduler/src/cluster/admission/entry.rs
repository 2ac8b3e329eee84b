//! A pending allocation, reduced to what the order of service and the limits need.

use std::cmp::Reverse;
use std::time::Duration;

use super::quotas::{QueueId, Quotas, User};
use crate::cluster::model::Allocation;

/// The order within one queue: the higher priority first, then the user with the less recent
/// usage, then the older.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct QueueKey {
    priority: Reverse<i32>,
    user_rank: i32,
    seniority: u64,
    sequence: u64,
}

impl QueueKey {
    pub fn priority(self) -> i32 {
        self.priority.0
    }

    pub fn sequence(self) -> u64 {
        self.sequence
    }
}

/// All that the order of service and the limits need to know of a pending allocation.
#[derive(Debug, Clone, Copy)]
pub(crate) struct PendingEntry<'a> {
    pub queue: QueueId,
    /// Also `None` where the queue neither limits nor orders its users.
    pub user: &'a User,
    /// See [`AllocationSpec::charge`](crate::cluster::AllocationSpec::charge).
    pub charge: usize,
    /// The GPUs of all containers, in thousandths.
    pub milligpus: usize,
    pub key: QueueKey,
    pub max_run_seconds: Option<u32>,
}

impl<'a> PendingEntry<'a> {
    pub fn of(allocation: &'a Allocation, quotas: &Quotas) -> Self {
        let spec = &allocation.spec;
        let queue = quotas.queue_of(spec);
        let key = QueueKey {
            priority: Reverse(spec.priority),
            user_rank: quotas[queue].rank_of(&spec.user),
            seniority: spec.seniority.unwrap_or(allocation.sequence),
            sequence: allocation.sequence,
        };
        Self {
            queue,
            user: if quotas[queue].tells_users_apart() { &spec.user } else { &None },
            charge: spec.charge(),
            milligpus: spec.milligpus(),
            key,
            max_run_seconds: spec.max_run_seconds,
        }
    }

    pub fn sequence(&self) -> u64 {
        self.key.sequence
    }

    pub fn is_older_than(&self, other: &Self) -> bool {
        (self.key.seniority, self.key.sequence) < (other.key.seniority, other.key.sequence)
    }

    pub fn priority(&self) -> i32 {
        self.key.priority()
    }

    /// Whether the allocation's run limit ends it within some time of its grant.
    pub fn ends_within(&self, window: Duration) -> bool {
        self.max_run_seconds.is_some_and(|seconds| u64::from(seconds) <= window.as_secs())
    }
}
