//! Whom a queued allocation would preempt, without anybody getting notice.

use super::grant::unlinked_containers;
use super::limits::Limits;
use super::victims::find_victims;
use super::view::AdmissionView;
use crate::cluster::model::{Allocation, Cost, Preemption, State};
use crate::cluster::placement::PlacementQuery;

impl<'a> AdmissionView<'a> {
    /// What a search for victims would find now; `None` if it would preempt nothing.
    pub fn would_preempt(&self, allocation: &'a Allocation) -> Option<Preemption> {
        let may_preempt = allocation.state == State::Queued
            && self.quotas.settings.grace_seconds().is_some()
            && !self.pending.standing(allocation).holds_out;
        if !may_preempt {
            return None;
        }
        let found = find_victims(self, &Limits::new(self), allocation, &mut 0)?;
        if found.victims.is_empty() {
            return None;
        }

        let query = PlacementQuery::of(&allocation.spec).all_on_one_node(None, false);
        let mut placement = Vec::new();
        for share in found.shares {
            let node = &self.inventory[share.node];
            if !allocation.spec.takes_whole_gpus() {
                placement.extend(unlinked_containers(node, &share, &allocation.spec));
                continue;
            }
            for set in node
                .solver
                .container_sets(&query.solver_request(share.claim.gpus, share.containers))
            {
                let cost = Cost { value: node.solver.cost(set), optimal: false, lower_bound: 0 };
                placement.push(node.container(set, cost));
            }
        }
        let victims = found.victims.iter().map(|&victim| self.allocations.live(victim).id.clone());
        Some(Preemption { victims: victims.collect(), placement })
    }
}
