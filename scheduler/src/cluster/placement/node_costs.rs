//! What each number of a gang's containers costs on a node, worked out once for each group.

use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::access::Access;
use super::inventory::Inventory;
use super::node_query::NodeQuery;
use super::rooms::{FittingNode, Rooms};
use crate::cluster::model::Cost;

pub(super) struct NodeCosts<'a> {
    pub inventory: &'a Inventory,
    pub rooms: &'a Rooms<'a>,
    pub query: &'a NodeQuery,
    access: Access<'a>,
    /// The containers of the whole gang.
    pub containers: usize,
    /// By the group's position in the survey.
    known: FxHashMap<usize, Rc<GroupCosts>>,
    /// Whether every cost so far is proven the best.
    pub all_optimal: bool,
}

/// What is the same for all nodes of a group.
pub(super) struct GroupCosts {
    /// The cost of 0, 1, 2… containers, up to a node's room.
    pub by_count: Vec<Cost>,
    pub free_gpus: usize,
}

impl<'a> NodeCosts<'a> {
    pub fn new(
        inventory: &'a Inventory,
        rooms: &'a Rooms<'a>,
        query: &'a NodeQuery,
        access: Access<'a>,
        containers: usize,
    ) -> Self {
        let known = FxHashMap::default();
        Self { inventory, rooms, query, access, containers, known, all_optimal: true }
    }

    pub fn on(&mut self, fitting: FittingNode) -> Rc<GroupCosts> {
        if let Some(costs) = self.known.get(&fitting.fit) {
            return Rc::clone(costs);
        }

        let node = &self.inventory[fitting.id];
        let available = self.query.available_gpus(node, self.access.on(node));
        let mut by_count = vec![Cost { value: 0, optimal: true, lower_bound: 0 }];
        for count in 1..=fitting.room.min(self.containers) {
            if let Ok(placement) = self.query.place(node, available, count) {
                self.all_optimal &= placement.optimal;
                by_count.push(Cost::of(&placement));
            }
        }
        let free = if self.access.is_immediate() { node.free() } else { available };
        let costs = Rc::new(GroupCosts { by_count, free_gpus: free.len() });
        self.known.insert(fitting.fit, Rc::clone(&costs));
        costs
    }
}
