//! A request in the search's terms: constraints on a set, and a score to minimise.

use super::flat_topology::{Edge, FlatTopology};
use super::nvlink;
use super::request::{NoFit, Policy, Request, Require};
use crate::GpuSet;

/// What the search minimises: the cost under pack, and its negative under spread.
pub(super) type Score = i64;

/// Divides the scores of allowed sets from the rest: 8,128 pairs of weight 10⁹ stay under 2⁴³.
pub(super) const ALLOWED_SCORE_LIMIT: Score = 1 << 45;
/// The score where there is no set. It stays above the limit when an allowed score is added.
pub(super) const NO_SET_SCORE: Score = 2 * ALLOWED_SCORE_LIMIT;
/// The score of a pair that `require` rules out. Twice 8,128 of them still fit in a score.
const FORBIDDEN_PAIR_SCORE: Score = 1 << 48;

/// A checked request.
#[derive(Debug, Clone, Copy)]
pub(super) struct SearchProblem {
    /// How many GPUs the set has.
    pub size: usize,
    /// The GPUs that this job or later ones could have.
    pub free: GpuSet,
    /// The free GPUs that the set may have.
    pub candidates: GpuSet,
    /// The GPUs that the set must have.
    pub include: GpuSet,
    /// Whether NVLinks must connect the set.
    pub needs_nvlink: bool,
    /// Whether no link of the set may cross sockets.
    needs_one_socket: bool,
    spreads: bool,
}

impl SearchProblem {
    /// `excluded` GPUs stay free for later jobs but are kept out of this set.
    pub fn new(node: &FlatTopology, request: &Request, excluded: GpuSet) -> Result<Self, NoFit> {
        if request.free.len() < request.gpus {
            return Err(NoFit::TooFewFree { gpus: request.gpus, free: request.free.len() });
        }
        let free = request.free - node.withheld;
        let candidates = free - excluded;
        if candidates.len() < request.gpus || request.include.intersects(node.withheld) {
            return Err(NoFit::Withheld { withheld: request.free & node.withheld });
        }
        let mut problem = Self {
            size: request.gpus,
            free,
            candidates,
            include: request.include,
            needs_nvlink: request.require == Some(Require::Nvlink) && request.gpus > 1,
            needs_one_socket: request.require == Some(Require::Socket),
            spreads: request.policy == Policy::Spread,
        };
        if problem.needs_nvlink {
            problem.candidates = problem.candidates_in_fitting_components(node);
            if problem.candidates.is_empty() {
                return Err(problem.unmet_requirement());
            }
        }
        Ok(problem)
    }

    /// Asks for the cheapest `size` of the `free` GPUs, without constraints.
    pub fn cheapest(size: usize, free: GpuSet) -> Self {
        Self {
            size,
            free,
            candidates: free,
            include: GpuSet::EMPTY,
            needs_nvlink: false,
            needs_one_socket: false,
            spreads: false,
        }
    }

    /// The candidates whose NVLink component is large enough and has all the included GPUs.
    fn candidates_in_fitting_components(&self, node: &FlatTopology) -> GpuSet {
        let mut candidates = GpuSet::EMPTY;
        for component in nvlink::components(node, self.candidates) {
            if component.len() >= self.size && self.include.is_subset(component) {
                candidates |= component;
            }
        }
        candidates
    }

    #[inline]
    pub fn edge_score(&self, edge: Edge) -> Score {
        if self.needs_one_socket && edge.crosses_sockets {
            FORBIDDEN_PAIR_SCORE
        } else if self.spreads {
            -Score::from(edge.weight)
        } else {
            Score::from(edge.weight)
        }
    }

    pub fn set_score(&self, node: &FlatTopology, set: GpuSet) -> Score {
        set.pairs().map(|(a, b)| self.edge_score(node.edge(a, b))).sum()
    }

    /// Entry `t` is the least that `gpu` can score with `t` others of `among`, for `t < count`.
    pub fn least_scores(
        &self,
        node: &FlatTopology,
        gpu: usize,
        among: GpuSet,
        count: usize,
    ) -> Vec<Score> {
        let others = among.without(gpu).iter();
        let mut scores: Vec<Score> =
            others.map(|other| self.edge_score(node.edge(gpu, other))).collect();
        scores.sort_unstable();
        scores.insert(0, 0);
        scores.truncate(count);
        for index in 1..scores.len() {
            scores[index] += scores[index - 1];
        }
        scores
    }

    /// The refusal when enough GPUs are free but no set meets the requirement.
    pub fn unmet_requirement(&self) -> NoFit {
        let gpus = self.size;
        let free = self.free.len();
        let included = self.include.len();
        if self.needs_nvlink {
            NoFit::NoNvlinkSet { gpus, free, included }
        } else {
            NoFit::NoSocketSet { gpus, free, included }
        }
    }
}
