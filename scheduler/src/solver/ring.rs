//! The cheapest ring through a set, which gives its GPUs their ranks.
//!
//! This is a travelling salesman's tour. Its *stops* are the set's GPUs, numbered from 0.

use super::Solver;
use crate::GpuSet;

/// Trying all subsets of this many takes a few milliseconds.
const MAX_EXACT_GPUS: usize = 16;

impl Solver {
    /// The GPUs in the order of the cheapest ring through them, from the lowest index. Among equal
    /// rings, low indices come first. Past 16 GPUs it is the best that local changes can find.
    pub fn ring(&self, gpus: GpuSet) -> Vec<usize> {
        let members: Vec<usize> = gpus.iter().collect();
        if members.len() <= 3 {
            return members;
        }
        if let Some(ring) = self.rings.get(&gpus) {
            return ring;
        }
        let weights_from = |a: usize| members.iter().map(|&b| self.weight(a, b)).collect();
        let weights: Vec<Vec<u64>> = gpus.iter().map(weights_from).collect();
        let is_uniform = gpus.pairs().all(|(a, b)| self.weight(a, b) == weights[0][1]);
        let tour = if members.len() > MAX_EXACT_GPUS || is_uniform {
            heuristic_tour(&weights)
        } else {
            HeldKarp::new(&weights).tour()
        };
        let ring: Vec<usize> = tour.into_iter().map(|stop| members[stop]).collect();
        self.rings.insert(gpus, ring.clone());
        ring
    }
}

/// A set of stops other than 0, as a bit mask in which stop `s` is bit `s - 1`.
type StopMask = usize;

fn stop_bit(stop: usize) -> StopMask {
    1 << (stop - 1)
}

/// Held and Karp's exact algorithm.
struct HeldKarp<'a> {
    weights: &'a [Vec<u64>],
    all_stops: StopMask,
    /// For each set of stops and each start outside it, the cheapest way through the set to stop 0.
    costs: Vec<u64>,
}

/// A first step through a set of stops. Steps compare by cost, then by stop.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Step {
    /// The cost of the whole way that begins with this step.
    cost: u64,
    stop: usize,
}

impl<'a> HeldKarp<'a> {
    fn new(weights: &'a [Vec<u64>]) -> Self {
        let count = weights.len();
        let all_stops = (1 << (count - 1)) - 1;
        let mut table = Self { weights, all_stops, costs: vec![0; (all_stops + 1) * count] };
        for set in 0..all_stops {
            for start in stops(all_stops & !set, count) {
                table.costs[set * count + start] = match table.best_step(start, set) {
                    Some(step) => step.cost,
                    None => weights[start][0],
                };
            }
        }
        table
    }

    /// The best first step from `start` through `set`; `None` if the set is empty.
    #[inline]
    fn best_step(&self, start: usize, set: StopMask) -> Option<Step> {
        let count = self.weights.len();
        let step_to = |stop: usize| {
            let rest = set & !stop_bit(stop);
            Step { cost: self.weights[start][stop] + self.costs[rest * count + stop], stop }
        };
        stops(set, count).map(step_to).min()
    }

    fn tour(&self) -> Vec<usize> {
        let mut tour = vec![0];
        let mut unvisited = self.all_stops;
        while let Some(step) = self.best_step(tour[tour.len() - 1], unvisited) {
            tour.push(step.stop);
            unvisited &= !stop_bit(step.stop);
        }
        tour
    }
}

fn stops(set: StopMask, count: usize) -> impl Iterator<Item = usize> {
    (1..count).filter(move |&stop| set & stop_bit(stop) != 0)
}

/// Always goes to the nearest stop, which is best where groups nest, and then improves by 2-opt.
fn heuristic_tour(weights: &[Vec<u64>]) -> Vec<usize> {
    let count = weights.len();
    let mut tour: Vec<usize> = (0..count).collect();
    for position in 1..count {
        let from_previous = &weights[tour[position - 1]];
        let nearest = (position..count).min_by_key(|&next| (from_previous[tour[next]], tour[next]));
        tour.swap(position, nearest.unwrap_or(position));
    }
    for _round in 0..count {
        let has_improved = reverse_stretches(&mut tour, weights);
        if !has_improved {
            break;
        }
    }
    tour
}

/// One round of 2-opt: reverses each stretch of the tour where that pays. Says whether any did.
fn reverse_stretches(tour: &mut [usize], weights: &[Vec<u64>]) -> bool {
    let count = tour.len();
    let mut has_improved = false;
    for first in 1..count {
        for last in first + 1..count {
            let before = tour[first - 1];
            let after = tour[(last + 1) % count];
            let as_it_is = weights[before][tour[first]] + weights[tour[last]][after];
            let reversed = weights[before][tour[last]] + weights[tour[first]][after];
            if reversed < as_it_is {
                tour[first..=last].reverse();
                has_improved = true;
            }
        }
    }
    has_improved
}
