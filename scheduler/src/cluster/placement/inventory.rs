//! The nodes, and all that finds them fast. Every change to a node goes through here.

use std::borrow::Cow;
use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Index;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use tightknit_topology::shared::DomainLabels;
use tightknit_topology::{Domains, Topology, Weights};

use super::caches::Caches;
use super::changes::NodeChanges;
use super::demand::Demand;
use super::domain_tree::DomainTree;
use super::hierarchy::Hierarchy;
use super::index::{Horizon, NodeIndex};
use super::node_query::GpuFamily;
use super::query::PlacementQuery;
use super::sizes::{ClusterSize, Sizes};
use super::snapshot::{JobEnds, Snapshot, is_coming_free};
use crate::cluster::model::{Conditions, Level, Node, NodeId, NodeName, NodeSettings};
use crate::cluster::multiset::Multiset;
use crate::resources::{Amounts, GpuShare, Slice};
use crate::solver::Solvers;

#[derive(Debug, Default)]
pub(crate) struct Inventory {
    /// If set, these replace the weights that each node's topology carries.
    weights: Option<Weights>,
    domains: Option<Arc<Domains>>,
    domain_labels: DomainLabels,
    pub(super) solvers: Solvers,

    /// By node id.
    nodes: Vec<Option<Node>>,
    vacant_ids: Vec<NodeId>,
    by_name: BTreeMap<NodeName, NodeId>,
    /// The same as `by_name`, for lookups that do not slow down as the cluster grows.
    by_name_hashed: FxHashMap<NodeName, NodeId>,
    by_uuid: HashMap<String, NodeId>,
    /// The nodes on which some job has a known end.
    by_end: BTreeSet<(JobEnds, NodeId)>,
    /// The open nodes with GPUs that will soon be free, and that no nominee has a claim on.
    coming_free: BTreeSet<NodeId>,
    /// Each model once for each node that has it.
    families: Multiset<GpuFamily>,
    sizes: Sizes,
    pub demand: Demand,

    domain_tree: DomainTree,
    pub(super) index: NodeIndex,
    pub(super) caches: Caches,
    changes: NodeChanges,
    /// Rises whenever a request may fit that did not before.
    openings: u64,
    /// See [`Cluster::steps`](crate::cluster::Cluster::steps).
    steps: Cell<u64>,
}

impl Index<NodeId> for Inventory {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        self.nodes[id.index()].as_ref().expect("no id outlives its node")
    }
}

/// Reading the nodes.
impl Inventory {
    pub fn new(weights: Option<Weights>) -> Self {
        let domain_tree =
            DomainTree::new(Hierarchy::default(), weights.clone().unwrap_or_default());
        Self { weights, domain_tree, ..Self::default() }
    }

    pub fn id(&self, name: &NodeName) -> Option<NodeId> {
        self.by_name_hashed.get(name).copied()
    }

    pub fn get(&self, name: &NodeName) -> Option<&Node> {
        self.id(name).map(|id| &self[id])
    }

    pub fn by_name(&self) -> &BTreeMap<NodeName, NodeId> {
        &self.by_name
    }

    /// The nodes, in order of name.
    pub fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.by_name.values().map(|&id| &self[id])
    }

    pub fn node_count(&self) -> usize {
        self.by_name.len()
    }

    /// The node that has a GPU of this UUID.
    pub fn node_with_uuid(&self, uuid: &str) -> Option<&Node> {
        self.by_uuid.get(&uuid.to_ascii_lowercase()).map(|&id| &self[id])
    }

    /// Each model that some node has, with real ones first.
    pub(super) fn families(&self) -> impl Iterator<Item = &GpuFamily> {
        self.families.distinct()
    }

    /// How many models the cluster would have with those of this topology.
    pub fn model_count_with(&self, topology: &Topology) -> usize {
        let mut models: Vec<_> = topology.gpus().map(|gpu| gpu.model.as_deref()).collect();
        models.sort_unstable();
        models.dedup();
        let new_models = models.into_iter().filter(|model| {
            let family = GpuFamily::of_model(topology.is_simulated(), model.map(Arc::from));
            self.families.get(&family).is_none()
        });
        self.families.distinct().len() + new_models.count()
    }

    /// What the queues share.
    pub fn size(&self) -> ClusterSize {
        self.sizes.shared
    }

    /// The largest share of a GPU that a slice could be; `None` if no GPU could hold it.
    pub fn largest_share(&self, slice: &Slice) -> Option<GpuShare> {
        self.sizes.largest_share(slice)
    }

    /// The largest amounts with which a query fits an empty cluster just as it does with its own.
    pub(super) fn rounded_amounts(&self, query: &PlacementQuery) -> Amounts {
        let most_on_a_node = self.largest_node_gpus().checked_div(query.whole_gpus());
        self.sizes
            .rounded(query.amounts, query.containers.min(most_on_a_node.unwrap_or(usize::MAX)))
    }

    pub fn largest_node_gpus(&self) -> usize {
        self.sizes.gpu_counts.highest().copied().unwrap_or(0)
    }

    /// The GPUs of the smallest node that has at least this many.
    pub fn smallest_node_size_for(&self, gpus: usize) -> Option<usize> {
        self.sizes.gpu_counts.lowest_from(gpus).copied()
    }

    /// A key that is equal for amounts for which about the same nodes are too small.
    pub fn largest_too_small_for(&self, amounts: Amounts) -> [Option<u16>; 2] {
        self.sizes.largest_too_small_for(amounts)
    }

    pub fn domains(&self) -> Option<&Arc<Domains>> {
        self.domains.as_ref()
    }

    pub fn domain_labels(&self) -> &DomainLabels {
        &self.domain_labels
    }

    /// A topology under the weights that count in this cluster.
    pub fn weighted<'a>(&self, topology: &'a Topology) -> Cow<'a, Topology> {
        match &self.weights {
            Some(weights) => Cow::Owned(topology.clone().with_weights(weights)),
            None => Cow::Borrowed(topology),
        }
    }

    /// Whether the nodes and NICs of a gang at a level count before its cost. Within an NVLink
    /// domain the NICs play no part, and Hadoop's weights keep to Hadoop's rule.
    pub(super) fn goes_by_breadth(&self, level: Level) -> bool {
        level > Level::Node && !self.weights.as_ref().is_some_and(Weights::is_hadoop)
    }

    pub fn domain_tree(&self) -> &DomainTree {
        &self.domain_tree
    }

    /// The nodes on which some job has a known end, those that will be empty first at the front.
    pub(super) fn nodes_by_end(&self) -> impl Iterator<Item = NodeId> {
        self.by_end.iter().map(|&(_, id)| id)
    }

    /// How many GPUs of a node are free and not nominated. This reads the index, and not the node.
    pub fn open_gpus(&self, id: NodeId) -> usize {
        let membership = self.index.layer(Horizon::Now).membership(id);
        membership.map_or(0, |membership| membership.key.open_gpus.into())
    }

    /// Whether a run limit or a notice says when any allocation ends.
    pub fn has_known_ends(&self) -> bool {
        !self.by_end.is_empty()
    }

    /// The open nodes with GPUs that will soon be free, and that no nominee has a claim on.
    pub fn nodes_coming_free(&self) -> impl Iterator<Item = NodeId> {
        self.coming_free.iter().copied()
    }

    /// A count that rises whenever a request may fit that did not before.
    pub fn openings(&self) -> u64 {
        self.openings
    }

    pub fn steps(&self) -> u64 {
        self.steps.get()
    }

    pub fn count_steps(&self, steps: usize) {
        self.steps.update(|count| count + steps as u64);
    }
}

/// Changing the nodes.
impl Inventory {
    /// What has happened to the nodes since this was last called.
    pub fn take_changes(&mut self) -> NodeChanges {
        std::mem::take(&mut self.changes)
    }

    /// Builds the tree and the index anew, since any node may be in another domain.
    pub fn set_domains(&mut self, domains: Option<Arc<Domains>>) {
        let hierarchy = Hierarchy::new(domains.as_deref(), self.domain_labels.clone());
        self.domain_tree = DomainTree::new(hierarchy, self.weights.clone().unwrap_or_default());
        self.domains = domains;
        self.index = NodeIndex::default();
        self.caches = Caches { max_bytes: self.caches.max_bytes, ..Caches::default() };
        for &id in self.by_name.values() {
            let Some(node) = &self.nodes[id.index()] else { continue };
            self.domain_tree.add_node(id, node);
            self.index.insert(id, node, self.domain_tree.of_node(id));
        }
        self.changes.domains = true;
        self.openings += 1;
    }

    pub fn set_domain_labels(&mut self, labels: DomainLabels) {
        self.domain_labels = labels;
        self.set_domains(self.domains.clone());
    }

    /// Adds a node, or replaces its topology.
    pub fn register(&mut self, name: NodeName, topology: Arc<Topology>) {
        let old = self.get(&name);
        let measured =
            old.map_or(Cow::Borrowed(&*topology), |old| old.measured.laid_over(&topology));
        let solver = self.solvers.share(&self.weighted(&measured));
        let mut node = Node::new(name.clone(), topology, solver);
        if let Some(old) = self.remove(&name) {
            node.inherit(old);
        }
        // A replaced node gets back the id that it has just given up.
        let id = self.take_vacant_id();
        self.by_name_hashed.insert(name.clone(), id);
        self.by_name.insert(name.clone(), id);
        self.by_uuid.extend(node.uuids().map(|uuid| (uuid, id)));
        self.by_end.extend(JobEnds::of(&node).map(|ends| (ends, id)));
        self.coming_free.extend(is_coming_free(&node).then_some(id));
        for (model, _) in &mut node.models {
            let family = GpuFamily::of_model(node.simulated, model.clone());
            // All nodes share one copy of the name.
            if let Some(known) = self.families.get(&family) {
                *model = known.model.clone().flatten();
            }
            self.families.insert(family);
        }
        self.sizes.add_node(&node);
        self.domain_tree.add_node(id, &node);
        self.index.insert(id, &node, self.domain_tree.of_node(id));
        self.nodes[id.index()] = Some(node);

        self.forget_ideals();
        self.changes.lasting.insert(name);
        self.note_opening(id);
    }

    fn take_vacant_id(&mut self) -> NodeId {
        if let Some(id) = self.vacant_ids.pop() {
            return id;
        }
        let id = NodeId(self.nodes.len() as u32);
        self.nodes.push(None);
        id
    }

    pub fn remove(&mut self, name: &NodeName) -> Option<Node> {
        let id = self.by_name_hashed.remove(name)?;
        self.by_name.remove(name);
        let node = self.nodes[id.index()].take()?;
        self.vacant_ids.push(id);
        for uuid in node.uuids() {
            self.by_uuid.remove(&uuid);
        }
        if let Some(ends) = JobEnds::of(&node) {
            self.by_end.remove(&(ends, id));
        }
        self.coming_free.remove(&id);
        for (model, _) in &node.models {
            self.families.remove(GpuFamily::of_model(node.simulated, model.clone()));
        }
        self.sizes.remove_node(&node);
        self.domain_tree.remove_node(id, &node);
        self.index.remove(id, &node);

        self.forget_ideals();
        self.changes.lasting.insert(name.clone());
        self.changes.losses += u64::from(node.closure().is_none());
        self.changes.opened.retain(|opened| *opened != id);
        Some(node)
    }

    pub fn set_settings(&mut self, id: NodeId, settings: NodeSettings) {
        let old_labels = self[id].settings.labels.clone();
        self.update(id, |node| node.set_settings(settings));
        let Some(node) = &self.nodes[id.index()] else { return };
        if node.settings.labels == old_labels {
            return;
        }
        self.index.relabel(id, node, &old_labels);
        if self.domain_tree.is_in_place(id, node) {
            let has_labels = |conditions: &Arc<Conditions>| !conditions.labels.is_empty();
            self.caches
                .ideals
                .get_mut()
                .retain(|query, _| !query.conditions.iter().any(has_labels));
        } else {
            self.domain_tree.remove_node(id, node);
            self.domain_tree.add_node(id, node);
            self.index.move_to_domain(id, node, self.domain_tree.of_node(id));
            self.caches.ideals.take();
        }
        self.changes.ideals = true;
        self.changes.lasting.insert(node.name.clone());
        self.changes.losses += u64::from(node.closure().is_none());
        self.note_opening(id);
    }

    /// Changes a node in any way but its topology and its labels.
    pub fn update(&mut self, id: NodeId, change: impl FnOnce(&mut Node)) {
        let Some(node) = &mut self.nodes[id.index()] else { return };
        self.steps.update(|count| count + 1);
        let old = Snapshot::of(node);
        change(node);
        node.review_overdue();
        let new = Snapshot::of(node);

        if old.size != new.size {
            self.sizes.remove(old.size);
            self.sizes.add(new.size);
        }
        self.domain_tree.update_free_gpus(id, old.free_gpus, new.free_gpus);
        self.index.regroup(Horizon::Now, id, node);
        if old.ends != new.ends {
            if let Some(ends) = old.ends {
                self.by_end.remove(&(ends, id));
            }
            self.by_end.extend(new.ends.map(|ends| (ends, id)));
        }

        if new.is_coming_free {
            self.coming_free.insert(id);
        } else if old.is_coming_free {
            self.coming_free.remove(&id);
        }

        let changes_ideals =
            old.owner != new.owner || old.launcher != new.launcher || old.size != new.size;
        let is_lasting = changes_ideals
            || old.closure != new.closure
            || old.out_of_service != new.out_of_service;
        if is_lasting {
            self.index.regroup(Horizon::Lasting, id, node);
            self.changes.lasting.insert(node.name.clone());
            self.changes.losses += u64::from(new.may_have_lost_on(&old));
        }
        if changes_ideals {
            self.forget_ideals();
        }
        if is_lasting || new.has_gained_on(&old) {
            self.note_opening(id);
        }
    }

    /// Notes that a request may fit on a node that did not before.
    pub fn note_opening(&mut self, id: NodeId) {
        if self.changes.opened.last() != Some(&id) {
            self.changes.opened.push(id);
        }
        self.openings += 1;
    }

    fn forget_ideals(&mut self) {
        self.caches.ideals.take();
        self.changes.ideals = true;
    }
}
