//! Chooses among sets of equal cost.

use std::cmp::{Ordering, Reverse};
use std::sync::OnceLock;

use serde::Serialize;
use tightknit_topology::MAX_GPUS;

use super::Solver;
use super::budget::Budget;
use super::goal::{Goal, Score};
use super::nvlink;
use super::search::{Ask, Cell, Search};
use super::shape::Shape;
use crate::GpuSet;

/// The sizes that the look-ahead expects of later jobs.
pub(super) const LATER_SIZES: [usize; 3] = [2, 4, 8];

type ForLaterSizes<T> = [T; LATER_SIZES.len()];
/// What each later size costs at best on an empty node.
type IdealCosts = ForLaterSizes<Score>;
/// By the largest size that is asked for. A nearly full node needs only the small ones, which are quickly found.
pub(super) type KnownIdeals = ForLaterSizes<OnceLock<Option<IdealCosts>>>;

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

impl Solver {
    /// The best of `sets`, which have equal costs, and what decided.
    pub(super) fn rank(&self, free: GpuSet, mut sets: Vec<GpuSet>) -> (GpuSet, Criterion) {
        let shape = &self.shape;
        let decided_by = if sets.len() == 1 {
            Criterion::Cost
        } else if narrow(&mut sets, |set| Reverse(nvlink::narrowest_cut(shape, set))) {
            Criterion::NvlinkCut
        } else if self.narrow_by_later_jobs(free, &mut sets)
            || narrow(&mut sets, |set| shape.cost(free - set))
        {
            Criterion::LookAhead
        } else if narrow(&mut sets, |set| distance(shape, set)) {
            Criterion::Nearness
        } else {
            narrow(&mut sets, GpuSet::index_order);
            Criterion::Index
        };
        (sets[0], decided_by)
    }

    /// Prefers to leave the most sets that are as good as an empty node's, the largest size first,
    /// and then the cheapest set of each size, the smallest first.
    fn narrow_by_later_jobs(&self, free: GpuSet, sets: &mut Vec<GpuSet>) -> bool {
        let left = free.len() - sets[0].len();
        if left <= LATER_SIZES[0] {
            // At most one set remains, and its cost is compared next.
            return false;
        }
        if left < LATER_SIZES[1] {
            return self.narrow_by_later_pairs(free, sets);
        }
        let largest = LATER_SIZES.iter().rposition(|&size| size <= left).unwrap_or(0);
        let Some(ideal) = self.ideal[largest].get_or_init(|| self.ideal_costs(left)) else {
            return false;
        };
        let mut budget = Budget::for_ties();
        let mut search = self.later_search(left);
        let before = sets.clone();
        narrow(sets, |set| {
            let best = best_later_sets(&mut search, free - set, &mut budget);
            let mut ideal_sets: ForLaterSizes<u64> =
                std::array::from_fn(
                    |at| if best[at].score == ideal[at] { best[at].ways } else { 0 },
                );
            ideal_sets.reverse();
            (Reverse(ideal_sets), best.map(|cell| cell.score))
        });
        if budget.is_spent() {
            *sets = before;
        }
        sets.len() == 1
    }

    /// The same where only a pair fits what is left, which needs no search.
    fn narrow_by_later_pairs(&self, free: GpuSet, sets: &mut Vec<GpuSet>) -> bool {
        let weights = |set: GpuSet| set.pairs().map(|(a, b)| self.shape.edge(a, b).weight);
        let ideal = weights(self.usable_gpus()).min();
        narrow(sets, |set| {
            let ideal_pairs = weights(free - set).filter(|&weight| Some(weight) == ideal).count();
            (Reverse(ideal_pairs), weights(free - set).min())
        })
    }

    fn ideal_costs(&self, left: usize) -> Option<IdealCosts> {
        let mut budget = Budget::for_ties();
        let best = best_later_sets(&mut self.later_search(left), self.usable_gpus(), &mut budget);
        (!budget.is_spent()).then(|| best.map(|cell| cell.score))
    }

    fn later_search(&self, left: usize) -> Search<'_> {
        let largest = LATER_SIZES.into_iter().rfind(|&size| size <= left).unwrap_or(0);
        let mut search =
            Search::new(&self.shape, self.tree(), Goal::cheapest(largest, GpuSet::EMPTY));
        search.counts_ways = true;
        search
    }
}

fn best_later_sets(search: &mut Search, free: GpuSet, budget: &mut Budget) -> ForLaterSizes<Cell> {
    if budget.is_spent() {
        return [Cell::NONE; LATER_SIZES.len()];
    }
    search.goal = Goal::cheapest(search.goal.size, free);
    search.fill(LATER_SIZES[0], budget);
    LATER_SIZES
        .map(|size| search.answer(Ask { group: search.tree.root(), size, spanning: false }, budget))
}

/// The pairs that span NUMA nodes, then the total distance to NICs.
pub(super) fn distance(shape: &Shape, set: GpuSet) -> (usize, usize) {
    let mut on_node = [0u8; MAX_GPUS];
    let (mut spanning_pairs, mut to_nics) = (0, 0);
    for (earlier, gpu) in set.iter().enumerate() {
        let seat = shape.seat(gpu);
        let neighbours = &mut on_node[usize::from(seat.numa)];
        spanning_pairs += earlier - usize::from(*neighbours);
        *neighbours += 1;
        to_nics += usize::from(seat.nic_distance);
    }
    (spanning_pairs, to_nics)
}

/// Keeps the sets with the least key, and says whether only one is left.
fn narrow<K: Ord>(sets: &mut Vec<GpuSet>, mut key: impl FnMut(GpuSet) -> K) -> bool {
    let mut least = key(sets[0]);
    let mut kept = 1;
    for at in 1..sets.len() {
        let own = key(sets[at]);
        match own.cmp(&least) {
            Ordering::Less => (least, kept) = (own, 0),
            Ordering::Equal => {}
            Ordering::Greater => continue,
        }
        sets[kept] = sets[at];
        kept += 1;
    }
    sets.truncate(kept);
    kept == 1
}
