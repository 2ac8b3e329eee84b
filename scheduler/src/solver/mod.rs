//! The one solver: the best set of GPUs on one node.
//!
//! 1. `problem` turns a request into constraints and a score to minimise, over the node's
//!    `flat_topology`.
//! 2. `tree` groups GPUs that look the same from outside: a bridged pair, a PCIe switch, a
//!    socket, an NVLink domain. It finds them from the weights, so numbering does not matter.
//! 3. `search` fills a `table` with the best score of each size in each group, bottom up. A group
//!    whose parts are all linked alike needs only a loop; the rest go to `branch_and_bound`.
//! 4. `ties` lists the sets of the best score, one for each class of interchangeable sets, and
//!    `ranking` picks among them.
//! 5. If the `budget` of steps runs out first, `fallback` improves what was found and bounds the
//!    optimum.
//!
//! With only a few GPUs free, `exhaustive` tries every set in place of steps 2 and 3.
//! Answers are kept in a bounded `cache`, and nodes with equal flat topologies share one solver.
//!
//! Built on that: `explain` finds the runner-up, `joint` places several containers on one node,
//! `nics` counts the NICs that a set reaches, `fragmentation` ranks nodes of equal cost, `forecast` predicts a device plugin's choice, and
//! `ring` orders a set's GPUs into ranks.

mod branch_and_bound;
mod budget;
mod cache;
mod exhaustive;
mod explain;
mod fallback;
mod flat_topology;
mod forecast;
mod fragmentation;
mod joint;
mod nics;
mod nvlink;
mod problem;
mod ranking;
mod report;
mod request;
mod ring;
mod search;
mod table;
mod ties;
mod tree;

use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock, Weak};

use rustc_hash::FxHashMap;
use tightknit_topology::Topology;

use crate::GpuSet;
use budget::Budget;
use cache::{Cache, SharedBytes};
use flat_topology::FlatTopology;
use problem::SearchProblem;
use ranking::IdealCostCache;
use table::SolutionTable;
use tree::Tree;

pub use explain::{Alternative, Explanation};
pub use forecast::Forecast;
pub use fragmentation::Fragmentation;
pub(crate) use joint::{JointPlacement, JointRequest};
pub(crate) use nics::{NicMap, Rail};
pub use ranking::Criterion;
pub use report::{PlaceReport, links_inside};
pub use request::{BadRequest, NoFit, PlaceError, Placement, Policy, Request, Require};

/// Enough for every free set and size of an 8-GPU node under several policies.
const MAX_CACHED_PLACEMENTS: usize = 7168;
const MAX_CACHED_JOINT_PLACEMENTS: usize = 16_384;
const MAX_CACHED_RINGS: usize = 1024;

/// Chooses GPUs on nodes of one topology. It caches its answers, so keep it, and share it between
/// threads.
#[derive(Debug)]
pub struct Solver {
    node: FlatTopology,
    tree: OnceLock<Tree>,
    ideal_costs: IdealCostCache,
    placements: Cache<Request, Result<Placement, NoFit>, MAX_CACHED_PLACEMENTS>,
    joint_placements:
        Cache<JointRequest, Result<JointPlacement, NoFit>, MAX_CACHED_JOINT_PLACEMENTS>,
    rings: Cache<GpuSet, Vec<usize>, MAX_CACHED_RINGS>,
}

/// The sets of the best score that a search found. There is at least one.
struct BestSets {
    sets: Vec<GpuSet>,
    /// Whether the search ended within its budget, so that no set scores better.
    is_proven: bool,
}

impl Solver {
    /// Prepares to place jobs on this node, under the weights that it carries.
    pub fn new(topology: &Topology) -> Self {
        Self::for_node(FlatTopology::new(topology), &SharedBytes::default())
    }

    fn for_node(node: FlatTopology, cache_bytes: &SharedBytes) -> Self {
        Self {
            node,
            tree: OnceLock::new(),
            ideal_costs: IdealCostCache::default(),
            placements: Cache::new(cache_bytes),
            joint_placements: Cache::new(cache_bytes),
            rings: Cache::new(cache_bytes),
        }
    }

    /// Every GPU of the node.
    pub fn gpus(&self) -> GpuSet {
        self.node.gpus()
    }

    /// The GPUs that are not withheld. No request gets another, whatever it calls free.
    pub fn usable_gpus(&self) -> GpuSet {
        self.gpus() - self.node.withheld
    }

    pub(crate) fn nics(&self) -> &NicMap {
        &self.node.nics
    }

    /// The sum of the weights of a set's pairs. Indices that the node lacks count for nothing.
    pub fn cost(&self, gpus: GpuSet) -> u64 {
        self.node.cost(gpus & self.gpus())
    }

    /// The weight of the link between two GPUs; 0 if they are the same, or the node lacks either.
    pub fn weight(&self, a: usize, b: usize) -> u64 {
        GpuSet::from_indices([a, b]).map_or(0, |pair| self.cost(pair))
    }

    /// What the cheapest `count` of these GPUs cost, if there are as many.
    pub fn best_cost(&self, count: usize, among: GpuSet) -> Option<u64> {
        let placement = self.place(&Request::new(count, among & self.gpus())).ok()?;
        Some(placement.cost)
    }

    /// The best set for a request.
    pub fn place(&self, request: &Request) -> Result<Placement, PlaceError> {
        if let Some(answer) = self.placements.get(request) {
            return Ok(answer?);
        }
        request.check(self.gpus())?;
        let answer = self.solve(request);
        self.placements.insert(*request, answer);
        Ok(answer?)
    }

    fn tree(&self) -> &Tree {
        self.tree.get_or_init(|| Tree::new(&self.node))
    }

    fn solve(&self, request: &Request) -> Result<Placement, NoFit> {
        let problem = SearchProblem::new(&self.node, request, GpuSet::EMPTY)?;
        let best = self.best_sets(&problem, &mut Budget::for_proof(), &mut Budget::for_ties())?;
        let gpus = self.break_tie(problem.free, best.sets).gpus;
        let cost = self.node.cost(gpus);
        // The bound lies below the cost under pack, and above it under spread.
        let bound = if best.is_proven { cost } else { fallback::bound(&self.node, &problem) };
        Ok(Placement {
            gpus,
            cost,
            optimal: bound == cost,
            lower_bound: cost.min(bound),
            upper_bound: cost.max(bound),
        })
    }

    fn best_sets(
        &self,
        problem: &SearchProblem,
        proof_budget: &mut Budget,
        tie_budget: &mut Budget,
    ) -> Result<BestSets, NoFit> {
        if let Some(sets) = exhaustive::best_sets(&self.node, problem) {
            if sets.is_empty() {
                return Err(problem.unmet_requirement());
            }
            return Ok(BestSets { sets, is_proven: true });
        }

        let mut table = SolutionTable::new(&self.node, self.tree(), *problem);
        let best_groups = search::best_groups(&mut table, proof_budget);
        if proof_budget.is_spent() {
            let best_so_far = best_groups.first().map(|group| group.solution.example);
            let improved = fallback::improve(&self.node, problem, best_so_far);
            let set = improved.ok_or(NoFit::Undecided)?;
            return Ok(BestSets { sets: vec![set], is_proven: false });
        }

        let sets = match best_groups.as_slice() {
            [] => return Err(problem.unmet_requirement()),
            [only] if only.solution.set_count == 1 => vec![only.solution.example],
            _ => ties::list(&table, &best_groups, tie_budget),
        };
        Ok(BestSets { sets, is_proven: true })
    }
}

/// Hands nodes that the solver cannot tell apart the same solver, while one of them holds it.
#[derive(Debug, Default)]
pub struct Solvers {
    by_topology: FxHashMap<FlatTopology, Weak<Solver>>,
    cache_bytes: SharedBytes,
}

impl Solvers {
    /// The solver for this topology.
    pub fn share(&mut self, topology: &Topology) -> Arc<Solver> {
        let node = FlatTopology::new(topology);
        if let Some(solver) = self.by_topology.get(&node).and_then(Weak::upgrade) {
            return solver;
        }
        // Drop the entries of unused solvers before the map would grow.
        if self.by_topology.len() == self.by_topology.capacity() {
            self.by_topology.retain(|_, solver| solver.strong_count() > 0);
        }
        let solver = Arc::new(Solver::for_node(node.clone(), &self.cache_bytes));
        self.by_topology.insert(node, Arc::downgrade(&solver));
        solver
    }

    /// About how much memory the solvers' cached answers take together.
    pub(crate) fn cache_bytes(&self) -> usize {
        self.cache_bytes.load(Ordering::Relaxed)
    }

    pub(crate) fn clear_caches(&self) {
        for solver in self.by_topology.values().filter_map(Weak::upgrade) {
            solver.placements.clear();
            solver.joint_placements.clear();
            solver.rings.clear();
        }
    }
}

#[cfg(test)]
mod tests {
    use tightknit_topology::{LinkType, Weights};

    use super::*;

    #[test]
    fn nodes_of_one_topology_share_a_solver() {
        let mut solvers = Solvers::default();
        let mesh = Topology::simulated_mesh();
        let first = solvers.share(&mesh);
        assert!(Arc::ptr_eq(&first, &solvers.share(&mesh)));
        assert!(!Arc::ptr_eq(&first, &solvers.share(&mesh.with_weights(&Weights::hadoop()))));
    }

    #[test]
    fn the_cache_of_placements_is_bounded() {
        let solver = Solver::new(&Topology::from_links(14, |_, _| LinkType::SameSocket).unwrap());
        for bits in 1..2 * MAX_CACHED_PLACEMENTS {
            let free = solver.gpus().filter(|gpu| bits >> gpu & 1 == 1);
            assert_eq!(solver.place(&Request::new(free.len(), free)).unwrap().gpus, free);
            assert!((1..=MAX_CACHED_PLACEMENTS).contains(&solver.placements.len()));
        }
    }
}
