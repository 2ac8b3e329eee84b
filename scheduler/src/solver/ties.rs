//! Lists the sets of the best score, one for each class of interchangeable sets.
//!
//! Swapping two like parts of a group, such as two idle NVLink pairs under one switch, changes
//! nothing but indices. Each partial set carries a *signature* that is blind to such swaps, and of
//! the sets with one signature only that with the lowest indices goes on.

use std::cmp::Reverse;
use std::ops::Range;

use super::branch_and_bound::BranchAndBound;
use super::budget::Budget;
use super::problem::Score;
use super::table::{Solution, SolutionTable, SolvedGroup, Subproblem};
use super::tree::{GroupId, Split, TwoParts, mixed_hash, representative};
use crate::GpuSet;

/// The most classes kept for one group. With up to 12 free GPUs there cannot be more.
const MAX_CLASSES: usize = 1024;
/// Past this many free GPUs each class costs much more to rank, so fewer are kept.
const MANY_FREE_GPUS: usize = 20;
const MAX_CLASSES_WITH_MANY_FREE: usize = 128;
/// What making and sorting one class takes from the budget.
const STEPS_PER_CLASS: usize = 16;

/// A class of interchangeable sets.
#[derive(Clone, Copy)]
struct Class {
    /// The set that stands for the class.
    gpus: GpuSet,
    signature: u64,
}

impl Class {
    /// Joins classes of two parts that are linked alike. A sum ignores the order of the parts.
    #[inline]
    fn join_unordered(self, other: Self) -> Self {
        let signature = self.signature.wrapping_add(other.signature);
        Self { gpus: self.gpus | other.gpus, signature }
    }

    /// Joins classes of the parts of an irregular group, whose order matters.
    #[inline]
    fn join_ordered(self, other: Self) -> Self {
        let signature = mixed_hash((self.signature, other.signature));
        Self { gpus: self.gpus | other.gpus, signature }
    }
}

pub(super) fn list(
    table: &SolutionTable,
    best_groups: &[SolvedGroup],
    budget: &mut Budget,
) -> Vec<GpuSet> {
    let has_many_free = table.problem.free.len() > MANY_FREE_GPUS;
    let mut lister = ClassLister {
        table,
        budget,
        max_classes: if has_many_free { MAX_CLASSES_WITH_MANY_FREE } else { MAX_CLASSES },
        finished: Vec::with_capacity(64),
        building: Vec::with_capacity(16),
        lists: vec![0..0; table.entry_count()],
    };
    let mut all = Vec::new();
    for group in best_groups {
        let classes = lister.list_classes(group.subproblem, &group.solution);
        all.extend_from_slice(&lister.finished[classes]);
    }
    lister.building = all;
    lister.reduce(0);
    lister.building.iter().map(|class| class.gpus).collect()
}

/// All lists of classes lie in two vectors, so that no list needs an allocation of its own.
struct ClassLister<'a> {
    table: &'a SolutionTable<'a>,
    budget: &'a mut Budget,
    max_classes: usize,
    /// The finished lists, one after another.
    finished: Vec<Class>,
    /// A stack of the lists being built, the innermost last.
    building: Vec<Class>,
    /// For each entry of the table, where in `finished` its list lies; empty until it is made.
    lists: Vec<Range<usize>>,
}

impl ClassLister<'_> {
    /// The classes of the best sets of a size in a group, as a range of `finished`.
    fn classes(&mut self, group: GroupId, size: usize) -> Range<usize> {
        let table = self.table;
        let entry = table.entry_index(group, size);
        if self.lists[entry].is_empty() {
            let solution = table.solution(group, size);
            self.lists[entry] = self.list_classes(Subproblem::any(group, size), solution);
        }
        self.lists[entry].clone()
    }

    /// Lists the classes that score like `solution`, as a range of `finished`.
    fn list_classes(&mut self, subproblem: Subproblem, solution: &Solution) -> Range<usize> {
        let tree = self.table.tree;
        let start = self.building.len();
        let group = &tree.groups[subproblem.group];
        match &group.split {
            Split::Gpu => {
                let signature = self.gpu_signature(representative(group.gpus), solution.example);
                self.building.push(Class { gpus: solution.example, signature });
            }
            Split::Two(parts) => self.push_from_two_parts(subproblem, solution.score, parts),
            Split::Irregular { parts, pattern } => {
                let parts = tree.parts(parts);
                for division in self.best_divisions(subproblem, solution, parts) {
                    self.push_division(parts, *pattern, division);
                }
            }
        }
        self.reduce(start);
        let first = self.finished.len();
        self.finished.extend(self.building.drain(start..));
        first..self.finished.len()
    }

    /// A hash of all that tells one GPU from another with the same links.
    fn gpu_signature(&self, gpu: usize, taken: GpuSet) -> u64 {
        let problem = &self.table.problem;
        let vertex = self.table.node.vertex(gpu);
        mixed_hash((
            problem.free.contains(gpu),
            problem.candidates.contains(gpu),
            problem.include.contains(gpu),
            taken.contains(gpu),
            vertex.numa,
            vertex.nic_distance,
        ))
    }

    /// Adds every class that combines the two parts' classes at `score`.
    fn push_from_two_parts(&mut self, subproblem: Subproblem, score: Score, parts: &TwoParts) {
        let start = self.building.len();
        for left_size in self.table.left_sizes(subproblem, parts) {
            let right_size = subproblem.size - left_size;
            if self.table.join(parts, left_size, right_size).score != score {
                continue;
            }
            let lefts = self.classes(parts.left, left_size);
            let rights = self.classes(parts.right, right_size);
            self.budget.spend(STEPS_PER_CLASS * lefts.len() * rights.len());
            let rights = &self.finished[rights];
            for left in &self.finished[lefts] {
                self.building.extend(rights.iter().map(|&right| left.join_unordered(right)));
            }
        }
        // Hashing the sum keeps this chain's parts from being swapped with those of another.
        if parts.ends_chain {
            for class in &mut self.building[start..] {
                class.signature = mixed_hash((class.signature, parts.edge));
            }
        }
    }

    /// One set for each best way to divide the GPUs among the parts of an irregular group.
    fn best_divisions(
        &mut self,
        subproblem: Subproblem,
        solution: &Solution,
        parts: &[GroupId],
    ) -> Vec<GpuSet> {
        let mut divisions = Vec::new();
        if subproblem.size > 0 {
            let search = BranchAndBound::new(self.table, subproblem, parts, self.budget);
            divisions = search.tied_sets(solution.score, self.max_classes);
        }
        // The search may have stopped early, so make sure of the one set that is known.
        if !divisions.contains(&solution.example) {
            divisions.push(solution.example);
        }
        divisions
    }

    /// Adds every class that takes as many GPUs from each part as `division` does.
    fn push_division(&mut self, parts: &[GroupId], pattern: u64, division: GpuSet) {
        let start = self.building.len();
        self.building.push(Class { gpus: GpuSet::EMPTY, signature: pattern });
        for &part in parts {
            let size = (division & self.table.tree.gpus(part)).len();
            let options = self.classes(part, size);
            let (&first, others) =
                self.finished[options].split_first().expect("a best solution has a set");
            for index in start..self.building.len() {
                let so_far = self.building[index];
                self.building.extend(others.iter().map(|&option| so_far.join_ordered(option)));
                self.building[index] = so_far.join_ordered(first);
            }
            if !others.is_empty() {
                self.budget.spend(STEPS_PER_CLASS * (self.building.len() - start));
                self.reduce(start);
            }
        }
    }

    /// Leaves one set of each class in the list that begins at `start`, and if there are still too
    /// many, those that are likeliest to rank first.
    fn reduce(&mut self, start: usize) {
        if self.building.len() - start < 2 {
            return;
        }
        self.drop_duplicates(start);
        let max_classes = if self.budget.is_spent() { 1 } else { self.max_classes };
        if self.building.len() - start > max_classes {
            self.sort_likeliest_first(start);
            self.building.truncate(start + max_classes);
        }
    }

    fn drop_duplicates(&mut self, start: usize) {
        let list = &mut self.building[start..];
        list.sort_unstable_by_key(|class| (class.signature, class.gpus.index_order()));
        let mut kept = 1;
        for index in 1..list.len() {
            if list[index].signature != list[kept - 1].signature {
                list[kept] = list[index];
                kept += 1;
            }
        }
        self.building.truncate(start + kept);
    }

    /// Puts the worst-linked GPUs first: at equal cost, taking them leaves the cheapest rest.
    fn sort_likeliest_first(&mut self, start: usize) {
        let node = self.table.node;
        let free = self.table.problem.free;
        let weight_to_free =
            |gpu| free.iter().map(|other| u64::from(node.edge(gpu, other).weight)).sum();
        let weights_to_free: Vec<u64> = node.gpus().iter().map(weight_to_free).collect();
        self.building[start..].sort_by_cached_key(|class| {
            let weight: u64 = class.gpus.iter().map(|gpu| weights_to_free[gpu]).sum();
            (Reverse(weight), node.host_distance(class.gpus), class.gpus.index_order())
        });
    }
}
