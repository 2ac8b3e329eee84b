//! Every node's answer to one question, with the best score and the room below each vertex.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::sync::Arc;

use super::domain_tree::{Domain, DomainTree, ROOT};
use super::node_query::{NodeScore, UnfitReason};
use super::sort_key::SortKey;
use crate::cluster::model::{Level, NodeId};

/// Every node's answer to one question. A vertex's *room* is how many containers the nodes below it
/// hold.
#[derive(Debug, Clone)]
pub(crate) struct ScoreTree {
    pub(super) shape: Arc<DomainTree>,
    /// By vertex.
    summaries: Vec<Summary>,
    /// By vertex.
    unfit_reasons: Vec<Option<UnfitReason>>,
    unfit_counts: BTreeMap<UnfitReason, usize>,
    /// Whether, of two nodes with equal sort keys, the one in fuller domains goes first.
    packs_domains: bool,
}

/// The best node below a vertex, and the vertex's room. Summaries compare by their fields, in
/// order.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Summary {
    sort_key: SortKey,
    free_gpus: FreeGpusAround,
    /// The best node's vertex.
    leaf: u32,
    room: u32,
}

/// The free GPUs of the domains around a node. A domain that is not below the vertex counts 0.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct FreeGpusAround {
    nvlink_domain: u32,
    rack: u32,
    spine: u32,
}

const NO_ROOM: Summary = Summary {
    sort_key: SortKey::WORST,
    free_gpus: FreeGpusAround { nvlink_domain: 0, rack: 0, spine: 0 },
    leaf: u32::MAX,
    room: 0,
};

/// A node that fits.
#[derive(Debug, Clone, Copy)]
pub(crate) struct ScoredNode {
    pub id: NodeId,
    /// How many containers the node holds.
    pub room: usize,
    pub sort_key: SortKey,
}

/// The second best node.
pub(super) struct SecondBest {
    pub node: ScoredNode,
    /// Whether only its place in the tree decided against the node.
    pub is_tied: bool,
}

impl ScoreTree {
    pub fn new(
        shape: Arc<DomainTree>,
        packs_domains: bool,
        mut score: impl FnMut(NodeId) -> Result<NodeScore, UnfitReason>,
    ) -> Self {
        let vertices = shape.vertex_count();
        let mut tree = Self {
            shape,
            summaries: vec![NO_ROOM; vertices],
            unfit_reasons: vec![None; vertices],
            unfit_counts: BTreeMap::new(),
            packs_domains,
        };
        // In reverse, since children come after their parent.
        for vertex in (0..vertices).rev() {
            match tree.shape.node_at(vertex) {
                Some(node) => tree.set_leaf(vertex, score(node)),
                None => tree.summaries[vertex] = tree.summarise(vertex),
            }
        }
        tree
    }

    /// Replaces a node's answer, and repairs the summaries above the node.
    pub(super) fn update(&mut self, node: NodeId, answer: Result<NodeScore, UnfitReason>) {
        let mut vertex = self.shape.leaf_of(node);
        let mut before = self.summaries[vertex];
        self.set_leaf(vertex, answer);
        // Even with the same answer, the node's domains have another number of free GPUs.
        let domains_matter = self.shape.domains().len() > 1 && self.room() > 0;
        while vertex != ROOT {
            let has_changed = self.summaries[vertex] != before;
            if !has_changed && !domains_matter {
                break;
            }
            vertex = self.shape.parent(vertex);
            before = self.summaries[vertex];
            if has_changed || (before.room > 0 && self.named_domain_at(vertex).is_some()) {
                self.summaries[vertex] = self.summarise(vertex);
            }
        }
    }

    fn set_leaf(&mut self, vertex: usize, answer: Result<NodeScore, UnfitReason>) {
        let new_reason = answer.err();
        let old_reason = std::mem::replace(&mut self.unfit_reasons[vertex], new_reason);
        if old_reason != new_reason {
            if let Some(reason) = old_reason {
                *self.unfit_counts.entry(reason).or_default() -= 1;
            }
            if let Some(reason) = new_reason {
                *self.unfit_counts.entry(reason).or_default() += 1;
            }
        }
        self.summaries[vertex] = match answer {
            Ok(NodeScore { containers, sort_key }) => {
                Summary { sort_key, leaf: vertex as u32, room: containers as u32, ..NO_ROOM }
            }
            Err(_) => NO_ROOM,
        };
    }

    /// The domain at a vertex, unless that is the whole cluster.
    fn named_domain_at(&self, vertex: usize) -> Option<&Domain> {
        self.shape.domain_at(vertex).filter(|domain| domain.level != Level::Anywhere)
    }

    /// The summary of a vertex, from those of its children.
    fn summarise(&self, vertex: usize) -> Summary {
        let mut best = &NO_ROOM;
        let mut room = 0;
        for child in &self.summaries[self.shape.children(vertex)] {
            best = best.min(child);
            room += child.room;
        }
        let mut summary = Summary { room, ..*best };
        if self.packs_domains
            && room > 0
            && let Some(domain) = self.named_domain_at(vertex)
        {
            let free_gpus = match domain.level {
                Level::Nvlink => &mut summary.free_gpus.nvlink_domain,
                Level::Node | Level::Rack => &mut summary.free_gpus.rack,
                Level::Spine | Level::Anywhere => &mut summary.free_gpus.spine,
            };
            // Of nested domains of one level, the innermost counts.
            if *free_gpus == 0 {
                *free_gpus = domain.free_gpus();
            }
        }
        summary
    }

    pub fn room(&self) -> usize {
        self.room_below(ROOT)
    }

    pub fn room_below(&self, vertex: usize) -> usize {
        self.summaries[vertex].room as usize
    }

    pub fn best_sort_key_below(&self, vertex: usize) -> SortKey {
        self.summaries[vertex].sort_key
    }

    pub(super) fn children_with_room(&self, vertex: usize) -> impl Iterator<Item = usize> {
        self.shape.children(vertex).filter(|&child| self.room_below(child) > 0)
    }

    /// The vertices of the nodes and domains with room that lie directly in a vertex's domain.
    /// Bundles are looked through.
    pub(super) fn members_with_room(&self, vertex: usize) -> Vec<usize> {
        let mut members = Vec::new();
        self.add_members_with_room(vertex, &mut members);
        members
    }

    fn add_members_with_room(&self, vertex: usize, members: &mut Vec<usize>) {
        for child in self.children_with_room(vertex) {
            if self.shape.node_at(child).is_some() || self.shape.domain_at(child).is_some() {
                members.push(child);
            } else {
                self.add_members_with_room(child, members);
            }
        }
    }

    /// The domains of a tier that have room for some containers.
    pub fn domains_with_room(
        &self,
        tier: usize,
        containers: usize,
    ) -> impl Iterator<Item = &Domain> {
        let may_be_any = self.room() >= containers;
        let domains = self.shape.domains_in_tier(tier).take_while(move |_| may_be_any);
        domains.filter(move |domain| self.room_below(domain.vertex) >= containers)
    }

    /// How many nodes do not fit for each reason, in the order of the reasons.
    pub fn unfit_counts(&self) -> impl Iterator<Item = (UnfitReason, usize)> {
        let counts = self.unfit_counts.iter().map(|(&reason, &nodes)| (reason, nodes));
        counts.filter(|&(_, nodes)| nodes > 0)
    }

    /// The best node of a summary, if the summary has any room.
    fn node_of(&self, summary: Summary) -> Option<ScoredNode> {
        if summary.room == 0 {
            return None;
        }
        let leaf = summary.leaf as usize;
        let id = self.shape.node_at(leaf)?;
        Some(ScoredNode { id, room: self.room_below(leaf), sort_key: summary.sort_key })
    }

    pub(super) fn best(&self) -> Option<ScoredNode> {
        self.node_of(self.summaries[ROOT])
    }

    /// The second best node is the best below a sibling of a vertex on the best node's path.
    pub(super) fn second_best(&self) -> Option<SecondBest> {
        if self.room() == 0 {
            return None;
        }
        let mut second = NO_ROOM;
        let mut beaten_by = NO_ROOM;
        let mut vertex = self.summaries[ROOT].leaf as usize;
        while vertex != ROOT {
            let parent = self.shape.parent(vertex);
            for sibling in self.shape.children(parent) {
                if sibling != vertex && self.summaries[sibling] < second {
                    second = self.summaries[sibling];
                    beaten_by = self.summaries[vertex];
                }
            }
            vertex = parent;
        }
        let is_tied =
            second.sort_key == beaten_by.sort_key && second.free_gpus == beaten_by.free_gpus;
        Some(SecondBest { node: self.node_of(second)?, is_tied })
    }

    /// The nodes below a vertex that fit, best first.
    pub fn sorted_below(&self, vertex: usize) -> impl Iterator<Item = ScoredNode> {
        let mut unvisited = BinaryHeap::from([Reverse((self.summaries[vertex], vertex))]);
        std::iter::from_fn(move || {
            while let Some(Reverse((summary, vertex))) = unvisited.pop() {
                if self.shape.node_at(vertex).is_some() {
                    return self.node_of(summary);
                }
                for child in self.children_with_room(vertex) {
                    unvisited.push(Reverse((self.summaries[child], child)));
                }
            }
            None
        })
    }
}
