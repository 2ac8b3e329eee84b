//! Keeps the recent usage of the queues up to date.
//!
//! A grant or a release changes the accounts on one path at once. The passing of time changes them
//! in *updates*: at a tick, a queue's usage becomes a new [`RecentUsage`], which is stored. Ticks
//! are asked for only while somebody waits, or a release is in no such record yet.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use smallvec::{SmallVec, smallvec};

use super::accounts::{Accounts, HeldChange};
use super::counts::Direction;
use super::{QueueId, Quotas, User};
use crate::cluster::model::{Allocation, RecentUsage, State, millis};

/// Between two updates, usage decays by about 1 %.
const UPDATES_PER_HALF_LIFE: u64 = 60;
const MIN_UPDATE_PERIOD_MS: u64 = 250;
const MAX_UPDATE_PERIOD_MS: u64 = 60_000;
/// A tick takes no further queue once it has updated this many accounts, so that it stays short.
const ACCOUNTS_PER_TICK: usize = 2000;

/// A queue's name with its new record; `None` if its usage no longer counts.
pub(crate) type UsageRecord = (Arc<str>, Option<Arc<RecentUsage>>);

#[derive(Debug, Default)]
pub(super) struct UsageUpdates {
    /// The queues whose accounts are not empty, by the time of their next update.
    due_ms: BTreeSet<(u64, QueueId)>,
    /// The queues with a release since their last update. Released allocations are forgotten in
    /// time, so their usage must get into a record.
    with_releases: BTreeSet<QueueId>,
    reranked: BTreeSet<(QueueId, User)>,
}

/// When some accounts are next updated. Queues with the same half-life share their ticks.
fn next_update_ms(accounts: &Accounts) -> u64 {
    let period = accounts.half_life_ms() / UPDATES_PER_HALF_LIFE;
    let period = period.clamp(MIN_UPDATE_PERIOD_MS, MAX_UPDATE_PERIOD_MS);
    (accounts.as_of_ms() / period + 1).saturating_mul(period)
}

/// Reading usage, and deciding on updates.
impl Quotas {
    /// The usage of a queue and its users at a time; `None` if the queue's usage does not count.
    pub fn recent_usage(&self, queue: &str, now: Duration) -> Option<RecentUsage> {
        Some(self.accounts_of(queue)?.record_at(millis(now)))
    }

    /// The usage of a queue as a whole; `None` if it does not count.
    pub fn recent_gpu_time(&self, queue: &str, now: Duration) -> Option<Duration> {
        Some(Duration::from_millis(self.accounts_of(queue)?.gpu_ms_at(millis(now))))
    }

    fn accounts_of(&self, queue: &str) -> Option<&Accounts> {
        self[*self.by_name.get(queue)?].accounts.as_ref()
    }

    /// When a tick is next needed for an update.
    pub fn next_usage_update(&self) -> Option<Duration> {
        let updates = &self.usage_updates;
        let &(due_ms, _) = updates.due_ms.first()?;
        let is_needed = self.waiting > 0 || !updates.with_releases.is_empty();
        is_needed.then(|| Duration::from_millis(due_ms))
    }

    /// The records of the updates that are due. If they are many, some stay due for the next tick.
    pub fn due_usage_records(&self, now: Duration) -> Vec<UsageRecord> {
        if self.next_usage_update().is_none() {
            return Vec::new();
        }
        let mut records = Vec::new();
        let mut updated_accounts = 0;
        for &(_, id) in self.usage_updates.due_ms.range(..=(millis(now), QueueId::MAX)) {
            let Some(accounts) = &self[id].accounts else { continue };
            let record = accounts.record_at(millis(now));
            updated_accounts += 1 + record.users.len();
            records.push((Arc::clone(&self[id].status.name), Some(Arc::new(record))));
            if updated_accounts >= ACCOUNTS_PER_TICK {
                break;
            }
        }
        records
    }

    /// The records that carry usage over to `new` queues, by name. A queue that starts to count its
    /// usage starts from none.
    pub fn usage_records_for(&self, new: &Self, now: Duration) -> Vec<UsageRecord> {
        let mut records = Vec::new();
        for queue in new.iter().filter(|queue| queue.accounts.is_some()) {
            let name = &queue.status.name;
            let empty = RecentUsage { as_of_ms: millis(now), ..RecentUsage::default() };
            let mut record = self.recent_usage(name, now).unwrap_or(empty);
            if !queue.status.is_leaf {
                record.users.clear();
            }
            records.push((Arc::clone(name), Some(Arc::new(record))));
        }
        for queue in self.iter().filter(|queue| queue.accounts.is_some()) {
            let name = &queue.status.name;
            if new.accounts_of(name).is_none() {
                records.push((Arc::clone(name), None));
            }
        }
        records
    }
}

/// Changing usage.
impl Quotas {
    /// The users whose [rank](super::Queue::rank_of) has changed since the last call.
    pub fn take_reranked_users(&mut self) -> Vec<(QueueId, User)> {
        std::mem::take(&mut self.usage_updates.reranked).into_iter().collect()
    }

    /// Replaces the usage of a queue and its users.
    pub fn set_recent_usage(&mut self, queue: &str, record: &RecentUsage) {
        let Some(&id) = self.by_name.get(queue) else { return };
        let Some(accounts) = &mut self.queues[id].accounts else { return };
        let updates = &mut self.usage_updates;
        updates.due_ms.remove(&(next_update_ms(accounts), id));
        updates.with_releases.remove(&id);
        for user in accounts.restore(record) {
            updates.reranked.insert((id, user));
        }
        if !accounts.is_empty() {
            updates.due_ms.insert((next_update_ms(accounts), id));
        }
        self.refresh(id);
    }

    /// Counts the time for which an allocation has held its GPUs, in the queues on its path.
    pub(super) fn count_usage(&mut self, allocation: &Allocation, direction: Direction) {
        if !self.counts_usage {
            return;
        }
        // The queue of a released allocation may be gone.
        let Some(leaf) = self.find(&allocation.spec) else { return };
        let changes = held_changes(allocation, direction);
        let Some(last) = changes.last() else { return };
        let is_release = allocation.state == State::Released;

        for depth in 0..self[leaf].path.len() {
            let id = self[leaf].path[depth];
            let Some(accounts) = &mut self.queues[id].accounts else { continue };
            if is_release && last.time_ms <= accounts.as_of_ms() {
                continue;
            }
            let updates = &mut self.usage_updates;
            accounts.count_for_queue(&changes);
            if id == leaf && accounts.count_for_user(&allocation.spec.user, &changes) {
                updates.reranked.insert((id, allocation.spec.user.clone()));
            }
            updates.due_ms.insert((next_update_ms(accounts), id));
            if is_release {
                updates.with_releases.insert(id);
            }
            self.refresh(id);
        }
    }
}

/// What adding or removing an allocation's record says about the GPUs that were held, and when.
fn held_changes(allocation: &Allocation, direction: Direction) -> SmallVec<[HeldChange; 2]> {
    let milligpus = allocation.spec.charge() as i64;
    // The earliest stored allocations have no times, and count from their queue's record on.
    let granted_ms = allocation.granted_ms.unwrap_or(0);
    let grant = HeldChange { time_ms: granted_ms, milligpus };
    match (allocation.state, direction) {
        // What a forgotten allocation has used stays used.
        (State::Queued, _) | (State::Released, Direction::Remove) => SmallVec::new(),
        (State::Released, Direction::Add) => match allocation.released_ms {
            Some(released_ms) if allocation.granted_ms.is_some() => {
                smallvec![
                    grant,
                    HeldChange { time_ms: released_ms.max(granted_ms), milligpus: -milligpus }
                ]
            }
            _ => SmallVec::new(),
        },
        (_, Direction::Add) => smallvec![grant],
        (_, Direction::Remove) => smallvec![HeldChange { milligpus: -milligpus, ..grant }],
    }
}
