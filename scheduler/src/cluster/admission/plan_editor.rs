//! Changes the plan, and keeps the nodes, the quotas and the pending queue in step with it.

use super::entry::PendingEntry;
use super::pending::PendingQueue;
use super::plan::{Nomination, Plan, PlanChange, Reservation};
use super::quotas::Quotas;
use crate::GpuSet;
use crate::cluster::model::{AllocationTable, Cause, NodeId, State};
use crate::cluster::placement::{Inventory, NodeChange};
use crate::resources::Availability;

/// The parts of the cluster that a change of the plan touches.
pub(crate) struct PlanEditor<'a> {
    pub plan: &'a mut Plan,
    pub inventory: &'a mut Inventory,
    pub quotas: &'a mut Quotas,
    pub pending: &'a mut PendingQueue,
    pub allocations: &'a AllocationTable,
}

impl PlanEditor<'_> {
    pub fn apply(&mut self, change: PlanChange) {
        match change {
            PlanChange::Reserve(reservation) => self.reserve(reservation),
            PlanChange::DropReservation => self.drop_reservation(),
            PlanChange::Nominate { nominee, nomination, cursor } => {
                self.plan.cursor = cursor;
                self.nominate(nominee, nomination);
            }
            PlanChange::MarkCleared(nominee) => {
                if let Some(nomination) = self.plan.nominations.get_mut(&nominee) {
                    let gpus = std::mem::take(&mut nomination.gpus);
                    self.free_nominated_gpus(&gpus);
                }
            }
            PlanChange::DropNomination(nominee) => self.drop_nomination(nominee),
            PlanChange::RestSearch(cursor) => self.plan.cursor = cursor,
            PlanChange::StopHoldingOut(sequence) => {
                self.drop_plans_for(sequence);
                self.plan.note_change();
                self.pending.stop_holding_out(self.allocations.live(sequence), self.quotas);
            }
        }
    }

    fn reserve(&mut self, reservation: Reservation) {
        self.drop_reservation();
        let nodes: Vec<NodeId> = reservation.nodes.keys().copied().collect();
        self.plan.reservation = Some(reservation);
        for id in nodes {
            self.refresh_reservation_on(id);
        }
    }

    fn drop_reservation(&mut self) {
        let Some(reservation) = self.plan.reservation.take() else { return };
        for &id in reservation.nodes.keys() {
            self.inventory.update(id, NodeChange::Occupancy, |node| {
                node.gpus.reserved = GpuSet::EMPTY;
            });
        }
    }

    /// Works out which GPUs of a node are reserved, after a change to who has them. A node that
    /// has room for its containers keeps just that room. Any other keeps all that comes free.
    pub fn refresh_reservation_on(&mut self, id: NodeId) {
        let Some(Reservation { node_query, nodes, .. }) = &mut self.plan.reservation else {
            return;
        };
        let Some(reserved) = nodes.get_mut(&id) else { return };
        self.inventory.update(id, NodeChange::Occupancy, |node| {
            let in_service = node_query.available_gpus(node, Availability::Eventually);
            let free = in_service & node.gpus.available(Availability::IncludingReserved);
            node.gpus.reserved = match node_query.place(node, free, reserved.containers) {
                Ok(placement) => placement.gpus,
                Err(_) => in_service,
            };
            reserved.ready = node_query.ready_time(node, in_service, reserved.containers);
        });
    }

    fn nominate(&mut self, nominee: u64, nomination: Nomination) {
        self.drop_plans_for(nominee);
        for &(id, gpus) in &nomination.gpus {
            self.inventory.update(id, NodeChange::Occupancy, |node| node.gpus.nominated |= gpus);
            self.refresh_reservation_on(id);
        }
        for &victim in &nomination.victims {
            self.plan.nominees_by_victim.entry(victim).or_default().push(nominee);
            self.plan.needless_notices.remove(&victim);
        }
        let allocation = self.allocations.live(nominee);
        self.pending.deactivate(allocation, &PendingEntry::of(allocation, self.quotas));
        self.quotas.add_nomination(&allocation.spec);
        self.plan.nominations.insert(nominee, nomination);
    }

    fn drop_nomination(&mut self, nominee: u64) {
        let Some(nomination) = self.plan.nominations.remove(&nominee) else { return };
        self.free_nominated_gpus(&nomination.gpus);
        for victim in nomination.victims {
            let nominees = self.plan.nominees_by_victim.entry(victim).or_default();
            nominees.retain(|&other| other != nominee);
            if nominees.is_empty() {
                self.plan.nominees_by_victim.remove(&victim);
                self.review_victim(victim);
            }
        }
        let allocation = self.allocations.live(nominee);
        self.pending.activate(allocation, &PendingEntry::of(allocation, self.quotas));
        self.quotas.remove_nomination(&allocation.spec);
    }

    fn free_nominated_gpus(&mut self, gpus: &[(NodeId, GpuSet)]) {
        for &(id, gpus) in gpus {
            self.inventory.update(id, NodeChange::Occupancy, |node| node.gpus.nominated -= gpus);
            self.refresh_reservation_on(id);
        }
    }

    /// Brings the nominations in line with an allocation that has changed, and may be a victim.
    pub fn review_victim(&mut self, sequence: u64) {
        self.plan.needless_notices.remove(&sequence);
        let nominees = self.plan.nominees_by_victim.get(&sequence).cloned().unwrap_or_default();

        let Some(victim) = self.allocations.get_live(sequence) else {
            // The victim is released, so its nominees wait for it no longer.
            self.plan.nominees_by_victim.remove(&sequence);
            for nominee in nominees {
                if let Some(nomination) = self.plan.nominations.get_mut(&nominee) {
                    nomination.victims.remove(&sequence);
                }
            }
            return;
        };
        let Some(notice) = &victim.notice else {
            // The victim's notice is withdrawn, so its GPUs will not come free.
            for nominee in nominees {
                self.drop_nomination(nominee);
            }
            return;
        };
        if nominees.is_empty() && notice.cause != Cause::Drain && victim.state == State::Granted {
            self.plan.needless_notices.insert(sequence);
        }
    }

    /// Drops the reservation and the nomination of an allocation, as far as it has them.
    pub fn drop_plans_for(&mut self, sequence: u64) {
        if self.plan.reserved_for() == Some(sequence) {
            self.drop_reservation();
        }
        self.drop_nomination(sequence);
    }

    /// Drops the reservation and the nominations that count on a node.
    pub fn drop_plans_on(&mut self, node: NodeId) {
        let reservation = self.plan.reservation.as_ref();
        if reservation.is_some_and(|reservation| reservation.nodes.contains_key(&node)) {
            self.drop_reservation();
        }
        self.drop_nominations(|nomination| nomination.gpus.iter().any(|&(id, _)| id == node));
    }

    pub fn drop_all_plans(&mut self) {
        self.drop_reservation();
        self.drop_nominations(|_| true);
    }

    fn drop_nominations(&mut self, is_affected: impl Fn(&Nomination) -> bool) {
        let affected = self.plan.nominations.iter().filter(|(_, each)| is_affected(each));
        let nominees: Vec<u64> = affected.map(|(&nominee, _)| nominee).collect();
        for nominee in nominees {
            self.drop_nomination(nominee);
        }
    }
}
