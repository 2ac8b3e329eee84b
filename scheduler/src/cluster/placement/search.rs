//! The best place for a query: the tightest level that holds it, and the lowest cost there.

use std::fmt;
use std::sync::Arc;

use rustc_hash::FxHashSet;
use smallvec::SmallVec;

use super::access::Access;
use super::caches::{FloorScope, IdealPlacement};
use super::candidates::Candidate;
use super::domain_tree::{Domain, DomainId};
use super::gang::{GangSearch, Split};
use super::inventory::Inventory;
use super::node_costs::NodeCosts;
use super::node_query::{NodeQuery, cost_key};
use super::query::{Ideal, PlacementQuery};
use super::rooms::Rooms;
use crate::cluster::model::{Cost, Level, LostOn, NodeId, RunnerUp};
use crate::solver::{JointPlacement, JointRequest};
use crate::{GpuSet, Policy};

/// Where all the containers of a query go.
pub(crate) struct ClusterPlacement {
    /// Nodes that are near each other come together.
    pub parts: SmallVec<[NodePart; 1]>,
    pub cost: Cost,
    /// What holds the placement.
    pub level: Level,
    /// The name of that node or domain; `None` for the whole cluster.
    pub place: Option<Arc<str>>,
    pub runner_up: Option<RunnerUp>,
    /// The tier of the candidate that gave the placement.
    tier: Option<usize>,
}

/// One node's part of a placement.
pub(crate) struct NodePart {
    pub node: NodeId,
    /// What the node's solver was asked.
    pub request: JointRequest,
    /// What the node's solver answered.
    pub answer: JointPlacement,
}

/// Another rule for choosing among the free GPUs, which a simulation compares with ours.
pub(crate) trait Chooser: fmt::Debug + Send {
    /// The GPUs on each node, for containers that are known to fit.
    fn choose(
        &self,
        inventory: &Inventory,
        query: &NodeQuery,
        access: Access,
        containers: usize,
    ) -> Vec<(NodeId, GpuSet)>;
}

/// The best split of a gang that one domain offers.
struct DomainSplit<'a> {
    domain: &'a Domain,
    split: Split,
}

impl Inventory {
    /// Whether a query fits anywhere. This is much cheaper than finding where.
    pub fn fits(&self, query: &PlacementQuery, access: Access) -> bool {
        // Only a full search tells what a gang would cost.
        let depends_on_cost = query.insists_on.is_some() && query.containers > 1;
        if depends_on_cost && !matches!(access, Access::Eventually) {
            return self.find(query, access).is_some();
        }
        self.spare_nodes(query, access).is_some()
    }

    /// How many nodes could drop out, at least, with a query still fitting; `None` if it does not
    /// fit. The cost that a gang insists on plays no part.
    pub fn spare_nodes(&self, query: &PlacementQuery, access: Access) -> Option<usize> {
        // One question tells most gangs that do not fit, whatever their levels and models.
        let is_gang = query.containers > 1;
        if is_gang
            && self.survey(query, &query.least_on_one_node(), access).room() < query.containers
        {
            return None;
        }
        // In reverse, since the widest candidates are the likeliest to have room.
        self.candidates(query).iter().rev().flatten().find_map(|candidate| {
            let survey = self.survey(query, &candidate.node_query, access);
            let needed_losses =
                |room: usize| (room - query.containers) / survey.most_on_one_node() + 1;
            if survey.room() < query.containers {
                return None;
            }
            let losses = match candidate.tier {
                // The query fits until each domain with room has lost too many nodes.
                Some(tier) if !self.domain_tree().is_whole_cluster(tier) => {
                    let rooms = Rooms::new(&survey, query.containers);
                    let domains = rooms.domains_with_room(tier);
                    domains.map(|domain| needed_losses(rooms.in_domain(domain))).sum()
                }
                _ => needed_losses(survey.room()),
            };
            losses.checked_sub(1)
        })
    }

    /// The best placement of a query.
    pub fn find(&self, query: &PlacementQuery, access: Access) -> Option<ClusterPlacement> {
        self.candidates(query).iter().find_map(|equally_tight| {
            let policy = equally_tight.first()?.node_query.policy;
            let placements = equally_tight
                .iter()
                .filter_map(|candidate| self.find_for_candidate(query, candidate, access));
            placements.reduce(|one, other| self.better(one, other, policy))
        })
    }

    /// The placement that another rule makes of a query that fits.
    pub fn find_with_chooser(
        &self,
        chooser: &dyn Chooser,
        query: &PlacementQuery,
        access: Access,
    ) -> Option<ClusterPlacement> {
        let families = match query.containers {
            1 => vec![None],
            _ => self.families_for(query).into_iter().map(Some).collect(),
        };
        let mut node_queries = families.into_iter().map(|family| query.count_on_one_node(family));
        let node_query = node_queries
            .find(|node_query| self.survey(query, node_query, access).room() >= query.containers)?;
        let mut parts = SmallVec::new();
        for (node, gpus) in chooser.choose(self, &node_query, access, query.containers) {
            parts.push(self.node_part(&node_query, node, gpus, gpus.len() / query.gpus)?);
        }
        Some(self.placement_of(parts))
    }

    /// What an empty cluster offers a query.
    pub fn ideal(&self, query: &PlacementQuery) -> Option<Ideal> {
        self.ideal_placement(query).map(|placement| placement.ideal)
    }

    fn ideal_placement(&self, query: &PlacementQuery) -> Option<IdealPlacement> {
        self.cached_ideal(query, || {
            let best = self.find(query, Access::EmptyCluster)?;
            let is_floor = best.cost.optimal && query.policy == Policy::Pack;
            let simulated = self[best.parts[0].node].simulated;
            let floor_of = match best.tier {
                Some(tier) if is_floor => Some(FloorScope { tier, simulated }),
                _ => None,
            };
            let ideal = Ideal { level: best.level, cost: best.cost.value };
            Some(IdealPlacement { ideal, floor_of })
        })
    }

    fn find_for_candidate(
        &self,
        query: &PlacementQuery,
        candidate: &Candidate,
        access: Access,
    ) -> Option<ClusterPlacement> {
        match candidate.tier {
            None => self.find_on_one_node(query, &candidate.node_query, access),
            Some(tier) => self.find_in_one_domain(query, &candidate.node_query, tier, access),
        }
    }

    fn find_on_one_node(
        &self,
        query: &PlacementQuery,
        node_query: &NodeQuery,
        access: Access,
    ) -> Option<ClusterPlacement> {
        let survey = self.survey(query, node_query, access);
        let [best, second] = survey.best_two(access.is_immediate());
        let best = best?;
        let node = &self[best.id];
        let available = node_query.available_gpus(node, access.on(node));
        let part = self.node_part(node_query, best.id, available, query.containers)?;
        let mut placement = self.placement_of(SmallVec::from([part]));

        if let Some(second) = second {
            let cost = cost_key(node_query.policy, second.rank.cost_key);
            let lost_on = if second.rank.simulated != best.rank.simulated {
                LostOn::Simulated
            } else {
                let is_tied =
                    second.rank == best.rank && second.free_gpus_around == best.free_gpus_around;
                lost_on(best.rank.cost_key, second.rank.cost_key, is_tied)
            };
            let place = Some(Arc::clone(&second.name.0));
            placement.runner_up = Some(RunnerUp { place, cost, lost_on });
        }
        Some(placement)
    }

    fn find_in_one_domain(
        &self,
        query: &PlacementQuery,
        node_query: &NodeQuery,
        tier: usize,
        access: Access,
    ) -> Option<ClusterPlacement> {
        // 1. List the domains with room, fullest first.
        let tree = self.domain_tree();
        let survey = self.survey(query, node_query, access);
        if survey.room() < query.containers {
            return None;
        }
        let rooms = Rooms::new(&survey, query.containers);
        let mut domains: Vec<DomainId> = rooms.domains_with_room(tier).collect();
        if domains.is_empty() {
            return None;
        }
        let mut floor = None;
        if access.is_immediate() {
            domains.sort_by_key(|&domain| tree[domain].free_gpus);
            if domains.len() > 2 {
                floor = self.cost_floor(query, node_query, tier);
            }
        } else {
            // Without their jobs most domains are alike, and one of each kind will do.
            let mut seen = FxHashSet::default();
            domains.retain(|&domain| seen.insert(rooms.fingerprint(domain)));
        }

        // 2. Split the gang in each domain, and keep the best two. Once the best costs what it
        //    would in an empty cluster, no other domain can be cheaper.
        let costs = NodeCosts::new(self, &rooms, node_query, access, query.containers);
        let mut search = GangSearch::new(costs);
        let mut best_two = Vec::<DomainSplit>::new();
        let mut lower_bound = u64::MAX;
        for domain in domains {
            let split = search.split_in(domain);
            lower_bound = lower_bound.min(split.lower_bound.max(floor.unwrap_or(0)));
            best_two.push(DomainSplit { domain: &tree[domain], split });
            best_two.sort_by_key(|tried| tried.split.score);
            best_two.truncate(2);
            if best_two.len() == 2 && Some(best_two[0].split.score.cost()) == floor {
                break;
            }
        }
        let best = &best_two[0];

        // 3. Choose the GPUs on each node. Only here does the query's policy count.
        let node_query = NodeQuery { policy: query.policy, ..node_query.clone() };
        let mut parts = SmallVec::with_capacity(best.split.counts.len());
        for count in &best.split.counts {
            let node = &self[count.node];
            let available = node_query.available_gpus(node, access.on(node));
            parts.push(self.node_part(&node_query, count.node, available, count.containers)?);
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
            if query.insists_on.is_some_and(|ideal| cost > ideal.cost) {
                return None;
            }
            placement.cost.optimal = lower_bound >= cost;
            placement.cost.lower_bound = lower_bound.min(cost);
            placement.runner_up = best_two.get(1).map(|second| second.as_runner_up_to(best));
        }
        Some(placement)
    }

    /// A cost below which no domain of a tier can hold the gang, if the empty cluster proves one.
    fn cost_floor(
        &self,
        query: &PlacementQuery,
        node_query: &NodeQuery,
        tier: usize,
    ) -> Option<u64> {
        let simulated = node_query.family.as_ref().is_some_and(|family| family.simulated);
        let in_empty_cluster = self.ideal_placement(&query.without_hold_out())?;
        let applies = in_empty_cluster.floor_of == Some(FloorScope { tier, simulated });
        applies.then_some(in_empty_cluster.ideal.cost)
    }

    fn node_part(
        &self,
        node_query: &NodeQuery,
        node: NodeId,
        available: GpuSet,
        containers: usize,
    ) -> Option<NodePart> {
        let answer = node_query.place(&self[node], available, containers).ok()?;
        Some(NodePart { node, request: node_query.solver_request(available, containers), answer })
    }

    /// Adds up the cost of some parts, and finds what holds them.
    fn placement_of(&self, mut parts: SmallVec<[NodePart; 1]>) -> ClusterPlacement {
        let mut cost = Cost { value: 0, optimal: true, lower_bound: 0 };
        for part in &parts {
            cost.value += part.answer.cost;
            cost.optimal &= part.answer.optimal;
            cost.lower_bound += part.answer.lower_bound;
        }

        if let [only] = parts.as_slice() {
            let is_over_nvlink = only.answer.linked && only.answer.gpus.len() > 1;
            let level = if is_over_nvlink { Level::Nvlink } else { Level::Node };
            let place = Some(Arc::clone(&self[only.node].name.0));
            return ClusterPlacement { parts, cost, level, place, runner_up: None, tier: None };
        }

        let tree = self.domain_tree();
        parts.sort_by_key(|part| {
            (tree.position(tree.of_node(part.node)), self.index.name(part.node))
        });
        let span = tree.span(parts.iter().map(|part| (part.node, part.answer.gpus.len())));
        cost.value += span.cost;
        cost.lower_bound += span.cost;
        let level = tree[span.domain].level;
        let place = tree[span.domain].name.clone();
        ClusterPlacement { parts, cost, level, place, runner_up: None, tier: None }
    }

    /// The better of two placements at one level. The other becomes its runner-up, unless it has a
    /// nearer one.
    fn better(
        &self,
        one: ClusterPlacement,
        other: ClusterPlacement,
        policy: Policy,
    ) -> ClusterPlacement {
        // By cost, then the fuller nodes, then the fewer nodes.
        let sort_key = |placement: &ClusterPlacement| {
            let parts = &placement.parts;
            let free_gpus: usize = parts.iter().map(|part| self[part.node].free().len()).sum();
            (cost_key(policy, placement.cost.value), free_gpus, parts.len())
        };
        let order = sort_key(&other).cmp(&sort_key(&one));
        let mut best = one;
        let mut second = other;
        if order.is_lt() {
            std::mem::swap(&mut best, &mut second);
        }

        let cost = second.cost.value;
        let is_nearer = |own: &RunnerUp| cost_key(policy, cost) < cost_key(policy, own.cost);
        if best.runner_up.as_ref().is_none_or(is_nearer) {
            let lost_on = lost_on(best.cost.value, cost, order.is_eq());
            best.runner_up = Some(RunnerUp { place: second.place, cost, lost_on });
        }
        let could_have_won = !second.cost.optimal && second.cost.lower_bound < best.cost.value;
        if could_have_won && policy == Policy::Pack {
            best.cost.optimal = false;
            best.cost.lower_bound = best.cost.lower_bound.min(second.cost.lower_bound);
        }
        best
    }
}

impl DomainSplit<'_> {
    fn as_runner_up_to(&self, best: &Self) -> RunnerUp {
        let cost = self.split.score.cost();
        let is_tied =
            self.split.score == best.split.score && self.domain.free_gpus == best.domain.free_gpus;
        let lost_on = lost_on(best.split.score.cost(), cost, is_tied);
        RunnerUp { place: self.domain.name.clone(), cost, lost_on }
    }
}

fn lost_on(winning_cost: u64, losing_cost: u64, is_tied: bool) -> LostOn {
    if winning_cost != losing_cost {
        LostOn::Cost
    } else if is_tied {
        LostOn::Order
    } else {
        LostOn::Fragmentation
    }
}
