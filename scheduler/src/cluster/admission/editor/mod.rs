//! Changes the plan, and keeps the nodes, the quotas and the pending queue in step with it.

mod catch_up;
mod nominations;
mod reservations;

use std::time::Duration;

use super::pending::{PendingQueue, Standing};
use super::plan::{Plan, PlanChange};
use super::quotas::Quotas;
use super::victims::VictimIndex;
use super::view::AdmissionView;
use crate::cluster::model::{AllocationTable, NodeId};
use crate::cluster::placement::{Chooser, Inventory};

/// The parts of the cluster that admission changes, and those that it only reads.
pub(crate) struct PlanEditor<'a> {
    pub plan: &'a mut Plan,
    pub inventory: &'a mut Inventory,
    pub quotas: &'a mut Quotas,
    pub pending: &'a mut PendingQueue,
    pub allocations: &'a AllocationTable,
    pub victims: &'a VictimIndex,
    pub chooser: Option<&'a dyn Chooser>,
}

impl PlanEditor<'_> {
    pub(super) fn view(&self, now: Duration) -> AdmissionView<'_> {
        AdmissionView {
            inventory: self.inventory,
            allocations: self.allocations,
            quotas: self.quotas,
            pending: self.pending,
            plan: self.plan,
            victims: self.victims,
            chooser: self.chooser,
            now,
        }
    }

    pub fn apply(&mut self, change: PlanChange) {
        self.pending.has_news = true;
        match change {
            PlanChange::Reserve { holder, node_query, counts, displaces } => {
                for displaced in displaces {
                    self.drop_reservation(displaced);
                }
                self.reserve(holder, *node_query, &counts);
            }
            PlanChange::DropReservation(holder) => self.drop_reservation(holder),
            PlanChange::Nominate { nominee, nomination } => self.nominate(nominee, nomination),
            PlanChange::MarkCleared(nominee) => self.mark_cleared(nominee),
            PlanChange::DropNomination(nominee) => self.drop_nomination(nominee),
            PlanChange::StopHoldingOut(sequence) => {
                self.drop_plans_for(sequence);
                self.plan.note_change();
                self.refile(sequence, |standing| standing.holds_out = false);
            }
        }
    }

    fn refile(&mut self, sequence: u64, change: impl FnOnce(&mut Standing)) {
        self.pending.refile(self.allocations.live(sequence), change, self.quotas, self.inventory);
    }

    /// Follows a change to a pending gang's node filter. The gang keeps its reservation and its
    /// nomination, as long as the new filter allows their nodes.
    pub fn follow_node_filter(&mut self, sequence: u64) {
        let gang = self.allocations.live(sequence);
        self.refile(sequence, |_| {});
        self.refilter_reservation(gang);
        if self.plan.nominations.get(&gang.sequence).is_some_and(|nomination| {
            !nomination.shares.iter().all(|share| self.suits_nominee(gang, share))
        }) {
            self.drop_nomination(gang.sequence);
        }
    }

    /// Follows a change to who has the GPUs of a node.
    pub fn follow_occupancy(&mut self, node: NodeId) {
        self.refresh_reservation_on(node);
        for nominee in self.plan.nominees_on(node) {
            self.review_readiness(nominee);
        }
    }

    /// Follows any change to a node but one of its topology, and drops the plans that it spoils.
    pub fn follow_node(&mut self, node: NodeId) {
        self.review_reservation_on(node);
        self.review_nominations_on(node);
        self.follow_occupancy(node);
    }

    /// Drops the reservation and the nomination of an allocation, as far as it has them.
    pub fn drop_plans_for(&mut self, sequence: u64) {
        self.drop_reservation(sequence);
        self.drop_nomination(sequence);
    }

    /// Drops the reservation and the nominations that count on a node.
    pub fn drop_plans_on(&mut self, node: NodeId) {
        if let Some(holder) = self.inventory[node].reserved_for {
            self.drop_reservation(holder);
        }
        for nominee in self.plan.nominees_on(node) {
            self.drop_nomination(nominee);
        }
    }

    pub fn drop_all_plans(&mut self) {
        let mut planned: Vec<u64> = self.plan.reservations.keys().copied().collect();
        planned.extend(self.plan.nominations.keys());
        for sequence in planned {
            self.drop_plans_for(sequence);
        }
        self.plan.search.start_over();
    }
}
