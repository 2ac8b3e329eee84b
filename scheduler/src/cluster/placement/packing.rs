//! The best node for a request with cores, memory or a slice, where one node is to hold it all.
//!
//! The cost of the GPUs decides first, and exactly. A fraction opens a free GPU only if no sliced
//! one has room. What remains is a matter of packing, for which a few nodes of each kind are
//! compared: the one wins whose room loses least of its worth to the learnt `demand`.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::access::Access;
use super::asking::Reply;
use super::domain_tree::FreeGpusAround;
use super::index::{Group, Horizon, PartsState, Shape};
use super::inventory::Inventory;
use super::node_query::{NodeQuery, Question, Rank};
use super::node_room::NodeShare;
use super::query::PlacementQuery;
use super::survey::{Fit, Scope, Survey};
use crate::cluster::model::{Conditions, Node, NodeId, NodeName};
use crate::resources::{Availability, GpuShare, Headroom, Slice, Slot, Vacancy};
use crate::{GpuSet, Policy};

/// How many nodes of one group are compared.
const NODES_PER_GROUP: usize = 2;
/// How many nodes are compared that have the same shape and number of free GPUs, and whose parts
/// are all idle or all in use.
const NODES_PER_FULLNESS: usize = 3;

/// A place for the request.
pub(super) struct Packed<'a> {
    pub standing: Standing<'a>,
    pub share: NodeShare,
}

/// How good a place is. Standings compare by their fields, in order, and the lowest is best.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Standing<'a> {
    pub merit: Merit,
    pub free_gpus_around: FreeGpusAround,
    pub name: &'a NodeName,
}

/// The part of a standing that does not depend on where the node is.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Merit {
    pub simulated: bool,
    pub cost_key: u64,
    /// See [`Demand::loss`](super::demand::Demand::loss).
    loss: usize,
    /// Without a GPU: how many free GPUs the request leaves without their equal part of the node.
    starved_gpus: usize,
    /// What the request leaves of a sliced GPU.
    remainder: GpuShare,
    rank: Rank,
    /// The free GPUs and MIG instances that remain, so that the fuller node wins.
    free_devices: usize,
}

/// A node that fits, and is worth comparing.
struct Sample {
    id: NodeId,
    rank: Rank,
    /// Set if the node stands for a whole group, whose nodes differ only in where they are.
    group: Option<Fit>,
}

impl Inventory {
    /// The best node for all the containers of a query, and the second best of those compared.
    pub(super) fn best_packed(
        &self,
        query: &PlacementQuery,
        node_query: &NodeQuery,
        access: Access,
    ) -> [Option<Packed<'_>>; 2] {
        let scope = self.scope(query, node_query, Horizon::of(access));

        // 1. Pick a few nodes.
        let mut samples = Vec::new();
        if node_query.takes_fractions() && query.containers == 1 && query.node.is_none() {
            samples = self.sample_sliced(&scope, node_query, access);
            // A real GPU is better than a simulated one, even if it has to be opened.
            if samples.iter().all(|sample| sample.rank.simulated) {
                let opening = self.sample(&scope, &for_one_gpu(node_query), access);
                let is_better = |sample: &Sample| samples.is_empty() || !sample.rank.simulated;
                if opening.first().is_some_and(is_better) {
                    samples = opening;
                }
            }
        } else {
            samples.extend(self.sample(&scope, node_query, access));
        }

        // 2. Compare them.
        let pack = |id, rank| self.pack(id, rank, node_query, access);
        let mut places = Vec::with_capacity(samples.len());
        let mut groups = Vec::new();
        for sample in &samples {
            let Some(place) = pack(sample.id, sample.rank) else { continue };
            groups.extend(sample.group.map(|fit| (place.standing.merit, fit)));
            places.push(place);
        }

        // 3. Of the best groups, add the nodes in the fullest domains.
        let best = places.iter().map(|place| place.standing.merit).min();
        let tied = groups.into_iter().filter(|&(merit, _)| Some(merit) == best);
        let tied = Survey::of_groups(self, scope, tied.map(|(_, fit)| fit).collect());
        for node in tied.best_two(access.is_immediate()).into_iter().flatten() {
            if places.iter().all(|place| place.share.node != node.id) {
                places.extend(pack(node.id, node.rank));
            }
        }
        places.sort_unstable_by_key(|place| place.standing);
        let mut best_first = places.into_iter();
        [best_first.next(), best_first.next()]
    }

    /// A few of the nodes that fit at the lowest cost, best rank first.
    fn sample(&self, scope: &Scope, query: &NodeQuery, access: Access) -> Vec<Sample> {
        let least_gpus = query.whole_gpus() * query.least_containers();
        let mut replies = Vec::new();
        self.ask(scope, query, access, least_gpus, |position, reply| match reply {
            Reply::Alike { answer: Err(_), .. } => {}
            Reply::Alike { answer: Ok(score), node_count } => {
                let fit = Fit::of_group(position, node_count, score);
                replies.push((score.rank, position, Headroom::default(), Some(fit)));
            }
            Reply::Unalike(unalike) => {
                replies.push((unalike.rank, position, unalike.needs(query), None));
            }
        });
        replies.sort_by_key(|&(rank, ..)| rank);

        let mut sampler = Sampler::new(self);
        for (rank, position, needs, fit) in replies {
            let cost = |rank: Rank| (rank.simulated, rank.cost_key);
            if sampler.samples.first().is_some_and(|first| cost(first.rank) < cost(rank)) {
                break;
            }
            match scope {
                Scope::Pinned(cell) => {
                    let nodes = cell.iter().map(|cell| cell.nodes[0]);
                    return nodes.map(|id| Sample { id, rank, group: None }).collect();
                }
                _ => {
                    let group = &scope.groups()[position];
                    let is_alike = fit.is_some();
                    let fits = |node: &Node| is_alike || query.score(node, access.on(node)).is_ok();
                    let whole_group = fit.filter(|_| group.key.parts == PartsState::Idle);
                    sampler.add(group, needs, (rank, whole_group), fits);
                }
            }
        }
        sampler.samples
    }

    /// A few of the nodes on which a sliced GPU has room for one fraction.
    fn sample_sliced(&self, scope: &Scope, query: &NodeQuery, access: Access) -> Vec<Sample> {
        let mut sampler = Sampler::new(self);
        let needs = query.needs();
        let fits = |node: &Node| {
            let vacancy = query.vacancy(node, access.on(node));
            query.amounts.is_within(vacancy.amounts())
                && vacancy.remainders().any(|(gpu, left)| left >= query.share_on(node, gpu))
        };
        for (_, groups) in scope.grouping().into_iter().flat_map(|all| all.by_shape()) {
            let sample = &self[groups[0].sample()];
            if query.filter_shape(sample, access).is_err() {
                continue;
            }
            self.count_steps(groups.len());
            for group in groups.iter().filter(|group| group.key.parts != PartsState::Idle) {
                sampler.add(group, needs, (Rank::without_links(sample), None), fits);
            }
        }
        sampler.samples
    }

    /// The best place on a node that fits.
    fn pack(
        &self,
        id: NodeId,
        rank: Rank,
        query: &NodeQuery,
        access: Access,
    ) -> Option<Packed<'_>> {
        self.count_steps(1);
        let node = &self[id];
        let vacancy = query.vacancy(node, access.on(node));
        let (share, _) = query.place_in((id, node), &vacancy, query.least_containers())?;

        // One fraction may do better on another sliced GPU than the one that it fills best.
        let mut others = Vec::new();
        if query.takes_fractions() && share.containers == 1 {
            for (gpu, left) in vacancy.remainders().filter(|&(gpu, _)| gpu != share.slots[0].gpu) {
                let slot = Slot { gpu, share: query.share_on(node, gpu), instance: None };
                if left >= slot.share {
                    let mut other = NodeShare { slots: vec![slot], ..share.clone() };
                    other.claim.gpus = GpuSet::one(gpu);
                    others.push(other);
                }
            }
        }

        let tree = self.domain_tree();
        let free_gpus_around = tree.free_gpus_around(tree.of_node(id));
        let places = [share].into_iter().chain(others).map(|share| {
            let merit = self.merit_of(&share, rank, access);
            Packed { standing: Standing { merit, free_gpus_around, name: &node.name }, share }
        });
        places.min_by_key(|place| place.standing)
    }

    fn merit_of(&self, share: &NodeShare, rank: Rank, access: Access) -> Merit {
        let node = &self[share.node];
        let availability =
            if access.is_immediate() { Availability::IncludingReserved } else { access.on(node) };
        let before = node.vacancy(availability);
        let mut after = before.clone();
        after.book(&share.booking());

        let free_gpus = (after.gpus() & node.gpus.usable).len();
        let mut starved_gpus = 0;
        if share.gpus().is_empty() {
            starved_gpus = served_gpus(node, &before) - served_gpus(node, &after);
        }
        let own_remainder = after.remainders().find(|&(gpu, _)| share.claim.gpus.contains(gpu));
        Merit {
            simulated: rank.simulated,
            cost_key: rank.cost_key,
            loss: self.demand.loss(node, &before, &after),
            starved_gpus,
            remainder: own_remainder.map_or(GpuShare::NONE, |(_, left)| left),
            rank,
            free_devices: free_gpus + after.instances().len(),
        }
    }
}

/// How many of a vacancy's free GPUs could each have an equal part of the node's cores and memory.
fn served_gpus(node: &Node, vacancy: &Vacancy) -> usize {
    let total = node.parts.total;
    let equal_part = total.zip(total, |amount, _| amount / node.gpus.all.len() as u64);
    (vacancy.gpus() & node.gpus.usable).len().min(vacancy.amounts().count_of(equal_part))
}

/// The question for the one whole GPU that a fraction would open.
fn for_one_gpu(fraction: &NodeQuery) -> NodeQuery {
    let question = Question::HoldsAll { containers: 1, linked: false, ideal_cost: None };
    let mut whole = NodeQuery { question, slice: None, policy: Policy::Pack, ..fraction.clone() };
    if let Some(Slice::MemoryMib(memory_mib)) = fraction.slice {
        let large_enough = Conditions { memory_mib: Some(memory_mib), ..Conditions::default() };
        whole.conditions.push(Arc::new(large_enough));
    }
    whole
}

/// Picks nodes from one group after another, within the limits on their number.
struct Sampler<'a> {
    inventory: &'a Inventory,
    samples: Vec<Sample>,
    by_fullness: FxHashMap<(Shape, u8, bool), usize>,
}

impl<'a> Sampler<'a> {
    fn new(inventory: &'a Inventory) -> Self {
        Self { inventory, samples: Vec::new(), by_fullness: FxHashMap::default() }
    }

    /// Picks among the nodes of a group that have some headroom and that fit.
    fn add(
        &mut self,
        group: &Group,
        needs: Headroom,
        (rank, whole_group): (Rank, Option<Fit>),
        fits: impl Fn(&Node) -> bool,
    ) {
        if group.by_headroom.bounds().is_some_and(|bounds| !needs.is_within(&bounds.most)) {
            return;
        }
        let key = group.key;
        let fullness = (key.shape, key.open_gpus, key.parts == PartsState::Idle);
        let picked = self.by_fullness.entry(fullness).or_default();
        let most = if whole_group.is_some() { 1 } else { NODES_PER_GROUP };
        let nodes = self.inventory.nodes_with(group, needs);
        let fitting = nodes.filter(|&id| fits(&self.inventory[id]));
        for id in fitting.take(most.min(NODES_PER_FULLNESS - *picked)) {
            self.samples.push(Sample { id, rank, group: whole_group });
            *picked += 1;
        }
    }
}
