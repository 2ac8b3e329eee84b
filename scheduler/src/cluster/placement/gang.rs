//! Splits a gang's containers among the nodes of one domain, at the lowest cost.
//!
//! A [`ShareRule`] says which shares a node may take. A pair of GPUs on two nodes weighs what the innermost domain around both does. So the best cost
//! of each number of containers in a domain follows from those in its members, as in a
//! knapsack. Where that would take too many steps, the members with the most room are taken whole
//! until one holds the rest, and `gang_bound` says how good that is.

use std::cmp::Reverse;
use std::ops::{Add, AddAssign};

use super::domain_tree::{Domain, DomainId};
use super::narrowest::Breadth;
use super::node_costs::NodeCosts;
use super::rooms::{FittingNode, Member, Rooms};
use crate::cluster::model::NodeId;

/// The budget for all the domains that one search tries: about a millisecond.
pub(super) const MAX_STEPS: usize = 600_000;
const STEPS_PER_TABLE: usize = 60;

/// How good a split is; lower is better. Scores compare by the number of nodes, where that counts,
/// then by the cost, then by the free GPUs of the nodes used, then by those of the domains used.
/// The fewer those are, the more whole nodes and domains are left.
///
/// The four are packed into one number, since the knapsack's inner loop adds and compares scores.
/// The limits on an allocation and on the cluster keep each within its bits.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct SplitScore(u128);

impl SplitScore {
    const ZERO: Self = Self(0);
    /// The score of what no split allows. It stays the same whatever is added.
    pub const IMPOSSIBLE: Self = Self(u128::MAX);

    const NODES_SHIFT: u32 = 113;
    const COST_SHIFT: u32 = 51;
    const NODES_FREE_GPUS_SHIFT: u32 = 29;

    pub fn of_cost(cost: u64) -> Self {
        Self(u128::from(cost) << Self::COST_SHIFT)
    }

    pub fn of_node(rule: ShareRule, cost: u64, free_gpus: usize) -> Self {
        let node = Self(u128::from(rule.counts_nodes) << Self::NODES_SHIFT);
        node + Self::of_cost(cost) + Self((free_gpus as u128) << Self::NODES_FREE_GPUS_SHIFT)
    }

    fn of_domain(domain: &Domain) -> Self {
        Self(domain.free_gpus as u128)
    }

    pub fn cost(self) -> u64 {
        let without_nodes = self.0 % (1 << Self::NODES_SHIFT);
        (without_nodes >> Self::COST_SHIFT) as u64
    }
}

impl Add for SplitScore {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl AddAssign for SplitScore {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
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
    pub breadth: Breadth,
    pub score: SplitScore,
    /// No split of the same breadth in the same domain costs less.
    pub lower_bound: u64,
}

/// The part of a split that lies on one node.
#[derive(Clone, Copy)]
pub(super) struct Share {
    pub node: FittingNode,
    pub containers: usize,
}

impl Share {
    pub fn count(&self) -> NodeCount {
        NodeCount { node: self.node.id, containers: self.containers }
    }
}

/// What each share of a split must be like.
#[derive(Debug, Clone, Copy)]
pub(super) struct ShareRule {
    pub least_containers: usize,
    pub least_nics: usize,
    /// Whether fewer shares go before a lower cost.
    pub counts_nodes: bool,
}

impl ShareRule {
    pub const ANY: Self = Self { least_containers: 1, least_nics: 0, counts_nodes: false };
}

pub(super) struct GangSearch<'a, 'b> {
    rooms: &'b Rooms<'a>,
    costs: &'b mut NodeCosts<'a>,
    rule: ShareRule,
    steps_left: &'b mut usize,
}

impl<'a, 'b> GangSearch<'a, 'b> {
    pub fn new(
        rooms: &'b Rooms<'a>,
        costs: &'b mut NodeCosts<'a>,
        rule: ShareRule,
        steps_left: &'b mut usize,
    ) -> Self {
        Self { rooms, costs, rule, steps_left }
    }

    /// A split of `wanted` containers in a domain that has room for them, and whether it is known
    /// to be the best. The rule must allow each node's whole room, and any rest that those leave.
    pub fn shares_in(&mut self, domain: DomainId, wanted: usize) -> (Vec<Share>, bool) {
        let mut shares = Vec::new();
        let is_exact = self.split(Member::Domain(domain), wanted, &mut shares);
        (shares, is_exact)
    }

    /// The best split of `wanted` containers in a domain that has room for them; `None` if finding
    /// it would take too many steps. It is empty if the rule allows no split.
    pub fn exact_shares_in(&mut self, domain: DomainId, wanted: usize) -> Option<Vec<Share>> {
        *self.steps_left = self.steps_left_after_table(domain, wanted, *self.steps_left)?;
        let table = self.table(Member::Domain(domain), wanted);
        let mut shares = Vec::new();
        if table.scores[wanted] != SplitScore::IMPOSSIBLE {
            table.read_split(wanted, &mut shares);
        }
        Some(shares)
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
        if let Some(exact) = self.exact_shares_in(domain, wanted) {
            shares.extend(exact);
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
                Member::Node(node) => Some(self.node_score(node, node.room)),
                Member::Domain(_) => None,
            };
            (Reverse(rooms.of(member)), when_full)
        });

        // Takes members whole, the one with the most room first, until one could hold the rest.
        let mut untaken = members.as_slice();
        while let [(_, roomiest), others @ ..] = untaken
            && rooms.of(*roomiest) < wanted
        {
            rooms.add_whole_shares(*roomiest, shares);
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
                Member::Domain(_) => self.costs.score_of(&in_member, self.rule),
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
        self.costs.on(node).score_of(containers, self.rule)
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
        let mut merged = vec![SplitScore::IMPOSSIBLE; length];
        let mut takes = vec![0; length];
        for (in_child, &child_score) in child.scores.iter().enumerate() {
            if child_score == SplitScore::IMPOSSIBLE {
                continue;
            }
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
