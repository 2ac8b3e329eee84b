//! The shapes along which data spreads from a root or flows to it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

/// Dearer than any link between two GPUs, whose weight is a `u32`.
const SAME_HOST: u64 = 1 << 32;
const OTHER_HOST: u64 = 1 << 33;

/// One rank's place in a tree.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Branch {
    pub parent: Option<usize>,
    /// In the order in which to serve them, each with the number of ranks in its subtree.
    pub children: Vec<(usize, usize)>,
}

/// The clique's link graph, and this rank's place in the trees through it.
pub(crate) struct Trees {
    rank: usize,
    hosts: Vec<String>,
    /// By pair of ranks, the lower first.
    weights: HashMap<(usize, usize), u32>,
    spanning_by_root: Mutex<HashMap<usize, Arc<Branch>>>,
}

impl Trees {
    pub fn new(rank: usize, hosts: Vec<String>, weights: HashMap<(usize, usize), u32>) -> Self {
        Self { rank, hosts, weights, spanning_by_root: Mutex::default() }
    }

    /// Every rank in turn from the root on, which follows the cheapest ring.
    pub fn chain(&self, root: usize) -> Arc<Branch> {
        let (rank, size) = (self.rank, self.hosts.len());
        let behind = size - 1 - (rank + size - root) % size;
        Arc::new(Branch {
            parent: (rank != root).then_some((rank + size - 1) % size),
            children: Vec::from_iter((behind > 0).then_some(((rank + 1) % size, behind))),
        })
    }

    /// A minimum spanning tree, so it enters each group behind a costly link once.
    pub fn spanning(&self, root: usize) -> Arc<Branch> {
        let mut known = self.spanning_by_root.lock().unwrap_or_else(PoisonError::into_inner);
        Arc::clone(known.entry(root).or_insert_with(|| Arc::new(self.branch(&self.edges(root)))))
    }

    fn cost(&self, a: usize, b: usize) -> u64 {
        if self.hosts[a] != self.hosts[b] {
            return OTHER_HOST;
        }
        self.weights.get(&(a.min(b), a.max(b))).map_or(SAME_HOST, |&weight| weight.into())
    }

    /// Prim's algorithm, giving `(parent, child)` in the order of growth. Among equal links it takes
    /// the parent that is free to send soonest, which makes a binomial tree of a uniform graph.
    fn edges(&self, root: usize) -> Vec<(usize, usize)> {
        let size = self.hosts.len();
        let others = (1..size).map(|step| (root + step) % size);
        let mut outside: Vec<(usize, u64)> =
            others.map(|rank| (rank, self.cost(root, rank))).collect();
        let mut inside = vec![(root, 0)];
        let mut edges = Vec::new();
        while let Some(nearest) = (0..outside.len()).min_by_key(|&at| outside[at].1) {
            let (child, cost) = outside.remove(nearest);
            let (parent, busy_until) = (inside.iter_mut())
                .filter(|(rank, _)| self.cost(*rank, child) == cost)
                .min_by_key(|(_, busy_until)| *busy_until)
                .expect("the cost came from a rank inside");
            *busy_until += 1;
            edges.push((*parent, child));
            let reached = (child, *busy_until);
            inside.push(reached);
            outside.iter_mut().for_each(|(rank, cost)| *cost = self.cost(child, *rank).min(*cost));
        }
        edges
    }

    fn branch(&self, edges: &[(usize, usize)]) -> Branch {
        let mut subtree = vec![1; self.hosts.len()];
        edges.iter().rev().for_each(|&(parent, child)| subtree[parent] += subtree[child]);
        let children = edges.iter().filter(|(parent, _)| *parent == self.rank);
        Branch {
            parent: edges.iter().find(|(_, child)| *child == self.rank).map(|edge| edge.0),
            children: children.map(|&(_, child)| (child, subtree[child])).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_uniform_graph_gives_a_binomial_tree() {
        let trees = Trees::new(0, vec![String::new(); 8], HashMap::new());
        assert_eq!(trees.spanning(0).children, [(1, 4), (2, 2), (4, 1)]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn each_host_and_socket_is_entered_once_however_the_ranks_are_dealt(
            places in prop::collection::vec((0..3u8, 0..2u8), 1..20),
            root: prop::sample::Index,
        ) {
            let (size, root) = (places.len(), root.index(places.len()));
            let pairs = (0..size).flat_map(|b| (0..b).map(move |a| (a, b)));
            let weights = pairs.map(|(a, b)| ((a, b), if places[a] == places[b] { 1 } else { 9 }));
            let hosts = places.iter().map(|(host, _)| host.to_string()).collect();
            let edges = Trees::new(0, hosts, weights.collect()).edges(root);

            let mut reached = vec![root];
            for (parent, child) in edges {
                prop_assert!(reached.contains(&parent) && !reached.contains(&child));
                let (from, to) = (places[parent], places[child]);
                prop_assert!(from == to || reached.iter().all(|&rank| places[rank] != to));
                prop_assert!(from.0 == to.0 || reached.iter().all(|&rank| places[rank].0 != to.0));
                reached.push(child);
            }
            prop_assert_eq!(reached.len(), size);
        }
    }
}
