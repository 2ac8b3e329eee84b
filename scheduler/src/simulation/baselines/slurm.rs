//! Slurm's `topology/tree`: the lowest switch that holds the job, and best fit among its leaves.
//!
//! This follows Slurm's Topology Guide, and `eval_nodes_tree.c` for the size of a switch: the
//! number of its usable nodes. It is kinder than the original in two ways. Slurm takes a leaf's
//! nodes in their order, where this takes the fewest. And a job that one node holds is not split,
//! as if it had asked for `--nodes=1`.

use super::Share;
use super::fabric::{Member, best_fit, best_fit_on_nodes, smallest_holding};

const LEAF_HEIGHT: usize = 1;

pub(super) fn split(cluster: &Member, containers: usize) -> Vec<Share> {
    if let Some(nodes) = nodes_holding_all_on_smallest_leaf(cluster, containers) {
        return best_fit_on_nodes(nodes, containers);
    }
    let size = |switch: &Member| switch.usable_nodes;
    let lowest_switch = (LEAF_HEIGHT..=cluster.height)
        .find_map(|height| smallest_holding(&cluster.layer(height), containers, size));
    let leaves = lowest_switch.unwrap_or(cluster).layer(LEAF_HEIGHT);

    let mut shares = Vec::new();
    for (leaf, in_leaf) in best_fit(leaves, containers, size) {
        shares.extend(best_fit_on_nodes(leaf.layer(0), in_leaf));
    }
    shares
}

/// The nodes that hold the whole job, on the leaf that has the fewest of them but at least one.
fn nodes_holding_all_on_smallest_leaf(cluster: &Member, containers: usize) -> Option<Vec<&Member>> {
    let by_leaf = cluster.layer(LEAF_HEIGHT).into_iter().map(|leaf| {
        let mut nodes = leaf.layer(0);
        nodes.retain(|node| node.room >= containers);
        nodes
    });
    by_leaf.filter(|nodes| !nodes.is_empty()).min_by_key(Vec::len)
}
