//! The cheapest ring through a set, which gives its GPUs their ranks.

use super::Solver;
use crate::GpuSet;

/// Trying all subsets of this many takes a few milliseconds.
const MAX_EXACT_GPUS: usize = 16;
const MAX_KEPT_RINGS: usize = 1024;

impl Solver {
    /// The GPUs in the order of the cheapest ring through them, from the lowest index. Among equal
    /// rings, low indices come first. Past 16 GPUs it is the best that local changes can find.
    pub fn ring(&self, gpus: GpuSet) -> Vec<usize> {
        let members = Vec::from_iter(gpus.iter());
        if members.len() <= 3 {
            return members;
        } else if let Some(ring) = super::unpoisoned(&self.rings).get(&gpus) {
            return ring.clone();
        }
        let row = |&a: &usize| members.iter().map(|&b| self.weight(a, b)).collect();
        let weights: Vec<Vec<u64>> = members.iter().map(row).collect();
        let is_uniform = gpus.pairs().all(|(a, b)| self.weight(a, b) == weights[0][1]);
        let order = if members.len() > MAX_EXACT_GPUS || is_uniform {
            improved(&weights)
        } else {
            exact(&weights)
        };
        let ring = Vec::from_iter(order.into_iter().map(|place| members[place]));
        let mut rings = super::unpoisoned(&self.rings);
        if rings.len() == MAX_KEPT_RINGS {
            rings.clear();
        }
        rings.insert(gpus, ring.clone());
        ring
    }

    /// The weight of the link between two GPUs; 0 if they are one, or the node lacks either.
    pub fn weight(&self, a: usize, b: usize) -> u64 {
        GpuSet::from_indices([a, b]).map_or(0, |pair| self.cost(pair))
    }
}

/// Held and Karp's table: the cheapest way from each stop through each set of others and back to 0.
fn exact(weights: &[Vec<u64>]) -> Vec<usize> {
    let count = weights.len();
    // Stop `s` is bit `s - 1`, since 0 is in no set.
    let stops = |set: usize| (1..count).filter(move |stop| set >> (stop - 1) & 1 == 1);
    let without = |set: usize, stop: usize| set & !(1 << (stop - 1));
    let best_next = |table: &[u64], from: usize, set: usize| {
        stops(set)
            .map(|next| (weights[from][next] + table[without(set, next) * count + next], next))
            .min()
    };
    let all = (1 << (count - 1)) - 1;
    let mut table = vec![0; (all + 1) * count];
    for set in 0..all {
        for from in stops(all & !set) {
            table[set * count + from] =
                best_next(&table, from, set).map_or(weights[from][0], |(cost, _)| cost);
        }
    }
    let (mut order, mut left) = (vec![0], all);
    while let Some((_, next)) = best_next(&table, order[order.len() - 1], left) {
        order.push(next);
        left = without(left, next);
    }
    order
}

/// Always the nearest stop, which is best where groups nest; then stretches are reversed while that pays.
fn improved(weights: &[Vec<u64>]) -> Vec<usize> {
    let count = weights.len();
    let mut order = Vec::from_iter(0..count);
    for place in 1..count {
        let nearest =
            (place..count).min_by_key(|&at| (weights[order[place - 1]][order[at]], order[at]));
        order.swap(place, nearest.unwrap_or(place));
    }
    for _round in 0..count {
        let before = order.clone();
        for (first, last) in
            (1..count).flat_map(|first| (first + 1..count).map(move |last| (first, last)))
        {
            let [a, b, c, d] =
                [first - 1, first, last, (last + 1) % count].map(|place| order[place]);
            if weights[a][c] + weights[b][d] < weights[a][b] + weights[c][d] {
                order[first..=last].reverse();
            }
        }
        if order == before {
            break;
        }
    }
    order
}
