//! The nodes on which preemption might free a container, going by counts of GPUs alone.
//!
//! The holdings are counted least harmful first, and a node joins the list once enough of its GPUs
//! are counted. So the best nodes come first, and the search need not look at the others.

use rustc_hash::FxHashMap;

use super::node::eligible_gpus;
use crate::cluster::model::NodeId;
use crate::cluster::placement::{Access, Inventory, NodeQuery, Survey};

pub(super) struct Shortlist<'a> {
    inventory: &'a Inventory,
    /// Asks a node how many containers it holds.
    query: &'a NodeQuery,
    access: Access<'a>,
    /// The nodes that hold a container when they are empty.
    usable: &'a Survey<'a>,
    counts: FxHashMap<NodeId, Count>,
    /// In the order in which they joined.
    pub nodes: Vec<NodeId>,
    /// The containers that the counted GPUs of all nodes hold.
    pub room: usize,
}

#[derive(Clone, Copy, Default)]
struct Count {
    /// The most GPUs that the node can offer.
    eligible: u8,
    /// Those that are free or leaving, and those of the holdings so far.
    counted: u8,
    is_listed: bool,
}

impl<'a> Shortlist<'a> {
    pub fn new(
        inventory: &'a Inventory,
        query: &'a NodeQuery,
        access: Access<'a>,
        usable: &'a Survey<'a>,
    ) -> Self {
        let counts = FxHashMap::default();
        Self { inventory, query, access, usable, counts, nodes: Vec::new(), room: 0 }
    }

    /// Counts some more GPUs of a node, and says whether that is the first look at the node.
    pub fn count(&mut self, id: NodeId, gpus: u8) -> bool {
        let mut is_new = false;
        let count = self.counts.entry(id).or_insert_with(|| {
            is_new = true;
            if self.usable.room_on(id) == 0 {
                return Count::default();
            }
            let node = &self.inventory[id];
            let eligible = eligible_gpus(node, self.query, self.access);
            let vacant = eligible - (node.gpus.allocated - node.leaving_gpus());
            Count { eligible: eligible.len() as u8, counted: vacant.len() as u8, is_listed: false }
        });

        let room_of = |count: &Count| usize::from(count.counted) / self.query.gpus;
        let room_before = if count.is_listed { room_of(count) } else { 0 };
        count.counted = count.counted.saturating_add(gpus).min(count.eligible);
        self.room += room_of(count) - room_before;
        if !count.is_listed && room_of(count) > 0 {
            count.is_listed = true;
            self.nodes.push(id);
        }
        is_new
    }

    /// The containers that the counted GPUs of a listed node hold.
    pub fn room_on(&self, id: NodeId) -> usize {
        usize::from(self.counts[&id].counted) / self.query.gpus
    }
}
