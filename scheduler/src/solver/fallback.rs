//! What is left to do when the budget runs out: find a good set, and bound the best one.

use super::flat_topology::FlatTopology;
use super::nvlink;
use super::problem::{ALLOWED_SCORE_LIMIT, Score, SearchProblem};
use crate::GpuSet;

/// The best of the search's own set and of sets grown greedily from each GPU, each improved by
/// swaps. `None` if none of them meets the requirement.
pub(super) fn improve(
    node: &FlatTopology,
    problem: &SearchProblem,
    best_so_far: Option<GpuSet>,
) -> Option<GpuSet> {
    let seeds = problem.candidates.iter().map(|gpu| problem.include.with(gpu));
    let grown = seeds.filter_map(|seed| grow(node, problem, seed));
    let starts = best_so_far.into_iter().chain(grown);
    let improved = starts.map(|set| swap_while_better(node, problem, set));
    let best = improved.min_by_key(|&set| (problem.set_score(node, set), set.index_order()))?;
    if problem.set_score(node, best) < ALLOWED_SCORE_LIMIT { Some(best) } else { None }
}

/// A cost that no set can beat: each GPU pays at least half of its best links.
pub(super) fn bound(node: &FlatTopology, problem: &SearchProblem) -> u64 {
    let size = problem.size;
    let least_score = |gpu| problem.least_scores(node, gpu, problem.candidates, size)[size - 1];
    let optional = problem.candidates - problem.include;
    let mut optional_scores: Vec<Score> = optional.iter().map(least_score).collect();
    optional_scores.sort_unstable();
    optional_scores.truncate(size - problem.include.len());
    let doubled: Score = problem.include.iter().map(least_score).chain(optional_scores).sum();
    (doubled + 1).div_euclid(2).unsigned_abs()
}

/// A set that knows what each GPU of the node scores with its members.
struct ScoredSet<'a> {
    node: &'a FlatTopology,
    problem: &'a SearchProblem,
    members: GpuSet,
    /// By GPU index.
    score_with_members: Vec<Score>,
}

/// The exchange of one member of a set for another GPU.
struct Swap {
    leaving: usize,
    joining: usize,
}

impl<'a> ScoredSet<'a> {
    fn new(node: &'a FlatTopology, problem: &'a SearchProblem, members: GpuSet) -> Self {
        let score_with_members = vec![0; node.gpus().len()];
        let mut set = Self { node, problem, members: GpuSet::EMPTY, score_with_members };
        for gpu in members.iter() {
            set.insert(gpu);
        }
        set
    }

    fn insert(&mut self, member: usize) {
        self.members.insert(member);
        for (gpu, score) in self.score_with_members.iter_mut().enumerate() {
            *score += self.problem.edge_score(self.node.edge(member, gpu));
        }
    }

    fn remove(&mut self, member: usize) {
        self.members = self.members.without(member);
        for (gpu, score) in self.score_with_members.iter_mut().enumerate() {
            *score -= self.problem.edge_score(self.node.edge(member, gpu));
        }
    }

    /// The candidates outside the set that could join its `staying` members.
    fn possible_joiners(&self, staying: GpuSet) -> GpuSet {
        let outside = self.problem.candidates - self.members;
        if self.problem.needs_nvlink {
            outside & nvlink::peers(self.node, staying)
        } else {
            outside
        }
    }

    /// The swap that lowers the score the most, if any lowers it.
    fn best_swap(&self) -> Option<Swap> {
        let mut best = None;
        let mut best_change = 0;
        for leaving in (self.members - self.problem.include).iter() {
            let staying = self.members.without(leaving);
            if self.problem.needs_nvlink && !nvlink::is_connected(self.node, staying) {
                continue;
            }
            for joining in self.possible_joiners(staying).iter() {
                let between = self.problem.edge_score(self.node.edge(leaving, joining));
                let change =
                    self.score_with_members[joining] - self.score_with_members[leaving] - between;
                if change < best_change {
                    best_change = change;
                    best = Some(Swap { leaving, joining });
                }
            }
        }
        best
    }
}

/// Adds the best next GPU to `seed` until the set has the problem's size.
fn grow(node: &FlatTopology, problem: &SearchProblem, mut seed: GpuSet) -> Option<GpuSet> {
    if problem.needs_nvlink {
        seed = connect(node, problem.candidates, seed)?;
    }
    if seed.len() > problem.size {
        return None;
    }
    let mut set = ScoredSet::new(node, problem, seed);
    while set.members.len() < problem.size {
        let joiners = set.possible_joiners(set.members);
        let next = joiners.iter().min_by_key(|&gpu| set.score_with_members[gpu])?;
        set.insert(next);
    }
    Some(set.members)
}

/// Adds the candidates on shortest NVLink paths until the set is connected.
fn connect(node: &FlatTopology, candidates: GpuSet, mut set: GpuSet) -> Option<GpuSet> {
    while let Some(component) = nvlink::components(node, set).next() {
        if component == set {
            break;
        }
        set |= nvlink::shortest_path(node, component, set - component, candidates)?;
    }
    Some(set)
}

fn swap_while_better(node: &FlatTopology, problem: &SearchProblem, start: GpuSet) -> GpuSet {
    let mut set = ScoredSet::new(node, problem, start);
    for _ in 0..problem.size {
        let Some(swap) = set.best_swap() else { break };
        set.remove(swap.leaving);
        set.insert(swap.joining);
    }
    set.members
}
