//! What admission reads of the cluster, and the order in which pending allocations are served.

use std::cmp::Ordering;
use std::time::Duration;

use super::class::{ClassKey, SchedulingClass};
use super::entry::PendingEntry;
use super::pending::PendingQueue;
use super::plan::Plan;
use super::quotas::Quotas;
use crate::cluster::model::{Allocation, AllocationTable};
use crate::cluster::placement::{Chooser, Inventory, PlacementQuery};
use crate::resources::Availability;

/// The cluster at one instant, as admission reads it.
#[derive(Clone, Copy)]
pub(crate) struct AdmissionView<'a> {
    pub inventory: &'a Inventory,
    pub allocations: &'a AllocationTable,
    pub quotas: &'a Quotas,
    pub pending: &'a PendingQueue,
    pub plan: &'a Plan,
    /// In a simulation: the rule of placement that stands in for ours.
    pub chooser: Option<&'a dyn Chooser>,
    pub now: Duration,
}

impl<'a> AdmissionView<'a> {
    pub fn entry_of<'b>(&self, allocation: &'b Allocation) -> PendingEntry<'b> {
        PendingEntry::of(allocation, self.quotas)
    }

    pub fn allocation_of(&self, entry: &PendingEntry) -> &'a Allocation {
        self.allocations.live(entry.sequence())
    }

    /// What will do for a pending allocation now.
    pub fn query_of(&self, allocation: &Allocation) -> PlacementQuery {
        let holds_out = self.pending.holds_out(allocation, self.quotas);
        ClassKey::of(&allocation.spec, holds_out).into_query(self.inventory)
    }

    /// The order of service: by the queues' fair shares, then by priority, then by age.
    pub fn order(&self, one: &PendingEntry, other: &PendingEntry) -> Ordering {
        if one.queue == other.queue {
            return one.key.cmp(&other.key);
        }
        self.quotas.compare(one.queue, other.queue).then(one.key.cmp(&other.key))
    }

    pub fn is_ahead(&self, one: &PendingEntry, other: &PendingEntry) -> bool {
        self.order(one, other).is_lt()
    }

    /// An entry's position in the pending queue, from 1.
    pub fn position_of(&self, entry: &PendingEntry) -> usize {
        let mut ahead = 0;
        for (queue, keys) in self.pending.queues() {
            ahead += match self.quotas.compare(queue, entry.queue) {
                Ordering::Less => keys.len(),
                Ordering::Equal => keys.range(..entry.key).count(),
                Ordering::Greater => 0,
            };
        }
        ahead + 1
    }

    /// Whether an entry may take what is kept for another. Fair shares shift with every grant, so
    /// being ahead is not enough: it takes a higher priority in the same queue, or being within a
    /// guarantee while the other would borrow.
    pub fn outranks(&self, entry: &PendingEntry, other: &PendingEntry) -> bool {
        if entry.queue == other.queue {
            return entry.priority() > other.priority();
        }
        self.is_within_guarantee(entry) && !self.is_within_guarantee(other)
    }

    pub fn is_within_guarantee(&self, entry: &PendingEntry) -> bool {
        self.quotas.is_within_guarantee(entry.queue, entry.gpus)
    }

    /// The first active allocation that `is_wanted` and can ever fit, with its class.
    pub fn first_pending(
        &self,
        is_wanted: impl Fn(&PendingEntry) -> bool,
    ) -> Option<(PendingEntry<'a>, &'a SchedulingClass)> {
        let mut first: Option<(PendingEntry, &SchedulingClass)> = None;
        for class in self.pending.classes() {
            for group in class.groups() {
                let entry = group.first();
                if first.is_none_or(|(first, _)| self.is_ahead(&entry, &first))
                    && is_wanted(&entry)
                    && class.can_ever_fit(self.inventory)
                {
                    first = Some((entry, class));
                }
            }
        }
        first
    }

    /// The entry that has the reservation.
    pub fn reserved_for(&self) -> Option<PendingEntry<'a>> {
        Some(self.entry_of(self.allocations.live(self.plan.reserved_for()?)))
    }

    /// How long a job may run on reserved GPUs without delaying the reservation's start.
    pub fn backfill_window(&self) -> Option<Duration> {
        self.plan.reservation.as_ref()?.start()?.checked_sub(self.now)
    }

    /// Whether an entry would have ended before the reservation starts.
    pub fn backfills(&self, entry: &PendingEntry) -> bool {
        // The first test spares most entries the pass over the reserved nodes.
        entry.max_run_seconds.is_some()
            && self.backfill_window().is_some_and(|window| entry.ends_within(window))
    }

    /// Which GPUs an entry may have. Reserved GPUs are for the entry that they are `reserved_for`,
    /// for those that outrank that entry, and for those that backfill.
    pub fn availability_for(
        &self,
        entry: &PendingEntry,
        reserved_for: Option<&PendingEntry>,
        backfills: bool,
    ) -> Availability {
        let Some(reserved_for) = reserved_for else { return Availability::IncludingReserved };
        if backfills || entry.key == reserved_for.key || self.outranks(entry, reserved_for) {
            Availability::IncludingReserved
        } else {
            Availability::Unreserved
        }
    }
}
