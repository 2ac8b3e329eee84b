//! The pending queue: all allocations that wait for GPUs.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::{FxHashMap, FxHashSet};

use super::class::{ClassKey, SchedulingClass};
use super::entry::{PendingEntry, QueueKey};
use super::quotas::{QueueId, Quotas};
use crate::cluster::model::Allocation;
use crate::cluster::multiset::Multiset;

/// All allocations that wait for GPUs.
///
/// An allocation is *active* unless it has a nomination. The scheduling cycle goes through the
/// classes of the active ones, so it costs as many checks as there are kinds of request, however
/// many allocations wait.
#[derive(Debug, Default)]
pub(crate) struct PendingQueue {
    /// Every pending allocation, by queue.
    keys_by_queue: BTreeMap<QueueId, BTreeSet<QueueKey>>,
    len: usize,
    /// The sequence numbers of the allocations that still hold out for an ideal set.
    holding_out: FxHashSet<u64>,
    /// The active allocations.
    classes: FxHashMap<ClassKey, SchedulingClass>,
    /// The number of GPUs of each active allocation.
    sizes: Multiset<usize>,
    /// A cache for `limits`, by limited queue.
    pub(super) first_under_limit: RefCell<FxHashMap<QueueId, CachedFirst>>,
}

/// The first pending allocation under a queue's limit, valid while both versions stay the same.
#[derive(Debug)]
pub(super) struct CachedFirst {
    pub queue_version: u64,
    pub inventory_version: u64,
    pub first: Option<PendingEntry<'static>>,
}

impl PendingQueue {
    pub fn len(&self) -> usize {
        self.len
    }

    /// The classes of the active allocations, in no order.
    pub fn classes(&self) -> impl Iterator<Item = &SchedulingClass> {
        self.classes.values()
    }

    /// The most GPUs that an active allocation asks for.
    pub fn largest_request(&self) -> usize {
        self.sizes.highest().copied().unwrap_or(0)
    }

    /// The queues in which any allocation is pending, in order of id, with their allocations.
    pub fn queues(&self) -> impl Iterator<Item = (QueueId, &BTreeSet<QueueKey>)> {
        self.keys_by_queue.iter().map(|(&queue, keys)| (queue, keys))
    }

    /// Whether an allocation holds out, or would if it joined now.
    pub fn holds_out(&self, allocation: &Allocation, quotas: &Quotas) -> bool {
        if allocation.hold_out_end().is_none() {
            return false;
        }
        let entry = PendingEntry::of(allocation, quotas);
        let keys = self.keys_by_queue.get(&entry.queue);
        let has_joined = keys.is_some_and(|keys| keys.contains(&entry.key));
        !has_joined || self.holding_out.contains(&allocation.sequence)
    }

    pub fn insert(&mut self, allocation: &Allocation, quotas: &Quotas, holds_out: bool) {
        let entry = PendingEntry::of(allocation, quotas);
        self.keys_by_queue.entry(entry.queue).or_default().insert(entry.key);
        self.len += 1;
        if holds_out {
            self.holding_out.insert(allocation.sequence);
        }
        self.activate(allocation, &entry);
    }

    pub fn remove(&mut self, allocation: &Allocation, quotas: &Quotas) {
        let entry = PendingEntry::of(allocation, quotas);
        self.deactivate(allocation, &entry);
        self.holding_out.remove(&allocation.sequence);
        self.len -= 1;
        if let Some(keys) = self.keys_by_queue.get_mut(&entry.queue) {
            keys.remove(&entry.key);
            if keys.is_empty() {
                self.keys_by_queue.remove(&entry.queue);
            }
        }
    }

    /// Lets an allocation take the best there is from now on.
    pub(super) fn stop_holding_out(&mut self, allocation: &Allocation, quotas: &Quotas) {
        self.remove(allocation, quotas);
        self.insert(allocation, quotas, false);
        // The allocation may now fit where it never could, and neither version tells.
        self.first_under_limit.get_mut().clear();
    }

    /// Makes a pending allocation active.
    pub(super) fn activate(&mut self, allocation: &Allocation, entry: &PendingEntry) {
        let key = self.class_key(allocation);
        let class =
            self.classes.entry(key).or_insert_with_key(|key| SchedulingClass::new(key.clone()));
        class.insert(entry);
        self.sizes.insert(entry.gpus);
    }

    /// Takes a pending allocation out of its class, if it is active. It keeps its position.
    pub(super) fn deactivate(&mut self, allocation: &Allocation, entry: &PendingEntry) {
        let key = self.class_key(allocation);
        let Some(class) = self.classes.get_mut(&key) else { return };
        if class.remove(entry) {
            self.sizes.remove(entry.gpus);
        }
        if class.groups().is_empty() {
            self.classes.remove(&key);
            // Going through a hash map takes time in proportion to its capacity.
            self.classes.shrink_to(4 * self.classes.len() + 16);
        }
    }

    fn class_key(&self, allocation: &Allocation) -> ClassKey {
        ClassKey::of(&allocation.spec, self.holding_out.contains(&allocation.sequence))
    }
}
