//! Places slices, and containers without a GPU. They have no links to weigh, so a gang of them
//! takes the tightest level that holds it, the fullest domain there, and the fewest nodes.

use std::cmp::Reverse;
use std::sync::Arc;

use smallvec::SmallVec;

use super::access::Access;
use super::candidates::Candidate;
use super::gang::NodeCount;
use super::inventory::Inventory;
use super::node_query::NodeQuery;
use super::node_room::NodeShare;
use super::query::PlacementQuery;
use super::rooms::Rooms;
use super::search::{ClusterPlacement, runner_up_to};
use crate::cluster::model::{Cost, Level};

impl Inventory {
    /// The best placement of a query without whole GPUs.
    pub(super) fn find_unlinked(
        &self,
        query: &PlacementQuery,
        access: Access,
    ) -> Option<ClusterPlacement> {
        self.candidates(query).iter().flatten().find_map(|Candidate { node_query, tier }| {
            if let Some(tier) = *tier {
                let counts = self.split_unlinked(query, node_query, tier, access)?;
                return self.place_unlinked(node_query, &counts, access);
            }
            let [best, second] = self.best_packed(query, node_query, access);
            let best = best?;
            let runner_up = second.map(|second| runner_up_to(&best, &second, node_query.policy));
            let mut placement = self.placement_of_shares(vec![best.share]);
            placement.runner_up = runner_up;
            Some(placement)
        })
    }

    fn split_unlinked(
        &self,
        query: &PlacementQuery,
        node_query: &NodeQuery,
        tier: usize,
        access: Access,
    ) -> Option<Vec<NodeCount>> {
        let survey = self.survey(query, node_query, access);
        let rooms = Rooms::new(&survey, query.containers);
        let domain = rooms.domains_with_room(tier).min_by_key(|&domain| rooms.in_domain(domain))?;
        let mut shares = rooms.whole_shares_in(domain);
        shares.sort_by_key(|share| (Reverse(share.containers), self[share.node.id].free().len()));

        let mut counts = Vec::new();
        let mut wanted = query.containers;
        let mut untaken = shares.as_slice();
        while wanted > 0 {
            // The last containers go to the node that they fill best.
            let large_enough = untaken.partition_point(|share| share.containers >= wanted);
            let tightest = untaken.get(large_enough.saturating_sub(1))?.containers;
            let share = untaken.iter().find(|share| share.containers == tightest)?;
            let containers = share.containers.min(wanted);
            counts.push(NodeCount { node: share.node.id, containers });
            wanted -= containers;
            untaken = &untaken[1..];
        }
        Some(counts)
    }

    /// The placement of some numbers of containers on nodes that hold them.
    pub(super) fn place_unlinked(
        &self,
        query: &NodeQuery,
        counts: &[NodeCount],
        access: Access,
    ) -> Option<ClusterPlacement> {
        let mut shares = Vec::with_capacity(counts.len());
        for count in counts {
            let node = &self[count.node];
            let vacancy = query.vacancy(node, access.on(node));
            let (share, _) = query.place_in((count.node, node), &vacancy, count.containers)?;
            shares.push(share);
        }
        Some(self.placement_of_shares(shares))
    }

    fn placement_of_shares(&self, mut shares: Vec<NodeShare>) -> ClusterPlacement {
        let tree = self.domain_tree();
        shares.sort_by_key(|it| (tree.position(tree.of_node(it.node)), self.index.name(it.node)));
        let (level, place) = match shares.as_slice() {
            [only] => (Level::Node, Some(Arc::clone(&self[only.node].name.0))),
            _ => {
                let span = tree.span(shares.iter().map(|share| (share.node, share.containers)));
                (tree[span.domain].level, tree[span.domain].name.clone())
            }
        };
        let mut placement = ClusterPlacement::new(SmallVec::new(), Cost::NONE, level, place);
        placement.unlinked = shares;
        placement
    }
}
