//! The head of the pending queue keeps nodes for itself, so that small jobs cannot starve it.

use super::entry::PendingEntry;
use super::limits::Limits;
use super::plan::{PlanChange, Reservation, ReservedNode};
use super::view::AdmissionView;
use crate::cluster::placement::{Candidate, NodeCount, PlacementQuery, ScoreTree};
use crate::resources::Availability;

/// Nodes that together hold an allocation. Sets compare by their fields, in order.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct NodeSet {
    /// The primary sort key of the node that is ready last.
    last_ready: u64,
    /// The sum of the nodes' tie-breaks, which grow with how crowded a node is.
    crowding: u64,
    counts: Vec<NodeCount>,
}

impl AdmissionView<'_> {
    /// Gives the reservation to the allocation that should have it, or drops it. `next` is the
    /// allocation that is about to be granted, so only one ahead of `next` needs the reservation.
    pub(super) fn update_reservation(
        &self,
        limits: &Limits,
        next: Option<&PendingEntry>,
    ) -> Option<PlanChange> {
        let reserved_for = self.reserved_for();
        if let Some(current) = &reserved_for {
            if limits.check(current, false).is_err() {
                return Some(PlanChange::DropReservation);
            }
            if !self.may_be_outranked(limits, current) {
                return None;
            }
        }

        let (head, class) = self.first_pending(|entry| {
            // To take the reservation over, an entry must also be ahead: outranking alone can go
            // round in a circle.
            let takes_over =
                |current| self.outranks(entry, current) && self.is_ahead(entry, current);
            next.is_none_or(|next| self.is_ahead(entry, next))
                && !limits.is_blocked(entry.queue)
                && reserved_for.as_ref().is_none_or(takes_over)
                && limits.check(entry, false).is_ok()
        })?;
        let reservation = self.reserve_soonest_nodes(&head, &class.query(self.inventory))?;
        Some(PlanChange::Reserve(reservation))
    }

    /// A quick check whether any pending allocation could outrank an entry.
    fn may_be_outranked(&self, limits: &Limits, entry: &PendingEntry) -> bool {
        self.pending.queues().any(|(queue, keys)| {
            if queue == entry.queue {
                keys.first().is_some_and(|first| first.priority() > entry.priority())
            } else {
                limits.may_outrank(queue, entry)
            }
        })
    }

    /// Reserves, at the tightest level that could hold a query, the nodes that are free soonest.
    fn reserve_soonest_nodes(
        &self,
        head: &PendingEntry,
        query: &PlacementQuery,
    ) -> Option<Reservation> {
        for equally_tight in self.inventory.candidates(query) {
            let options = equally_tight.into_iter().filter_map(|candidate| {
                let set = self.soonest_nodes(query, &candidate)?;
                Some((candidate.node_query, set))
            });
            let soonest = options.min_by_key(|(_, set)| (set.last_ready, set.crowding));
            if let Some((node_query, set)) = soonest {
                let nodes = set.counts.into_iter().map(|NodeCount { node, containers }| {
                    (node, ReservedNode { containers, ready: None })
                });
                let sequence = head.sequence();
                return Some(Reservation { sequence, node_query, nodes: nodes.collect() });
            }
        }
        None
    }

    fn soonest_nodes(&self, query: &PlacementQuery, candidate: &Candidate) -> Option<NodeSet> {
        let scores =
            self.inventory.score_tree(query, &candidate.node_query, Availability::Eventually);
        let vertices = candidate.vertices_to_try(&scores, query.containers);
        let sets = vertices.into_iter().map(|vertex| best_nodes(&scores, vertex, query.containers));
        sets.flatten().min()
    }
}

/// The best nodes below a vertex, as many as hold the `wanted` containers.
fn best_nodes(scores: &ScoreTree, vertex: usize, mut wanted: usize) -> Option<NodeSet> {
    let mut set = NodeSet { last_ready: 0, crowding: 0, counts: Vec::new() };
    for node in scores.sorted_below(vertex) {
        let containers = node.room.min(wanted);
        set.counts.push(NodeCount { node: node.id, containers });
        set.last_ready = node.sort_key.primary;
        set.crowding += u64::from(node.sort_key.tie_break);
        wanted -= containers;
        if wanted == 0 {
            return Some(set);
        }
    }
    None
}
