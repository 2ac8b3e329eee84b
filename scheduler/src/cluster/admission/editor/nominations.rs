//! Makes and ends nominations, and follows their victims.

use std::time::Duration;

use super::PlanEditor;
use crate::cluster::admission::plan::{NOMINEE_PATIENCE, Nomination};
use crate::cluster::admission::quotas::OnNode;
use crate::cluster::model::{Allocation, NodeId, State};
use crate::cluster::placement::{NodeShare, PlacementQuery};
use crate::resources::Availability;

impl PlanEditor<'_> {
    pub(super) fn nominate(&mut self, nominee: u64, nomination: Nomination) {
        self.drop_plans_for(nominee);
        for &NodeShare { node: id, claim, .. } in &nomination.shares {
            self.inventory.update(id, |node| node.add_nomination(claim));
            self.refresh_reservation_on(id);
            self.plan.nominees_by_node.insert((id, nominee));
        }
        for &victim in &nomination.victims {
            self.plan.nominees_by_victim.entry(victim).or_default().insert(nominee);
            self.plan.needless_notices.remove(&victim);
        }
        let allocation = self.allocations.live(nominee);
        self.quotas.add_nomination(&allocation.spec);
        let on_nodes = nomination.shares.iter().map(|share| OnNode {
            node: &self.inventory[share.node],
            containers: share.containers,
            gpus: share.gpus(),
        });
        self.quotas.charge_models(allocation, on_nodes);
        self.plan.nominees_by_deadline.insert((nomination.deadline, nominee));
        self.plan.nominations.insert(nominee, nomination);
        self.refile(nominee, |standing| standing.is_nominee = true);
        self.review_readiness(nominee);
    }

    pub(super) fn mark_cleared(&mut self, nominee: u64) {
        let Some(nomination) = self.plan.nominations.get_mut(&nominee) else { return };
        nomination.is_cleared = true;
        let shares = nomination.shares.clone();
        self.free_nominated(&shares);
        self.quotas.refund_models(self.allocations.live(nominee));
    }

    pub(super) fn drop_nomination(&mut self, nominee: u64) {
        let Some(nomination) = self.plan.nominations.remove(&nominee) else { return };
        self.plan.ready_nominees.remove(&nominee);
        self.plan.nominees_by_deadline.remove(&(nomination.deadline, nominee));
        self.quotas.refund_models(self.allocations.live(nominee));
        for share in &nomination.shares {
            self.plan.nominees_by_node.remove(&(share.node, nominee));
        }
        if !nomination.is_cleared {
            self.free_nominated(&nomination.shares);
        }
        for victim in nomination.victims {
            let nominees = self.plan.nominees_by_victim.entry(victim).or_default();
            nominees.remove(&nominee);
            if nominees.is_empty() {
                self.plan.nominees_by_victim.remove(&victim);
                self.review_victim(victim);
            }
        }
        self.quotas.remove_nomination(&self.allocations.live(nominee).spec);
        self.refile(nominee, |standing| standing.is_nominee = false);
        // The allocation may need victims again.
        self.plan.note_change();
    }

    /// Drops the nominations whose GPUs are overdue, and keeps later searches off those GPUs.
    pub(in crate::cluster::admission) fn give_up_overdue_nominations(&mut self, now: Duration) {
        while self.plan.next_deadline().is_some_and(|deadline| deadline <= now)
            && let Some((_, nominee)) = self.plan.nominees_by_deadline.pop_first()
            && let Some(nomination) = self.plan.nominations.get_mut(&nominee)
        {
            let victims = nomination.victims.iter().map(|&victim| self.allocations.live(victim));
            let last_notice_end = victims.filter_map(Allocation::notice_end).max();
            nomination.deadline =
                last_notice_end.unwrap_or_default().saturating_add(NOMINEE_PATIENCE);
            if nomination.deadline > now {
                self.plan.nominees_by_deadline.insert((nomination.deadline, nominee));
                continue;
            }
            for &NodeShare { node: id, claim, .. } in &nomination.shares {
                self.inventory.update(id, |node| {
                    node.overdue |= claim.gpus;
                    node.overdue_instances |= claim.instances;
                });
            }
            self.drop_nomination(nominee);
        }
    }

    fn free_nominated(&mut self, shares: &[NodeShare]) {
        for &NodeShare { node: id, claim, .. } in shares {
            self.inventory.update(id, |node| node.remove_nomination(claim));
            self.refresh_reservation_on(id);
        }
    }

    /// Notes a nominee as ready if its victims have left and its GPUs are idle.
    pub(super) fn review_readiness(&mut self, nominee: u64) {
        let Some(nomination) = self.plan.nominations.get(&nominee) else { return };
        let is_held_back = |share: &NodeShare| self.inventory[share.node].holds_back(share.claim);
        if nomination.victims.is_empty() && !nomination.shares.iter().any(is_held_back) {
            self.plan.ready_nominees.insert(nominee);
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
                self.review_readiness(nominee);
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
        if nominees.is_empty() && notice.cause.is_preemption() && victim.state == State::Granted {
            self.plan.needless_notices.insert(sequence);
        }
    }

    /// Drops the nominations whose GPUs on a node are no longer of use to their nominees.
    pub(super) fn review_nominations_on(&mut self, node: NodeId) {
        for nominee in self.plan.nominees_on(node) {
            let allocation = self.allocations.live(nominee);
            let mut shares = self.plan.nominations[&nominee].shares.iter();
            if shares.any(|share| share.node == node && !self.suits_nominee(allocation, share)) {
                self.drop_nomination(nominee);
            }
        }
    }

    /// Whether a nominee could have its share of a node, once that is free.
    pub(super) fn suits_nominee(&self, nominee: &Allocation, share: &NodeShare) -> bool {
        let node = &self.inventory[share.node];
        let query = PlacementQuery::of(&nominee.spec).count_on_one_node(None);
        let answer = query.score(node, Availability::Eventually);
        let eligible = query.vacancy(node, Availability::Eventually).eligible;
        answer.is_ok_and(|answer| answer.containers >= share.containers)
            && share.claim.gpus.is_subset(eligible.gpus)
            && share.claim.instances.is_subset(eligible.instances)
    }
}
