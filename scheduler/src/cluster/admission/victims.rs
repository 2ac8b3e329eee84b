//! The cheapest victims whose leaving frees a good set for one preemptor, and room under its
//! limits.
//!
//! A *good set* on a node is the best that preemption could free there. Nodes where that is as good
//! as on the empty node go first, and among those the one with the lowest [`PreemptionCost`].

use std::collections::BTreeSet;

use super::entry::PendingEntry;
use super::limits::{Limit, Limits};
use super::victim_rules::{Victim, VictimRules};
use super::view::AdmissionView;
use crate::GpuSet;
use crate::cluster::model::{Allocation, AllocationSpec, Node, NodeId};
use crate::cluster::placement::{
    Candidate, NodeQuery, NodeScore, PlacementQuery, PreemptionCost, ScoreTree, SortKey,
    UnfitReason,
};
use crate::resources::Availability;

/// Enough to try every choice among eight allocations of one node.
const MAX_STEPS_PER_NODE: usize = 512;

/// The result of a search.
pub(super) struct Preemption {
    /// The GPUs that the preemptor would get.
    pub gpus: Vec<(NodeId, GpuSet)>,
    /// The sequence numbers of the victims.
    pub victims: BTreeSet<u64>,
}

/// Victims, and the GPUs that their leaving frees, as far as they are chosen.
#[derive(Default)]
struct Selection<'a> {
    victims: Vec<Victim<'a>>,
    gpus: Vec<(NodeId, GpuSet)>,
    cost: PreemptionCost,
    /// Whether some node's set is worse than the empty node's.
    is_worse_than_ideal: bool,
}

impl<'a> Selection<'a> {
    fn contains(&self, allocation: &Allocation) -> bool {
        self.victims.iter().any(|victim| victim.allocation.sequence == allocation.sequence)
    }

    fn add(&mut self, victim: Victim<'a>) {
        if !self.contains(victim.allocation) {
            self.cost = self.cost.plus(victim.cost);
            self.victims.push(victim);
        }
    }
}

fn best<'a>(selections: impl Iterator<Item = Selection<'a>>) -> Option<Selection<'a>> {
    selections.min_by_key(|selection| (selection.is_worse_than_ideal, selection.cost))
}

pub(super) struct VictimSearch<'a> {
    view: &'a AdmissionView<'a>,
    limits: &'a Limits<'a>,
    rules: VictimRules<'a>,
    query: PlacementQuery,
    availability: Availability,
}

impl<'a> VictimSearch<'a> {
    pub fn new(
        view: &'a AdmissionView<'a>,
        limits: &'a Limits<'a>,
        preemptor: &'a PendingEntry<'a>,
        spec: &AllocationSpec,
    ) -> Self {
        Self {
            view,
            limits,
            rules: VictimRules { view, preemptor },
            query: PlacementQuery::of(spec),
            availability: view.availability_for(preemptor, view.reserved_for().as_ref(), false),
        }
    }

    /// The best preemption at the tightest level that has one; `None` if it would take no victim.
    pub fn run(&self) -> Option<Preemption> {
        let candidates = self.view.inventory.candidates(&self.query);
        let selection = candidates.iter().find_map(|equally_tight| {
            best(equally_tight.iter().filter_map(|candidate| self.select_for(candidate)))
        })?;
        if selection.victims.is_empty() {
            return None;
        }
        let victims = selection.victims.iter().map(|victim| victim.allocation.sequence).collect();
        Some(Preemption { gpus: selection.gpus, victims })
    }

    fn select_for(&self, candidate: &Candidate) -> Option<Selection<'a>> {
        let node_query = &candidate.node_query;
        // 1. Score each node by what it would cost to clear as much of it as can be.
        let shape = self.view.inventory.domain_tree_for(&self.query);
        let scores = ScoreTree::new(shape, true, |id| self.score_node(id, node_query));

        let vertices = candidate.vertices_to_try(&scores, self.query.containers);
        best(vertices.into_iter().filter_map(|vertex| {
            // 2. In each domain that is tried, clear the best nodes until all containers fit.
            let mut selection = self.clear_nodes_below(&scores, vertex, node_query)?;
            // 3. Add victims, on any node, until the preemptor is within its limits.
            for limit in self.limits.on(self.rules.preemptor) {
                self.make_room_under(&limit, &mut selection)?;
            }
            Some(selection)
        }))
    }

    fn score_node(&self, id: NodeId, node_query: &NodeQuery) -> Result<NodeScore, UnfitReason> {
        let mut selection = Selection::default();
        let containers = self.clear_node(id, node_query, usize::MAX, &mut selection);
        let containers = containers.ok_or(UnfitReason::TooFewFreeGpus)?;
        let simulated = self.view.inventory[id].simulated;
        let Selection { is_worse_than_ideal, cost, .. } = selection;
        let sort_key = SortKey::for_preemption(simulated, is_worse_than_ideal, cost, containers);
        Ok(NodeScore { containers, sort_key })
    }

    fn clear_nodes_below(
        &self,
        scores: &ScoreTree,
        vertex: usize,
        node_query: &NodeQuery,
    ) -> Option<Selection<'a>> {
        let mut selection = Selection::default();
        let mut wanted = self.query.containers;
        for node in scores.sorted_below(vertex) {
            wanted -= self.clear_node(node.id, node_query, wanted, &mut selection).unwrap_or(0);
            if wanted == 0 {
                return Some(selection);
            }
        }
        None
    }

    /// Adds to a selection what frees up to `wanted` containers on a node, and says how many.
    fn clear_node(
        &self,
        id: NodeId,
        node_query: &NodeQuery,
        wanted: usize,
        selection: &mut Selection<'a>,
    ) -> Option<usize> {
        let node = &self.view.inventory[id];
        if node.closure().is_some() {
            return None;
        }
        let suitable = node_query.suitable_gpus(node).ok()?;
        let eligible = suitable & node.gpus.available_by_preemption(self.availability);

        // 1. List the possible victims, cheapest first. Those already selected leave for nothing.
        let mut free = eligible - node.gpus.allocated;
        let mut possible = Vec::new();
        for holder in node.holders.iter().filter(|holder| holder.gpus.intersects(eligible)) {
            let allocation = &self.view.allocations[&holder.id];
            let gpus = holder.gpus & eligible;
            if selection.contains(allocation) {
                free |= gpus;
            } else if let Some(victim) = self.rules.victim(allocation, gpus) {
                possible.push(victim);
            }
        }
        possible.sort_by_key(|victim| (victim.cost, victim.allocation.sequence));

        // 2. Take as many as the quotas allow, to learn what a good set is on this node.
        let reachable = free | self.most_freed_by(&possible, &selection.victims);
        let containers = node_query.count_containers(node, reachable).ok()?.min(wanted);
        let good_set = node_query.place(node, reachable, containers).ok()?;

        // 3. Find the cheapest victims that free a set as good.
        let mut search = SubsetSearch {
            rules: &self.rules,
            node,
            node_query,
            containers,
            good_cost: good_set.cost,
            taken: &mut selection.victims,
            best: None,
            steps_left: MAX_STEPS_PER_NODE,
        };
        search.try_subsets(&possible, free, PreemptionCost::default());
        let gpus = search.best.map_or(good_set.gpus, |best| best.gpus);

        for victim in possible {
            if victim.gpus.intersects(gpus) {
                selection.add(victim);
            }
        }
        selection.gpus.push((id, gpus));
        if let Ok(ideal) = node_query.place(node, suitable, containers) {
            selection.is_worse_than_ideal |= ideal.cost != good_set.cost;
        }
        Some(containers)
    }

    /// The GPUs of the `possible` victims that may all be taken, in order, beside those `selected`.
    fn most_freed_by(&self, possible: &[Victim<'a>], selected: &[Victim<'a>]) -> GpuSet {
        let mut taken = selected.to_vec();
        let mut freed = GpuSet::EMPTY;
        for victim in possible {
            if self.rules.may_take(victim, &taken) {
                taken.push(*victim);
                freed |= victim.gpus;
            }
        }
        freed
    }

    /// Adds victims to a selection until the preemptor is within a limit; `None` if there are too
    /// few.
    fn make_room_under(&self, limit: &Limit, selection: &mut Selection<'a>) -> Option<()> {
        let counts = |victim: &Victim| {
            self.limits.counts_against(&self.view.entry_of(victim.allocation), limit)
        };
        let selected = selection.victims.iter().filter(|victim| counts(victim));
        let freed: usize = selected.map(Victim::total_gpus).sum();
        let needed = limit.used + self.rules.preemptor.gpus;
        let mut excess = needed.saturating_sub(limit.maximum + freed);
        if excess == 0 {
            return Some(());
        }

        let mut possible = Vec::new();
        for allocation in self.view.allocations.live_from(0) {
            if let Some(victim) = self.rules.victim(allocation, GpuSet::EMPTY)
                && counts(&victim)
                && !selection.contains(allocation)
            {
                possible.push(victim);
            }
        }
        possible.sort_by_key(|victim| victim.cost);

        // Takes the cheapest victims until they are enough.
        let mut taken = selection.victims.clone();
        let mut added_gpus = 0;
        for victim in possible {
            if added_gpus < excess && self.rules.may_take(&victim, &taken) {
                added_gpus += victim.total_gpus();
                taken.push(victim);
            }
        }

        // Selects them in reverse, since a large last victim can make earlier ones needless.
        let added = taken.split_off(selection.victims.len());
        for victim in added.into_iter().rev() {
            excess = excess.saturating_sub(victim.total_gpus());
            selection.add(victim);
            if excess == 0 {
                return Some(());
            }
        }
        None
    }
}

/// Tries the subsets of the possible victims on one node, the cheapest victims first.
struct SubsetSearch<'a, 'b> {
    rules: &'b VictimRules<'a>,
    node: &'b Node,
    node_query: &'b NodeQuery,
    containers: usize,
    /// The cost of a good set.
    good_cost: u64,
    /// The victims on other nodes, then the subset that is being tried. The search restores the
    /// list.
    taken: &'b mut Vec<Victim<'a>>,
    best: Option<FreedSet>,
    steps_left: usize,
}

/// A good set, and what it costs to free.
#[derive(Clone, Copy)]
struct FreedSet {
    gpus: GpuSet,
    cost: PreemptionCost,
}

impl<'a> SubsetSearch<'a, '_> {
    fn good_set_among(&self, free: GpuSet) -> Option<GpuSet> {
        let placement = self.node_query.place(self.node, free, self.containers).ok()?;
        self.node_query.is_as_good(placement.cost, self.good_cost).then_some(placement.gpus)
    }

    /// Tries the subsets of the `undecided` victims. Those taken so far have left the GPUs `free`,
    /// at this `cost`.
    fn try_subsets(&mut self, undecided: &[Victim<'a>], free: GpuSet, cost: PreemptionCost) {
        if self.steps_left == 0 || self.best.is_some_and(|best| best.cost <= cost) {
            return;
        }
        self.steps_left -= 1;
        if let Some(gpus) = self.good_set_among(free) {
            self.best = Some(FreedSet { gpus, cost });
            return;
        }

        let [next, others @ ..] = undecided else { return };
        let reachable = undecided.iter().fold(free, |all, victim| all | victim.gpus);
        if self.good_set_among(reachable).is_none() {
            return;
        }
        if self.rules.may_take(next, self.taken) {
            self.taken.push(*next);
            self.try_subsets(others, free | next.gpus, cost.plus(next.cost));
            self.taken.pop();
        }
        self.try_subsets(others, free, cost);
    }
}
