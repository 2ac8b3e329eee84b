//! Finds the place of one allocation, and makes the record of its grant.

use std::sync::Arc;

use super::entry::PendingEntry;
use super::limits::Limits;
use super::view::AdmissionView;
use crate::GpuSet;
use crate::cluster::model::{
    Allocation, AllocationSpec, Conditions, Container, Cost, Node, NodeName, PlacementInfo,
};
use crate::cluster::placement::{Access, ClusterPlacement, NodeShare, PlacementQuery};

impl AdmissionView<'_> {
    /// A new allocation once it is granted, if it may be granted now.
    ///
    /// The scheduling cycle has served the pending allocations as far as they can be, so the
    /// newcomer passes none that could go.
    pub fn grant_newcomer(&self, newcomer: &Allocation) -> Option<Allocation> {
        let entry = self.entry_of(newcomer);
        Limits::new(self).check(&entry).ok()?;
        self.grant_in_turn(newcomer, &entry)
    }

    /// Grants a queued allocation free GPUs, and those reserved ones that its `entry` may use.
    pub(super) fn grant_in_turn(
        &self,
        queued: &Allocation,
        entry: &PendingEntry,
    ) -> Option<Allocation> {
        self.grant(queued, Access::Now(&|holder| self.may_use_reservation(entry, holder)))
    }

    /// A queued allocation once it is granted; `None` if it does not fit.
    pub(super) fn grant(&self, queued: &Allocation, access: Access) -> Option<Allocation> {
        let inventory = self.inventory;
        let prefers = queued.spec.prefers.as_deref();

        // 1. Find the best placement, with as many of the preferences as fit.
        let mut query = self.query_of(queued);
        let unmet = inventory.add_preferences(&mut query, prefers, access);
        let named_nodes = &queued.spec.one_on_each;
        let (placement, slow_nodes) = match self.chooser {
            Some(chooser) => (inventory.find_with_chooser(chooser, &query, access)?, None),
            None if !named_nodes.is_empty() => {
                (inventory.find_on_each(named_nodes, &query, access)?, None)
            }
            None => inventory.find_taking_slow_nodes_last(&query, |query| {
                self.find_avoiding(&queued.spec.avoid, query, access)
            })?,
        };

        // 2. Find what an empty cluster would offer, to compare it with.
        let mut ideal_query = PlacementQuery::of(&queued.spec);
        inventory.add_preferences(&mut ideal_query, prefers, Access::EmptyCluster);
        let ideal = inventory.ideal(&ideal_query)?;

        // 3. Make the record.
        let mut containers = self.containers_of(&placement, query.containers);
        for share in &placement.unlinked {
            containers.extend(unlinked_containers(&inventory[share.node], share, &queued.spec));
        }
        let only_part = placement.parts.first().filter(|_| query.containers == 1);
        let info = PlacementInfo {
            cost: placement.cost,
            level: placement.level,
            place: placement.place,
            ideal_cost: ideal.cost,
            ideal_level: ideal.level,
            bottleneck: placement.bottleneck,
            ideal_nics: ideal.nics,
            runner_up: placement.runner_up,
            chosen_from: only_part.map(|part| part.request.each.free),
            unmet: unmet.into_iter().map(String::from).collect(),
            slow_nodes,
        };
        Some(queued.granted(containers, info, self.now))
    }

    /// The best placement, or if that has a node to `avoid`, the best that has none.
    fn find_avoiding(
        &self,
        avoid: &[NodeName],
        query: &PlacementQuery,
        access: Access,
    ) -> Option<ClusterPlacement> {
        let best = self.inventory.find(query, access)?;
        // The second search passes over all nodes, so it is made only when it is needed.
        if !best.nodes().any(|id| avoid.contains(&self.inventory[id].name)) {
            return Some(best);
        }
        let not_nodes = avoid.iter().cloned().collect();
        let mut avoiding = query.clone();
        avoiding.conditions.push(Arc::new(Conditions { not_nodes, ..Conditions::default() }));
        self.inventory.find(&avoiding, access).or(Some(best))
    }

    /// Cuts each node's part of a placement into its containers, of which there are `count` in all.
    fn containers_of(&self, placement: &ClusterPlacement, count: usize) -> Vec<Container> {
        let mut containers = Vec::with_capacity(count);
        for part in &placement.parts {
            let node = &self.inventory[part.node];
            let first = containers.len();
            if part.request.containers == 1 {
                containers.push(node.container(part.answer.gpus, Cost::of(&part.answer)));
            } else {
                for gpus in node.solver.container_sets(&part.request) {
                    let value = node.solver.cost(gpus);
                    let cost = Cost { value, optimal: part.answer.optimal, lower_bound: value };
                    containers.push(node.container(gpus, cost));
                }
            }
            if placement.parts.len() > 1 {
                node.name_nics(&mut containers[first..]);
            }
        }
        containers
    }
}

/// The containers of a share without whole GPUs.
pub(super) fn unlinked_containers(
    node: &Node,
    share: &NodeShare,
    spec: &AllocationSpec,
) -> Vec<Container> {
    match &spec.slice {
        Some(slice) => share.slots.iter().map(|&slot| node.slice_container(slot, slice)).collect(),
        None => vec![node.container(GpuSet::EMPTY, Cost::NONE); share.containers],
    }
}
