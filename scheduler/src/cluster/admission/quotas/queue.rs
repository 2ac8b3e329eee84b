//! One queue: its quota in GPUs, and what its allocations hold and ask for.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::accounts::Accounts;
use super::guarantees::Spare;
use super::models::ModelLimit;
use super::order::FairShare;
use super::{QueueId, QueueIds, User};
use crate::cluster::multiset::Multiset;
use crate::resources::{Amounts, MILLI};

/// A queue as it stands. Amounts are GPUs, and include those of the queues in it.
#[derive(Debug, Clone, Default)]
pub struct QueueStatus {
    /// The queue's name.
    pub name: Arc<str>,
    /// The name of the queue's parent.
    pub parent: Option<Arc<str>>,
    /// Whether the queue holds allocations, and not queues.
    pub is_leaf: bool,
    /// What the queue can always get back.
    pub guaranteed: usize,
    /// The most that the queue can get back: its own guarantee, and all that the queues around it
    /// have given to none of their children.
    pub claimable: usize,
    /// The most that the queue may hold.
    pub maximum: usize,
    /// The most that one user may hold in the queue.
    pub user_limit: Option<usize>,
    /// The most that `maximum` can become as the cluster grows; `None` if it has no bound.
    pub maximum_ceiling: Option<usize>,
    /// The same for `user_limit`.
    pub user_limit_ceiling: Option<usize>,
    /// The queue's own limits on models. Those of the queues around it apply too.
    pub model_limits: Vec<ModelLimit>,
    /// The longest run limit that a request may have, and the one that it gets if it names none.
    pub max_run_seconds: Option<u32>,
    /// The highest priority that a request may have.
    pub max_priority: Option<i32>,
    /// For how long an allocation's GPUs may all be idle before it gets notice.
    pub max_idle_seconds: Option<u32>,
    /// The half-life of the queue's usage; `None` if past usage does not count.
    pub usage_half_life_seconds: Option<u32>,
    /// Whether the queue's allocations can be preempted.
    pub preemptible: bool,
    /// The cores and memory for each GPU of a request that names none.
    pub amounts_per_gpu: Amounts,
    /// Whether a job that uses more GPU memory than its fraction allows is stopped.
    pub stop_overuse: bool,
    /// What the queue's allocations hold, rounded up.
    pub held: usize,
    /// The same in thousandths of a GPU.
    pub held_milligpus: usize,
    /// The cores and memory that the queue's allocations hold.
    pub held_amounts: Amounts,
    /// What the queue's pending allocations ask for, rounded up.
    pub waiting_gpus: usize,
    /// How many allocations are pending in the queue.
    pub waiting: usize,
}

/// The limits of [`QueueStatus`], as charges.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Quota {
    pub guaranteed: usize,
    pub claimable: usize,
    pub maximum: usize,
    pub user_limit: Option<usize>,
}

/// A queue. Its own counts are charges, and those in its `status` follow from them.
#[derive(Debug, Default)]
pub(crate) struct Queue {
    pub status: QueueStatus,
    pub quota: Quota,
    /// The charges of the allocations that hold anything.
    pub held: usize,
    /// The charges of the pending allocations.
    pub(super) waiting: usize,
    /// The GPUs that those ask for, in thousandths.
    pub(super) waiting_milligpus: usize,
    /// The queues from the top of the tree down to this one.
    pub path: QueueIds,
    /// The queues on `path` whose maximum is below that of their parent, innermost first.
    pub limited: QueueIds,
    /// Rises with each change to the counts or the quota of the queue, or of a queue in it.
    pub(super) version: u64,
    /// The queues on `path` that limit models, innermost first.
    pub(super) limiting_models: QueueIds,
    /// The charges of the queue's allocations that have a nomination.
    pub(super) nominated: usize,
    /// What the queue holds under notice.
    pub(super) leaving: usize,
    /// It is kept only where users have a limit.
    pub(super) by_user: FxHashMap<User, UserCounts>,
    /// The priorities of the allocations that hold GPUs.
    pub(super) priorities: Multiset<i32>,
    /// How the queue's children share what it has given to none of them.
    pub(super) spare: Spare,
    /// Whether the queue counts among its parent's [`Spare::contenders`].
    pub(super) contends: bool,
    /// The queue's guarantee, plus an equal part of its parent's spare, as a charge that is not
    /// rounded. It is the measure of the queue's use in the order of service.
    pub(super) weight: f64,
    pub(super) fair_share: FairShare,
    /// The recent usage of the queue and its users, if that counts.
    pub(super) accounts: Option<Accounts>,
}

/// The charges of one user in one queue.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct UserCounts {
    pub held: usize,
    pub nominated: usize,
}

impl Queue {
    /// Brings the status in line with the quota and the counts.
    pub(super) fn update_status(&mut self) {
        let status = &mut self.status;
        status.guaranteed = self.quota.guaranteed / MILLI;
        status.claimable = self.quota.claimable / MILLI;
        status.maximum = self.quota.maximum / MILLI;
        status.user_limit = self.quota.user_limit.map(|limit| limit / MILLI);
        status.held = status.held_milligpus.div_ceil(MILLI);
        status.waiting_gpus = self.waiting_milligpus.div_ceil(MILLI);
    }

    pub(super) fn parent(&self) -> Option<QueueId> {
        self.path.iter().rev().nth(1).copied()
    }

    /// Whether the queue holds more than its own guarantee, in allocations that can be preempted.
    pub fn may_lend(&self) -> bool {
        self.status.is_leaf && self.status.preemptible && self.held > self.quota.guaranteed
    }

    /// What counts against the queue's maximum.
    pub fn used(&self) -> usize {
        self.held + self.nominated
    }

    /// The part of [`Self::used`] that nominees are yet to get.
    pub fn nominated(&self) -> usize {
        self.nominated
    }

    /// What the queue holds that has no notice.
    pub fn held_without_notice(&self) -> usize {
        self.held - self.leaving
    }

    /// What counts against a user's limit; 0 where users have none.
    pub fn used_by(&self, user: &User) -> usize {
        self.by_user.get(user).map_or(0, |counts| counts.held + counts.nominated)
    }

    /// The part of [`Self::used_by`] that the user's nominees are yet to get.
    pub fn nominated_for(&self, user: &User) -> usize {
        self.by_user.get(user).map_or(0, |counts| counts.nominated)
    }

    /// The lowest priority among the allocations that hold GPUs.
    pub fn lowest_priority(&self) -> Option<i32> {
        self.priorities.lowest().copied()
    }

    /// Whether the queue stays within a guarantee with a further charge, once its allocations
    /// with notice have left.
    pub fn stays_within(&self, guarantee: usize, more: usize) -> bool {
        self.held_without_notice() + self.nominated + more <= guarantee
    }

    /// The largest charge with which the queue [stays within](Self::stays_within) a guarantee.
    pub(super) fn room_within(&self, guarantee: usize) -> usize {
        guarantee.saturating_sub(self.held_without_notice() + self.nominated)
    }

    /// Whether it matters to the queue's pending allocations whose they are.
    pub fn tells_users_apart(&self) -> bool {
        self.quota.user_limit.is_some() || self.orders_users()
    }

    /// Whether the queue's pending allocations of one priority go by [`Self::rank_of`] their users.
    pub fn orders_users(&self) -> bool {
        self.status.is_leaf && self.accounts.is_some()
    }

    /// A user's place by recent usage. A lower rank is served first, and no usage is rank 0.
    pub fn rank_of(&self, user: &User) -> i32 {
        self.accounts.as_ref().map_or(0, |accounts| accounts.rank_of(user))
    }
}
