//! Tries every set. With few GPUs free, that is quicker than preparing a search.

use super::flat_topology::FlatTopology;
use super::nvlink;
use super::problem::{ALLOWED_SCORE_LIMIT, SearchProblem};
use crate::GpuSet;

const MAX_OPTIONAL_GPUS: usize = 6;

/// Every set of the best score; `None` if there are too many GPUs to try them all.
pub(super) fn best_sets(node: &FlatTopology, problem: &SearchProblem) -> Option<Vec<GpuSet>> {
    let optional = problem.candidates - problem.include;
    if optional.len() > MAX_OPTIONAL_GPUS {
        return None;
    }
    let mut best_score = ALLOWED_SCORE_LIMIT;
    let mut best_sets = Vec::new();
    let missing = problem.size - problem.include.len();
    visit_extensions(problem.include, optional, missing, &mut |set| {
        let score = problem.set_score(node, set);
        if score > best_score {
            return;
        }
        if problem.needs_nvlink && !nvlink::is_connected(node, set) {
            return;
        }
        if score < best_score {
            best_score = score;
            best_sets.clear();
        }
        best_sets.push(set);
    });
    Some(best_sets)
}

/// Visits `set` with each choice of `missing` more GPUs from `optional`.
fn visit_extensions(
    set: GpuSet,
    mut optional: GpuSet,
    missing: usize,
    visit: &mut impl FnMut(GpuSet),
) {
    if missing == 0 {
        visit(set);
        return;
    }
    while let Some(gpu) = optional.pop() {
        visit_extensions(set.with(gpu), optional, missing - 1, visit);
    }
}
