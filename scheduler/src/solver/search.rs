//! Fills the table of solutions, from single GPUs up to the whole node.

use smallvec::SmallVec;

use super::branch_and_bound::BranchAndBound;
use super::budget::Budget;
use super::table::{Solution, SolutionTable, SolvedGroup, Subproblem};
use super::tree::Split;

/// The groups that hold the sets of the best score. If the budget is spent, better sets may exist.
pub(super) fn best_groups(
    table: &mut SolutionTable,
    budget: &mut Budget,
) -> SmallVec<[SolvedGroup; 2]> {
    let problem = table.problem;
    fill(table, problem.size, budget);

    // An NVLink-connected set spans the parts of exactly one group, which may be any group.
    // Without that requirement, the root's solution covers every set.
    let root = table.tree.root();
    let first_group = if problem.needs_nvlink { 0 } else { root };
    let mut solved = SmallVec::<[SolvedGroup; 2]>::new();
    for group in first_group..=root {
        let can_hold_set = table.capacity(group) == problem.size
            && problem.include.is_subset(table.tree.gpus(group));
        if !can_hold_set {
            continue;
        }
        let subproblem =
            Subproblem { group, size: problem.size, spans_parts: problem.needs_nvlink };
        let solution = solve(table, subproblem, budget);
        if solution.exists() {
            solved.push(SolvedGroup { subproblem, solution });
        }
    }
    let best_score = solved.iter().map(|group| group.solution.score).min();
    solved.retain(|group| Some(group.solution.score) == best_score);
    solved
}

/// Fills the entries below the root that sets of `smallest_set` GPUs and more can need.
pub(super) fn fill(table: &mut SolutionTable, smallest_set: usize, budget: &mut Budget) {
    let candidates = table.problem.candidates.len();
    let root = table.tree.root();
    for group in 0..=root {
        let inside = table.candidates(group).len();
        let capacity = inside.min(table.problem.size);
        table.set_capacity(group, capacity);
        if group == root {
            break;
        }
        // The group must give at least what the candidates outside it cannot.
        let least = smallest_set.saturating_sub(candidates - inside);
        for size in least..=capacity {
            let solution = solve(table, Subproblem::any(group, size), budget);
            table.set_solution(group, size, solution);
        }
    }
}

/// Solves a subproblem from the table's entries for the parts of its group.
#[inline]
pub(super) fn solve(
    table: &SolutionTable,
    subproblem: Subproblem,
    budget: &mut Budget,
) -> Solution {
    let group = &table.tree.groups[subproblem.group];
    if subproblem.size > table.capacity(subproblem.group) {
        return Solution::NONE;
    }
    if subproblem.size == 0 {
        let must_give_a_gpu = group.gpus.intersects(table.problem.include);
        return if must_give_a_gpu { Solution::NONE } else { Solution::EMPTY_SET };
    }
    match &group.split {
        Split::Gpu => Solution { score: 0, set_count: 1, example: group.gpus },
        Split::Two(parts) => {
            let mut best = Solution::NONE;
            for left_size in table.left_sizes(subproblem, parts) {
                best.keep_better(table.join(parts, left_size, subproblem.size - left_size));
                budget.spend(1);
            }
            best
        }
        Split::Irregular { parts, .. } => {
            BranchAndBound::new(table, subproblem, table.tree.parts(parts), budget).best()
        }
    }
}
