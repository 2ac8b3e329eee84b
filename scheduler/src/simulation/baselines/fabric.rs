//! The nodes that could take a gang's containers, as a tree of the domains around them.

use std::cmp::Reverse;

use super::{Candidate, Share};
use crate::cluster::{DomainId, Inventory};

/// A node, a domain or the whole cluster. Only members with room are in the tree.
pub(super) struct Member {
    /// How many containers the member holds.
    pub room: usize,
    /// How many of the member's nodes hold a container.
    pub usable_nodes: usize,
    /// 0 for a node, 1 for a domain of nodes, and so on.
    pub height: usize,
    pub children: Vec<Member>,
    /// A node's position among the candidates.
    candidate: Option<usize>,
}

impl Member {
    /// The whole cluster.
    pub fn cluster(inventory: &Inventory, candidates: &[Candidate]) -> Self {
        let tree = inventory.domain_tree();
        let mut children: Vec<Vec<Self>> = Vec::new();
        children.resize_with(tree.id_count(), Vec::new);
        for (position, candidate) in candidates.iter().enumerate() {
            let node = Self::node(position, candidate.room);
            children[tree.of_node(candidate.node).index()].push(node);
        }

        // Inner domains first, so that each is complete before it joins its parent.
        let mut inner_first: Vec<DomainId> = tree.in_order().to_vec();
        inner_first.sort_by_cached_key(|&id| Reverse(tree.around(id).count()));
        for id in inner_first {
            let domain = Self::domain(std::mem::take(&mut children[id.index()]));
            match tree[id].parent {
                Some(parent) if domain.room > 0 => children[parent.index()].push(domain),
                Some(_) => {}
                None => return domain,
            }
        }
        Self::domain(Vec::new())
    }

    pub fn node(candidate: usize, room: usize) -> Self {
        Self { room, usable_nodes: 1, height: 0, children: Vec::new(), candidate: Some(candidate) }
    }

    pub fn domain(children: Vec<Self>) -> Self {
        Self {
            room: children.iter().map(|child| child.room).sum(),
            usable_nodes: children.iter().map(|child| child.usable_nodes).sum(),
            height: 1 + children.iter().map(|child| child.height).max().unwrap_or(0),
            children,
            candidate: None,
        }
    }

    /// The highest members within this one that are at most so high. Each node is in one of them.
    pub fn layer(&self, height: usize) -> Vec<&Self> {
        let mut layer = Vec::new();
        self.add_layer(height, &mut layer);
        layer
    }

    fn add_layer<'a>(&'a self, height: usize, layer: &mut Vec<&'a Self>) {
        if self.height <= height {
            layer.push(self);
            return;
        }
        for child in &self.children {
            child.add_layer(height, layer);
        }
    }

    /// Some containers on this member; `None` unless it is a node.
    pub fn share(&self, containers: usize) -> Option<Share> {
        Some(Share { candidate: self.candidate?, containers })
    }
}

/// Best fit: takes the roomiest members whole, and gives the rest to the smallest that holds it.
/// `size` measures a member for that last choice. Returns the containers in each member taken.
pub(super) fn best_fit(
    mut members: Vec<&Member>,
    mut containers: usize,
    size: fn(&Member) -> usize,
) -> Vec<(&Member, usize)> {
    members.sort_by_key(|member| Reverse(member.room));
    let mut taken = Vec::new();
    for (position, &roomiest) in members.iter().enumerate() {
        if let Some(last) = smallest_holding(&members[position..], containers, size) {
            taken.push((last, containers));
            break;
        }
        taken.push((roomiest, roomiest.room));
        containers -= roomiest.room;
    }
    taken
}

/// The first of the smallest members that hold some containers.
pub(super) fn smallest_holding<'a>(
    members: &[&'a Member],
    containers: usize,
    size: fn(&Member) -> usize,
) -> Option<&'a Member> {
    let holding = members.iter().copied().filter(|member| member.room >= containers);
    holding.min_by_key(|member| size(member))
}

/// Best fit among some nodes.
pub(super) fn best_fit_on_nodes(nodes: Vec<&Member>, containers: usize) -> Vec<Share> {
    let taken = best_fit(nodes, containers, |node| node.room);
    taken.into_iter().filter_map(|(node, containers)| node.share(containers)).collect()
}
