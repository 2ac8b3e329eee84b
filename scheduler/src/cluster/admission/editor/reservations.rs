//! Makes and ends reservations, and keeps the right GPUs of their nodes reserved.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::PlanEditor;

use crate::cluster::admission::plan::{Reservation, ReservedNode};
use crate::cluster::model::{Allocation, NodeId};
use crate::cluster::multiset::Multiset;
use crate::cluster::placement::{NodeCount, NodeQuery, SharedFilter};
use crate::resources::{Availability, Claim};

impl PlanEditor<'_> {
    pub(super) fn reserve(&mut self, holder: u64, node_query: NodeQuery, counts: &[NodeCount]) {
        let (cohort, _) = self.pending.find(holder);
        let class = self.pending.class_of(self.pending.cohort(cohort));
        let mut reservation = Reservation {
            node_query,
            usable: class.query.count_on_one_node(None),
            nodes: BTreeMap::new(),
            ready_times: Multiset::default(),
            idle_nodes: BTreeSet::new(),
            unfit_at: Cell::new(None),
        };
        if !class.is_pinned() {
            self.plan.unpinned_holders.insert(holder);
        }
        self.pending.pools.end_review(class.pool, vec![holder]);

        for &NodeCount { node, containers } in counts {
            reservation.nodes.insert(node, ReservedNode { containers, ready: Duration::MAX });
            reservation.ready_times.insert(Duration::MAX);
            self.inventory.update(node, |node| node.reserved_for = Some(holder));
        }
        self.plan.reservations.insert(holder, reservation);
        for count in counts {
            self.refresh_reservation_on(count.node);
        }
    }

    pub(super) fn drop_reservation(&mut self, holder: u64) {
        let Some(reservation) = self.plan.reservations.remove(&holder) else { return };
        self.plan.unpinned_holders.remove(&holder);
        self.plan.holders_with_idle_gpus.remove(&holder);
        self.pending.pools.review_blocked_by(holder);
        for &id in reservation.nodes.keys() {
            self.inventory.update(id, |node| {
                node.reserved_for = None;
                node.reserve(Claim::default());
            });
            self.pending.pools.review_pinned_to(&self.inventory[id].name);
        }
    }

    /// Works out what of a node is reserved, after a change to who has its GPUs. A node that has
    /// the GPUs for its containers keeps just those. Any other keeps all that come free. Either
    /// keeps the containers' cores and memory.
    pub(super) fn refresh_reservation_on(&mut self, id: NodeId) {
        let node = &self.inventory[id];
        let Some(holder) = node.reserved_for else { return };
        let Some(reservation) = self.plan.reservations.get_mut(&holder) else { return };
        let old_start = reservation.ready_times.highest().copied();
        let Reservation { node_query, nodes, ready_times, idle_nodes, .. } = reservation;
        let Some(reserved) = nodes.get_mut(&id) else { return };

        let vacancy = node_query.vacancy(node, Availability::IncludingReserved);
        let claim = match node_query.place_in((id, node), &vacancy, reserved.containers) {
            Some((share, _)) => share.claim,
            None => Claim {
                amounts: node_query.amounts.times(reserved.containers),
                ..node_query.vacancy(node, Availability::Eventually).eligible
            },
        };
        let ready = node_query.ready_time(node, reserved.containers);
        ready_times.remove(reserved.ready);
        reserved.ready = ready.unwrap_or(Duration::MAX);
        ready_times.insert(reserved.ready);
        self.inventory.update(id, |node| node.reserve(claim));
        let node = &self.inventory[id];
        if claim.gpus.intersects(vacancy.gpus()) || node.parts.has_claims(&node.gpus) {
            idle_nodes.insert(id);
            self.plan.holders_with_idle_gpus.insert(holder);
        } else if idle_nodes.remove(&id) && idle_nodes.is_empty() {
            self.plan.holders_with_idle_gpus.remove(&holder);
        }
        // An unknown start has a window of its own, so any change from or to it may widen that.
        let new_start = ready_times.highest().copied();
        if new_start > old_start || old_start == Some(Duration::MAX) && new_start != old_start {
            self.reopen_idle_nodes_of(holder);
        }
    }

    /// Lets the pending allocations try a reservation's idle GPUs again.
    pub(super) fn reopen_idle_nodes_of(&mut self, holder: u64) {
        for &id in &self.plan.reservations[&holder].idle_nodes {
            self.inventory.note_opening(id);
        }
    }

    /// Drops the reservation on a node if the node can no longer hold its part.
    pub(super) fn review_reservation_on(&mut self, id: NodeId) {
        let node = &self.inventory[id];
        let Some(holder) = node.reserved_for else { return };
        let reservation = &self.plan.reservations[&holder];
        let answer = reservation.node_query.score(node, Availability::Eventually);
        if !answer.is_ok_and(|answer| answer.containers >= reservation.nodes[&id].containers) {
            self.drop_reservation(holder);
        }
    }

    /// Gives a gang's reservation the gang's new node filter.
    pub(super) fn refilter_reservation(&mut self, gang: &Allocation) {
        let Some(reservation) = self.plan.reservations.get_mut(&gang.sequence) else { return };
        let filter = gang.spec.external_gang.as_deref().map(SharedFilter::of);
        reservation.node_query.node_filter.clone_from(&filter);
        reservation.usable.node_filter = filter;
        reservation.unfit_at.set(None);
        for id in reservation.nodes.keys().copied().collect::<Vec<_>>() {
            self.review_reservation_on(id);
        }
        // The gang may have become a rival of other pools, or stopped being one.
        self.pending.pools.review_blocked_by(gang.sequence);
    }
}
