//! The least harmful victims that free room for some containers on one node.

use smallvec::SmallVec;

use super::Work;
use super::rules::{Harm, Taken, Victim, VictimRules};
use super::selection::Selection;
use crate::GpuSet;
use crate::cluster::admission::plan::NOMINEE_PATIENCE;
use crate::cluster::model::Node;
use crate::cluster::placement::{Access, NodeQuery, cost_key};
use crate::resources::{Booking, Vacancy};

/// Enough to try every choice among eight allocations of one node.
const MAX_STEPS_PER_NODE: usize = 512;
const WORK_PER_HOLDER: Work = 4;

/// The vacancy of a node before any victim has left.
pub(super) fn vacancy_of(node: &Node, query: &NodeQuery, access: Access) -> Vacancy {
    if node.closure().is_some() {
        return Vacancy::default();
    }
    let mut vacancy = node.parts.vacancy_by_preemption(&node.gpus, access.on(node));
    vacancy.eligible.gpus -= node.overdue;
    vacancy.eligible.instances -= node.overdue_instances;
    query.suitable_part(node, vacancy)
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

/// How many containers a vacancy holds, within what the node filter allows.
pub(super) fn room_among(node: &Node, query: &NodeQuery, vacancy: &Vacancy) -> usize {
    let allowed = allowed_by_filter(node, query, vacancy.gpus());
    if allowed < query.least_containers() {
        return 0;
    }
    query.room_in(node, vacancy).min(allowed)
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
    /// What needs no further victim.
    free: Vacancy,
    /// With what they hold of the node, least harmful first.
    possible: SmallVec<[(Victim<'a>, &'b Booking); 8]>,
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
        let mut free = vacancy_of(node, query, access);
        let mut possible = SmallVec::new();
        for holder in &node.holders {
            if !free.is_limited_by(&holder.booking) {
                continue;
            }
            let allocation = &rules.view.allocations[&holder.id];
            // No overdue GPU keeps a search for cores or memory from a victim that never leaves.
            let give_up = allocation.notice_end().map(|end| end.saturating_add(NOMINEE_PATIENCE));
            let is_overdue =
                !query.amounts.is_none() && give_up.is_some_and(|at| at <= rules.view.now);
            if selection.contains(holder.sequence) {
                free.release(&holder.booking);
            } else if let Some(victim) = rules.victim(allocation).filter(|_| !is_overdue)
                && rules.is_under_ceiling(victim.harm)
            {
                possible.push((victim, &holder.booking));
            }
        }
        *work += WORK_PER_HOLDER * (1 + node.holders.len());
        possible.sort_by_key(|(victim, _): &(Victim, _)| (victim.harm, victim.allocation.sequence));
        Self { rules, node, query, free, possible, taken: selection.taken.clone() }
    }

    /// How many containers fit without another victim.
    pub fn free_room(&self) -> usize {
        room_among(self.node, self.query, &self.free)
    }

    /// The least harmful clearing for as many of the `wanted` containers as can be had.
    pub fn clear_up_to(&mut self, wanted: usize, work: &mut Work) -> Option<Clearing<'a>> {
        let mut reachable = self.free.clone();
        for (_, booking) in &self.possible {
            reachable.release(booking);
        }
        let most = room_among(self.node, self.query, &reachable).min(wanted);
        (self.query.least_containers()..=most).rev().find_map(|containers| {
            let mut subsets = Subsets {
                containers,
                chosen: SmallVec::new(),
                best: None,
                steps_left: MAX_STEPS_PER_NODE,
            };
            self.try_subsets(&mut subsets, 0, &self.free.clone(), Harm::default());
            *work += 2 * (MAX_STEPS_PER_NODE - subsets.steps_left);
            subsets.best
        })
    }

    /// Tries the subsets of the possible victims from position `next` on. Those chosen so far have
    /// left this much `free`, with this `harm`.
    fn try_subsets(&mut self, subsets: &mut Subsets<'a>, next: usize, free: &Vacancy, harm: Harm) {
        let is_beaten = |best: &Clearing| best.harm.rounded() < harm.rounded();
        if subsets.steps_left == 0 || subsets.best.as_ref().is_some_and(is_beaten) {
            return;
        }
        subsets.steps_left -= 1;

        let containers = subsets.containers;
        if allowed_by_filter(self.node, self.query, free.gpus()) >= containers
            && let Some(cost) = self.query.cost_in(self.node, free, containers)
        {
            let set_cost = cost_key(self.query.policy, cost);
            let clearing = Clearing { containers, victims: subsets.chosen.clone(), harm, set_cost };
            if subsets.best.as_ref().is_none_or(|best| clearing.sort_key() < best.sort_key()) {
                subsets.best = Some(clearing);
            }
            return;
        }

        for position in next..self.possible.len() {
            let untried = &self.possible[position..];
            let gpus = untried.iter().fold(free.gpus(), |all, (_, booking)| all | booking.gpus);
            let amounts = untried.iter().fold(free.amounts(), |all, (_, it)| all + it.amounts);
            let is_in_reach = (gpus & free.eligible.gpus).len()
                >= containers * self.query.whole_gpus()
                && self.query.amounts.times(containers).is_within(amounts);
            if !is_in_reach || subsets.steps_left == 0 {
                return;
            }
            let (victim, booking) = untried[0];
            let Some(more_harm) = self.rules.harm_beside(&victim, &self.taken) else { continue };
            if !self.rules.is_under_ceiling(more_harm) {
                continue;
            }
            self.rules.take(&victim, &mut self.taken);
            subsets.chosen.push(victim);
            let mut more_free = free.clone();
            more_free.release(booking);
            self.try_subsets(subsets, position + 1, &more_free, harm.plus(more_harm));
            subsets.chosen.pop();
            self.rules.give_back(&victim, &mut self.taken);
        }
    }
}
