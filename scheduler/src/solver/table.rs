//! The search's table: the best solution of each size in each group of the tree.

use std::ops::RangeInclusive;

use smallvec::SmallVec;

use super::flat_topology::FlatTopology;
use super::problem::{ALLOWED_SCORE_LIMIT, NO_SET_SCORE, Score, SearchProblem};
use super::tree::{GroupId, Tree, TwoParts};
use crate::GpuSet;

/// How to take some number of GPUs from one group.
#[derive(Debug, Clone, Copy)]
pub(super) struct Subproblem {
    pub group: GroupId,
    pub size: usize,
    /// Whether the set must span several parts that NVLinks join. Parts see each other whole, so
    /// such a set is connected whatever it takes inside them.
    pub spans_parts: bool,
}

impl Subproblem {
    /// Asks for any `size` GPUs of the group.
    #[inline]
    pub fn any(group: GroupId, size: usize) -> Self {
        Self { group, size, spans_parts: false }
    }

    /// The most GPUs that may come from one part of the group.
    #[inline]
    pub fn most_from_one_part(self) -> usize {
        if self.spans_parts { self.size - 1 } else { self.size }
    }
}

/// The best sets for a subproblem.
#[derive(Debug, Clone, Copy)]
pub(super) struct Solution {
    pub score: Score,
    /// How many sets have that score: 0 if there is no set, or [`Self::UNCOUNTED`].
    pub set_count: u64,
    /// One of those sets.
    pub example: GpuSet,
}

impl Solution {
    pub const UNCOUNTED: u64 = u64::MAX;
    /// No set solves the subproblem.
    pub const NONE: Self = Self { score: NO_SET_SCORE, set_count: 0, example: GpuSet::EMPTY };
    /// The one way to take no GPU.
    pub const EMPTY_SET: Self = Self { score: 0, set_count: 1, example: GpuSet::EMPTY };

    #[inline]
    pub fn exists(&self) -> bool {
        self.set_count > 0
    }

    /// Takes from two groups at once; `between` is the score of the links that join them.
    #[inline]
    pub fn join(&self, other: &Self, between: Score) -> Self {
        Self {
            score: self.score + other.score + between,
            set_count: self.set_count.saturating_mul(other.set_count),
            example: self.example | other.example,
        }
    }

    /// Becomes `other` if that scores better, and adds its count if it scores the same.
    #[inline]
    pub fn keep_better(&mut self, other: Self) {
        if other.score < self.score {
            *self = other;
        } else if other.score == self.score {
            self.set_count = self.set_count.saturating_add(other.set_count);
        }
    }
}

/// A subproblem with its solution.
#[derive(Debug, Clone, Copy)]
pub(super) struct SolvedGroup {
    pub subproblem: Subproblem,
    pub solution: Solution,
}

pub(super) struct SolutionTable<'a> {
    pub node: &'a FlatTopology,
    pub tree: &'a Tree,
    pub problem: SearchProblem,
    /// Whether to count the best sets even where that forbids pruning the equally good.
    pub counts_sets: bool,
    /// For each group, the most GPUs that it can give: its candidates, up to the problem's size.
    capacities: SmallVec<[u8; 32]>,
    /// A row for each group, with a column for each size from 0.
    solutions: Vec<Solution>,
}

impl<'a> SolutionTable<'a> {
    pub fn new(node: &'a FlatTopology, tree: &'a Tree, problem: SearchProblem) -> Self {
        Self {
            node,
            tree,
            problem,
            counts_sets: false,
            capacities: SmallVec::from_elem(0, tree.groups.len()),
            solutions: vec![Solution::NONE; tree.groups.len() * (problem.size + 1)],
        }
    }

    pub fn entry_count(&self) -> usize {
        self.solutions.len()
    }

    /// Where a group's solution of a size lies among the table's entries.
    #[inline]
    pub fn entry_index(&self, group: GroupId, size: usize) -> usize {
        group * (self.problem.size + 1) + size
    }

    #[inline]
    pub fn solution(&self, group: GroupId, size: usize) -> &Solution {
        &self.solutions[self.entry_index(group, size)]
    }

    #[inline]
    pub fn set_solution(&mut self, group: GroupId, size: usize, solution: Solution) {
        let index = self.entry_index(group, size);
        self.solutions[index] = solution;
    }

    /// The GPUs of a group that the set may have.
    #[inline]
    pub fn candidates(&self, group: GroupId) -> GpuSet {
        self.tree.gpus(group) & self.problem.candidates
    }

    #[inline]
    pub fn capacity(&self, group: GroupId) -> usize {
        usize::from(self.capacities[group])
    }

    #[inline]
    pub fn set_capacity(&mut self, group: GroupId, capacity: usize) {
        self.capacities[group] = capacity as u8;
    }

    /// How many GPUs the left of two parts can give, if the right gives the rest.
    #[inline]
    pub fn left_sizes(&self, subproblem: Subproblem, parts: &TwoParts) -> RangeInclusive<usize> {
        let cannot_span = subproblem.spans_parts && parts.edge.nvlinks == 0;
        let most = if cannot_span { 0 } else { subproblem.most_from_one_part() };
        let most_from_left = self.capacity(parts.left).min(most);
        let most_from_right = self.capacity(parts.right).min(most);
        subproblem.size - most_from_right..=most_from_left
    }

    /// The best way to take so many GPUs from each of two parts.
    #[inline]
    pub fn join(&self, parts: &TwoParts, left_size: usize, right_size: usize) -> Solution {
        let between = self.problem.edge_score(parts.edge) * (left_size * right_size) as Score;
        let left = self.solution(parts.left, left_size);
        let right = self.solution(parts.right, right_size);
        let both = left.join(right, between);
        if both.exists() && both.score < ALLOWED_SCORE_LIMIT { both } else { Solution::NONE }
    }
}
