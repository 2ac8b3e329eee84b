//! The pending queue: all allocations that wait for GPUs, kept so that a change to the cluster
//! touches only those that it can help.
//!
//! | A | Is the pending allocations that | So that |
//! |---|---|---|
//! | *line* | Are in one queue | Its order holds while the queues' fair shares shift |
//! | *pool* | Compete for the same nodes | They share one reservation |
//! | *target* | Ask for the same model and labels | A node that has others wakes none of them |
//! | *class* | Fit alike | One search tells whether they can ever fit |
//! | *cohort* | Are of one class, queue and run limit | Only its first, its *head*, need be tried |
//! | *group* | Are of one cohort and user | A user's limit holds them all back at once |
//!
//! A cohort's head is *listed* in its line unless it can never fit, or its user's limit holds it
//! back. The line's `worklist` then says whether the scheduling cycle must look at it.
//!
//! | File | Its job |
//! |---|---|
//! | `class`, `cohort`, `line`, `pool`, `target`, `worklist` | The state |
//! | `listing` | Which allocation is the head of its cohort |
//! | `wake` | Which cohorts a change to the cluster concerns |

mod class;
mod cohort;
mod line;
mod listing;
mod pool;
mod target;
mod wake;
mod worklist;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;

use super::entry::{PendingEntry, QueueKey};
use super::quotas::{QueueId, Quotas, User};
use crate::cluster::model::{Allocation, NodeId};
use crate::cluster::placement::Inventory;
pub(super) use class::{Class, ClassKey};
use class::{ClassId, Classes};
pub(super) use cohort::{Cohort, CohortId};
use cohort::{CohortKey, Cohorts};

pub(super) use line::Line;
pub(super) use listing::keeps_room_from;
pub(super) use pool::{PoolId, Pools};
use target::{Target, TargetId};
pub(super) use wake::LostClaims;
pub(super) use worklist::{OpenedRoom, Worklist};

/// All allocations that wait for GPUs.
#[derive(Debug, Default)]
pub(crate) struct PendingQueue {
    /// By sequence number.
    slots: FxHashMap<u64, Slot>,
    /// The queues in which any allocation is pending.
    lines: BTreeMap<QueueId, Line>,
    classes: Classes,
    cohorts: Cohorts,
    pub(super) pools: Pools,
    /// The users whose groups must be compared with their limit again.
    users_to_review: BTreeSet<(QueueId, User)>,
    /// The nodes on which GPUs have become available since the cycle last found nothing to grant.
    opened: BTreeSet<NodeId>,
    /// Whether anything but the quotas has changed since the cycle last found nothing to do.
    pub(super) has_news: bool,
    /// Rises whenever a cohort gets another head.
    heads_version: u64,
    /// A cache for `limits`, by limited queue.
    firsts_under_limits: RefCell<FxHashMap<QueueId, FirstUnderLimit>>,
}

/// The cohort that room is kept for under a queue's limit, while two versions stay the same.
#[derive(Debug, Clone, Copy)]
struct FirstUnderLimit {
    quotas_version: u64,
    heads_version: u64,
    cohort: Option<CohortId>,
}

/// Where one allocation is in the pending queue.
#[derive(Debug)]
struct Slot {
    key: QueueKey,
    cohort: CohortId,
    user: User,
}

/// What the pending queue knows of an allocation beyond its record.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Standing {
    /// Whether the allocation still waits for an ideal set.
    pub holds_out: bool,
    pub is_nominee: bool,
}

/// Reading the pending queue.
impl PendingQueue {
    pub fn len(&self) -> usize {
        self.slots.len()
    }

    pub fn contains(&self, sequence: u64) -> bool {
        self.slots.contains_key(&sequence)
    }

    /// The queues in which any allocation is pending, in order of id.
    pub(super) fn lines(&self) -> impl ExactSizeIterator<Item = (QueueId, &Line)> {
        self.lines.iter().map(|(&queue, line)| (queue, line))
    }

    /// The lines from that of a queue on. The queues in a parent directly follow it.
    pub(super) fn lines_from(&self, first: QueueId) -> impl Iterator<Item = (QueueId, &Line)> {
        self.lines.range(first..).map(|(&queue, line)| (queue, line))
    }

    pub(super) fn cohort(&self, id: CohortId) -> &Cohort {
        &self.cohorts[id]
    }

    pub(super) fn class_of(&self, cohort: &Cohort) -> &Class {
        &self.classes[cohort.key.class]
    }

    pub(super) fn target(&self, id: TargetId) -> &Target {
        &self.classes.targets[id]
    }

    /// The cohort of a pending allocation, and the allocation as an entry.
    pub(super) fn find(&self, sequence: u64) -> (CohortId, PendingEntry<'_>) {
        let slot = &self.slots[&sequence];
        (slot.cohort, self.cohorts[slot.cohort].entry(slot.key, &slot.user))
    }

    /// The head that room is kept for under a queue's limit: from the cache, or else from `find`.
    pub(super) fn first_under_limit(
        &self,
        queue: QueueId,
        quotas: &Quotas,
        find: impl FnOnce() -> Option<CohortId>,
    ) -> Option<PendingEntry<'_>> {
        let quotas_version = quotas.version_around(queue);
        let heads_version = self.heads_version;
        let mut cache = self.firsts_under_limits.borrow_mut();
        let cached = cache.get(&queue).filter(|cached| {
            cached.quotas_version == quotas_version && cached.heads_version == heads_version
        });
        let cohort = match cached {
            Some(cached) => cached.cohort,
            None => {
                let cohort = find();
                cache.insert(queue, FirstUnderLimit { quotas_version, heads_version, cohort });
                cohort
            }
        };
        cohort.map(|id| self.cohorts[id].head())
    }

    /// Whether the cycle could find anything to do that it did not the last time.
    pub(super) fn is_worth_a_look(&self, quotas: &Quotas) -> bool {
        self.has_news
            || self.lines().any(|(queue, line)| line.seen_version != quotas.version_around(queue))
    }

    pub(super) fn opened(&self) -> &BTreeSet<NodeId> {
        &self.opened
    }

    /// The standing of a queued allocation, or what it would be if the allocation joined now.
    pub fn standing(&self, allocation: &Allocation) -> Standing {
        let Some(slot) = self.slots.get(&allocation.sequence) else {
            return Standing { holds_out: allocation.hold_out_end().is_some(), is_nominee: false };
        };
        let cohort = &self.cohorts[slot.cohort];
        let holds_out = self.class_of(cohort).holds_out();
        Standing { holds_out, is_nominee: cohort.key.is_nominated }
    }
}

/// Joining and leaving.
impl PendingQueue {
    pub fn insert(
        &mut self,
        allocation: &Allocation,
        standing: Standing,
        quotas: &Quotas,
        inventory: &Inventory,
    ) {
        self.has_news = true;
        let entry = PendingEntry::of(allocation, quotas);
        let class_key = ClassKey::of(&allocation.spec, standing.holds_out, quotas);
        let class = self.classes.find_or_add(class_key, inventory, &mut self.pools);
        let key = CohortKey {
            class,
            queue: entry.queue,
            charge: entry.charge,
            max_run_seconds: entry.max_run_seconds,
            is_nominated: standing.is_nominee,
        };
        let cohort = self.cohorts.find_or_add(key, &mut self.classes[class]);

        self.slots
            .insert(entry.sequence(), Slot { key: entry.key, cohort, user: entry.user.clone() });
        self.lines.entry(entry.queue).or_insert_with(|| Line::new(entry.queue, quotas)).add(&entry);
        self.edit_group(cohort, entry.user, |keys| keys.insert(entry.key));
    }

    pub fn remove(&mut self, sequence: u64) {
        let Some(Slot { key, cohort, user }) = self.slots.remove(&sequence) else { return };
        self.has_news = true;
        self.edit_group(cohort, &user, |keys| keys.remove(&key));

        let entry = self.cohorts[cohort].entry(key, &user);
        let line = self.lines.get_mut(&entry.queue).expect("a pending allocation is in a line");
        line.remove(&entry);
        if line.is_empty() {
            self.lines.remove(&entry.queue);
        }
        if self.cohorts[cohort].is_empty() {
            let class = self.cohorts.remove(cohort).key.class;
            self.leave_class(class, cohort);
        }
    }

    /// Files a pending allocation anew, after a change to its record or its standing.
    pub fn refile(
        &mut self,
        allocation: &Allocation,
        change: impl FnOnce(&mut Standing),
        quotas: &Quotas,
        inventory: &Inventory,
    ) {
        let mut standing = self.standing(allocation);
        change(&mut standing);
        // The class is kept meanwhile, since making it again would take a search.
        let class = self.cohorts[self.slots[&allocation.sequence].cohort].key.class;
        self.classes[class].cohorts.insert(CohortId::PLACEHOLDER);
        self.remove(allocation.sequence);
        self.insert(allocation, standing, quotas, inventory);
        self.leave_class(class, CohortId::PLACEHOLDER);
    }

    fn leave_class(&mut self, class: ClassId, cohort: CohortId) {
        self.classes[class].cohorts.remove(&cohort);
        if self.classes[class].cohorts.is_empty() {
            self.classes.remove(class, &mut self.pools);
        }
    }

    /// The sequence numbers of a user's pending allocations in a queue.
    pub(super) fn allocations_of(&self, queue: QueueId, user: &User) -> Vec<u64> {
        let groups = self.groups_of(queue, user);
        let keys = groups.flat_map(|(_, cohort)| &self.cohorts[cohort].groups[user].keys);
        keys.map(|key| key.sequence()).collect()
    }

    /// The first allocation and the cohort of each of a user's groups, in the order of service.
    fn groups_of(&self, queue: QueueId, user: &User) -> impl Iterator<Item = (QueueKey, CohortId)> {
        let groups = self.lines.get(&queue).and_then(|line| line.groups_by_user.get(user));
        groups.into_iter().flatten().map(|(&key, &cohort)| (key, cohort))
    }
}
