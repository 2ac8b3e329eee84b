//! The nodes that pass a request's labels and node filter, grouped as the index groups all nodes.
//!
//! All requests with the same labels share one selection, whatever else they ask. A selection costs
//! nothing while it is not used, and catches up from the log of changed nodes when it is.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::grouping::{Cell, Grouping, Membership};
use super::layer::Horizon;
use crate::cluster::model::{NodeCapacity, NodeId, NodeName};
use crate::cluster::placement::inventory::Inventory;
use crate::cluster::placement::node_query::{NodeQuery, SharedFilter};

const BYTES_PER_MEMBER: usize = 2 * size_of::<(NodeId, Membership)>() + size_of::<Cell>();
/// A selection keeps its filter alive.
const BYTES_PER_FILTERED_NODE: usize = 2 * size_of::<(NodeName, NodeCapacity)>() + 32;
const BYTES_PER_SELECTION: usize = 1024;

/// The selections that were used lately.
#[derive(Debug, Default)]
pub(in crate::cluster::placement) struct Selections {
    by_selector: FxHashMap<Selector, Cached>,
    uses: u64,
    bytes: usize,
}

#[derive(Debug)]
struct Cached {
    selection: Arc<Selection>,
    last_use: u64,
    bytes: usize,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct Selector {
    horizon: Horizon,
    labels: Vec<(String, String)>,
    excluded_nodes: Vec<NodeName>,
    node_filter: Option<SharedFilter>,
}

#[derive(Debug, Clone, Default)]
pub(in crate::cluster::placement) struct Selection {
    pub grouping: Grouping,
    members: FxHashMap<NodeId, Membership>,
    /// The number of the last change that the selection knows; `None` until it is filled.
    last_change: Option<u64>,
}

impl Selections {
    /// The nodes that a query selects; `None` if it selects all.
    pub fn get(
        &mut self,
        inventory: &Inventory,
        query: &NodeQuery,
        horizon: Horizon,
    ) -> Option<Arc<Selection>> {
        if !query.selects_nodes() {
            return None;
        }
        let labels = query.labels().map(|(name, value)| (name.clone(), value.clone())).collect();
        let excluded_nodes = query.excluded_nodes().cloned().collect();
        let selector =
            Selector { horizon, labels, excluded_nodes, node_filter: query.node_filter.clone() };
        let empty = || Cached { selection: Arc::default(), last_use: 0, bytes: 0 };
        let cached = self.by_selector.entry(selector.clone()).or_insert_with(empty);
        self.uses += 1;
        cached.last_use = self.uses;

        let last_change = inventory.index.layer(horizon).log.last_change();
        if cached.selection.last_change != Some(last_change) {
            Arc::make_mut(&mut cached.selection).catch_up(inventory, query, &selector);
            self.bytes -= cached.bytes;
            cached.bytes = BYTES_PER_SELECTION
                + cached.selection.members.len() * BYTES_PER_MEMBER
                + selector.filtered_nodes() * BYTES_PER_FILTERED_NODE;
            self.bytes += cached.bytes;
        }
        Some(Arc::clone(&cached.selection))
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Drops the quarter of the selections that have gone unused for longest, and at least one.
    pub fn drop_oldest(&mut self) {
        let mut uses: Vec<u64> = self.by_selector.values().map(|cached| cached.last_use).collect();
        uses.sort_unstable();
        let Some(&last_dropped) = uses.get(uses.len() / 4) else { return };
        self.by_selector.retain(|_, cached| cached.last_use > last_dropped);
        self.bytes = self.by_selector.values().map(|cached| cached.bytes).sum();
    }
}

impl Selector {
    fn filtered_nodes(&self) -> usize {
        self.node_filter.as_ref().map_or(0, |filter| filter.len())
    }

    /// The nodes that could pass: those of the filter, or else those with the rarest label.
    fn possible_nodes(&self, inventory: &Inventory) -> Vec<NodeId> {
        if let Some(filter) = &self.node_filter {
            return filter.keys().filter_map(|name| inventory.id(name)).collect();
        }
        if self.labels.is_empty() {
            return inventory.nodes().filter_map(|node| inventory.id(&node.name)).collect();
        }
        let by_label = self.labels.iter().map(|label| inventory.index.nodes_with_label(label));
        let rarest = by_label.min_by_key(|nodes| nodes.map_or(0, |nodes| nodes.len()));
        rarest.flatten().into_iter().flatten().copied().collect()
    }
}

impl Selection {
    pub fn membership(&self, id: NodeId) -> Option<Membership> {
        self.members.get(&id).copied()
    }

    fn catch_up(&mut self, inventory: &Inventory, query: &NodeQuery, selector: &Selector) {
        let layer = inventory.index.layer(selector.horizon);
        let changed = self.last_change.and_then(|seen| layer.log.since(seen));
        let size = self.members.len().max(selector.filtered_nodes());
        let mut nodes: Vec<NodeId> = match changed {
            Some(changed) if changed.len() <= size => changed.collect(),
            _ => {
                *self = Self::default();
                selector.possible_nodes(inventory)
            }
        };
        inventory.count_steps(nodes.len());
        nodes.sort_unstable();
        nodes.dedup();

        // All go out before any comes in, since an insertion reads the names of the members, and a
        // member may have left the cluster.
        for &id in &nodes {
            if let Some(old) = self.members.remove(&id) {
                self.grouping.remove(id, old);
            }
        }
        for id in nodes {
            let Some(mut membership) = layer.membership(id) else { continue };
            let Some(capacity) = query.capacity_if_selected(&inventory[id]) else { continue };
            membership.key.capacity = capacity;
            self.grouping.insert(id, membership, |other| inventory.index.name(other));
            self.members.insert(id, membership);
        }
        self.last_change = Some(layer.log.last_change());
    }
}
