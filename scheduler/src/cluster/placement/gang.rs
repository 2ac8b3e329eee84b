//! Splits a gang's containers among the nodes of one domain, at the lowest cost.
//!
//! A pair of GPUs on two nodes weighs what the innermost domain around both does. So the best cost
//! of each number of containers in a domain follows from those in its members, as in a
//! knapsack. Where that would take too many steps, the members with the most room are taken whole
//! until one holds the rest, and `gang_bound` says how good that is.

use std::cmp::Reverse;
use std::ops::{Add, AddAssign};

use super::domain_tree::{Domain, DomainId};
use super::gang_bound::lower_bound;
use super::node_costs::NodeCosts;
use super::rooms::{FittingNode, Member, Rooms};
use crate::cluster::model::NodeId;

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
        Self(domain.free_gpus as u128)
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

/// The part of a split that lies on one node.
#[derive(Clone, Copy)]
struct Share {
    node: FittingNode,
    containers: usize,
}

pub(super) struct GangSearch<'a> {
    rooms: &'a Rooms<'a>,
    costs: NodeCosts<'a>,
    steps_left: usize,
}

impl<'a> GangSearch<'a> {
    pub fn new(costs: NodeCosts<'a>) -> Self {
        Self { rooms: costs.rooms, costs, steps_left: MAX_STEPS }
    }

    /// Splits the gang in a domain that has room for it.
    pub fn split_in(&mut self, domain: DomainId) -> Split {
        let mut shares = Vec::new();
        let is_exact = self.split(Member::Domain(domain), self.costs.containers, &mut shares);
        let score = self.score_of(&shares);
        let lower_bound = if is_exact && self.costs.all_optimal {
            score.cost()
        } else {
            lower_bound(&mut self.costs, domain)
        };
        let count = |share: &Share| NodeCount { node: share.node.id, containers: share.containers };
        Split { counts: shares.iter().map(count).collect(), score, lower_bound }
    }

    /// Adds to `shares` a split of `wanted` containers in a member, and says whether the split is
    /// known to be the best.
    fn split(&mut self, member: Member, wanted: usize, shares: &mut Vec<Share>) -> bool {
        let domain = match member {
            Member::Node(node) => {
                shares.push(Share { node, containers: wanted });
                return true;
            }
            Member::Domain(domain) => domain,
        };
        if let Some(steps_left) = self.steps_left_after_table(domain, wanted, self.steps_left) {
            self.steps_left = steps_left;
            self.table(member, wanted).read_split(wanted, shares);
            return true;
        }
        self.split_greedily(domain, wanted, shares);
        false
    }

    fn split_greedily(&mut self, domain: DomainId, mut wanted: usize, shares: &mut Vec<Share>) {
        let rooms = self.rooms;
        // Each member keeps its position in the domain, which breaks ties.
        let mut members: Vec<_> = rooms.members(domain).iter().copied().enumerate().collect();
        members.sort_by_cached_key(|&(_, member)| {
            let when_full = match member {
                Member::Node(node) => Some(self.full_node_score(node)),
                Member::Domain(_) => None,
            };
            (Reverse(rooms.of(member)), when_full)
        });

        // Takes members whole, the one with the most room first, until one could hold the rest.
        let mut untaken = members.as_slice();
        while let [(_, roomiest), others @ ..] = untaken
            && rooms.of(*roomiest) < wanted
        {
            self.take_whole(*roomiest, shares);
            wanted -= rooms.of(*roomiest);
            untaken = others;
        }

        // Gives the rest to the member in which it scores best. The tightest fit is tried first.
        let large_enough = untaken.partition_point(|&(_, member)| rooms.of(member) >= wanted);
        let mut best: Option<((SplitScore, usize), Vec<Share>)> = None;
        for &(position, member) in untaken[..large_enough].iter().rev() {
            let mut in_member = Vec::new();
            self.split(member, wanted, &mut in_member);
            let score = match member {
                Member::Node(node) => self.node_score(node, wanted),
                Member::Domain(_) => self.score_of(&in_member),
            };
            let sort_key = (score, position);
            if best.as_ref().is_none_or(|(best_sort_key, _)| sort_key < *best_sort_key) {
                best = Some((sort_key, in_member));
            }
        }
        if let Some((_, in_member)) = best {
            shares.extend(in_member);
        }
    }

    /// Fills all the room of a member.
    fn take_whole(&self, member: Member, shares: &mut Vec<Share>) {
        match member {
            Member::Node(node) => shares.push(Share { node, containers: node.room }),
            Member::Domain(domain) => {
                for &inner in self.rooms.members(domain) {
                    self.take_whole(inner, shares);
                }
            }
        }
    }

    /// What would be left of `steps` after the table of a domain; `None` if they do not suffice.
    fn steps_left_after_table(
        &self,
        domain: DomainId,
        wanted: usize,
        mut steps: usize,
    ) -> Option<usize> {
        let mut earlier_room = 0;
        for &member in self.rooms.members(domain) {
            let room = self.rooms.of(member).min(wanted);
            steps = steps.checked_sub(STEPS_PER_TABLE + (earlier_room + 1) * (room + 1))?;
            if let Member::Domain(inner) = member {
                steps = self.steps_left_after_table(inner, wanted, steps)?;
            }
            earlier_room = (earlier_room + room).min(wanted);
        }
        Some(steps)
    }

    /// The best score of each number of containers in a member, up to `wanted`.
    fn table(&mut self, member: Member, wanted: usize) -> Table {
        let mut table = Table { member, scores: vec![SplitScore::ZERO], children: Vec::new() };
        let domain = match member {
            Member::Node(node) => {
                let room = node.room.min(wanted);
                table.scores.extend((1..=room).map(|count| self.node_score(node, count)));
                return table;
            }
            Member::Domain(domain) => domain,
        };

        let rooms = self.rooms;
        let container_pair_cost = rooms.tree.weight(domain) * self.costs.query.gpus.pow(2) as u64;
        for &inner in rooms.members(domain) {
            table.add_child(self.table(inner, wanted), wanted, container_pair_cost);
        }
        let of_domain = SplitScore::of_domain(&rooms.tree[domain]);
        for score in &mut table.scores[1..] {
            *score += of_domain;
        }
        table
    }

    fn node_score(&mut self, node: FittingNode, containers: usize) -> SplitScore {
        let costs = self.costs.on(node);
        SplitScore::of_node(costs.by_count[containers].value, costs.free_gpus)
    }

    /// The score of as many containers as a node holds.
    fn full_node_score(&mut self, node: FittingNode) -> SplitScore {
        let costs = self.costs.on(node);
        SplitScore::of_node(costs.by_count.last().map_or(0, |cost| cost.value), costs.free_gpus)
    }

    fn score_of(&mut self, shares: &[Share]) -> SplitScore {
        let gpus_each = self.costs.query.gpus;
        let gpus_by_node = shares.iter().map(|share| (share.node.id, share.containers * gpus_each));
        let mut score = SplitScore::of_cost(self.rooms.tree.span(gpus_by_node).cost);
        for share in shares {
            score += self.node_score(share.node, share.containers);
        }
        score
    }
}

/// The knapsack's table for one member.
struct Table {
    member: Member,
    /// The best score of each number of containers in the member.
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

    /// Adds to `shares` the split that has the best score of `wanted` containers.
    fn read_split(&self, mut wanted: usize, shares: &mut Vec<Share>) {
        if let Member::Node(node) = self.member {
            shares.push(Share { node, containers: wanted });
        }
        for child in self.children.iter().rev() {
            let taken = child.takes[wanted] as usize;
            if taken > 0 {
                child.table.read_split(taken, shares);
            }
            wanted -= taken;
        }
    }
}
