//! One attempt of a search for victims: the best preemption among the nodes that are in reach.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use itertools::Itertools;

use super::Preemption;
use super::node::{Clearing, NodeVictims};
use super::rules::Harm;
use super::search::{SPARE_NODES, VictimSearch, WORK_PER_NEW_NODE};
use super::selection::{ClearedNodes, Selection};
use super::shortlist::Shortlist;

use crate::cluster::model::NodeId;
use crate::cluster::placement::{
    Access, Candidate, DomainId, Inventory, NodeQuery, NodeShare, Rooms,
};

/// How many domains of one tier an attempt compares.
const TRIED_DOMAINS: usize = 3;

/// A preemption that would do.
pub(super) struct Outcome {
    rank: OutcomeRank,
    pub preemption: Preemption,
    pub takes_borrowers: bool,
}

/// Ranks compare by their fields, in order, and the lowest is best.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct OutcomeRank {
    simulated: bool,
    rounded_harm: Harm,
    /// The position of the outcome's level among those of the query.
    level: usize,
    set_costs: u128,
    harm: Harm,
}

fn better(one: Option<Outcome>, other: Option<Outcome>) -> Option<Outcome> {
    one.into_iter().chain(other).min_by(|one, other| one.rank.cmp(&other.rank))
}

impl<'a> VictimSearch<'a, '_> {
    /// The best outcome at any level. The present stage has listed the nodes from `start` on.
    pub fn attempt(&mut self, shortlist: &Shortlist, start: usize) -> Option<Outcome> {
        let (earlier, latest) = shortlist.nodes.split_at(start);
        let most = self.max_compared_nodes();
        let nodes = earlier.iter().take(most).chain(latest.iter().take(most));
        let nodes: Vec<NodeId> = nodes.copied().collect();

        let mut best = None;
        for (level, equally_tight) in
            self.rules.view.inventory.candidates(self.query).iter().enumerate()
        {
            for candidate in equally_tight.iter().filter(|candidate| candidate.tier.is_none()) {
                best = better(best, self.on_one_node(&candidate.node_query, &nodes, level));
            }
            for (candidate, domain) in self.domains_to_try(equally_tight, shortlist) {
                best =
                    better(best, self.in_domain(&candidate.node_query, domain, shortlist, level));
            }
        }
        best
    }

    fn on_one_node(
        &mut self,
        query: &NodeQuery,
        nodes: &[NodeId],
        level: usize,
    ) -> Option<Outcome> {
        let inventory = self.rules.view.inventory;
        let mut best = None;
        // By name, so that equal outcomes are told apart as equal placements are.
        for &id in nodes.iter().sorted_by_key(|&&id| &inventory[id].name) {
            let mut selection = Selection::default();
            if self.clear_node(id, query, self.query.containers, &mut selection) > 0 {
                best = better(best, self.complete(selection, query, Within::Node(id), level));
            }
        }
        best
    }

    /// The few domains with the most room on the shortlist, each with its candidate.
    fn domains_to_try<'c>(
        &mut self,
        candidates: &'c [Candidate],
        shortlist: &Shortlist,
    ) -> Vec<(&'c Candidate, DomainId)> {
        let inventory = self.rules.view.inventory;
        let tree = inventory.domain_tree();
        let containers = self.query.containers;
        let mut ranked = Vec::new();
        for candidate in candidates {
            let Some(tier) = candidate.tier else { continue };
            let usable = inventory.survey(self.query, &candidate.node_query, Access::Eventually);
            if usable.room() < containers {
                continue;
            }
            // Each domain's first position on the shortlist, and its room there.
            let mut domains = BTreeMap::<DomainId, (usize, usize)>::new();
            for (position, &id) in shortlist.nodes.iter().enumerate() {
                if let Some(domain) =
                    tree.domain_in_tier(id, tier).filter(|_| usable.room_on(id) > 0)
                {
                    domains.entry(domain).or_insert((position, 0)).1 += shortlist.room_on(id);
                }
            }
            *self.work += shortlist.nodes.len();

            let free = inventory.survey(self.query, &candidate.node_query, self.access);
            let free_rooms = Rooms::new(&free, containers);
            for (domain, (position, room)) in domains {
                let room = (room + free_rooms.in_domain(domain)).min(containers);
                if room == containers || self.is_small(domain) {
                    ranked.push(((Reverse(room), position), candidate, domain));
                }
            }
        }
        let best = ranked.into_iter().k_smallest_by_key(TRIED_DOMAINS, |&(rank, ..)| rank);
        best.map(|(_, candidate, domain)| (candidate, domain)).collect()
    }

    /// Whether all nodes of a domain can be compared, and not only those on the shortlist.
    fn is_small(&self, domain: DomainId) -> bool {
        let nodes = self.rules.view.inventory.domain_tree()[domain].nodes;
        nodes <= 2 * (self.query.containers + SPARE_NODES)
    }

    fn nodes_to_try(
        &self,
        query: &NodeQuery,
        domain: DomainId,
        shortlist: &Shortlist,
    ) -> Vec<NodeId> {
        let inventory = self.rules.view.inventory;
        let tree = inventory.domain_tree();
        let usable = inventory.survey(self.query, query, Access::Eventually);
        if self.is_small(domain) {
            return usable.nodes_in(domain).collect();
        }
        let is_inside = |&id: &NodeId| usable.room_on(id) > 0 && tree.contains(domain, id);
        let listed =
            shortlist.nodes.iter().copied().filter(is_inside).take(self.max_compared_nodes());
        let free = inventory.survey(self.query, query, self.access);
        listed.chain(free.nodes_in(domain).take(self.query.containers)).unique().collect()
    }

    fn in_domain(
        &mut self,
        query: &NodeQuery,
        domain: DomainId,
        shortlist: &Shortlist,
        level: usize,
    ) -> Option<Outcome> {
        let inventory = self.rules.view.inventory;
        let containers = self.query.containers;

        // 1. Learn what each node offers: with the least harm for each container, and at most.
        let mut mildest = Vec::new();
        let mut fullest = Vec::new();
        for id in self.nodes_to_try(query, domain, shortlist) {
            let node = &inventory[id];
            let nobody = Selection::default();
            let mut victims =
                NodeVictims::new(&self.rules, node, (query, self.access), &nobody, self.work);
            let Some(full) = victims.clear_up_to(containers, self.work) else { continue };
            let full = Offer::of(id, &full);
            let least = victims.free_room().max(1);
            let partial =
                if least < full.containers { victims.clear_up_to(least, self.work) } else { None };
            mildest.push(partial.map_or(full, |partial| full.min(Offer::of(id, &partial))));
            fullest.push(full);
        }

        // 2. Clear nodes in the order of either list, and keep the better result.
        let is_same = mildest == fullest;
        let best = self.clear_in_order(query, domain, fullest, level);
        if is_same {
            best
        } else {
            better(best, self.clear_in_order(query, domain, mildest, level))
        }
    }

    fn clear_in_order(
        &mut self,
        query: &NodeQuery,
        domain: DomainId,
        mut offers: Vec<Offer>,
        level: usize,
    ) -> Option<Outcome> {
        offers.sort_unstable();
        let mut selection = Selection::default();
        let mut wanted = self.query.containers;
        for offer in &offers {
            wanted -=
                self.clear_node(offer.node, query, wanted.min(offer.containers), &mut selection);
            if wanted == 0 {
                let nodes = offers.iter().map(|offer| offer.node).collect();
                return self.complete(selection, query, Within::Domain(domain, nodes), level);
            }
        }
        None
    }

    /// Adds to a selection what frees up to `wanted` containers on a node, and says how many.
    fn clear_node(
        &mut self,
        id: NodeId,
        query: &NodeQuery,
        wanted: usize,
        selection: &mut Selection<'a>,
    ) -> usize {
        let node = &self.rules.view.inventory[id];
        let mut victims =
            NodeVictims::new(&self.rules, node, (query, self.access), selection, self.work);
        let Some(clearing) = victims.clear_up_to(wanted, self.work) else { return 0 };
        for victim in clearing.victims {
            selection.add(victim, &self.rules);
        }
        clearing.containers
    }

    /// Completes a selection that frees enough `within` a node or a domain.
    fn complete(
        &mut self,
        mut selection: Selection<'a>,
        query: &NodeQuery,
        within: Within,
        level: usize,
    ) -> Option<Outcome> {
        selection.make_room(&self.rules, self.limits, self.work)?;
        let nodes = &within.nodes(&selection, self.rules.view.inventory);
        let mut cleared = self.cleared_nodes(query, self.query.containers, nodes, &selection);
        selection.spare_needless(&self.rules, self.limits, &mut cleared);
        *self.work += WORK_PER_NEW_NODE * (nodes.len() + selection.victims.len());
        let (shares, set_costs) = cleared.place(&self.rules)?;
        self.outcome(selection, shares, level, set_costs)
    }

    pub fn cleared_nodes<'c>(
        &self,
        query: &'c NodeQuery,
        containers: usize,
        nodes: &[NodeId],
        selection: &Selection,
    ) -> ClearedNodes<'c>
    where
        Self: 'c,
    {
        let mut cleared =
            ClearedNodes { query, access: self.access, containers, freed: BTreeMap::new() };
        for &id in nodes {
            cleared.add(id, selection, &self.rules);
        }
        cleared
    }

    pub fn outcome(
        &self,
        mut selection: Selection<'a>,
        shares: Vec<NodeShare>,
        level: usize,
        set_costs: u128,
    ) -> Option<Outcome> {
        selection.add_leaving(&self.rules, self.limits)?;
        let harm = selection.harm(&self.rules);
        let simulated = self.rules.view.inventory[shares.first()?.node].simulated;
        let own_queue = self.rules.preemptor.queue;
        Some(Outcome {
            rank: OutcomeRank { simulated, rounded_harm: harm.rounded(), level, set_costs, harm },
            takes_borrowers: selection.victims.iter().any(|victim| victim.queue != own_queue),
            preemption: Preemption { shares, victims: selection.into_sequences() },
        })
    }
}

/// Where a selection is to free room.
enum Within {
    Node(NodeId),
    /// With the nodes that were compared in it.
    Domain(DomainId, Vec<NodeId>),
}

impl Within {
    /// The nodes on which the room may lie. In a domain, victims may free more nodes than they were
    /// chosen for.
    fn nodes(self, selection: &Selection, inventory: &Inventory) -> Vec<NodeId> {
        let (domain, compared) = match self {
            Self::Node(id) => return vec![id],
            Self::Domain(domain, compared) => (domain, compared),
        };
        let held = selection.victims.iter().flat_map(|victim| victim.allocation.held_gpus());
        let vacated = held.filter_map(|(name, _)| inventory.id(name));
        let inside = vacated.filter(|&id| inventory.domain_tree().contains(domain, id));
        compared.into_iter().chain(inside).unique().collect()
    }
}

/// What one node offers a gang. Offers compare by their fields, in order, and the lowest is best.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Offer {
    /// The harm for each container.
    harm_each: Harm,
    more_containers_first: Reverse<usize>,
    containers: usize,
    node: NodeId,
}

impl Offer {
    fn of(node: NodeId, clearing: &Clearing) -> Self {
        let Clearing { containers, harm, .. } = *clearing;
        let charge = harm.charge / containers;
        let harm_each = Harm { charge, lost_work: harm.lost_work / containers as u64, ..harm };
        Self { harm_each, more_containers_first: Reverse(containers), containers, node }
    }
}
