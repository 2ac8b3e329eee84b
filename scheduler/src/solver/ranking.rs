//! Chooses among sets of equal cost.

use std::cmp::{Ordering, Reverse};
use std::sync::OnceLock;

use serde::Serialize;

use super::budget::Budget;
use super::problem::{Score, SearchProblem};
use super::table::{Solution, SolutionTable, Subproblem};
use super::{Solver, nvlink, search};
use crate::GpuSet;

/// The sizes that the look-ahead expects of later jobs.
pub(super) const LATER_SIZES: [usize; 3] = [2, 4, 8];

type PerLaterSize<T> = [T; LATER_SIZES.len()];

/// What each later size costs at best on an empty node. A set of that cost is *ideal*.
type IdealCosts = PerLaterSize<Score>;

/// The ideal costs up to each later size; `None` where the budget ran out. They are kept apart
/// because a nearly full node needs only the small sizes, which are quickly found.
pub(super) type IdealCostCache = PerLaterSize<OnceLock<Option<IdealCosts>>>;

/// The grounds on which one set beats another, in the order in which they are tried.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Criterion {
    /// Its cost suits the policy better.
    Cost,
    /// Its narrowest NVLink cut is wider.
    NvlinkCut,
    /// It leaves better sets for later jobs.
    LookAhead,
    /// Fewer of its pairs span NUMA nodes, or its GPUs are nearer to NICs.
    Nearness,
    /// Its indices are lower.
    Index,
}

pub(super) struct Winner {
    pub gpus: GpuSet,
    pub decided_by: Criterion,
}

/// What a set leaves for later jobs. The lowest is the best.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Leftover {
    /// How many ideal sets remain of each later size, the largest size first.
    ideal_sets: Reverse<PerLaterSize<u64>>,
    /// The cost of the cheapest remaining set of each later size, the smallest size first.
    cheapest: PerLaterSize<Score>,
}

impl Leftover {
    fn new(best: &PerLaterSize<Solution>, ideal_costs: &IdealCosts) -> Self {
        let mut ideal_sets = [0; LATER_SIZES.len()];
        for (index, solution) in best.iter().enumerate() {
            if solution.score == ideal_costs[index] {
                ideal_sets[index] = solution.set_count;
            }
        }
        ideal_sets.reverse();
        Self { ideal_sets: Reverse(ideal_sets), cheapest: best.map(|solution| solution.score) }
    }
}

impl Solver {
    /// The best of `sets`, which have equal costs and are subsets of `free`.
    pub(super) fn break_tie(&self, free: GpuSet, mut sets: Vec<GpuSet>) -> Winner {
        let decided_by = self.keep_winner(free, &mut sets);
        Winner { gpus: sets[0], decided_by }
    }

    /// Applies one criterion after another until one set is left, and returns the last applied.
    fn keep_winner(&self, free: GpuSet, sets: &mut Vec<GpuSet>) -> Criterion {
        let node = &self.node;
        if sets.len() == 1 {
            return Criterion::Cost;
        }

        keep_least(sets, |set| Reverse(nvlink::narrowest_cut(node, set)));
        if sets.len() == 1 {
            return Criterion::NvlinkCut;
        }

        self.keep_best_for_later_jobs(free, sets);
        if sets.len() > 1 {
            keep_least(sets, |set| node.cost(free - set));
        }
        if sets.len() == 1 {
            return Criterion::LookAhead;
        }

        keep_least(sets, |set| node.host_distance(set));
        if sets.len() == 1 {
            return Criterion::Nearness;
        }

        keep_least(sets, GpuSet::index_order);
        Criterion::Index
    }

    /// Keeps the sets with the best [`Leftover`], or all of them if the budget runs out.
    fn keep_best_for_later_jobs(&self, free: GpuSet, sets: &mut Vec<GpuSet>) {
        let gpus_left = free.len() - sets[0].len();
        if gpus_left <= LATER_SIZES[0] {
            // At most one later set remains, and the next criterion compares its cost.
            return;
        }
        if gpus_left < LATER_SIZES[1] {
            self.keep_best_for_later_pairs(free, sets);
            return;
        }
        let largest = LATER_SIZES.iter().rposition(|&size| size <= gpus_left).unwrap_or(0);
        let largest_size = LATER_SIZES[largest];
        let ideal_costs =
            self.ideal_costs[largest].get_or_init(|| self.find_ideal_costs(largest_size));
        let Some(ideal_costs) = ideal_costs else { return };

        let mut budget = Budget::for_ties();
        let mut table = self.look_ahead_table(largest_size);
        let all_sets = sets.clone();
        keep_least(sets, |set| {
            let best = best_later_sets(&mut table, free - set, &mut budget);
            Leftover::new(&best, ideal_costs)
        });
        if budget.is_spent() {
            *sets = all_sets;
        }
    }

    /// The look-ahead where only a pair fits in what is left, which needs no search.
    fn keep_best_for_later_pairs(&self, free: GpuSet, sets: &mut Vec<GpuSet>) {
        let node = &self.node;
        let ideal_weight = node.weights(self.usable_gpus()).min();
        keep_least(sets, |set| {
            let left = free - set;
            let ideal_pairs = node.weights(left).filter(|&weight| Some(weight) == ideal_weight);
            (Reverse(ideal_pairs.count()), node.weights(left).min())
        });
    }

    fn find_ideal_costs(&self, largest_size: usize) -> Option<IdealCosts> {
        let mut budget = Budget::for_ties();
        let mut table = self.look_ahead_table(largest_size);
        let best = best_later_sets(&mut table, self.usable_gpus(), &mut budget);
        if budget.is_spent() {
            return None;
        }
        Some(best.map(|solution| solution.score))
    }

    /// A table that [`best_later_sets`] can use again and again.
    fn look_ahead_table(&self, largest_size: usize) -> SolutionTable<'_> {
        let problem = SearchProblem::cheapest(largest_size, GpuSet::EMPTY);
        let mut table = SolutionTable::new(&self.node, self.tree(), problem);
        table.counts_sets = true;
        table
    }
}

/// The cheapest sets of each later size among the `free` GPUs.
fn best_later_sets(
    table: &mut SolutionTable,
    free: GpuSet,
    budget: &mut Budget,
) -> PerLaterSize<Solution> {
    if budget.is_spent() {
        return [Solution::NONE; LATER_SIZES.len()];
    }
    table.problem = SearchProblem::cheapest(table.problem.size, free);
    search::fill(table, LATER_SIZES[0], budget);
    let root = table.tree.root();
    LATER_SIZES.map(|size| search::solve(table, Subproblem::any(root, size), budget))
}

/// Keeps the sets with the least key.
fn keep_least<K: Ord>(sets: &mut Vec<GpuSet>, mut key_of: impl FnMut(GpuSet) -> K) {
    let mut least = key_of(sets[0]);
    let mut kept = 1;
    for index in 1..sets.len() {
        let key = key_of(sets[index]);
        match key.cmp(&least) {
            Ordering::Less => {
                least = key;
                kept = 0;
            }
            Ordering::Equal => {}
            Ordering::Greater => continue,
        }
        sets[kept] = sets[index];
        kept += 1;
    }
    sets.truncate(kept);
}
