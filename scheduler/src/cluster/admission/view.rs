//! What admission reads of the cluster, and the order in which pending allocations are served.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::time::Duration;

use itertools::Itertools;

use super::entry::PendingEntry;
use super::pending::{Class, ClassKey, PendingQueue};
use super::plan::{Plan, Reservation};
use super::quotas::Quotas;
use super::victims::VictimIndex;
use crate::cluster::model::{Allocation, AllocationTable};
use crate::cluster::placement::{Access, Chooser, Inventory, PlacementQuery};

/// The cluster at one instant, as admission reads it.
#[derive(Clone, Copy)]
pub(crate) struct AdmissionView<'a> {
    pub inventory: &'a Inventory,
    pub allocations: &'a AllocationTable,
    pub quotas: &'a Quotas,
    pub pending: &'a PendingQueue,
    pub plan: &'a Plan,
    pub victims: &'a VictimIndex,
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

    /// What a queued allocation can never do without.
    pub fn needs_of(&self, allocation: &Allocation) -> PlacementQuery {
        ClassKey::of(&allocation.spec, false, self.quotas).into_query(self.inventory)
    }

    /// What will do for a queued allocation now.
    pub fn query_of(&self, allocation: &Allocation) -> PlacementQuery {
        let spec = &allocation.spec;
        let holds_out = self.pending.standing(allocation).holds_out;
        let mut query = ClassKey::of(spec, holds_out, self.quotas).into_query(self.inventory);
        query.barred_models =
            self.quotas.barred_models(self.quotas.queue_of(spec), spec.milligpus());
        query
    }

    /// What will do for an entry of a class now. It is the class's own query, unless the entry's
    /// queue has reached its limit on some model.
    pub(super) fn query_for<'c>(
        &self,
        entry: &PendingEntry,
        class: &'c Class,
    ) -> Cow<'c, PlacementQuery> {
        let barred_models = self.quotas.barred_models(entry.queue, entry.milligpus);
        if barred_models == class.query.barred_models {
            return Cow::Borrowed(&class.query);
        }
        Cow::Owned(PlacementQuery { barred_models, ..class.query.clone() })
    }
}

/// The order of service.
impl AdmissionView<'_> {
    /// By the queues' fair shares, then by priority, the users' recent usage, and age.
    pub fn order(&self, one: &PendingEntry, other: &PendingEntry) -> Ordering {
        if one.queue == other.queue {
            return one.key.cmp(&other.key);
        }
        self.quotas.compare(one.queue, other.queue).then(one.key.cmp(&other.key))
    }

    pub fn is_ahead(&self, one: &PendingEntry, other: &PendingEntry) -> bool {
        self.order(one, other).is_lt()
    }

    /// The sequence numbers of the pending allocations, by their positions.
    pub fn in_order(&self) -> impl Iterator<Item = u64> {
        let lines =
            self.pending.lines().map(|(queue, line)| line.keys().map(move |key| (queue, key)));
        let merged = lines.kmerge_by(|(one_queue, one_key), (other_queue, other_key)| {
            self.quotas.compare(*one_queue, *other_queue).then(one_key.cmp(other_key)).is_lt()
        });
        merged.map(|(_, key)| key.sequence())
    }

    /// An entry's position in the pending queue, from 1.
    pub fn position_of(&self, entry: &PendingEntry) -> usize {
        let mut ahead = 0;
        for (queue, line) in self.pending.lines() {
            ahead += match self.quotas.compare(queue, entry.queue) {
                Ordering::Less => line.len(),
                Ordering::Equal => line.count_ahead_of(entry.key),
                Ordering::Greater => 0,
            };
        }
        ahead + 1
    }

    /// Whether an entry may take what is kept for another. Fair shares shift with every grant, so
    /// being ahead is not enough. It takes one of these:
    ///
    /// - a higher priority in the same queue;
    /// - being within a guarantee, while the other is in another queue and would borrow;
    /// - being within a guarantee that the other, in the same queue, is too large for.
    pub fn outranks(&self, entry: &PendingEntry, other: &PendingEntry) -> bool {
        if entry.queue != other.queue {
            return self.is_within_guarantee(entry) && !self.is_within_guarantee(other);
        }
        let is_other_too_large = other.charge > self.quotas.guarantee_of(other.queue);
        entry.priority() > other.priority() || is_other_too_large && self.is_within_guarantee(entry)
    }

    pub fn is_within_guarantee(&self, entry: &PendingEntry) -> bool {
        self.quotas.is_within_guarantee(entry.queue, entry.charge)
    }
}

/// Who may have reserved GPUs.
impl<'a> AdmissionView<'a> {
    /// The allocation that has a reservation, by its sequence number.
    pub fn holder(&self, sequence: u64) -> PendingEntry<'a> {
        self.pending.find(sequence).1
    }

    /// How long a job may run on a reservation's idle GPUs.
    pub fn backfill_window(&self, reservation: &Reservation) -> Duration {
        match reservation.start() {
            Some(start) => start.saturating_sub(self.now),
            None => Duration::from_secs(self.quotas.settings.backfill_seconds().into()),
        }
    }

    /// Whether an entry is short enough for the idle GPUs of an allocation's reservation.
    pub fn backfills(&self, entry: &PendingEntry, holder: u64) -> bool {
        entry.max_run_seconds.is_some()
            && self
                .plan
                .reservation_of(holder)
                .is_some_and(|reservation| entry.ends_within(self.backfill_window(reservation)))
    }

    /// Whether an entry may have the GPUs that are reserved for an allocation. They are for that
    /// allocation, for those that outrank it, and for those that backfill.
    pub fn may_use_reservation(&self, entry: &PendingEntry, holder: u64) -> bool {
        entry.sequence() == holder
            || self.backfills(entry, holder)
            || self.outranks(entry, &self.holder(holder))
    }

    /// A reservation, with its holder, that keeps an entry from nodes that it could use: one
    /// without which it would fit now, or else one of its own queue.
    pub fn reservation_in_the_way(
        &self,
        entry: &PendingEntry,
        query: &PlacementQuery,
    ) -> Option<(u64, &'a Reservation)> {
        let is_barred = |&holder: &u64| !self.may_use_reservation(entry, holder);
        let usable = query.count_on_one_node(None);
        let holder = if let Some(name) = &query.node {
            self.inventory.get(name)?.reserved_for.filter(is_barred)?
        } else if self.inventory.fits(query, Access::INCLUDING_RESERVED) {
            let free = self.inventory.survey(query, &usable, Access::INCLUDING_RESERVED);
            free.reservation_holders().filter(is_barred).min()?
        } else {
            let is_rival = |holder: &u64| {
                self.holder(*holder).queue == entry.queue
                    && self.has_use_for(&usable, &self.plan.reservations[holder])
            };
            self.plan.unpinned_holders.iter().copied().filter(is_rival).find(is_barred)?
        };
        Some((holder, &self.plan.reservations[&holder]))
    }
}
