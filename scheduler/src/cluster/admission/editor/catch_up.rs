//! Tells the pending queue what has changed since the scheduling cycle last looked.

use super::PlanEditor;
use crate::cluster::admission::pending::{LostClaims, PoolId};
use crate::cluster::model::Node;

impl PlanEditor<'_> {
    /// Follows the nodes, and the usage of the users.
    pub(in crate::cluster::admission) fn catch_up(&mut self) {
        let changes = self.inventory.take_changes();
        self.pending.follow_nodes(&changes, self.inventory);
        if changes.ideals {
            self.wake_holders();
        }
        for name in &changes.lasting {
            if let Some(id) = self.inventory.id(name) {
                for pool in self.pools_that_could_reserve(&self.inventory[id]) {
                    self.pending.pools.review_afresh(pool);
                }
            }
        }

        for (queue, user) in self.quotas.take_reranked_users() {
            for sequence in self.pending.allocations_of(queue, &user) {
                self.refile(sequence, |_| {});
            }
        }
        self.pending.review_users(self.quotas);
    }

    /// Makes the cycle try the holders again, whether or not a node has opened.
    fn wake_holders(&self) {
        for holder in &self.plan.unpinned_holders {
            self.plan.reservations[holder].unfit_at.set(None);
        }
    }

    /// The blocked pools that could use a node which no rival among their blockers could.
    fn pools_that_could_reserve(&self, node: &Node) -> Vec<PoolId> {
        if node.closure().is_some() {
            return Vec::new();
        }
        let mut contested_by = self.plan.unpinned_holders.clone();
        contested_by.retain(|holder| self.plan.reservations[holder].usable.could_use(node));

        let mut pools = Vec::new();
        for (id, pool) in self.pending.pools.blocked() {
            let mut cohorts = pool.heads.values().filter_map(|heads| heads.values().next());
            let Some(&cohort) = cohorts.next() else { continue };
            let least = &self.pending.class_of(self.pending.cohort(cohort)).least;
            let is_rival = |blocker: &u64| {
                contested_by.contains(blocker)
                    && least.competes_with(&self.plan.reservations[blocker].usable)
            };
            if !pool.blockers.iter().any(is_rival) && least.could_use(node) {
                pools.push(id);
            }
        }
        pools
    }

    /// Follows the quotas of the queues, and says whether the cycle must look again.
    pub(in crate::cluster::admission) fn catch_up_with_quotas(&mut self) -> bool {
        let has_reservations = !self.plan.reservations.is_empty();
        let mut lost = Vec::new();
        let has_work = self.pending.follow_quotas(self.quotas, has_reservations, &mut lost);
        if has_work {
            self.wake_holders();
        }
        if lost.is_empty() {
            return has_work;
        }

        // A holder that would now borrow can be outranked.
        let has_lost_claim = |&holder: &u64| {
            let (_, entry) = self.pending.find(holder);
            let is_affected = |lost: &LostClaims| {
                lost.queue == entry.queue && lost.charges.contains(&entry.charge)
            };
            lost.iter().any(is_affected)
        };
        let holders = self.plan.unpinned_holders.union(&self.plan.holders_with_idle_gpus);
        for holder in holders.copied().filter(has_lost_claim).collect::<Vec<_>>() {
            self.reopen_idle_nodes_of(holder);
            self.pending.pools.review_blocked_by(holder);
        }
        true
    }
}
