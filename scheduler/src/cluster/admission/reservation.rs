//! Who gets a reservation, and on which nodes. A reservation keeps small jobs from starving a large
//! one.
//!
//! The first allocation of each pool can have one. Its *rivals* are the holders whose reserved
//! nodes it could use itself. It reserves only nodes that no rival could use, so allocations that
//! compete for the same nodes hold one reservation between them, and never half a gang's each.
//! A request for MIG instances and one for anything else are never rivals.

use std::borrow::Cow;
use std::cell::RefCell;
use std::collections::BTreeSet;

use super::entry::PendingEntry;
use super::limits::Limits;
use super::pending::{Class, Cohort, PoolId};
use super::plan::{PlanChange, Reservation};
use super::view::AdmissionView;
use crate::cluster::model::Node;
use crate::cluster::placement::{Access, NodeQuery};

/// How many reservations there can be at a time, beside those of pinned allocations.
const MAX_UNPINNED_RESERVATIONS: usize = 64;
/// With more pinned pools under review, as after new queues, they wait until the grants are done.
/// Going through them before each grant would take quadratic time.
const MAX_PINNED_BEFORE_GRANT: usize = 256;
/// How many nodes of a reservation tell whether its holder is a rival. Its nodes are much alike.
const SAMPLED_NODES: usize = 8;

/// The pools whose reviews have ended without a new reservation, each with its blockers.
pub(super) type Reviews = Vec<(PoolId, Vec<u64>)>;

/// The first allocation of a pool that may have a reservation.
struct Contender<'a> {
    entry: PendingEntry<'a>,
    class: &'a Class,
}

impl<'a> AdmissionView<'a> {
    /// Makes or drops one reservation. `next` is the allocation that is about to be granted, so
    /// only one ahead of it needs a reservation now.
    pub(super) fn update_reservations(
        &self,
        limits: &Limits<'a>,
        next: Option<&PendingEntry>,
        reviews: &mut Reviews,
    ) -> Option<PlanChange> {
        let pools = &self.pending.pools;
        let is_due =
            |contender: &Contender| next.is_none_or(|next| self.is_ahead(&contender.entry, next));

        // 1. A holder that could not be granted its nodes gives them up.
        let mut holders = self.plan.unpinned_holders.iter().copied();
        if let Some(holder) = holders.find(|&holder| !self.may_keep_reservation(limits, holder)) {
            return Some(PlanChange::DropReservation(holder));
        }

        // 2. The unpinned pools, in the order of their first allocations.
        let mut contenders = Vec::new();
        for &pool in &pools.unpinned_under_review {
            match self.contender_of(limits, pool) {
                Some(contender) if is_due(&contender) => contenders.push(contender),
                None if pools[pool].heads.is_empty() => reviews.push((pool, Vec::new())),
                // The review goes on once the pool's turn has come, or a limit lets it.
                _ => {}
            }
        }
        contenders.sort_by(|one, other| self.order(&one.entry, &other.entry));
        for contender in contenders {
            match self.reserve_unpinned(&contender) {
                Ok(change) => return Some(change),
                Err(blockers) => reviews.push((contender.class.pool, blockers)),
            }
        }

        // 3. The pinned pools. They cannot take each other's nodes, so their order does not matter.
        if next.is_some() && pools.pinned_under_review.len() > MAX_PINNED_BEFORE_GRANT {
            return None;
        }
        for &pool in &pools.pinned_under_review {
            if let Some(holder) = self.holder_on_node_of(pool)
                && !self.may_keep_reservation(limits, holder)
            {
                return Some(PlanChange::DropReservation(holder));
            }
            let contender = self.contender_of(limits, pool);
            if !contender.as_ref().is_none_or(is_due) {
                continue;
            }
            if let Some(change) = contender.and_then(|contender| self.reserve_pinned(&contender)) {
                return Some(change);
            }
            reviews.push((pool, Vec::new()));
        }
        None
    }

    fn may_keep_reservation(&self, limits: &Limits<'a>, holder: u64) -> bool {
        let (cohort, entry) = self.pending.find(holder);
        if !self.pending.class_of(self.pending.cohort(cohort)).can_ever_fit {
            return false;
        }
        let barred_models = self.quotas.barred_models(entry.queue, entry.milligpus);
        if !barred_models.is_empty() {
            let reservation = &self.plan.reservations[&holder];
            let query = NodeQuery { barred_models, ..reservation.node_query.clone() };
            if !self.sampled_nodes(reservation).all(|node| query.could_use(node)) {
                return false;
            }
        }
        limits.allow_reservation(&entry)
    }

    fn holder_on_node_of(&self, pinned: PoolId) -> Option<u64> {
        self.inventory.get(self.pending.pools[pinned].node()?)?.reserved_for
    }

    fn contender_of(&self, limits: &Limits<'a>, pool: PoolId) -> Option<Contender<'a>> {
        self.inventory.count_steps(1);
        let mut first: Option<Contender> = None;
        for (&queue, heads) in &self.pending.pools[pool].heads {
            let is_behind =
                |first: &Contender| self.quotas.compare(queue, first.entry.queue).is_gt();
            if first.as_ref().is_some_and(is_behind) || limits.is_blocked(queue) {
                continue;
            }
            let mut cohorts = heads.values().map(|&id| self.pending.cohort(id));
            let Some(cohort) = cohorts.find(|cohort| self.may_contend(limits, cohort)) else {
                continue;
            };
            let entry = cohort.head();
            if first.as_ref().is_none_or(|first| self.is_ahead(&entry, &first.entry)) {
                first = Some(Contender { entry, class: self.pending.class_of(cohort) });
            }
        }
        first
    }

    /// Whether a cohort's head is within its limits, those on models included.
    fn may_contend(&self, limits: &Limits<'a>, cohort: &'a Cohort) -> bool {
        let head = cohort.head();
        if !limits.allow_reservation(&head) {
            return false;
        }
        match self.query_for(&head, self.pending.class_of(cohort)) {
            // The class of a listed cohort can fit.
            Cow::Borrowed(_) => true,
            Cow::Owned(query) => self.inventory.fits(&query, Access::Eventually),
        }
    }

    /// Whether an entry may take over from a holder. It must be ahead in any case, since the other
    /// conditions alone could go round in a circle.
    fn displaces(&self, entry: &PendingEntry, holder: u64) -> bool {
        let holder = self.holder(holder);
        let is_older = entry.is_older_than(&holder) && !self.outranks(&holder, entry);
        self.is_ahead(entry, &holder) && (is_older || self.outranks(entry, &holder))
    }

    /// A reservation for the contender of an unpinned pool, or else the pool's blockers.
    fn reserve_unpinned(&self, contender: &Contender) -> Result<PlanChange, Vec<u64>> {
        let Contender { entry, class } = contender;
        let blockers = &self.pending.pools[class.pool].blockers;
        if !blockers.is_empty() && !blockers.iter().any(|&holder| self.displaces(entry, holder)) {
            return Err(blockers.clone());
        }

        // 1. Find the rivals, and the holder of the same pool.
        let usable = class.query.count_on_one_node(None);
        let mut displaced = BTreeSet::new();
        let mut rivals = Vec::new();
        for &holder in &self.plan.unpinned_holders {
            let reservation = &self.plan.reservations[&holder];
            let (cohort, _) = self.pending.find(holder);
            if self.pending.class_of(self.pending.cohort(cohort)).pool == class.pool {
                if !self.displaces(entry, holder) {
                    return Err(vec![holder]);
                }
                displaced.insert(holder);
            } else if usable.competes_with(&reservation.usable)
                && self.has_use_for(&usable, reservation)
                && !self.displaces(entry, holder)
            {
                rivals.push((holder, &reservation.usable));
            }
        }
        if self.plan.reservations.contains_key(&entry.sequence()) {
            return Err(vec![entry.sequence()]);
        }
        if self.plan.unpinned_holders.len() - displaced.len() >= MAX_UNPINNED_RESERVATIONS {
            return Err(self.plan.unpinned_holders.iter().copied().collect());
        }

        // 2. Reserve nodes that no rival could use.
        let mut blockers: BTreeSet<u64> = rivals.iter().map(|&(holder, _)| holder).collect();
        if self.inventory.is_covered_by(&usable, rivals.iter().map(|&(_, usable)| usable)) {
            return Err(blockers.into_iter().collect());
        }
        let in_the_way = RefCell::new(&mut blockers);
        let is_allowed = |node: &Node| {
            if let Some(holder) = node.reserved_for
                && !self.displaces(entry, holder)
            {
                in_the_way.borrow_mut().insert(holder);
                return false;
            }
            !rivals.iter().any(|(_, usable)| usable.could_use(node))
        };
        let change = self.reserve_soonest_nodes(contender, &is_allowed, displaced);
        change.ok_or_else(|| blockers.into_iter().collect())
    }

    /// A reservation for the contender of a pinned pool, if its node can be had.
    fn reserve_pinned(&self, contender: &Contender) -> Option<PlanChange> {
        let entry = &contender.entry;
        // The cycle tries only the head of a pinned cohort, so the reservation must pass to it.
        let is_overtaken = |holder: u64| {
            let holder = self.holder(holder);
            let is_pinned = !self.plan.unpinned_holders.contains(&holder.sequence());
            is_pinned && holder.queue == entry.queue && entry.key < holder.key
        };
        let is_allowed = |node: &Node| {
            node.reserved_for
                .is_none_or(|holder| is_overtaken(holder) || self.displaces(entry, holder))
        };
        self.reserve_soonest_nodes(contender, &is_allowed, BTreeSet::new())
    }

    fn reserve_soonest_nodes(
        &self,
        Contender { entry, class }: &Contender,
        is_allowed: &dyn Fn(&Node) -> bool,
        mut displaces: BTreeSet<u64>,
    ) -> Option<PlanChange> {
        let query = self.query_for(entry, class);
        let (node_query, counts) = self.inventory.soonest_nodes(&query, is_allowed)?;
        displaces.extend(counts.iter().filter_map(|count| self.inventory[count.node].reserved_for));
        let node_query = Box::new(node_query);
        Some(PlanChange::Reserve { holder: entry.sequence(), node_query, counts, displaces })
    }

    /// Whether a query could use the nodes of a reservation.
    pub(super) fn has_use_for(&self, query: &NodeQuery, reservation: &Reservation) -> bool {
        self.sampled_nodes(reservation).any(|node| query.could_use(node))
    }

    fn sampled_nodes(&self, reservation: &Reservation) -> impl Iterator<Item = &'a Node> {
        reservation.nodes.keys().take(SAMPLED_NODES).map(|&id| &self.inventory[id])
    }
}
