//! The pending allocations that fit alike. One check tells whether any of them fits.

use std::cell::{OnceCell, Ref, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::entry::{PendingEntry, QueueKey};
use super::fit_memo::FitMemo;
use super::quotas::{QueueId, User};
use crate::cluster::model::{AllocationSpec, Conditions};
use crate::cluster::placement::{Inventory, NodeQuery, PlacementQuery};
use crate::resources::Availability;

/// What the allocations of one class have in common.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) struct ClassKey {
    needs: PlacementQuery,
    holds_out: bool,
    /// Preferences decide what fits only while an allocation holds out. Otherwise this is `None`.
    prefers: Option<Arc<Conditions>>,
}

impl ClassKey {
    pub fn of(spec: &AllocationSpec, holds_out: bool) -> Self {
        let prefers = if holds_out { spec.prefers.clone() } else { None };
        Self { needs: PlacementQuery::of(spec), holds_out, prefers }
    }

    /// What will do for the class in the present cluster.
    pub fn into_query(self, inventory: &Inventory) -> PlacementQuery {
        let mut query = self.needs;
        if self.holds_out {
            inventory.add_hold_out(&mut query, self.prefers.as_deref());
        }
        query
    }
}

/// The pending allocations that fit alike.
#[derive(Debug)]
pub(crate) struct SchedulingClass {
    key: ClassKey,
    /// In order of queue and user.
    groups: Vec<Group>,
    cache: RefCell<Option<FitCache>>,
}

/// What is known of a class for as long as the inventory's version stays the same.
#[derive(Debug)]
struct FitCache {
    version: u64,
    query: PlacementQuery,
    least: NodeQuery,
    can_ever_fit: OnceCell<bool>,
    unreserved: FitMemo,
    including_reserved: FitMemo,
}

/// The allocations of one class that the same limits apply to. A group is never empty.
#[derive(Debug)]
pub(crate) struct Group {
    queue: QueueId,
    user: User,
    /// The GPUs of each allocation.
    gpus: usize,
    /// Each allocation's `max_run_seconds`, in the order of service.
    run_limits: BTreeMap<QueueKey, Option<u32>>,
    /// The first entry of `run_limits`, which every cycle reads.
    first_key: QueueKey,
    first_run_limit: Option<u32>,
    /// The allocations that have a run limit, shortest first.
    by_run_limit: BTreeSet<(u32, QueueKey)>,
}

impl SchedulingClass {
    pub(super) fn new(key: ClassKey) -> Self {
        Self { key, groups: Vec::new(), cache: RefCell::default() }
    }

    pub fn groups(&self) -> &[Group] {
        &self.groups
    }

    pub fn holds_out(&self) -> bool {
        self.key.holds_out
    }

    pub fn contains(&self, entry: &PendingEntry) -> bool {
        let Ok(position) = self.position_of_group(entry) else { return false };
        self.groups[position].run_limits.contains_key(&entry.key)
    }

    pub(super) fn insert(&mut self, entry: &PendingEntry) {
        let position = match self.position_of_group(entry) {
            Ok(position) => position,
            Err(position) => {
                self.groups.insert(position, Group::for_entry(entry));
                position
            }
        };
        self.groups[position].insert(entry);
    }

    /// Removes an entry, and says whether the class had it.
    pub(super) fn remove(&mut self, entry: &PendingEntry) -> bool {
        let Ok(position) = self.position_of_group(entry) else { return false };
        let had_entry = self.groups[position].remove(entry.key);
        if self.groups[position].run_limits.is_empty() {
            self.groups.remove(position);
        }
        had_entry
    }

    fn position_of_group(&self, entry: &PendingEntry) -> Result<usize, usize> {
        let wanted = (entry.queue, entry.user);
        self.groups.binary_search_by(|group| (group.queue, &group.user).cmp(&wanted))
    }

    fn cache(&self, inventory: &Inventory) -> Ref<'_, FitCache> {
        let version = inventory.version();
        if self.cache.borrow().as_ref().is_none_or(|cache| cache.version != version) {
            let query = self.key.clone().into_query(inventory);
            self.cache.replace(Some(FitCache {
                version,
                least: query.least_on_one_node(),
                query,
                can_ever_fit: OnceCell::new(),
                unreserved: FitMemo::default(),
                including_reserved: FitMemo::default(),
            }));
        }
        Ref::map(self.cache.borrow(), |cache| cache.as_ref().expect("the cache has just been set"))
    }

    /// What will do for the class in the present cluster.
    pub fn query(&self, inventory: &Inventory) -> PlacementQuery {
        self.cache(inventory).query.clone()
    }

    /// A quick check that never says no to a class that fits, on reserved GPUs or not.
    pub fn may_fit(&self, inventory: &Inventory) -> bool {
        let cache = self.cache(inventory);
        cache.including_reserved.may_fit(inventory, &cache.least, Availability::IncludingReserved)
    }

    /// Whether the class fits now, with or without the reserved GPUs.
    pub fn fits(&self, inventory: &Inventory, availability: Availability) -> bool {
        let cache = self.cache(inventory);
        let fits = |memo: &FitMemo, availability| {
            memo.fits(inventory, &cache.query, &cache.least, availability)
        };
        if !fits(&cache.including_reserved, Availability::IncludingReserved) {
            return false;
        }
        availability != Availability::Unreserved || fits(&cache.unreserved, availability)
    }

    /// Whether the class would fit on the nodes that take jobs, if those were empty.
    pub fn can_ever_fit(&self, inventory: &Inventory) -> bool {
        let cache = self.cache(inventory);
        *cache.can_ever_fit.get_or_init(|| inventory.fits(&cache.query, Availability::Eventually))
    }
}

impl Group {
    /// A group that an entry is about to be inserted into.
    fn for_entry(entry: &PendingEntry) -> Self {
        Self {
            queue: entry.queue,
            user: entry.user.clone(),
            gpus: entry.gpus,
            run_limits: BTreeMap::new(),
            first_key: entry.key,
            first_run_limit: entry.max_run_seconds,
            by_run_limit: BTreeSet::new(),
        }
    }

    fn insert(&mut self, entry: &PendingEntry) {
        self.run_limits.insert(entry.key, entry.max_run_seconds);
        if let Some(seconds) = entry.max_run_seconds {
            self.by_run_limit.insert((seconds, entry.key));
        }
        if entry.key < self.first_key {
            self.first_key = entry.key;
            self.first_run_limit = entry.max_run_seconds;
        }
    }

    /// Removes an allocation, and says whether the group had it.
    fn remove(&mut self, key: QueueKey) -> bool {
        let Some(run_limit) = self.run_limits.remove(&key) else { return false };
        if let Some(seconds) = run_limit {
            self.by_run_limit.remove(&(seconds, key));
        }
        if let Some((&first_key, &first_run_limit)) = self.run_limits.first_key_value() {
            self.first_key = first_key;
            self.first_run_limit = first_run_limit;
        }
        true
    }

    fn entry(&self, key: QueueKey, max_run_seconds: Option<u32>) -> PendingEntry<'_> {
        PendingEntry { queue: self.queue, user: &self.user, gpus: self.gpus, key, max_run_seconds }
    }

    /// The first in the order of service.
    pub fn first(&self) -> PendingEntry<'_> {
        self.entry(self.first_key, self.first_run_limit)
    }

    /// The first in the order of service whose run limit is at most `window`.
    pub fn first_ending_within(&self, window: Duration) -> Option<PendingEntry<'_>> {
        let entries =
            self.by_run_limit.iter().map(|&(seconds, key)| self.entry(key, Some(seconds)));
        entries.take_while(|entry| entry.ends_within(window)).min_by_key(|entry| entry.key)
    }
}
