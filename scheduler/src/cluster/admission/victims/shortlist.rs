//! The nodes on which preemption might free a container, whatever their links.
//!
//! The holdings are counted least harmful first, and a node joins the list once enough of it is
//! counted. So the best nodes come first, and the search need not look at the others.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::index::Holding;
use super::node::vacancy_of;
use crate::cluster::model::NodeId;
use crate::cluster::placement::{Access, Inventory, NodeQuery, Survey};
use crate::resources::Vacancy;

pub(super) struct Shortlist<'a> {
    inventory: &'a Inventory,
    /// Asks a node how many containers it holds.
    query: &'a NodeQuery,
    access: Access<'a>,
    /// The nodes that hold a container when they are empty.
    usable: &'a Survey<'a>,
    counts: FxHashMap<NodeId, Count>,
    /// The holdings on the nodes that have had no look, since they have too few GPUs so far.
    deferred: FxHashMap<NodeId, SmallVec<[Holding; 1]>>,
    /// In the order in which they joined.
    pub nodes: Vec<NodeId>,
    /// The containers that all nodes hold in what is counted.
    pub room: usize,
}

/// What a node is to count as vacant, beside what is free or leaving.
#[derive(Clone, Copy)]
pub(super) enum Counted<'a> {
    Nothing,
    One(&'a Holding),
    All,
}

#[derive(Default)]
struct Count {
    vacant: Vacant,
    /// The containers that fit there; 0 until the node is listed.
    room: usize,
}

/// What is free or leaving on a node, and the holdings so far.
#[derive(Default)]
enum Vacant {
    /// The node is of no use.
    #[default]
    Nothing,
    /// Where all take whole GPUs and nothing else, their numbers will do.
    Gpus {
        counted: u8,
        eligible: u8,
    },
    Parts(Box<Vacancy>),
}

impl<'a> Shortlist<'a> {
    pub fn new(
        inventory: &'a Inventory,
        query: &'a NodeQuery,
        access: Access<'a>,
        usable: &'a Survey<'a>,
    ) -> Self {
        Self {
            inventory,
            query,
            access,
            usable,
            counts: FxHashMap::default(),
            deferred: FxHashMap::default(),
            nodes: Vec::new(),
            room: 0,
        }
    }

    /// Counts a holding, and says whether that took a first look at its node. The nodes that are
    /// coming free must have been counted before.
    ///
    /// The least harmful holdings are the smallest, and are spread over the whole cluster. So a
    /// node gets its look only once its holdings and free GPUs could add up to a container.
    pub fn count_holding(&mut self, holding: &Holding) -> bool {
        let id = holding.node;
        if self.counts.contains_key(&id) {
            return self.count(id, Counted::One(holding));
        }
        let deferred = self.deferred.entry(id).or_default();
        deferred.push(*holding);
        let held_gpus: usize = deferred.iter().map(|each| usize::from(each.gpus)).sum();
        if held_gpus + self.inventory.open_gpus(id) < self.query.whole_gpus() {
            return false;
        }
        for holding in std::mem::take(deferred) {
            self.count(id, Counted::One(&holding));
        }
        true
    }

    /// Counts some more of a node, and says whether that is the first look at the node.
    pub fn count(&mut self, id: NodeId, more: Counted) -> bool {
        let is_new = !self.counts.contains_key(&id);
        if is_new {
            self.counts.insert(id, Count { vacant: self.vacant_on(id), room: 0 });
        }
        let Some(count) = self.counts.get_mut(&id) else { return is_new };
        let room = match &mut count.vacant {
            Vacant::Nothing => 0,
            Vacant::Gpus { counted, eligible } => {
                let gpus = match more {
                    Counted::Nothing => 0,
                    Counted::One(holding) => holding.gpus,
                    Counted::All => u8::MAX,
                };
                *counted = counted.saturating_add(gpus).min(*eligible);
                usize::from(*counted) / self.query.gpus
            }
            Vacant::Parts(vacancy) => {
                let node = &self.inventory[id];
                for holder in &node.holders {
                    let is_counted = match more {
                        Counted::Nothing => false,
                        Counted::One(holding) => holding.sequence == holder.sequence,
                        Counted::All => !holder.is_leaving,
                    };
                    if is_counted {
                        vacancy.release(&holder.booking);
                    }
                }
                self.query.most_in(node, vacancy)
            }
        };
        if count.room == 0 && room > 0 {
            self.nodes.push(id);
        }
        self.room += room - count.room;
        count.room = room;
        is_new
    }

    fn vacant_on(&self, id: NodeId) -> Vacant {
        if self.usable.room_on(id) == 0 {
            return Vacant::Nothing;
        }
        let node = &self.inventory[id];
        let mut vacancy = vacancy_of(node, self.query, self.access);
        for holder in node.holders.iter().filter(|holder| holder.is_leaving) {
            vacancy.release(&holder.booking);
        }
        if !self.query.is_plain() || !node.parts.booked.fractions.is_empty() {
            return Vacant::Parts(Box::new(vacancy));
        }
        Vacant::Gpus {
            counted: vacancy.gpus().len() as u8,
            eligible: vacancy.eligible.gpus.len() as u8,
        }
    }

    /// The containers that a listed node holds in what is counted.
    pub fn room_on(&self, id: NodeId) -> usize {
        self.counts[&id].room
    }
}
