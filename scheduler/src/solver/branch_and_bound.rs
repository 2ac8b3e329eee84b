//! Branch and bound over an irregular group: how many GPUs to take from each of its parts.
//!
//! Each branch settles one part; the parts not yet settled are *open*. A GPU of an open part would
//! add its links to the GPUs taken so far, and at least half of its cheapest links to as many
//! others as are missing. The sum of the lowest such estimates bounds the branch. The part with
//! the lowest estimate is settled next, so the first descent is greedy and gives a good set to
//! prune against.

use smallvec::SmallVec;

use super::budget::Budget;
use super::nvlink;
use super::problem::{ALLOWED_SCORE_LIMIT, Score};
use super::table::{Solution, SolutionTable, Subproblem};
use super::tree::{GroupId, representative};
use crate::GpuSet;

/// Up to this many parts, trying everything is quicker than working out bounds.
const MAX_UNBOUNDED_PARTS: usize = 8;

struct Part {
    group: GroupId,
    /// One of the part's GPUs. Every GPU outside the part is linked to all of them alike.
    representative: usize,
    /// The most GPUs that the part can give.
    capacity: usize,
    /// Whether the part holds a GPU that must be included.
    is_required: bool,
    /// What one of the part's GPUs scores with the GPUs taken so far.
    score_with_taken: Score,
    /// Where the part's row of `least_scores` starts.
    row_start: usize,
}

pub(super) struct BranchAndBound<'a> {
    table: &'a SolutionTable<'a>,
    subproblem: Subproblem,
    budget: &'a mut Budget,
    /// The settled parts, then the open ones. Required parts come first.
    parts: SmallVec<[Part; 8]>,
    /// For each part and `t`, the least that one of its GPUs can score with `t` others.
    /// Empty if the search goes without bounds.
    least_scores: Vec<Score>,
    /// A buffer for the estimates of the open GPUs.
    estimates: Vec<Score>,
    /// Sets that score worse than this are of no interest.
    score_limit: Score,
}

impl<'a> BranchAndBound<'a> {
    pub fn new(
        table: &'a SolutionTable<'a>,
        subproblem: Subproblem,
        groups: &[GroupId],
        budget: &'a mut Budget,
    ) -> Self {
        let mut parts = SmallVec::<[Part; 8]>::new();
        for &group in groups {
            if table.capacity(group) == 0 {
                continue;
            }
            let gpus = table.tree.gpus(group);
            parts.push(Part {
                group,
                representative: representative(gpus),
                capacity: table.capacity(group).min(subproblem.most_from_one_part()),
                is_required: gpus.intersects(table.problem.include),
                score_with_taken: 0,
                row_start: parts.len() * subproblem.size,
            });
        }
        let least_scores = if parts.len() > MAX_UNBOUNDED_PARTS && !budget.is_spent() {
            least_scores(table, subproblem, &parts, budget)
        } else {
            Vec::new()
        };
        if !table.problem.include.is_empty() {
            parts.sort_by_key(|part| !part.is_required);
        }
        Self {
            table,
            subproblem,
            budget,
            parts,
            least_scores,
            estimates: Vec::new(),
            score_limit: ALLOWED_SCORE_LIMIT,
        }
    }

    /// Solves the subproblem.
    pub fn best(mut self) -> Solution {
        // Without bounds every set is visited anyway, so counting them is free.
        let counts_sets = self.table.counts_sets || !self.uses_bounds();
        let mut best = Solution::NONE;
        self.run(&mut |found| {
            best.keep_better(found);
            if counts_sets { best.score } else { best.score - 1 }
        });
        if best.exists() && !counts_sets {
            best.set_count = Solution::UNCOUNTED;
        }
        best
    }

    /// One set for each way to divide the GPUs among the parts at `best_score`, up to `max_sets`.
    pub fn tied_sets(mut self, best_score: Score, max_sets: usize) -> Vec<GpuSet> {
        let mut sets = Vec::new();
        self.score_limit = best_score;
        self.run(&mut |found| {
            sets.push(found.example);
            // No set beats the best score, so a lower limit ends the list.
            if sets.len() == max_sets { best_score - 1 } else { best_score }
        });
        sets
    }

    #[inline]
    fn uses_bounds(&self) -> bool {
        !self.least_scores.is_empty()
    }

    /// `visit` gets each solution within the score limit, and returns the next limit.
    fn run(&mut self, visit: &mut impl FnMut(Solution) -> Score) {
        let capacity = self.parts.iter().map(|part| part.capacity).sum();
        if capacity >= self.subproblem.size {
            self.descend(0, self.subproblem.size, capacity, Solution::EMPTY_SET, visit);
        }
    }

    /// Settles one more part. The parts from `depth` on are open, and their `open_capacity` is at
    /// least the number of `missing` GPUs.
    fn descend(
        &mut self,
        depth: usize,
        missing: usize,
        open_capacity: usize,
        taken: Solution,
        visit: &mut impl FnMut(Solution) -> Score,
    ) {
        self.budget.spend(self.parts.len() - depth);
        if self.budget.is_spent() {
            return;
        }
        if self.uses_bounds() {
            if self.exceeds_limit(depth, missing, taken.score) {
                return;
            }
            let Some(next) = self.most_promising_part(depth, missing, taken.example) else {
                return;
            };
            self.parts.swap(depth, next);
        }

        let Part { group, representative, capacity, score_with_taken, .. } = self.parts[depth];
        let later_capacity = open_capacity - capacity;
        let later_part_is_required = self.parts.get(depth + 1).is_some_and(|part| part.is_required);
        let fewest = missing.saturating_sub(later_capacity);
        let most = capacity.min(missing);
        for count in (fewest..=most).rev() {
            let from_part = self.table.solution(group, count);
            if !from_part.exists() {
                continue;
            }
            let taken = taken.join(from_part, score_with_taken * count as Score);
            if count < missing {
                self.count_taken(depth + 1, representative, count as Score);
                self.descend(depth + 1, missing - count, later_capacity, taken, visit);
                self.count_taken(depth + 1, representative, -(count as Score));
            } else if !later_part_is_required && self.accepts(&taken) {
                self.score_limit = visit(taken);
            }
        }
    }

    /// Whether a complete set is within the score limit, and connected if it has to be.
    #[inline]
    fn accepts(&self, set: &Solution) -> bool {
        if set.score > self.score_limit {
            return false;
        }
        !self.subproblem.spans_parts || nvlink::is_connected(self.table.node, set.example)
    }

    /// Tells the parts from `first_open` on that `count` more GPUs like `gpu` are taken. A
    /// negative count gives them back.
    #[inline]
    fn count_taken(&mut self, first_open: usize, gpu: usize, count: Score) {
        if count == 0 {
            return;
        }
        for part in &mut self.parts[first_open..] {
            let edge = self.table.node.edge(gpu, part.representative);
            part.score_with_taken += count * self.table.problem.edge_score(edge);
        }
    }

    /// Twice the least that one GPU of the part can add. Doubling keeps the halves whole.
    #[inline]
    fn doubled_estimate(&self, part: &Part, missing: usize) -> Score {
        2 * part.score_with_taken + self.least_scores[part.row_start + missing - 1]
    }

    /// Whether even the most promising open GPUs would bring the score over the limit.
    #[inline]
    fn exceeds_limit(&mut self, depth: usize, missing: usize, taken_score: Score) -> bool {
        self.estimates.clear();
        for part in &self.parts[depth..] {
            let estimate = self.doubled_estimate(part, missing);
            self.estimates.extend(std::iter::repeat_n(estimate, part.capacity.min(missing)));
        }
        self.estimates.select_nth_unstable(missing - 1);
        let least_addition: Score = self.estimates[..missing].iter().sum();
        2 * taken_score + least_addition > 2 * self.score_limit
    }

    /// The position of the open part to settle next; `None` if the set cannot grow.
    #[inline]
    fn most_promising_part(&self, depth: usize, missing: usize, taken: GpuSet) -> Option<usize> {
        if self.parts[depth].is_required {
            return Some(depth);
        }
        // A connected set can only grow along an NVLink.
        let needs_nvlink_to_taken = self.subproblem.spans_parts && !taken.is_empty();
        let can_join = |&position: &usize| {
            let gpu = self.parts[position].representative;
            !needs_nvlink_to_taken || self.table.node.vertex(gpu).nvlink_peers.intersects(taken)
        };
        (depth..self.parts.len()).filter(can_join).min_by_key(|&position| {
            let part = &self.parts[position];
            (self.doubled_estimate(part, missing), part.representative)
        })
    }
}

/// Works out [`BranchAndBound::least_scores`].
fn least_scores(
    table: &SolutionTable,
    subproblem: Subproblem,
    parts: &[Part],
    budget: &mut Budget,
) -> Vec<Score> {
    let among = table.candidates(subproblem.group);
    budget.spend(among.len() * among.len());
    let mut rows = vec![Score::MAX; parts.len() * subproblem.size];
    for part in parts {
        for gpu in table.candidates(part.group).iter() {
            let scores = table.problem.least_scores(table.node, gpu, among, subproblem.size);
            for (least, score) in rows[part.row_start..].iter_mut().zip(scores) {
                *least = score.min(*least);
            }
        }
    }
    rows
}
