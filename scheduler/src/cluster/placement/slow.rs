//! Takes slow nodes last, and places the tests that find them.

use std::sync::Arc;

use itertools::Itertools;
use smallvec::SmallVec;

use super::access::Access;
use super::inventory::Inventory;
use super::query::PlacementQuery;
use super::search::ClusterPlacement;
use crate::GpuSet;
use crate::cluster::model::{Conditions, NodeName, SlowLinks, SlowNode, SlowNodes};

/// How many slow nodes a grant's record names.
const MAX_NAMED_NODES: usize = 8;

impl Inventory {
    /// The best placement that uses no slow link, or else the best of all. `find` gives the best
    /// placement of a query.
    ///
    /// Only the sorts of link that were in the way are ruled out, so a job on one node still gets
    /// a node whose network is slow.
    pub fn find_taking_slow_nodes_last(
        &self,
        query: &PlacementQuery,
        find: impl Fn(&PlacementQuery) -> Option<ClusterPlacement>,
    ) -> Option<(ClusterPlacement, Option<SlowNodes>)> {
        let best = find(query)?;
        let slow_in_best = self.slow_nodes_of(&best);
        if slow_in_best.is_empty() {
            return Some((best, None));
        }

        let mut not_slow = SlowLinks::default();
        let mut in_the_way = slow_in_best.clone();
        // Each pass rules out another sort of link, so there are at most three.
        loop {
            not_slow = in_the_way.iter().fold(not_slow, |all, node| all.union(node.links));
            let mut avoiding = query.clone();
            avoiding.conditions.push(Arc::new(Conditions { not_slow, ..Conditions::default() }));
            let Some(other) = find(&avoiding) else {
                return Some((best, Some(SlowNodes::Taken(first_few(slow_in_best)))));
            };
            in_the_way = self.slow_nodes_of(&other);
            if in_the_way.is_empty() {
                return Some((other, Some(SlowNodes::Avoided(first_few(slow_in_best)))));
            }
        }
    }

    /// The nodes of which a placement uses a slow link.
    fn slow_nodes_of(&self, placement: &ClusterPlacement) -> Vec<SlowNode> {
        if placement.nodes().all(|id| self[id].measured.slow_links.is_empty()) {
            return Vec::new();
        }
        let spans_nodes = !placement.nodes().all_equal();
        let spans_racks = !placement.nodes().map(|id| self.domain_tree().of_node(id)).all_equal();
        let whole = placement.parts.iter().map(|part| (part.node, part.answer.gpus));
        // Slices and containers without a GPU use no link between a node's GPUs.
        let unlinked = placement.unlinked.iter().map(|share| (share.node, GpuSet::EMPTY));
        let mut slow = Vec::new();
        for (id, gpus) in whole.chain(unlinked) {
            let node = &self[id];
            let used = SlowLinks {
                gpus: node.measured.slows(gpus),
                network: spans_nodes,
                uplink: spans_racks,
            };
            let links = used.intersection(node.measured.slow_links);
            if !links.is_empty() {
                slow.push(SlowNode { node: node.name.clone(), links });
            }
        }
        slow
    }

    /// One of a query's containers on each of these nodes.
    pub fn find_on_each(
        &self,
        nodes: &[NodeName],
        query: &PlacementQuery,
        access: Access,
    ) -> Option<ClusterPlacement> {
        let mut parts = SmallVec::new();
        for node in nodes {
            let on_node =
                PlacementQuery { containers: 1, node: Some(node.clone()), ..query.clone() };
            parts.extend(self.find(&on_node, access)?.parts);
        }
        Some(self.placement_of(parts))
    }
}

fn first_few(mut nodes: Vec<SlowNode>) -> Vec<SlowNode> {
    nodes.truncate(MAX_NAMED_NODES);
    nodes
}
