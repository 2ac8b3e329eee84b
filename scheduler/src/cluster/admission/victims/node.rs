//! The least harmful victims that free room for some containers on one node.

use smallvec::SmallVec;

use super::Work;
use super::rules::{Harm, Taken, Victim, VictimRules};
use super::selection::Selection;
use crate::GpuSet;
use crate::cluster::model::Node;
use crate::cluster::placement::{Access, NodeQuery, cost_key};

/// Enough to try every choice among eight allocations of one node.
const MAX_STEPS_PER_NODE: usize = 512;
const WORK_PER_HOLDER: Work = 4;

/// The GPUs of a node that a query could have if every allocation on it were preempted.
pub(super) fn eligible_gpus(node: &Node, query: &NodeQuery, access: Access) -> GpuSet {
    if node.closure().is_some() {
        return GpuSet::EMPTY;
    }
    query.suitable_gpus(node) & (node.gpus.available_by_preemption(access.on(node)) - node.overdue)
}

/// How many containers the node filter would allow once some GPUs are `freed`. The filter tells only
/// what fits now and on the emptied node, so each victim is taken to free its part of the difference.
fn allowed_by_filter(node: &Node, query: &NodeQuery, freed: GpuSet) -> usize {
    if query.node_filter.is_none() {
        return usize::MAX;
    }
    let Some(capacity) = query.capacity_if_selected(node) else { return 0 };
    let allocated = node.gpus.allocated;
    let gain = usize::from(capacity.ever.saturating_sub(capacity.now)) * (freed & allocated).len();
    usize::from(capacity.now) + gain.checked_div(allocated.len()).unwrap_or(0)
}

/// How many containers some GPUs of a node hold, within what the node filter allows.
pub(super) fn room_among(node: &Node, query: &NodeQuery, gpus: GpuSet) -> usize {
    let allowed = allowed_by_filter(node, query, gpus);
    if gpus.len() < query.gpus || allowed < query.least_containers() {
        return 0;
    }
    query.count_containers(node, gpus).unwrap_or(0).min(allowed)
}

/// Some victims on one node, and the room that they free.
pub(super) struct Clearing<'a> {
    pub containers: usize,
    pub victims: SmallVec<[Victim<'a>; 8]>,
    pub harm: Harm,
    /// The [`cost_key`] of the best set in the room.
    pub set_cost: u64,
}

impl Clearing<'_> {
    fn sort_key(&self) -> impl Ord + use<> {
        (self.harm.rounded(), self.set_cost, self.harm)
    }
}

/// What preemption could do on one node, beside the victims of a selection.
pub(super) struct NodeVictims<'a, 'b> {
    rules: &'b VictimRules<'a>,
    node: &'b Node,
    query: &'b NodeQuery,
    /// The eligible GPUs that need no further victim.
    free: GpuSet,
    /// With their eligible GPUs on the node, least harmful first.
    possible: SmallVec<[(Victim<'a>, GpuSet); 8]>,
    taken: Taken,
}

/// The state of the search among the subsets of a node's victims.
struct Subsets<'a> {
    containers: usize,
    chosen: SmallVec<[Victim<'a>; 8]>,
    best: Option<Clearing<'a>>,
    steps_left: usize,
}

impl<'a, 'b> NodeVictims<'a, 'b> {
    pub fn new(
        rules: &'b VictimRules<'a>,
        node: &'b Node,
        (query, access): (&'b NodeQuery, Access),
        selection: &Selection,
        work: &mut Work,
    ) -> Self {
        let eligible = eligible_gpus(node, query, access);
        let mut free = eligible - node.gpus.allocated;
        let mut possible = SmallVec::new();
        for holder in node.holders.iter().filter(|holder| holder.gpus.intersects(eligible)) {
            let allocation = &rules.view.allocations[&holder.id];
            if selection.contains(allocation.sequence) {
                free |= holder.gpus & eligible;
            } else if let Some(victim) = rules.victim(allocation)
                && rules.is_under_ceiling(victim.harm)
            {
                possible.push((victim, holder.gpus & eligible));
            }
        }
        *work += WORK_PER_HOLDER * (1 + node.holders.len());
        possible.sort_by_key(|(victim, _): &(Victim, _)| (victim.harm, victim.allocation.sequence));
        Self { rules, node, query, free, possible, taken: selection.taken.clone() }
    }

    /// How many containers fit without another victim.
    pub fn free_room(&self) -> usize {
        room_among(self.node, self.query, self.free)
    }

    /// The least harmful clearing for as many of the `wanted` containers as can be had.
    pub fn clear_up_to(&mut self, wanted: usize, work: &mut Work) -> Option<Clearing<'a>> {
        let reachable = self.possible.iter().fold(self.free, |all, &(_, gpus)| all | gpus);
        let most = room_among(self.node, self.query, reachable).min(wanted);
        (self.query.least_containers()..=most).rev().find_map(|containers| {
            let mut subsets = Subsets {
                containers,
                chosen: SmallVec::new(),
                best: None,
                steps_left: MAX_STEPS_PER_NODE,
            };
            self.try_subsets(&mut subsets, 0, self.free, Harm::default());
            *work += 2 * (MAX_STEPS_PER_NODE - subsets.steps_left);
            subsets.best
        })
    }

    /// Tries the subsets of the possible victims from position `next` on. Those chosen so far have
    /// left the GPUs `free`, with this `harm`.
    fn try_subsets(&mut self, subsets: &mut Subsets<'a>, next: usize, free: GpuSet, harm: Harm) {
        let is_beaten = |best: &Clearing| best.harm.rounded() < harm.rounded();
        if subsets.steps_left == 0 || subsets.best.as_ref().is_some_and(is_beaten) {
            return;
        }
        subsets.steps_left -= 1;

        let containers = subsets.containers;
        if allowed_by_filter(self.node, self.query, free) >= containers
            && let Ok(placement) = self.query.place(self.node, free, containers)
        {
            let set_cost = cost_key(self.query.policy, placement.cost);
            let clearing = Clearing { containers, victims: subsets.chosen.clone(), harm, set_cost };
            if subsets.best.as_ref().is_none_or(|best| clearing.sort_key() < best.sort_key()) {
                subsets.best = Some(clearing);
            }
            return;
        }

        for position in next..self.possible.len() {
            let untried = &self.possible[position..];
            let reachable = untried.iter().fold(free, |all, &(_, gpus)| all | gpus);
            if reachable.len() < containers * self.query.gpus {
                return;
            }
            let (victim, gpus) = untried[0];
            let Some(more_harm) = self.rules.harm_beside(&victim, &self.taken) else { continue };
            if !self.rules.is_under_ceiling(more_harm) {
                continue;
            }
            self.rules.take(&victim, &mut self.taken);
            subsets.chosen.push(victim);
            self.try_subsets(subsets, position + 1, free | gpus, harm.plus(more_harm));
            subsets.chosen.pop();
            self.rules.give_back(&victim, &mut self.taken);
        }
    }
}
