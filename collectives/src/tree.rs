//! The shapes along which data spreads from a root or flows to it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

/// The cost between two ranks of one host that have no link weight. It is more than any weight,
/// which is a `u32`.
const SAME_HOST_COST: u64 = 1 << 32;
const OTHER_HOST_COST: u64 = 1 << 33;

/// One rank's place in a tree.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct TreeNode {
    pub parent: Option<usize>,
    /// In the order in which to serve them.
    pub children: Vec<Child>,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Child {
    pub rank: usize,
    /// The number of ranks in the child's subtree, the child included.
    pub subtree_size: usize,
}

/// The clique's link graph, and this rank's place in the trees through it.
pub(crate) struct Trees {
    rank: usize,
    /// Each rank's host.
    hosts: Vec<String>,
    /// By pair of ranks, the lower first.
    weights: HashMap<(usize, usize), u32>,
    spanning_by_root: Mutex<HashMap<usize, Arc<TreeNode>>>,
}

struct Edge {
    parent: usize,
    child: usize,
}

/// A rank that the growing tree has reached.
struct Reached {
    rank: usize,
    /// The round of a broadcast in which the rank last receives or sends.
    busy_until: usize,
}

/// A rank that the growing tree has not reached.
struct Unreached {
    rank: usize,
    /// The cost of its cheapest link to a reached rank.
    cost: u64,
}

impl Trees {
    pub fn new(rank: usize, hosts: Vec<String>, weights: HashMap<(usize, usize), u32>) -> Self {
        Self { rank, hosts, weights, spanning_by_root: Mutex::default() }
    }

    /// This rank's place in the chain of all ranks from `root` on. The ranks are numbered along the
    /// cheapest ring, so the chain follows that ring.
    pub fn chain(&self, root: usize) -> Arc<TreeNode> {
        let size = self.hosts.len();
        let position = (self.rank + size - root) % size;
        let ranks_after = size - 1 - position;
        let mut node = TreeNode { parent: None, children: Vec::new() };
        if position > 0 {
            node.parent = Some((self.rank + size - 1) % size);
        }
        if ranks_after > 0 {
            node.children.push(Child { rank: (self.rank + 1) % size, subtree_size: ranks_after });
        }
        Arc::new(node)
    }

    /// This rank's place in a minimum spanning tree, which enters each group of ranks behind a
    /// costly link once.
    pub fn spanning(&self, root: usize) -> Arc<TreeNode> {
        let mut cache = self.spanning_by_root.lock().unwrap_or_else(PoisonError::into_inner);
        let node = cache.entry(root).or_insert_with(|| Arc::new(self.own_node(&self.edges(root))));
        Arc::clone(node)
    }

    fn cost(&self, a: usize, b: usize) -> u64 {
        if self.hosts[a] != self.hosts[b] {
            return OTHER_HOST_COST;
        }
        match self.weights.get(&(a.min(b), a.max(b))) {
            Some(&weight) => weight.into(),
            None => SAME_HOST_COST,
        }
    }

    /// The edges of the spanning tree, in the order in which Prim's algorithm adds them. Among
    /// equal links it takes the parent that is free to send soonest, which makes a binomial tree of
    /// a uniform graph.
    fn edges(&self, root: usize) -> Vec<Edge> {
        let size = self.hosts.len();
        let mut reached = vec![Reached { rank: root, busy_until: 0 }];
        let mut unreached = Vec::new();
        for distance in 1..size {
            let rank = (root + distance) % size;
            unreached.push(Unreached { rank, cost: self.cost(root, rank) });
        }

        let mut edges = Vec::new();
        while let Some(nearest) = (0..unreached.len()).min_by_key(|&index| unreached[index].cost) {
            let Unreached { rank: child, cost } = unreached.remove(nearest);
            let parent = reached
                .iter_mut()
                .filter(|parent| self.cost(parent.rank, child) == cost)
                .min_by_key(|parent| parent.busy_until)
                .expect("the cost is that of a link to a reached rank");
            parent.busy_until += 1;
            edges.push(Edge { parent: parent.rank, child });
            let busy_until = parent.busy_until;
            reached.push(Reached { rank: child, busy_until });
            for other in &mut unreached {
                other.cost = other.cost.min(self.cost(child, other.rank));
            }
        }
        edges
    }

    fn own_node(&self, edges: &[Edge]) -> TreeNode {
        let mut subtree_sizes = vec![1; self.hosts.len()];
        for edge in edges.iter().rev() {
            subtree_sizes[edge.parent] += subtree_sizes[edge.child];
        }
        let mut node = TreeNode { parent: None, children: Vec::new() };
        for &Edge { parent, child } in edges {
            if child == self.rank {
                node.parent = Some(parent);
            } else if parent == self.rank {
                node.children.push(Child { rank: child, subtree_size: subtree_sizes[child] });
            }
        }
        node
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_uniform_graph_gives_a_binomial_tree() {
        let trees = Trees::new(0, vec![String::new(); 8], HashMap::new());
        let root = trees.spanning(0);
        let children = root.children.iter().map(|child| (child.rank, child.subtree_size));
        assert_eq!(Vec::from_iter(children), [(1, 4), (2, 2), (4, 1)]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn each_host_and_socket_is_entered_once_however_the_ranks_are_dealt(
            places in prop::collection::vec((0..3u8, 0..2u8), 1..20),
            root: prop::sample::Index,
        ) {
            let size = places.len();
            let root = root.index(size);
            let pairs = (0..size).flat_map(|b| (0..b).map(move |a| (a, b)));
            let weights = pairs.map(|(a, b)| ((a, b), if places[a] == places[b] { 1 } else { 9 }));
            let hosts = places.iter().map(|(host, _)| host.to_string()).collect();
            let edges = Trees::new(0, hosts, weights.collect()).edges(root);

            let mut reached = vec![root];
            for Edge { parent, child } in edges {
                prop_assert!(reached.contains(&parent) && !reached.contains(&child));
                let from = places[parent];
                let to = places[child];
                prop_assert!(from == to || reached.iter().all(|&rank| places[rank] != to));
                prop_assert!(from.0 == to.0 || reached.iter().all(|&rank| places[rank].0 != to.0));
                reached.push(child);
            }
            prop_assert_eq!(reached.len(), size);
        }
    }
}
