//! The nodes that will have room for a request soonest, for its reservation.
//!
//! When a node is ready depends on the jobs on it, which no group shares. So only a shortlist is
//! looked at: the nodes whose jobs end first, and the emptiest of each shape. For a gang within a
//! domain it is the nodes of the emptiest domains. In a small cluster that is every node.

use std::cmp::Reverse;
use std::time::Duration;

use super::access::Access;
use super::candidates::Candidate;
use super::domain_tree::DomainId;
use super::gang::NodeCount;
use super::index::Horizon;
use super::inventory::Inventory;
use super::node_query::NodeQuery;
use super::query::PlacementQuery;
use super::rooms::Rooms;
use super::survey::Survey;
use crate::cluster::model::{Node, NodeId};
use crate::resources::Availability;

/// How many nodes each source adds to the shortlist, beyond one for each container.
const SPARE_NODES: usize = 32;
/// How many nodes a source may pass over for each that it adds.
const LOOKS_PER_NODE: usize = 4;
const MAX_TRIED_DOMAINS: usize = 8;

/// How soon a node has room. Nodes compare by the fields, in order, and the lowest is best.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Readiness {
    simulated: bool,
    /// When the allocations in the way must have left; the end of time if nothing says so.
    ready: Duration,
    /// Whether an allocation on the node may never leave by itself.
    has_abandoned_holder: bool,
    /// How much of the wanted room is not free yet.
    missing_percent: usize,
    holders: usize,
}

/// Nodes that together will hold a request.
struct NodeSet {
    counts: Vec<NodeCount>,
    /// That of the node that is ready last.
    last: Readiness,
    holders: usize,
}

impl NodeSet {
    fn sort_key(&self) -> impl Ord + use<> {
        (Readiness { holders: 0, ..self.last }, self.holders)
    }
}

impl Inventory {
    /// A quick check that says yes only if some `rivals` could use every node that a query could.
    pub fn is_covered_by<'a>(
        &self,
        query: &NodeQuery,
        rivals: impl Iterator<Item = &'a NodeQuery>,
    ) -> bool {
        let rivals: Vec<&NodeQuery> = rivals.filter(|rival| rival.selects_all_of(query)).collect();
        self.index.layer(Horizon::Lasting).grouping.by_shape().all(|(_, groups)| {
            let sample = &self[groups[0].sample()];
            let covers = |rival: &&NodeQuery| {
                rival.fits_amounts_wherever(query, sample) && rival.could_use_shape(sample)
            };
            !query.could_use_shape(sample) || rivals.iter().any(covers)
        })
    }

    /// At the tightest level that could hold a query, the `is_allowed` nodes that are free soonest.
    /// With them comes the question that they were asked.
    pub fn soonest_nodes(
        &self,
        query: &PlacementQuery,
        is_allowed: &dyn Fn(&Node) -> bool,
    ) -> Option<(NodeQuery, Vec<NodeCount>)> {
        // Most requests that get this far compete with one that has a reservation.
        let least = query.least_on_one_node();
        let survey = self.survey(query, &least, Access::Eventually);
        SoonestSearch { inventory: self, query, node_query: &least, survey, is_allowed }
            .emptiest_nodes(1)
            .first()?;

        for equally_tight in self.candidates(query) {
            let options = equally_tight.into_iter().filter_map(|Candidate { node_query, tier }| {
                let survey = self.survey(query, &node_query, Access::Eventually);
                let search = SoonestSearch {
                    inventory: self,
                    query,
                    node_query: &node_query,
                    survey,
                    is_allowed,
                };
                let set = search.run(tier)?;
                Some((node_query, set))
            });
            if let Some((node_query, set)) = options.min_by_key(|(_, set)| set.sort_key()) {
                return Some((node_query, set.counts));
            }
        }
        None
    }
}

struct SoonestSearch<'a> {
    inventory: &'a Inventory,
    query: &'a PlacementQuery,
    node_query: &'a NodeQuery,
    /// The room of each node once its jobs have left.
    survey: Survey<'a>,
    is_allowed: &'a dyn Fn(&Node) -> bool,
}

impl SoonestSearch<'_> {
    fn run(&self, tier: Option<usize>) -> Option<NodeSet> {
        if self.survey.room() < self.query.containers {
            return None;
        }
        if let Some(tier) = tier
            && !self.inventory.domain_tree().is_whole_cluster(tier)
        {
            let sets = self.domains_to_try(tier).into_iter().filter_map(|domain| {
                let nodes = self.survey.nodes_in(domain).filter(|&id| self.is_usable(id));
                self.best_of(nodes.collect())
            });
            return sets.min_by_key(NodeSet::sort_key);
        }

        let mut shortlist = self.emptiest_nodes(self.shortlist_length());
        let first_ending = self.inventory.nodes_by_end().take(self.max_looks());
        shortlist
            .extend(first_ending.filter(|&id| self.is_usable(id)).take(self.shortlist_length()));
        shortlist.sort_unstable();
        shortlist.dedup();
        self.best_of(shortlist)
    }

    fn shortlist_length(&self) -> usize {
        self.query.containers + SPARE_NODES
    }

    fn max_looks(&self) -> usize {
        LOOKS_PER_NODE * self.shortlist_length()
    }

    fn is_usable(&self, id: NodeId) -> bool {
        self.inventory.count_steps(1);
        self.survey.room_on(id) > 0 && (self.is_allowed)(&self.inventory[id])
    }

    /// Up to `most` usable nodes of each shape, those with the most free GPUs first.
    fn emptiest_nodes(&self, most: usize) -> Vec<NodeId> {
        let scope = self.inventory.scope(self.query, self.node_query, Horizon::Now);
        let Some(grouping) = scope.grouping() else {
            let pinned = self.query.node.iter().filter_map(|name| self.inventory.id(name));
            return pinned.filter(|&id| self.is_usable(id)).collect();
        };
        let mut emptiest = Vec::new();
        for (_, groups) in grouping.by_shape() {
            let sample = &self.inventory[groups[0].sample()];
            if self.node_query.filter_shape(sample, Access::Eventually).is_err() {
                continue;
            }
            // A node with a faulty GPU may stay the emptiest, and yet never have room.
            let with_room =
                groups.iter().rev().filter(|group| self.survey.room_on(group.sample()) > 0);
            let nodes = with_room.flat_map(|group| group.nodes());
            let looked_at = nodes.take(self.max_looks());
            emptiest.extend(looked_at.filter(|&id| self.is_usable(id)).take(most));
        }
        // Where only some nodes of a group are large enough, its sample may not be one of them.
        let large_enough = self.survey.nodes_of_partial_fits().take(self.max_looks());
        emptiest.extend(large_enough.filter(|&id| self.is_usable(id)).take(most));
        emptiest
    }

    /// The few domains of a tier that have the most free GPUs, among those with room.
    fn domains_to_try(&self, tier: usize) -> Vec<DomainId> {
        let tree = self.inventory.domain_tree();
        let rooms = Rooms::new(&self.survey, self.query.containers);
        let mut domains: Vec<DomainId> = rooms.domains_with_room(tier).collect();
        domains.sort_by_key(|&domain| Reverse(tree[domain].free_gpus));
        let mut nodes = 0;
        let mut tried = Vec::new();
        for domain in domains.into_iter().take(MAX_TRIED_DOMAINS) {
            tried.push(domain);
            nodes += tree[domain].nodes;
            if nodes >= self.max_looks() {
                break;
            }
        }
        tried
    }

    /// The readiest of some nodes, as many as hold the request.
    fn best_of(&self, nodes: Vec<NodeId>) -> Option<NodeSet> {
        let tree = self.inventory.domain_tree();
        let mut ranked = Vec::with_capacity(nodes.len());
        for id in nodes {
            let node = &self.inventory[id];
            let room = self.survey.room_on(id).min(self.query.containers);
            let position = tree.position(tree.of_node(id));
            ranked.push((self.readiness(node, room), position, &node.name, id, room));
        }
        ranked.sort_unstable();

        let mut wanted = self.query.containers;
        let mut counts = Vec::new();
        let mut holders = 0;
        for (readiness, _, _, node, room) in ranked {
            let containers = room.min(wanted);
            counts.push(NodeCount { node, containers });
            holders += readiness.holders;
            wanted -= containers;
            if wanted == 0 {
                return Some(NodeSet { counts, last: readiness, holders });
            }
        }
        None
    }

    fn readiness(&self, node: &Node, containers: usize) -> Readiness {
        let ready = self.node_query.ready_time(node, containers);
        Readiness {
            simulated: node.simulated,
            ready: ready.unwrap_or(Duration::MAX),
            has_abandoned_holder: node.holders.iter().any(|holder| holder.is_abandoned),
            missing_percent: self.missing_percent(node, containers),
            holders: node.holders.len(),
        }
    }

    /// How much of what some containers need a node has not free, by the scarcest resource.
    fn missing_percent(&self, node: &Node, containers: usize) -> usize {
        let query = self.node_query;
        let vacancy = query.vacancy(node, Availability::IncludingReserved);
        let missing = |wanted: usize, free: usize| 100 * wanted.saturating_sub(free) / wanted;
        let of_gpus = match query.whole_gpus() {
            0 => missing(containers, query.most_in(node, &vacancy)),
            gpus => missing(containers * gpus, vacancy.gpus().len()),
        };
        let wanted = query.amounts.times(containers);
        let of_amounts = (wanted - vacancy.amounts()).dominant_share_of(wanted);
        of_gpus.max((100.0 * of_amounts) as usize)
    }
}
