//! Kueue's topology-aware scheduling, for a job whose preferred level is the node.
//!
//! This follows `tas_flavor_snapshot.go` and `tas_balanced_placement.go` of Kueue 0.19.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::Share;
use super::fabric::{Member, best_fit, best_fit_on_nodes, smallest_holding};

/// `BestFit`: the fullest domain of the lowest level that holds the job. Then, level by level,
/// best fit among all that lies within the domains taken so far.
pub(super) fn split(cluster: &Member, containers: usize) -> Vec<Share> {
    let size = |domain: &Member| domain.room;
    let lowest_domain = (0..=cluster.height)
        .find_map(|height| smallest_holding(&cluster.layer(height), containers, size))
        .unwrap_or(cluster);

    let mut domains = vec![lowest_domain];
    for height in (1..lowest_domain.height).rev() {
        let within = domains.iter().flat_map(|domain| domain.layer(height)).collect();
        let taken = best_fit(within, containers, size);
        domains = taken.into_iter().map(|(domain, _)| domain).collect();
    }
    best_fit_on_nodes(domains.iter().flat_map(|domain| domain.layer(0)).collect(), containers)
}

/// The alpha `TASBalancedPlacement`: within one domain of nodes, the split whose smallest share is
/// largest. A job that no such domain holds is placed by [`split`].
pub(super) fn split_balanced(cluster: &Member, containers: usize) -> Vec<Share> {
    let domains = cluster.layer(1).into_iter();
    let offers = domains.filter_map(|domain| Offer::of(domain, containers));
    match offers.min_by_key(|offer| (Reverse(offer.least_share), offer.node_count)) {
        Some(offer) => offer.shares(containers),
        None => split(cluster, containers),
    }
}

/// What one domain offers a balanced job.
struct Offer<'a> {
    /// The fewest nodes that hold the job.
    node_count: usize,
    /// The most containers that each of so many nodes can get.
    least_share: usize,
    /// The nodes with room for that share.
    nodes: Vec<&'a Member>,
}

impl<'a> Offer<'a> {
    fn of(domain: &'a Member, containers: usize) -> Option<Self> {
        if domain.room < containers {
            return None;
        }
        let mut nodes = domain.layer(0);
        nodes.sort_by_key(|node| Reverse(node.room));
        let node_count = best_fit(nodes.clone(), containers, |node| node.room).len();
        let least_share = nodes[node_count - 1].room.min(containers / node_count);
        nodes.retain(|node| node.room >= least_share);
        Some(Self { node_count, least_share, nodes })
    }

    /// Each node gets the least share, and the roomiest ones get the rest.
    fn shares(&self, containers: usize) -> Vec<Share> {
        let mut rest = containers - self.node_count * self.least_share;
        let mut shares = Vec::new();
        for node in self.fullest_nodes_holding(containers) {
            let extra = rest.min(node.room - self.least_share);
            rest -= extra;
            shares.extend(node.share(self.least_share + extra));
        }
        shares
    }

    /// The `node_count` nodes that hold the job with the least room to spare, roomiest first.
    fn fullest_nodes_holding(&self, containers: usize) -> Vec<&'a Member> {
        // For each number of nodes: one set of so many for each total room.
        let mut sets = vec![BTreeMap::<usize, Vec<&Member>>::new(); self.node_count + 1];
        sets[0].insert(0, Vec::new());
        for &node in &self.nodes {
            for count in (1..=self.node_count).rev() {
                let (smaller, larger) = sets.split_at_mut(count);
                for (room, set) in &smaller[count - 1] {
                    let with_node = || [set.as_slice(), &[node]].concat();
                    larger[0].entry(room + node.room).or_insert_with(with_node);
                }
            }
        }
        let fullest = sets[self.node_count].range(containers..).next();
        fullest.map(|(_, set)| set.clone()).unwrap_or_default()
    }
}
