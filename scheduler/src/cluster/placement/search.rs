//! The best place for a query: the tightest level that holds it, and the best nodes there.

use std::cmp::Reverse;
use std::fmt;
use std::sync::Arc;

use smallvec::SmallVec;

use super::access::Access;
use super::caches::{FloorScope, IdealPlacement};
use super::candidates::Candidate;
use super::gang::NodeCount;
use super::inventory::Inventory;
use super::narrowest::Breadth;
use super::node_query::{NodeQuery, Rank, cost_key};
use super::node_room::NodeShare;
use super::packing::Packed;
use super::query::{Ideal, PlacementQuery};
use super::rooms::Rooms;
use crate::cluster::model::{Bottleneck, Cost, Level, LostOn, NodeId, RunnerUp};
use crate::resources::{Amounts, Claim};
use crate::solver::{JointPlacement, JointRequest};
use crate::{GpuSet, Policy};

/// Where all the containers of a query go.
pub(crate) struct ClusterPlacement {
    /// The whole GPUs. Nodes that are near each other come together.
    pub parts: SmallVec<[NodePart; 1]>,
    /// In place of `parts`, for a query without whole GPUs.
    pub unlinked: Vec<NodeShare>,
    pub cost: Cost,
    /// What holds the placement.
    pub level: Level,
    /// The name of that node or domain; `None` for the whole cluster.
    pub place: Option<Arc<str>>,
    pub bottleneck: Option<Bottleneck>,
    pub(super) breadth: Breadth,
    pub runner_up: Option<RunnerUp>,
    /// The tier of the candidate that gave the placement.
    pub(super) tier: Option<usize>,
}

impl ClusterPlacement {
    pub fn nodes(&self) -> impl Iterator<Item = NodeId> {
        let unlinked = self.unlinked.iter().map(|share| share.node);
        self.parts.iter().map(|part| part.node).chain(unlinked)
    }

    /// What the containers get on each node, if each books these amounts.
    pub fn into_shares(self, amounts: Amounts) -> Vec<NodeShare> {
        let of_part = |part: &NodePart| {
            let containers = part.request.containers;
            let claim = Claim {
                gpus: part.answer.gpus,
                amounts: amounts.times(containers),
                ..Claim::default()
            };
            NodeShare { node: part.node, containers, claim, slots: Vec::new() }
        };
        self.parts.iter().map(of_part).chain(self.unlinked).collect()
    }

    pub(super) fn new(
        parts: SmallVec<[NodePart; 1]>,
        cost: Cost,
        level: Level,
        place: Option<Arc<str>>,
    ) -> Self {
        let breadth = Breadth::default();
        Self {
            parts,
            unlinked: Vec::new(),
            cost,
            level,
            place,
            bottleneck: None,
            breadth,
            runner_up: None,
            tier: None,
        }
    }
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

    /// The containers on each node, for those without whole GPUs.
    fn choose_nodes(
        &self,
        inventory: &Inventory,
        query: &NodeQuery,
        access: Access,
        containers: usize,
    ) -> Vec<NodeCount>;
}

impl Inventory {
    /// Whether a query fits anywhere. This is much cheaper than finding where.
    pub fn fits(&self, query: &PlacementQuery, access: Access) -> bool {
        // Only a full search tells what a gang would cost.
        let depends_on_cost = query.insists_on.is_some() && query.containers > 1;
        if depends_on_cost && !matches!(access, Access::Eventually) {
            return self.find(query, access).is_some();
        }
        if query.containers == 1 && !query.is_plain() {
            return self.has_fitting_node(query, &query.least_on_one_node(), access);
        }
        self.spare_nodes(query, access).is_some()
    }

    /// How many nodes could drop out, at least, with a query still fitting; `None` if it does not
    /// fit. The cost that a gang insists on plays no part.
    pub fn spare_nodes(&self, query: &PlacementQuery, access: Access) -> Option<usize> {
        // A filter's selection is costly to make, and of no use in a cluster that is full.
        if query.node_filter.is_some()
            && self.most_containers(query.gpus, access) < query.containers
        {
            return None;
        }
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
        if query.whole_gpus() == 0 {
            return self.find_unlinked(query, access);
        }
        self.candidates(query).iter().find_map(|equally_tight| {
            let policy = equally_tight.first()?.node_query.policy;
            let placements = equally_tight
                .iter()
                .filter_map(|candidate| self.find_for_candidate(query, candidate, access));
            placements.reduce(|one, other| self.better(one, other, policy))
        })
    }

    /// The placement that another rule makes of a query that fits. Such rules know no models,
    /// so they get the one on which they reach the tightest level, and then the most NICs.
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
        let placements = families.into_iter().filter_map(|family| {
            let node_query = query.count_on_one_node(family);
            if self.survey(query, &node_query, access).room() < query.containers {
                return None;
            }
            if query.whole_gpus() == 0 {
                let counts = chooser.choose_nodes(self, &node_query, access, query.containers);
                return self.place_unlinked(&node_query, &counts, access);
            }
            let mut parts = SmallVec::new();
            for (node, gpus) in chooser.choose(self, &node_query, access, query.containers) {
                parts.push(self.node_part(&node_query, node, gpus, gpus.len() / query.gpus)?);
            }
            Some(self.placement_of(parts))
        });
        placements.min_by_key(|placement| {
            let nics = placement.bottleneck.as_ref().map(|bottleneck| bottleneck.nics);
            (placement.level, Reverse(nics))
        })
    }

    /// What an empty cluster offers a query.
    pub fn ideal(&self, query: &PlacementQuery) -> Option<Ideal> {
        self.ideal_placement(query).map(|placement| placement.ideal)
    }

    pub(super) fn ideal_placement(&self, query: &PlacementQuery) -> Option<IdealPlacement> {
        if query.containers == 1 && query.whole_gpus() == 0 {
            let ideal =
                Ideal { level: Level::Node, breadth: Breadth::default(), cost: 0, nics: None };
            return self
                .fits(query, Access::EmptyCluster)
                .then_some(IdealPlacement { ideal, floor_of: None });
        }
        // Requests whose amounts an empty cluster cannot tell apart share their ideal.
        let rounded;
        let mut query = query;
        if !query.amounts.is_none() {
            rounded = PlacementQuery { amounts: self.rounded_amounts(query), ..query.clone() };
            query = &rounded;
        }
        self.cached_ideal(query, || {
            let best = self.find(query, Access::EmptyCluster)?;
            let is_floor = best.cost.optimal && query.policy == Policy::Pack;
            let simulated = best.parts.first().is_some_and(|part| self[part.node].simulated);
            let floor_of = match best.tier {
                Some(tier) if is_floor => Some(FloorScope { tier, simulated }),
                _ => None,
            };
            let nics = best.bottleneck.map(|bottleneck| bottleneck.nics);
            let ideal =
                Ideal { level: best.level, breadth: best.breadth, cost: best.cost.value, nics };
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
        if !query.is_plain() && access.is_immediate() {
            return self.pack_on_one_node(query, node_query, access);
        }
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
                let standing = |rank: Rank| (Breadth::default(), rank.cost_key);
                lost_on(standing(best.rank), standing(second.rank), is_tied)
            };
            let place = Some(Arc::clone(&second.name.0));
            placement.runner_up = Some(RunnerUp { place, cost, lost_on });
        }
        Some(placement)
    }

    /// For whole GPUs with cores or memory.
    fn pack_on_one_node(
        &self,
        query: &PlacementQuery,
        node_query: &NodeQuery,
        access: Access,
    ) -> Option<ClusterPlacement> {
        let [best, second] = self.best_packed(query, node_query, access);
        let best = best?;
        let node = &self[best.share.node];
        let available = node_query.available_gpus(node, access.on(node));
        let part = self.node_part(node_query, best.share.node, available, query.containers)?;
        let mut placement = self.placement_of(SmallVec::from([part]));
        placement.runner_up = second.map(|second| runner_up_to(&best, &second, node_query.policy));
        Some(placement)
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
    pub(super) fn placement_of(&self, mut parts: SmallVec<[NodePart; 1]>) -> ClusterPlacement {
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
            return ClusterPlacement::new(parts, cost, level, place);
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
        let mut placement = ClusterPlacement::new(parts, cost, level, place);
        if level != Level::Nvlink {
            placement.bottleneck = self.bottleneck_of(&placement.parts);
        }
        if let Some(bottleneck) =
            placement.bottleneck.as_ref().filter(|_| self.goes_by_breadth(level))
        {
            placement.breadth =
                Breadth { nodes: placement.parts.len(), nics: Reverse(bottleneck.nics) };
        }
        placement
    }

    fn bottleneck_of(&self, parts: &[NodePart]) -> Option<Bottleneck> {
        let worst = parts.iter().min_by_key(|part| part.answer.nics)?;
        let node = &self[worst.node];
        let is_assumed = node.solver.nics().is_assumed;
        Some(Bottleneck { node: node.name.clone(), nics: worst.answer.nics.into(), is_assumed })
    }

    /// The better of two placements at one level. The other becomes its runner-up, unless it has a
    /// nearer one.
    fn better(
        &self,
        one: ClusterPlacement,
        other: ClusterPlacement,
        policy: Policy,
    ) -> ClusterPlacement {
        // By breadth, then cost, then the fuller nodes, then the fewer nodes.
        let sort_key = |placement: &ClusterPlacement| {
            let parts = &placement.parts;
            let free_gpus: usize = parts.iter().map(|part| self[part.node].free().len()).sum();
            (placement.breadth, cost_key(policy, placement.cost.value), free_gpus, parts.len())
        };
        let order = sort_key(&other).cmp(&sort_key(&one));
        let mut best = one;
        let mut second = other;
        if order.is_lt() {
            std::mem::swap(&mut best, &mut second);
        }

        let cost = second.cost.value;
        let is_nearer = |own: &RunnerUp| cost_key(policy, cost) < cost_key(policy, own.cost);
        let is_as_narrow = second.breadth == best.breadth;
        if best.runner_up.as_ref().is_none_or(|own| is_as_narrow && is_nearer(own)) {
            let lost_on =
                lost_on((best.breadth, best.cost.value), (second.breadth, cost), order.is_eq());
            best.runner_up = Some(RunnerUp { place: second.place, cost, lost_on });
        }
        let could_have_won = !second.cost.optimal && second.cost.lower_bound < best.cost.value;
        if could_have_won && is_as_narrow && policy == Policy::Pack {
            best.cost.optimal = false;
            best.cost.lower_bound = best.cost.lower_bound.min(second.cost.lower_bound);
        }
        best
    }
}

/// What decides between two placements, each given by its breadth and its cost.
pub(super) fn lost_on(winner: (Breadth, u64), loser: (Breadth, u64), is_tied: bool) -> LostOn {
    let (winners_breadth, winners_cost) = winner;
    let (losers_breadth, losers_cost) = loser;
    if winners_breadth.nodes != losers_breadth.nodes {
        LostOn::Nodes
    } else if winners_breadth.nics != losers_breadth.nics {
        LostOn::Nics
    } else if winners_cost != losers_cost {
        LostOn::Cost
    } else if is_tied {
        LostOn::Order
    } else {
        LostOn::Fragmentation
    }
}

/// A packed place as the runner-up to the best one.
pub(super) fn runner_up_to(best: &Packed, second: &Packed, policy: Policy) -> RunnerUp {
    let winner = best.standing;
    let loser = second.standing;
    let is_tied = winner.merit == loser.merit && winner.free_gpus_around == loser.free_gpus_around;
    let lost_on = if winner.merit.simulated != loser.merit.simulated {
        LostOn::Simulated
    } else {
        let by_cost = |cost_key| (Breadth::default(), cost_key);
        lost_on(by_cost(winner.merit.cost_key), by_cost(loser.merit.cost_key), is_tied)
    };
    let has_links = !second.share.claim.gpus.is_empty() && second.share.slots.is_empty();
    let cost = if has_links { cost_key(policy, loser.merit.cost_key) } else { 0 };
    RunnerUp { place: Some(Arc::clone(&loser.name.0)), cost, lost_on }
}
