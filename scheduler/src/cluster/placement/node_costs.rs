//! What each number of a gang's containers costs on a node, worked out once for nodes that are
//! alike.

use std::rc::Rc;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::inventory::Inventory;
use super::node_query::NodeQuery;
use super::score_tree::ScoreTree;
use crate::cluster::model::{Cost, NodeId};
use crate::resources::Availability;
use crate::{GpuSet, Solver};

pub(super) struct NodeCosts<'a> {
    pub inventory: &'a Inventory,
    pub scores: &'a ScoreTree,
    pub query: &'a NodeQuery,
    availability: Availability,
    /// The containers of the whole gang.
    pub containers: usize,
    known: FxHashMap<Likeness, Rc<[Cost]>>,
    /// Whether every cost so far is proven the best.
    pub all_optimal: bool,
}

/// What nodes with the same costs have in common.
#[derive(PartialEq, Eq, Hash)]
struct Likeness {
    /// Nodes of one shape share their solver.
    solver: *const Solver,
    available: GpuSet,
    /// Under a node filter, nodes with the same GPUs available can differ in their room.
    room: usize,
}

impl<'a> NodeCosts<'a> {
    pub fn new(
        inventory: &'a Inventory,
        scores: &'a ScoreTree,
        query: &'a NodeQuery,
        availability: Availability,
        containers: usize,
    ) -> Self {
        let known = FxHashMap::default();
        Self { inventory, scores, query, availability, containers, known, all_optimal: true }
    }

    /// The cost of 0, 1, 2… containers on a node, up to its room.
    pub fn on(&mut self, id: NodeId) -> Rc<[Cost]> {
        let node = &self.inventory[id];
        let available = self.query.available_gpus(node, self.availability);
        let room = self.scores.room_below(self.scores.shape.leaf_of(id)).min(self.containers);
        let likeness = Likeness { solver: Arc::as_ptr(&node.solver), available, room };
        if let Some(costs) = self.known.get(&likeness) {
            return Rc::clone(costs);
        }

        let mut costs = vec![Cost { value: 0, optimal: true, lower_bound: 0 }];
        for count in 1..=room {
            if let Ok(placement) = self.query.place(node, available, count) {
                self.all_optimal &= placement.optimal;
                costs.push(Cost::of(&placement));
            }
        }
        let costs = Rc::from(costs);
        self.known.insert(likeness, Rc::clone(&costs));
        costs
    }
}
