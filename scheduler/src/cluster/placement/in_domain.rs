//! The best place for a gang within one domain of a tier.

use rustc_hash::FxHashSet;
use smallvec::SmallVec;

use super::access::Access;
use super::caches::FloorScope;
use super::domain_tree::{Domain, DomainId};
use super::gang::{Split, SplitScore};
use super::inventory::Inventory;
use super::narrowest::{Breadth, Census, DomainSplitter};
use super::node_costs::NodeCosts;
use super::node_query::NodeQuery;
use super::query::{Ideal, PlacementQuery};
use super::rooms::Rooms;
use super::search::{ClusterPlacement, NodePart, lost_on};
use crate::Policy;
use crate::cluster::model::RunnerUp;
use crate::solver::JointRequest;

/// The best split of a gang that one domain offers.
struct DomainSplit<'a> {
    domain: &'a Domain,
    split: Split,
}

/// The best two domains, and a cost below which none lies that is as narrow as the best.
struct Contest<'a> {
    best_two: Vec<DomainSplit<'a>>,
    lower_bound: u64,
}

impl Inventory {
    pub(super) fn find_in_one_domain(
        &self,
        query: &PlacementQuery,
        node_query: &NodeQuery,
        tier: usize,
        access: Access,
    ) -> Option<ClusterPlacement> {
        // 1. List the domains with room, the likeliest first.
        let survey = self.survey(query, node_query, access);
        if survey.room() < query.containers {
            return None;
        }
        let rooms = Rooms::new(&survey, query.containers);
        let domains = self.domains_to_try(&rooms, tier, query.containers, access);
        let goes_by_breadth = self.goes_by_breadth(self.domain_tree()[*domains.first()?].level);
        let mut floor = None;
        if access.is_immediate() && domains.len() > 2 {
            floor = self.floor(query, node_query, tier);
        }

        // 2. Split the gang in each domain, and keep the best two. Once the best is as good as in
        //    an empty cluster, no other domain can be better.
        let costs = NodeCosts::new(self, (node_query, access), query.containers, goes_by_breadth);
        let mut splitter = DomainSplitter::new(&rooms, costs);
        let mut contest = Contest { best_two: Vec::new(), lower_bound: u64::MAX };
        for domain in domains {
            let split = match goes_by_breadth {
                true => splitter.narrowest_first(domain, contest.worst_breadth()),
                false => Some(splitter.cheapest(domain)),
            };
            let Some(split) = split else { continue };
            contest.enter(DomainSplit { domain: &self.domain_tree()[domain], split }, floor);
            if contest.is_decided(floor) {
                break;
            }
        }
        let best = contest.best_two.first()?;

        // 3. Choose the GPUs on each node. Only here does the query's policy count.
        let node_query = NodeQuery { policy: query.policy, ..node_query.clone() };
        let mut parts = self.parts_of(&best.split, &node_query, access)?;
        if goes_by_breadth {
            self.align_rails(&mut parts);
        }
        let mut placement = self.placement_of(parts);
        placement.tier = Some(tier);
        // This is one node of an NVLink domain, whose own matrix shows no NVLink between the GPUs.
        if best.domain.level < placement.level {
            placement.level = best.domain.level;
            placement.place = best.domain.name.clone();
        }

        // 4. Say how good the placement is. The splits were compared by their packed cost, so they
        //    tell nothing of a query that spreads.
        if query.policy == Policy::Pack {
            let cost = placement.cost.value;
            let is_worse = |ideal: Ideal| (placement.breadth, cost) > (ideal.breadth, ideal.cost);
            if query.insists_on.is_some_and(is_worse) {
                return None;
            }
            placement.cost.optimal = contest.lower_bound >= cost;
            placement.cost.lower_bound = contest.lower_bound.min(cost);
            placement.runner_up =
                contest.best_two.get(1).map(|second| second.as_runner_up_to(best));
        }
        Some(placement)
    }

    fn domains_to_try(
        &self,
        rooms: &Rooms,
        tier: usize,
        containers: usize,
        access: Access,
    ) -> Vec<DomainId> {
        let tree = self.domain_tree();
        let mut domains: Vec<DomainId> = rooms.domains_with_room(tier).collect();
        if !access.is_immediate() {
            // Without their jobs most domains are alike, and one of each kind will do.
            let mut seen = FxHashSet::default();
            domains.retain(|&domain| seen.insert(rooms.fingerprint(domain)));
            return domains;
        }
        domains.sort_by_cached_key(|&domain| {
            let census =
                self.goes_by_breadth(tree[domain].level).then(|| Census::of(rooms, domain));
            let fewest_nodes =
                census.and_then(|census| census.cover(containers)).map(|cover| cover.nodes);
            (fewest_nodes, tree[domain].free_gpus)
        });
        domains
    }

    /// What no domain of a tier can beat, if the empty cluster proves that.
    fn floor(&self, query: &PlacementQuery, node_query: &NodeQuery, tier: usize) -> Option<Ideal> {
        let simulated = node_query.family.as_ref().is_some_and(|family| family.simulated);
        let in_empty_cluster = self.ideal_placement(&query.without_hold_out())?;
        let applies = in_empty_cluster.floor_of == Some(FloorScope { tier, simulated });
        applies.then_some(in_empty_cluster.ideal)
    }

    fn parts_of(
        &self,
        split: &Split,
        query: &NodeQuery,
        access: Access,
    ) -> Option<SmallVec<[NodePart; 1]>> {
        let least_nics = split.breadth.nics.0 as u8;
        let mut parts = SmallVec::with_capacity(split.counts.len());
        for count in &split.counts {
            let node = &self[count.node];
            let available = query.available_gpus(node, access.on(node));
            let request =
                JointRequest { least_nics, ..query.solver_request(available, count.containers) };
            let answer = node.solver.place_joint(&request).ok()?;
            parts.push(NodePart { node: count.node, request, answer });
        }
        Some(parts)
    }
}

impl<'a> Contest<'a> {
    /// The worst breadth with which a domain could still be among the best two.
    fn worst_breadth(&self) -> Option<Breadth> {
        self.best_two.get(1).map(|second| second.split.breadth)
    }

    fn enter(&mut self, entrant: DomainSplit<'a>, floor: Option<Ideal>) {
        let Split { breadth, mut lower_bound, .. } = entrant.split;
        if let Some(floor) = floor.filter(|floor| floor.breadth == breadth) {
            lower_bound = lower_bound.max(floor.cost);
        }
        match self.best_two.first().map(|best| best.split.breadth) {
            Some(best) if best < breadth => {}
            Some(best) if best == breadth => self.lower_bound = self.lower_bound.min(lower_bound),
            _ => self.lower_bound = lower_bound,
        }
        self.best_two.push(entrant);
        self.best_two.sort_by_key(DomainSplit::sort_key);
        self.best_two.truncate(2);
    }

    fn is_decided(&self, floor: Option<Ideal>) -> bool {
        let [best, _] = self.best_two.as_slice() else { return false };
        floor.is_some_and(|floor| {
            best.split.breadth == floor.breadth && best.split.score.cost() == floor.cost
        })
    }
}

impl DomainSplit<'_> {
    fn sort_key(&self) -> (Breadth, SplitScore) {
        (self.split.breadth, self.split.score)
    }

    fn as_runner_up_to(&self, best: &Self) -> RunnerUp {
        let standing = |each: &Self| (each.split.breadth, each.split.score.cost());
        let is_tied =
            self.split.score == best.split.score && self.domain.free_gpus == best.domain.free_gpus;
        let lost_on = lost_on(standing(best), standing(self), is_tied);
        RunnerUp { place: self.domain.name.clone(), cost: self.split.score.cost(), lost_on }
    }
}
