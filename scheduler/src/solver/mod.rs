//! The one solver: the best set of GPUs on one node.
//!
//! 1. `tree` groups GPUs that look the same from outside: a bridged pair, a PCIe switch, a
//!    socket, an NVLink domain. It finds them from the weights, so numbering does not matter.
//! 2. `search` finds the best cost of each size in each group, bottom up. Groups whose parts are
//!    all linked alike need only a small table; the rest go to `branch`, a branch and bound.
//! 3. `ties` lists the sets of that cost, one for each class of interchangeable ones, and
//!    `ranking` picks among them.
//! 4. If the steps run out first, `fallback` improves what was found and bounds the optimum.
//!
//! With only a few GPUs free, `few` tries every set in place of steps 1 and 2.
//! Answers are kept in a bounded table, which nodes of the same shape share.

mod branch;
mod budget;
mod explain;
mod fallback;
mod few;
mod forecast;
mod goal;
mod nvlink;
mod packing;
mod ranking;
mod report;
mod request;
mod ring;
mod search;
mod shape;
mod ties;
mod tree;

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};

use rustc_hash::FxHashMap;
use tightknit_topology::Topology;

use crate::GpuSet;
use budget::Budget;
use goal::Goal;
use ranking::KnownIdeals;
use search::Search;
use shape::Shape;
use tree::Tree;

pub use explain::{Alternative, Explanation};
pub use forecast::Forecast;
pub(crate) use packing::{Load, Packing};
pub use ranking::Criterion;
pub use report::{PlaceReport, links_inside};
pub use request::{BadRequest, NoFit, PlaceError, Placement, Policy, Request, Require};

/// Room for every free set and size of an 8-GPU node under several policies.
const MAX_ANSWERS: usize = 7168;

type Answers = FxHashMap<Request, Result<Placement, NoFit>>;

/// Chooses GPUs on nodes of one shape. Keep it, and share it between threads: it remembers.
#[derive(Debug)]
pub struct Solver {
    shape: Shape,
    tree: OnceLock<Tree>,
    ideal: KnownIdeals,
    answers: Mutex<Answers>,
    rings: Mutex<FxHashMap<GpuSet, Vec<usize>>>,
    packings: Mutex<FxHashMap<Load, Result<Packing, NoFit>>>,
}

/// The sets of the best cost that a search found.
struct Found {
    sets: Vec<GpuSet>,
    proven: bool,
}

/// Every entry is complete, so a panic elsewhere leaves a table sound.
fn unpoisoned<T>(table: &Mutex<T>) -> MutexGuard<'_, T> {
    table.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Solver {
    /// Prepares to place jobs on this node, under the weights that it carries.
    pub fn new(topology: &Topology) -> Self {
        Self::for_shape(Shape::of(topology))
    }

    fn for_shape(shape: Shape) -> Self {
        Self {
            shape,
            tree: OnceLock::new(),
            ideal: KnownIdeals::default(),
            answers: Mutex::default(),
            rings: Mutex::default(),
            packings: Mutex::default(),
        }
    }

    /// Every GPU of the node.
    pub fn gpus(&self) -> GpuSet {
        self.shape.gpus()
    }

    /// The GPUs that are not withheld. No request gets another, whatever it calls free.
    pub fn usable_gpus(&self) -> GpuSet {
        self.gpus() - self.shape.withheld
    }

    /// The sum of the weights of a set's pairs. Indices that the node lacks count for nothing.
    pub fn cost(&self, gpus: GpuSet) -> u64 {
        self.shape.cost(gpus & self.gpus())
    }

    /// What the cheapest `count` of these GPUs cost, if there are as many.
    pub fn best_cost(&self, count: usize, among: GpuSet) -> Option<u64> {
        self.place(&Request::new(count, among & self.gpus())).ok().map(|placement| placement.cost)
    }

    /// The best set for a request.
    pub fn place(&self, request: &Request) -> Result<Placement, PlaceError> {
        if let Some(&answer) = self.answers().get(request) {
            return Ok(answer?);
        }
        request.check(self.gpus())?;
        let answer = self.solve(request);
        let mut answers = self.answers();
        if answers.len() == MAX_ANSWERS {
            answers.clear();
        }
        answers.insert(*request, answer);
        Ok(answer?)
    }

    fn tree(&self) -> &Tree {
        self.tree.get_or_init(|| Tree::of(&self.shape))
    }

    fn answers(&self) -> MutexGuard<'_, Answers> {
        unpoisoned(&self.answers)
    }

    fn solve(&self, request: &Request) -> Result<Placement, NoFit> {
        let goal = Goal::new(&self.shape, request, GpuSet::EMPTY)?;
        let found = self.find(&goal, &mut Budget::for_proof(), &mut Budget::for_ties())?;
        let (gpus, _) = self.rank(goal.free, found.sets);
        let cost = self.shape.cost(gpus);
        let bound = if found.proven { cost } else { fallback::bound(&self.shape, &goal) };
        Ok(Placement {
            gpus,
            cost,
            optimal: bound == cost,
            lower_bound: cost.min(bound),
            upper_bound: cost.max(bound),
        })
    }

    fn find(
        &self,
        goal: &Goal,
        proof: &mut Budget,
        tie_steps: &mut Budget,
    ) -> Result<Found, NoFit> {
        match few::best_sets(&self.shape, goal) {
            Some(sets) if sets.is_empty() => return Err(goal.unmet()),
            Some(sets) => return Ok(Found { sets, proven: true }),
            None => {}
        }
        let mut search = Search::new(&self.shape, self.tree(), *goal);
        let homes = search.best(proof);
        let witness = homes.first().map(|home| home.cell.witness);
        if proof.is_spent() {
            let set = fallback::improve(&self.shape, goal, witness).ok_or(NoFit::Undecided)?;
            return Ok(Found { sets: vec![set], proven: false });
        }
        match homes.as_slice() {
            [] => Err(goal.unmet()),
            [home] if home.cell.ways == 1 => {
                Ok(Found { sets: vec![home.cell.witness], proven: true })
            }
            _ => Ok(Found { sets: ties::list(&search, &homes, tie_steps), proven: true }),
        }
    }
}

/// Hands nodes of the same shape the same solver, for as long as one of them holds it.
#[derive(Debug, Default)]
pub struct Solvers {
    by_shape: FxHashMap<Shape, Weak<Solver>>,
}

impl Solvers {
    /// The solver for this topology.
    pub fn share(&mut self, topology: &Topology) -> Arc<Solver> {
        let shape = Shape::of(topology);
        if let Some(solver) = self.by_shape.get(&shape).and_then(Weak::upgrade) {
            return solver;
        }
        if self.by_shape.len() == self.by_shape.capacity() {
            self.by_shape.retain(|_, solver| solver.strong_count() > 0);
        }
        let solver = Arc::new(Solver::for_shape(shape.clone()));
        self.by_shape.insert(shape, Arc::downgrade(&solver));
        solver
    }
}

#[cfg(test)]
mod tests {
    use tightknit_topology::{LinkType, Weights};

    use super::*;

    #[test]
    fn nodes_of_one_shape_share_a_solver() {
        let mut solvers = Solvers::default();
        let mesh = Topology::simulated_mesh();
        let first = solvers.share(&mesh);
        assert!(Arc::ptr_eq(&first, &solvers.share(&mesh)));
        assert!(!Arc::ptr_eq(&first, &solvers.share(&mesh.with_weights(&Weights::hadoop()))));
    }

    #[test]
    fn the_table_of_answers_is_bounded() {
        let solver = Solver::new(&Topology::from_links(14, |_, _| LinkType::SameSocket).unwrap());
        for bits in 1..2 * MAX_ANSWERS {
            let free = solver.gpus().filter(|gpu| bits >> gpu & 1 == 1);
            assert_eq!(solver.place(&Request::new(free.len(), free)).unwrap().gpus, free);
            assert!((1..=MAX_ANSWERS).contains(&solver.answers().len()));
        }
    }
}
