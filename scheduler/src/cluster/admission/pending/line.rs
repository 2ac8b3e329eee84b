//! The pending allocations of one queue.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::worklist::{Heads, Worklist};
use crate::cluster::admission::entry::{PendingEntry, QueueKey};
use crate::cluster::admission::quotas::{QueueId, Quotas, User};
use crate::cluster::multiset::Multiset;

#[derive(Debug)]
pub(in crate::cluster::admission) struct Line {
    /// Every pending allocation. This set finds a key's position without counting up to it.
    keys: indexset::BTreeSet<QueueKey>,
    /// The charge of each allocation.
    sizes: Multiset<usize>,
    /// The listed cohorts, but for those of nominees.
    pub heads: Heads,
    /// The same cohorts as `heads`.
    pub worklist: Worklist,
    pub nominees: Worklist,
    /// The first allocation of each group, parked or not. It is kept where users are told apart.
    pub(super) groups_by_user: FxHashMap<User, Heads>,
    pub(super) tells_users_apart: bool,
    /// What the cohorts were checked against.
    pub(super) seen: QuotaSummary,
    /// The version of the quotas that `seen` was last compared with.
    pub(super) seen_version: u64,
}

/// All of a queue's quota that decides which GPUs its cohorts may have, and which are parked.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct QuotaSummary {
    /// The further charge that the queue has a claim to.
    pub headroom: usize,
    pub guarantee: usize,
    /// What is left under each limit on a model.
    pub model_rooms: SmallVec<[usize; 2]>,
    pub per_user: Option<UserQuota>,
}

/// A queue's limit on each user, with its other amounts as far as they lie below that limit.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct UserQuota {
    pub limit: usize,
    pub largest_request: usize,
    pub guarantee: usize,
}

impl QuotaSummary {
    pub fn of(queue: QueueId, quotas: &Quotas) -> Self {
        Self {
            headroom: quotas.headroom(queue),
            guarantee: quotas.guarantee_of(queue),
            model_rooms: quotas.model_rooms(queue).collect(),
            per_user: UserQuota::of(queue, quotas),
        }
    }
}

impl UserQuota {
    pub fn of(queue: QueueId, quotas: &Quotas) -> Option<Self> {
        let quota = quotas[queue].quota;
        let limit = quota.user_limit?;
        let largest_request = limit.min(quota.maximum);
        Some(Self { limit, largest_request, guarantee: limit.min(quotas.guarantee_of(queue)) })
    }
}

impl Line {
    pub(super) fn new(queue: QueueId, quotas: &Quotas) -> Self {
        Self {
            keys: indexset::BTreeSet::new(),
            sizes: Multiset::default(),
            heads: Heads::new(),
            worklist: Worklist::default(),
            nominees: Worklist::default(),
            groups_by_user: FxHashMap::default(),
            tells_users_apart: quotas[queue].tells_users_apart(),
            seen: QuotaSummary::of(queue, quotas),
            seen_version: quotas.version_around(queue),
        }
    }

    pub fn len(&self) -> usize {
        self.keys.len()
    }

    pub fn is_empty(&self) -> bool {
        self.keys.is_empty()
    }

    /// The keys of all allocations, in order.
    pub fn keys(&self) -> impl Iterator<Item = QueueKey> {
        self.keys.iter().copied()
    }

    /// How many allocations are ahead of a key.
    pub fn count_ahead_of(&self, key: QueueKey) -> usize {
        self.keys.rank(&key)
    }

    /// The first allocation behind a key, or the very first.
    pub fn first_behind(&self, key: Option<QueueKey>) -> Option<QueueKey> {
        let up_to = |key| self.keys.rank(&key) + usize::from(self.keys.contains(&key));
        self.keys.get_index(key.map_or(0, up_to)).copied()
    }

    /// The largest charge of an allocation.
    pub fn largest_request(&self) -> usize {
        self.sizes.highest().copied().unwrap_or(0)
    }

    pub(super) fn add(&mut self, entry: &PendingEntry) {
        self.keys.insert(entry.key);
        self.sizes.insert(entry.charge);
    }

    pub(super) fn remove(&mut self, entry: &PendingEntry) {
        self.keys.remove(&entry.key);
        self.sizes.remove(entry.charge);
    }

    pub(super) fn worklist_mut(&mut self, of_nominees: bool) -> &mut Worklist {
        if of_nominees { &mut self.nominees } else { &mut self.worklist }
    }
}
