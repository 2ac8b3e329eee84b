//! Splits a gang's containers among the nodes of one domain, at the lowest cost.
//!
//! A pair of GPUs on two nodes weighs what the innermost domain around both does. So the best cost
//! of each number of containers below a vertex follows from those below its children, as in a
//! knapsack. Where that would take too many steps, the members with the most room are taken whole
//! until one holds the rest, and `gang_bound` says how good that is.

use std::cmp::Reverse;
use std::ops::{Add, AddAssign};

use super::domain_tree::{Domain, DomainTree};
use super::gang_bound::lower_bound;
use super::inventory::Inventory;
use super::node_costs::NodeCosts;
use super::node_query::NodeQuery;
use super::score_tree::ScoreTree;
use crate::cluster::model::NodeId;
use crate::resources::Availability;

/// The budget for all the domains that one search tries: about a millisecond.
const MAX_STEPS: usize = 600_000;
const STEPS_PER_TABLE: usize = 60;

/// How good a split is; lower is better. Scores compare by the cost, then by the free GPUs of the
/// nodes used, then by those of the domains used. The fewer those are, the more whole nodes and
/// domains are left.
///
/// The three are packed into one number, since the knapsack's inner loop adds and compares scores.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct SplitScore(u128);

impl SplitScore {
    const ZERO: Self = Self(0);
    const WORST: Self = Self(u128::MAX);

    fn of_cost(cost: u64) -> Self {
        Self(u128::from(cost) << 64)
    }

    fn of_node(cost: u64, free_gpus: usize) -> Self {
        Self::of_cost(cost) + Self((free_gpus as u128) << 32)
    }

    fn of_domain(domain: &Domain) -> Self {
        Self(domain.free_gpus().into())
    }

    pub fn cost(self) -> u64 {
        (self.0 >> 64) as u64
    }
}

impl Add for SplitScore {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0 + other.0)
    }
}

impl AddAssign for SplitScore {
    fn add_assign(&mut self, other: Self) {
        self.0 += other.0;
    }
}

/// How many of a gang's containers go to one node.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct NodeCount {
    pub node: NodeId,
    pub containers: usize,
}

/// A gang's containers, split among nodes.
pub(super) struct Split {
    pub counts: Vec<NodeCount>,
    pub score: SplitScore,
    /// No split in the same domain costs less.
    pub lower_bound: u64,
}

pub(super) struct GangSearch<'a> {
    scores: &'a ScoreTree,
    tree: &'a DomainTree,
    costs: NodeCosts<'a>,
    steps_left: usize,
}

impl<'a> GangSearch<'a> {
    pub fn new(
        inventory: &'a Inventory,
        scores: &'a ScoreTree,
        query: &'a NodeQuery,
        availability: Availability,
        containers: usize,
    ) -> Self {
        let costs = NodeCosts::new(inventory, scores, query, availability, containers);
        Self { scores, tree: &scores.shape, costs, steps_left: MAX_STEPS }
    }

    /// Splits the gang in a domain that has room for it.
    pub fn split_in(&mut self, domain: &Domain) -> Split {
        let mut counts = Vec::new();
        let is_exact = self.split_below(domain.vertex, self.costs.containers, &mut counts);
        let score = self.score_of(&counts);
        let lower_bound = if is_exact && self.costs.all_optimal {
            score.cost()
        } else {
            lower_bound(&mut self.costs, domain)
        };
        Split { counts, score, lower_bound }
    }

    /// Adds to `counts` a split of `wanted` containers below a vertex, and says whether the split
    /// is known to be the best.
    fn split_below(&mut self, vertex: usize, wanted: usize, counts: &mut Vec<NodeCount>) -> bool {
        if let Some(node) = self.tree.node_at(vertex) {
            counts.push(NodeCount { node, containers: wanted });
            return true;
        }
        if let Some(steps_left) = self.steps_left_after_table(vertex, wanted, self.steps_left) {
            self.steps_left = steps_left;
            self.table(vertex, wanted).read_split(self.tree, wanted, counts);
            return true;
        }
        self.split_greedily(vertex, wanted, counts);
        false
    }

    fn split_greedily(&mut self, vertex: usize, mut wanted: usize, counts: &mut Vec<NodeCount>) {
        let scores = self.scores;
        let mut members = scores.members_with_room(vertex);
        members.sort_by_cached_key(|&member| {
            let when_full = self.tree.node_at(member).map(|node| self.full_node_score(node));
            (Reverse(scores.room_below(member)), when_full)
        });

        // Takes members whole, the one with the most room first, until one could hold the rest.
        let mut untaken = members.as_slice();
        while let [roomiest, others @ ..] = untaken
            && scores.room_below(*roomiest) < wanted
        {
            self.take_whole(*roomiest, counts);
            wanted -= scores.room_below(*roomiest);
            untaken = others;
        }

        // Gives the rest to the member in which it scores best. The tightest fit is tried first.
        let large_enough = untaken.partition_point(|&member| scores.room_below(member) >= wanted);
        let mut best: Option<((SplitScore, usize), Vec<NodeCount>)> = None;
        for &member in untaken[..large_enough].iter().rev() {
            let mut in_member = Vec::new();
            self.split_below(member, wanted, &mut in_member);
            let score = match self.tree.node_at(member) {
                Some(node) => self.node_score(node, wanted),
                None => self.score_of(&in_member),
            };
            let sort_key = (score, member);
            if best.as_ref().is_none_or(|(best_sort_key, _)| sort_key < *best_sort_key) {
                best = Some((sort_key, in_member));
            }
        }
        if let Some((_, in_member)) = best {
            counts.extend(in_member);
        }
    }

    /// Fills all the room below a vertex.
    fn take_whole(&self, vertex: usize, counts: &mut Vec<NodeCount>) {
        if let Some(node) = self.tree.node_at(vertex) {
            counts.push(NodeCount { node, containers: self.scores.room_below(vertex) });
        }
        for child in self.scores.children_with_room(vertex) {
            self.take_whole(child, counts);
        }
    }

    /// What would be left of `steps` after the table of a vertex; `None` if they do not suffice.
    fn steps_left_after_table(
        &self,
        vertex: usize,
        wanted: usize,
        mut steps: usize,
    ) -> Option<usize> {
        let mut earlier_room = 0;
        for child in self.scores.children_with_room(vertex) {
            let room = self.scores.room_below(child).min(wanted);
            steps = steps.checked_sub(STEPS_PER_TABLE + (earlier_room + 1) * (room + 1))?;
            steps = self.steps_left_after_table(child, wanted, steps)?;
            earlier_room = (earlier_room + room).min(wanted);
        }
        Some(steps)
    }

    /// The best score of each number of containers below a vertex, up to `wanted`.
    fn table(&mut self, vertex: usize, wanted: usize) -> Table {
        let mut table = Table { vertex, scores: vec![SplitScore::ZERO], children: Vec::new() };
        if let Some(node) = self.tree.node_at(vertex) {
            let room = self.scores.room_below(vertex).min(wanted);
            table.scores.extend((1..=room).map(|count| self.node_score(node, count)));
            return table;
        }

        let domain = self.tree.domain_around(vertex);
        let container_pair_cost = domain.weight * self.costs.query.gpus.pow(2) as u64;
        for child in self.scores.children_with_room(vertex) {
            table.add_child(self.table(child, wanted), wanted, container_pair_cost);
        }
        if domain.vertex == vertex {
            let of_domain = SplitScore::of_domain(domain);
            for score in &mut table.scores[1..] {
                *score += of_domain;
            }
        }
        table
    }

    fn node_score(&mut self, node: NodeId, containers: usize) -> SplitScore {
        let cost = self.costs.on(node)[containers];
        SplitScore::of_node(cost.value, self.costs.inventory[node].free().len())
    }

    /// The score of as many containers as a node holds.
    fn full_node_score(&mut self, node: NodeId) -> SplitScore {
        let cost = self.costs.on(node).last().map_or(0, |cost| cost.value);
        SplitScore::of_node(cost, self.costs.inventory[node].free().len())
    }

    fn score_of(&mut self, counts: &[NodeCount]) -> SplitScore {
        let gpus_each = self.costs.query.gpus;
        let gpus_by_node = counts.iter().map(|count| (count.node, count.containers * gpus_each));
        let mut score = SplitScore::of_cost(self.tree.span(gpus_by_node).cost);
        for count in counts {
            score += self.node_score(count.node, count.containers);
        }
        score
    }
}

/// The knapsack's table for one vertex.
struct Table {
    vertex: usize,
    /// The best score of each number of containers below the vertex.
    scores: Vec<SplitScore>,
    children: Vec<ChildTable>,
}

struct ChildTable {
    table: Table,
    /// For each number of containers in this child and the children before it: how many of them
    /// this child takes.
    takes: Vec<u32>,
}

impl Table {
    /// Merges a child's table in. A container in the child and one in an earlier child together
    /// cost `container_pair_cost`.
    fn add_child(&mut self, child: Self, wanted: usize, container_pair_cost: u64) {
        let length = (self.scores.len() + child.scores.len() - 1).min(wanted + 1);
        let mut merged = vec![SplitScore::WORST; length];
        let mut takes = vec![0; length];
        for (in_child, &child_score) in child.scores.iter().enumerate() {
            let per_earlier_container = SplitScore::of_cost(container_pair_cost * in_child as u64);
            let mut added = child_score;
            // Goes through 0, 1, 2… containers in the earlier children.
            let totals = merged[in_child..].iter_mut().zip(&mut takes[in_child..]);
            for ((best, taken), &earlier_score) in totals.zip(&self.scores) {
                let score = earlier_score + added;
                if score < *best {
                    *best = score;
                    *taken = in_child as u32;
                }
                added += per_earlier_container;
            }
        }
        self.scores = merged;
        self.children.push(ChildTable { table: child, takes });
    }

    /// Adds to `counts` the split that has the best score of `wanted` containers.
    fn read_split(&self, tree: &DomainTree, mut wanted: usize, counts: &mut Vec<NodeCount>) {
        if let Some(node) = tree.node_at(self.vertex) {
            counts.push(NodeCount { node, containers: wanted });
        }
        for child in self.children.iter().rev() {
            let taken = child.takes[wanted] as usize;
            if taken > 0 {
                child.table.read_split(tree, taken, counts);
            }
            wanted -= taken;
        }
    }
}
