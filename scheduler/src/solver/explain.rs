//! Why a set won: the runner-up, and what first fit would have taken.

use serde::Serialize;

use super::budget::Budget;
use super::problem::{Score, SearchProblem};
use super::request::{PlaceError, Placement, Request};
use super::{Criterion, Solver, nvlink};
use crate::GpuSet;

/// A placement beside the sets that it beat.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Explanation {
    /// What [`Solver::place`] answers.
    pub placement: Placement,
    /// The fewest NVLinks whose loss would split the set; 0 if NVLinks do not connect it.
    pub narrowest_nvlink_cut: u32,
    /// The next best set. `None` if no other fits, or the step budget ran out before it was known.
    pub runner_up: Option<Alternative>,
    /// What decided against the runner-up.
    pub decided_by: Option<Criterion>,
    /// The included GPUs and the lowest free indices, whatever the links and the requirement.
    pub first_fit: Alternative,
}

/// A set that was not chosen.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Alternative {
    /// Its GPUs.
    pub gpus: GpuSet,
    /// The sum of the weights of its pairs.
    pub cost: u64,
}

impl Solver {
    /// Places a request and says why. This searches once more for each GPU of the set.
    pub fn explain(&self, request: &Request) -> Result<Explanation, PlaceError> {
        let placement = self.place(request)?;
        let request = Request { free: request.free & self.usable_gpus(), ..*request };

        let mut runner_up = None;
        let mut decided_by = None;
        if placement.optimal
            && let Some(gpus) = self.runner_up(&request, placement.gpus)
        {
            let alternative = self.alternative(gpus);
            runner_up = Some(alternative);
            decided_by = self.deciding_criterion(request.free, &placement, alternative);
        }

        let missing = request.gpus - request.include.len();
        let first_fit = request.include | (request.free - request.include).take_lowest(missing);
        Ok(Explanation {
            placement,
            narrowest_nvlink_cut: nvlink::narrowest_cut(&self.node, placement.gpus),
            runner_up,
            decided_by,
            first_fit: self.alternative(first_fit),
        })
    }

    fn alternative(&self, gpus: GpuSet) -> Alternative {
        Alternative { gpus, cost: self.node.cost(gpus) }
    }

    fn deciding_criterion(
        &self,
        free: GpuSet,
        placement: &Placement,
        runner_up: Alternative,
    ) -> Option<Criterion> {
        if runner_up.cost != placement.cost {
            return Some(Criterion::Cost);
        }
        let winner = self.break_tie(free, vec![placement.gpus, runner_up.gpus]);
        // With more ties than can be listed, the runner-up may be a set that was passed over.
        if winner.gpus != placement.gpus {
            return None;
        }
        Some(winner.decided_by)
    }

    /// The best set other than `winner`.
    ///
    /// Any other set lacks some GPU of the winner. Searching without the first, then with the
    /// first but without the second, and so on, meets each other set exactly once.
    fn runner_up(&self, request: &Request, winner: GpuSet) -> Option<GpuSet> {
        let mut proof_budget = Budget::for_proof();
        let mut tie_budget = Budget::for_ties();
        let mut narrowed = *request;
        let mut best_score = Score::MAX;
        // The tied sets of each search that reached the best score.
        let mut best_ties = Vec::new();
        for gpu in (winner - request.include).iter() {
            if let Ok(problem) = SearchProblem::new(&self.node, &narrowed, GpuSet::one(gpu))
                && let Ok(best) = self.best_sets(&problem, &mut proof_budget, &mut tie_budget)
            {
                let score = problem.set_score(&self.node, best.sets[0]);
                if score < best_score {
                    best_score = score;
                    best_ties.clear();
                }
                if score == best_score {
                    best_ties.push(best.sets);
                }
            }
            if proof_budget.is_spent() {
                return None;
            }
            narrowed.include.insert(gpu);
        }
        if best_ties.is_empty() {
            return None;
        }
        let finalists = best_ties.into_iter().map(|sets| self.break_tie(request.free, sets).gpus);
        Some(self.break_tie(request.free, finalists.collect()).gpus)
    }
}
