//! Every node's offer for one need, with the best offer and the room below each vertex.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::sync::Arc;

use super::layout::{Area, Layout, ROOT};
use super::{Lack, NodeId, Offer};
use crate::cluster::Level;

#[derive(Debug, Clone)]
pub(crate) struct View {
    pub(super) layout: Arc<Layout>,
    cells: Vec<Cell>,
    lacks: Vec<Option<Lack>>,
    lack_counts: BTreeMap<Lack, usize>,
    /// Whether fuller domains go first.
    packs_domains: bool,
}

/// The best offer below a vertex. Cells compare by their fields, in order.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Cell {
    pub first: u64,
    pub second: u32,
    /// The free GPUs of its NVLink domain, rack and spine, as far as the vertex holds them.
    pub(super) domains_free: [u32; 3],
    leaf: u32,
    /// The containers that all nodes below the vertex hold.
    containers: u32,
}

const NO_OFFER: Cell =
    Cell { first: u64::MAX, second: u32::MAX, domains_free: [0; 3], leaf: u32::MAX, containers: 0 };

impl View {
    /// The vertex above all nodes.
    pub const WHOLE: usize = ROOT;

    pub fn new(
        layout: Arc<Layout>,
        packs_domains: bool,
        mut offer: impl FnMut(NodeId) -> Result<Offer, Lack>,
    ) -> Self {
        let count = layout.vertices.len();
        let (cells, lacks) = (vec![NO_OFFER; count], vec![None; count]);
        let mut view = Self { layout, cells, lacks, lack_counts: BTreeMap::new(), packs_domains };
        // Children come after their parent.
        for vertex in (0..count).rev() {
            match view.layout.vertices[vertex].node {
                Some(node) => view.set_leaf(vertex, offer(node)),
                None => view.cells[vertex] = view.gather(vertex),
            }
        }
        view
    }

    pub(super) fn update(&mut self, node: NodeId, offer: Result<Offer, Lack>) {
        let mut vertex = self.layout.leaf(node);
        let mut before = self.cells[vertex];
        self.set_leaf(vertex, offer);
        // Even with the same offer, the node's domains have another number of free GPUs.
        let has_domains = self.layout.areas.len() > 1 && self.cells[ROOT].containers > 0;
        while vertex != ROOT {
            let changed = self.cells[vertex] != before;
            if !changed && !has_domains {
                break;
            }
            vertex = self.layout.vertices[vertex].parent as usize;
            before = self.cells[vertex];
            if changed || (before.containers > 0 && self.area_at(vertex).is_some()) {
                self.cells[vertex] = self.gather(vertex);
            }
        }
    }

    fn set_leaf(&mut self, vertex: usize, offer: Result<Offer, Lack>) {
        let lack = offer.err();
        let old = std::mem::replace(&mut self.lacks[vertex], lack);
        if old != lack {
            old.into_iter().for_each(|old| *self.lack_counts.entry(old).or_default() -= 1);
            lack.into_iter().for_each(|new| *self.lack_counts.entry(new).or_default() += 1);
        }
        self.cells[vertex] =
            offer.map_or(NO_OFFER, |Offer { containers, rank: (first, second) }| Cell {
                first,
                second,
                leaf: vertex as u32,
                containers: containers as u32,
                ..NO_OFFER
            });
    }

    fn area_at(&self, vertex: usize) -> Option<&Area> {
        let area = self.layout.areas.get(self.layout.vertices[vertex].area as usize)?;
        (area.vertex == vertex && area.level != Level::Anywhere).then_some(area)
    }

    fn children(&self, vertex: usize) -> std::ops::Range<usize> {
        let children = &self.layout.vertices[vertex].children;
        children.start as usize..children.end as usize
    }

    fn gather(&self, vertex: usize) -> Cell {
        let (mut best, mut containers) = (&NO_OFFER, 0);
        for child in &self.cells[self.children(vertex)] {
            containers += child.containers;
            best = best.min(child);
        }
        let mut cell = Cell { containers, ..*best };
        if let Some(area) = self.area_at(vertex).filter(|_| containers > 0 && self.packs_domains) {
            let slot = match area.level {
                Level::Nvlink => 0,
                Level::Node | Level::Rack => 1,
                Level::Spine | Level::Anywhere => 2,
            };
            if cell.domains_free[slot] == 0 {
                cell.domains_free[slot] = area.free_gpus();
            }
        }
        cell
    }

    /// The containers that the nodes below a vertex hold.
    pub fn room_below(&self, vertex: usize) -> usize {
        self.cells[vertex].containers as usize
    }

    pub fn best_rank_below(&self, vertex: usize) -> (u64, u32) {
        (self.cells[vertex].first, self.cells[vertex].second)
    }

    pub fn room(&self) -> usize {
        self.room_below(ROOT)
    }

    /// The children of a vertex that hold any.
    pub(super) fn roomy_children(&self, vertex: usize) -> impl Iterator<Item = usize> {
        self.children(vertex).filter(|&child| self.room_below(child) > 0)
    }

    pub(super) fn lack_counts(&self) -> &BTreeMap<Lack, usize> {
        &self.lack_counts
    }

    pub(super) fn node_of(&self, cell: &Cell) -> Option<NodeId> {
        self.layout.vertices.get(cell.leaf as usize)?.node
    }

    pub(super) fn best(&self) -> Option<(NodeId, Cell)> {
        Some((self.node_of(&self.cells[ROOT])?, self.cells[ROOT]))
    }

    /// The best offer but one, and whether only its place in the tree decided against it.
    pub(super) fn runner_up(&self) -> Option<(Cell, bool)> {
        let mut vertex = self.cells[ROOT].leaf as usize;
        let (mut second, mut winner) = (NO_OFFER, NO_OFFER);
        while vertex != ROOT && vertex < self.cells.len() {
            let parent = self.layout.vertices[vertex].parent as usize;
            for sibling in self.children(parent).filter(|&sibling| sibling != vertex) {
                if self.cells[sibling] < second {
                    (second, winner) = (self.cells[sibling], self.cells[vertex]);
                }
            }
            vertex = parent;
        }
        let rank = |cell: Cell| (cell.first, cell.second, cell.domains_free);
        (second.containers > 0).then(|| (second, rank(second) == rank(winner)))
    }

    /// The nodes below a vertex that offer anything, best first, with their containers.
    pub fn ranked_below(&self, vertex: usize) -> impl Iterator<Item = (NodeId, usize, Cell)> {
        let mut open = BinaryHeap::from([Reverse((self.cells[vertex], vertex))]);
        std::iter::from_fn(move || {
            while let Some(Reverse((cell, vertex))) = open.pop() {
                match self.layout.vertices[vertex].node {
                    Some(node) if cell.containers > 0 => {
                        return Some((node, cell.containers as usize, cell));
                    }
                    _ => open.extend(
                        self.roomy_children(vertex)
                            .map(|child| Reverse((self.cells[child], child))),
                    ),
                }
            }
            None
        })
    }

    pub fn ranked(&self) -> impl Iterator<Item = (NodeId, usize, Cell)> {
        self.ranked_below(ROOT)
    }
}
