//! Shares a gang's containers out among the nodes of one domain, at the lowest cost.
//!
//! A pair of GPUs on two nodes weighs what the innermost domain around both does. So the best cost
//! of each number of containers below a vertex follows from those below its children, as in a
//! knapsack. Where that would take too many steps, the roomiest parts are taken whole until one
//! holds the rest, and a lower bound says how good that is.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::layout::Area;
use super::{Basis, Inventory, Need, NodeId, View};
use crate::{GpuSet, Solver};

/// For all the domains that one search tries: about a millisecond.
const MAX_STEPS: usize = 600_000;
const STEPS_PER_TABLE: usize = 60;

/// The cost, then the free GPUs of the nodes used, then those of the domains used. With the GPUs
/// taken fixed, the fewer those are, the more whole nodes and domains are left.
pub(super) type Score = u128;

const fn score(cost: u64, node_gpus: usize, domain_gpus: u32) -> Score {
    (cost as Score) << 64 | (node_gpus as Score) << 32 | domain_gpus as Score
}

pub(super) const fn cost_of(score: Score) -> u64 {
    (score >> 64) as u64
}

/// Containers for each node.
type Shares = Vec<(NodeId, usize)>;

pub(super) struct Spread {
    pub shares: Shares,
    pub score: Score,
    pub lower_bound: u64,
}

/// The cost of 0, 1, 2… containers on one node, each with its lower bound.
type NodeCosts = Rc<[(u64, u64)]>;

/// The best score of each number of containers below a vertex.
struct Table {
    vertex: usize,
    scores: Vec<Score>,
    /// Each child, with its part of each number shared between it and the children before it.
    parts: Vec<(Table, Vec<u32>)>,
}

pub(super) struct Gang<'a> {
    inventory: &'a Inventory,
    view: &'a View,
    need: &'a Need,
    basis: Basis,
    containers: usize,
    steps_left: usize,
    /// By shape, free GPUs and room. Nodes with the same GPUs free may hold different numbers of pods.
    node_costs: FxHashMap<(*const Solver, GpuSet, usize), NodeCosts>,
    /// Whether the cost on every node so far is proven.
    proven: bool,
}

impl<'a> Gang<'a> {
    pub fn new(
        inventory: &'a Inventory,
        view: &'a View,
        need: &'a Need,
        basis: Basis,
        containers: usize,
    ) -> Self {
        let node_costs = FxHashMap::default();
        Self {
            inventory,
            view,
            need,
            basis,
            containers,
            steps_left: MAX_STEPS,
            node_costs,
            proven: true,
        }
    }

    /// The area must hold the gang.
    pub fn spread_over(&mut self, area: &Area) -> Spread {
        let mut shares = Vec::new();
        let is_exact = self.share(area.vertex, self.containers, &mut shares);
        let score = self.score_of(&shares);
        let lower_bound = if is_exact && self.proven { cost_of(score) } else { self.bound(area) };
        Spread { shares, score, lower_bound }
    }

    /// Shares `wanted` containers among the nodes below a vertex, and says whether it found the best way.
    fn share(&mut self, vertex: usize, mut wanted: usize, shares: &mut Shares) -> bool {
        if let Some(node) = self.view.layout.vertices[vertex].node {
            shares.push((node, wanted));
            return true;
        } else if let Some(left) = self.steps_left_after(vertex, wanted, self.steps_left) {
            self.steps_left = left;
            self.table(vertex, wanted).read(self.view, wanted, shares);
            return true;
        }
        let mut members = Vec::new();
        self.list_members(vertex, &mut members);
        members.sort_by_cached_key(|&member| {
            (Reverse(self.view.room_below(member)), self.node_score(member, None))
        });
        let mut rest = members.as_slice();
        while let [roomiest, others @ ..] = rest
            && self.view.room_below(*roomiest) < wanted
        {
            self.take_whole(*roomiest, shares);
            (wanted, rest) = (wanted - self.view.room_below(*roomiest), others);
        }
        let holders =
            &rest[..rest.partition_point(|&member| self.view.room_below(member) >= wanted)];
        let in_member = |&member: &usize| {
            let mut shares = Vec::new();
            self.share(member, wanted, &mut shares);
            let score =
                self.node_score(member, Some(wanted)).unwrap_or_else(|| self.score_of(&shares));
            (score, member, shares)
        };
        shares.extend(
            holders.iter().rev().map(in_member).min().into_iter().flat_map(|(.., best)| best),
        );
        false
    }

    /// The nodes and domains directly in the area of a vertex that have room.
    fn list_members(&self, vertex: usize, members: &mut Vec<usize>) {
        for child in self.view.roomy_children(vertex) {
            let vertices = &self.view.layout.vertices;
            match vertices[child].node.is_some() || vertices[child].area != vertices[vertex].area {
                true => members.push(child),
                false => self.list_members(child, members),
            }
        }
    }

    fn take_whole(&self, vertex: usize, shares: &mut Shares) {
        shares.extend(
            self.view.layout.vertices[vertex].node.map(|node| (node, self.view.room_below(vertex))),
        );
        self.view.roomy_children(vertex).for_each(|child| self.take_whole(child, shares));
    }

    /// What would be left of `steps` after the table of a vertex; `None` if they do not suffice.
    fn steps_left_after(&self, vertex: usize, wanted: usize, mut steps: usize) -> Option<usize> {
        let mut before = 0;
        for child in self.view.roomy_children(vertex) {
            let room = self.view.room_below(child).min(wanted);
            let own = STEPS_PER_TABLE + (before + 1) * (room + 1);
            steps = self.steps_left_after(child, wanted, steps.checked_sub(own)?)?;
            before = (before + room).min(wanted);
        }
        Some(steps)
    }

    fn table(&mut self, vertex: usize, wanted: usize) -> Table {
        let view = self.view;
        if view.layout.vertices[vertex].node.is_some() {
            let counts = 1..=view.room_below(vertex).min(wanted);
            let scores = [0]
                .into_iter()
                .chain(counts.filter_map(|count| self.node_score(vertex, Some(count))));
            return Table { vertex, scores: scores.collect(), parts: Vec::new() };
        }
        let area = &view.layout.areas[view.layout.vertices[vertex].area as usize];
        let pair_of_containers = area.weight * self.need.gpus.pow(2) as u64;
        let mut table = Table { vertex, scores: vec![0], parts: Vec::new() };
        for child in view.roomy_children(vertex) {
            table.add(self.table(child, wanted), wanted, pair_of_containers);
        }
        if area.vertex == vertex {
            table.scores[1..].iter_mut().for_each(|each| *each += score(0, 0, area.free_gpus()));
        }
        table
    }

    fn costs_on(&mut self, id: NodeId) -> NodeCosts {
        let node = &self.inventory[id];
        let free = self.need.choice(node, self.basis);
        let room = self.view.room_below(self.view.layout.leaf(id)).min(self.containers);
        let key = (Arc::as_ptr(&node.solver), free, room);
        let costs = self.node_costs.entry(key).or_insert_with(|| {
            let packings = (1..=room).map(|count| self.need.pack(node, free, count));
            let costs = packings.flatten().inspect(|packing| self.proven &= packing.optimal);
            [(0, 0)]
                .into_iter()
                .chain(costs.map(|packing| (packing.cost, packing.lower_bound)))
                .collect()
        });
        Rc::clone(costs)
    }

    /// The score of some containers, or of all that fit, on the node at a vertex, if it is one.
    fn node_score(&mut self, vertex: usize, count: Option<usize>) -> Option<Score> {
        let node = self.view.layout.vertices[vertex].node?;
        let costs = self.costs_on(node);
        Some(score(costs[count.unwrap_or(costs.len() - 1)].0, self.inventory[node].free().len(), 0))
    }

    fn score_of(&mut self, shares: &Shares) -> Score {
        let layout = &self.view.layout;
        let gpus = shares.iter().map(|&(node, count)| (node, (count * self.need.gpus) as u64));
        let between = score(layout.between(gpus).1, 0, 0);
        let within = shares
            .iter()
            .filter_map(|&(node, count)| self.node_score(layout.leaf(node), Some(count)));
        between + within.sum::<Score>()
    }

    /// Starts from every pair at the area's weight, and takes off the most that the domains of each
    /// depth could save, and the most that the nodes could. Sums are over ordered pairs, so doubled.
    fn bound(&mut self, area: &Area) -> u64 {
        let (mut nodes, mut depths) = (Vec::new(), BTreeMap::new());
        self.list_savings(area.vertex, 0, &mut nodes, &mut depths);
        let (wanted, gpus) = (self.containers as i128, self.need.gpus as i128);
        let mut doubled = i128::from(area.weight) * (wanted * gpus).pow(2);
        for (saving, mut rooms) in depths.into_values() {
            rooms.sort_unstable_by_key(|&room| Reverse(room));
            doubled -=
                filled(rooms, wanted).map(|taken| saving * (taken * gpus).pow(2)).sum::<i128>();
        }
        nodes.sort_unstable_by(|a, b| b.0.cmp(&a.0));
        let taken = filled(nodes.iter().map(|&(_, room)| room), wanted);
        doubled -=
            nodes.iter().zip(taken).map(|((rate, _), taken)| rate.most_for(taken)).sum::<i128>();
        (doubled / 2).try_into().unwrap_or(0)
    }

    fn list_savings(
        &mut self,
        vertex: usize,
        depth: usize,
        nodes: &mut Vec<(Rate, usize)>,
        depths: &mut BTreeMap<usize, (i128, Vec<usize>)>,
    ) {
        let (view, mut members) = (self.view, Vec::new());
        let weight = |vertex: usize| {
            i128::from(view.layout.areas[view.layout.vertices[vertex].area as usize].weight)
        };
        self.list_members(vertex, &mut members);
        for member in members {
            let room = view.room_below(member);
            if let Some(node) = view.layout.vertices[member].node {
                let costs = self.costs_on(node);
                let rate = |(count, &(_, least)): (usize, &(u64, u64))| Rate {
                    saving: weight(vertex) * (count * self.need.gpus).pow(2) as i128
                        - 2 * i128::from(least),
                    containers: count as i128,
                };
                nodes.extend(
                    costs
                        .iter()
                        .enumerate()
                        .skip(1)
                        .map(rate)
                        .max_by(Rate::cmp)
                        .map(|rate| (rate, room)),
                );
            } else {
                let (saving, rooms) = depths.entry(depth).or_default();
                *saving = (*saving).max(weight(vertex) - weight(member));
                rooms.push(room);
                self.list_savings(member, depth + 1, nodes, depths);
            }
        }
    }
}

/// How much of `wanted` each room takes, in turn.
fn filled(rooms: impl IntoIterator<Item = usize>, wanted: i128) -> impl Iterator<Item = i128> {
    rooms.into_iter().scan(wanted, |left, room| {
        let taken = (*left).min(room as i128);
        *left -= taken;
        (taken > 0).then_some(taken)
    })
}

/// The most that a node saves for each container, as a fraction.
struct Rate {
    saving: i128,
    containers: i128,
}

impl Rate {
    fn cmp(&self, other: &Self) -> std::cmp::Ordering {
        (self.saving * other.containers).cmp(&(other.saving * self.containers))
    }

    fn most_for(&self, containers: i128) -> i128 {
        -(-self.saving * containers).div_euclid(self.containers)
    }
}

impl Table {
    fn add(&mut self, child: Self, wanted: usize, pair_of_containers: u64) {
        let length = (self.scores.len() + child.scores.len() - 1).min(wanted + 1);
        let (mut scores, mut parts) = (vec![Score::MAX; length], vec![0; length]);
        for (part, &own) in child.scores.iter().enumerate() {
            let (mut own, step) = (own, score(pair_of_containers * part as u64, 0, 0));
            for ((best, chosen), before) in
                scores[part..].iter_mut().zip(&mut parts[part..]).zip(&self.scores)
            {
                if before + own < *best {
                    (*best, *chosen) = (before + own, part as u32);
                }
                own += step;
            }
        }
        self.scores = scores;
        self.parts.push((child, parts));
    }

    fn read(&self, view: &View, mut wanted: usize, shares: &mut Shares) {
        shares.extend(view.layout.vertices[self.vertex].node.map(|node| (node, wanted)));
        for (child, parts) in self.parts.iter().rev() {
            let part = parts[wanted] as usize;
            if part > 0 {
                child.read(view, part, shares);
            }
            wanted -= part;
        }
    }
}
