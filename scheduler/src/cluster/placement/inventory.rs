//! The nodes, and the caches that find them fast. Every cache can be made again from the nodes.

use std::borrow::Cow;
use std::cell::{OnceCell, RefCell};
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ops::Index;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use tightknit_topology::{Domains, Topology, Weights};

use super::domain_tree::DomainTree;
use super::hierarchy;
use super::node_query::{GpuFamily, NodeQuery};
use super::query::{Ideal, PlacementQuery};
use super::score_tree::ScoreTree;
use crate::cluster::model::{Node, NodeId, NodeName};
use crate::cluster::multiset::Multiset;
use crate::resources::Availability;
use crate::solver::Solvers;

/// The cached score trees together have about this many vertices at most, which is 50 MB.
const MAX_CACHED_VERTICES: usize = 1_500_000;
const MAX_CACHED_TREES: usize = 1024;
const MIN_CACHED_TREES: usize = 16;
const MAX_CACHED_IDEALS: usize = 4096;
const MIN_LOGGED_CHANGES: usize = 64;

#[derive(Debug, Default)]
pub(crate) struct Inventory {
    /// If set, these replace the weights that each node's topology carries.
    weights: Option<Weights>,
    domains: Option<Arc<Domains>>,
    solvers: Solvers,

    /// By node id.
    nodes: Vec<Option<Node>>,
    vacant_ids: Vec<NodeId>,
    by_name: BTreeMap<NodeName, NodeId>,
    /// The same as `by_name`, for lookups that do not slow down as the cluster grows.
    by_name_hashed: FxHashMap<NodeName, NodeId>,
    by_uuid: HashMap<String, NodeId>,
    /// Each model once for each node that has it.
    families: Multiset<GpuFamily>,
    /// Each node's number of GPUs.
    node_sizes: Multiset<usize>,
    quota_gpus: usize,

    /// Rises with each change but one of [`NodeChange::Occupancy`].
    version: u64,
    /// The nodes of the latest changes. The last is that of change number `last_change`.
    change_log: VecDeque<NodeId>,
    last_change: u64,

    domain_tree: OnceCell<Arc<DomainTree>>,
    score_trees: RefCell<ScoreTreeCache>,
    ideals: RefCell<FxHashMap<PlacementQuery, Option<IdealPlacement>>>,
}

/// What a change to a node touches, and so which caches it invalidates. Each kind invalidates all
/// that the kinds before it do.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum NodeChange {
    /// Who has the node's GPUs, or a claim on them. Score trees catch up from the log of changes.
    Occupancy,
    /// Whether the node and its GPUs are in service. Raises [`Inventory::version`], which
    /// invalidates what is known of whether a pending allocation can ever fit.
    Service,
    /// Which requests may use the node: its settings, owner or launcher. Invalidates what is known
    /// of the empty cluster.
    Eligibility,
}

/// What an empty cluster offers a query, and what that proves.
#[derive(Debug, Clone, Copy)]
pub(super) struct IdealPlacement {
    pub ideal: Ideal,
    /// The candidates for which no placement can cost less.
    pub floor_of: Option<FloorScope>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct FloorScope {
    pub tier: usize,
    pub simulated: bool,
}

#[derive(Debug, Default)]
struct ScoreTreeCache {
    trees: FxHashMap<(NodeQuery, Availability), CachedTree>,
    uses: u64,
}

#[derive(Debug)]
struct CachedTree {
    tree: Arc<ScoreTree>,
    /// The number of the last change that the tree knows.
    last_change: u64,
    last_use: u64,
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
        Self { weights, ..Self::default() }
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

    /// How many GPUs the queues share.
    pub fn quota_gpus(&self) -> usize {
        self.quota_gpus
    }

    pub(super) fn largest_node_gpus(&self) -> usize {
        self.node_sizes.highest().copied().unwrap_or(0)
    }

    pub fn domains(&self) -> Option<&Arc<Domains>> {
        self.domains.as_ref()
    }

    /// A topology under the weights that count in this cluster.
    pub fn weighted<'a>(&self, topology: &'a Topology) -> Cow<'a, Topology> {
        match &self.weights {
            Some(weights) => Cow::Owned(topology.clone().with_weights(weights)),
            None => Cow::Borrowed(topology),
        }
    }

    pub fn version(&self) -> u64 {
        self.version
    }

    /// The number of the latest change.
    pub fn last_change(&self) -> u64 {
        self.last_change
    }

    /// The nodes that changed after change number `seen`; `None` if that is too long ago.
    pub fn changed_since(&self, seen: u64) -> Option<impl Iterator<Item = NodeId>> {
        let unseen = usize::try_from(self.last_change - seen).ok()?;
        let first = self.change_log.len().checked_sub(unseen)?;
        // A run of changes to one node gives the node once.
        let log = &self.change_log;
        let starts_run = move |&at: &usize| at == first || log[at] != log[at - 1];
        Some((first..log.len()).filter(starts_run).map(|at| log[at]))
    }
}

/// Changing the nodes.
impl Inventory {
    pub fn set_domains(&mut self, domains: Option<Arc<Domains>>) {
        self.domains = domains;
        self.invalidate_all_caches();
    }

    /// Adds a node, or replaces its topology.
    pub fn register(&mut self, name: NodeName, topology: Arc<Topology>) {
        let solver = self.solvers.share(&self.weighted(&topology));
        let mut node = Node::new(name.clone(), topology, solver);
        if let Some(old) = self.remove(&name) {
            node.inherit(old);
        }
        // A replaced node gets back the id that it has just given up.
        let id = self.take_vacant_id();
        self.by_name_hashed.insert(name.clone(), id);
        self.by_name.insert(name, id);
        self.by_uuid.extend(node.uuids().map(|uuid| (uuid, id)));
        for (model, _) in &mut node.models {
            let family = GpuFamily::of_model(node.simulated, model.clone());
            // With one copy of the name, a pass over all nodes finds it in the CPU's cache.
            if let Some(known) = self.families.get(&family) {
                *model = known.model.clone().flatten();
            }
            self.families.insert(family);
        }
        self.node_sizes.insert(node.topology.gpu_count());
        self.quota_gpus += node.quota_gpus();
        self.nodes[id.index()] = Some(node);
        self.invalidate_all_caches();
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
        for (model, _) in &node.models {
            self.families.remove(GpuFamily::of_model(node.simulated, model.clone()));
        }
        self.node_sizes.remove(node.topology.gpu_count());
        self.quota_gpus -= node.quota_gpus();
        self.invalidate_all_caches();
        Some(node)
    }

    /// Changes a node, and invalidates the caches that this `kind` of change makes stale.
    pub fn update(&mut self, id: NodeId, kind: NodeChange, change: impl FnOnce(&mut Node)) {
        let Some(node) = &mut self.nodes[id.index()] else { return };
        let free_before = node.free().len();
        let quota_gpus_before = node.quota_gpus();
        change(node);
        self.quota_gpus = self.quota_gpus - quota_gpus_before + node.quota_gpus();
        if let Some(domain_tree) = self.domain_tree.get() {
            domain_tree.update_free_gpus(id, free_before, node.free().len());
        }

        self.log_change(id);
        if kind != NodeChange::Occupancy {
            self.version += 1;
        }
        if kind == NodeChange::Eligibility {
            self.ideals.get_mut().clear();
            let trees = &mut self.score_trees.get_mut().trees;
            trees.retain(|&(_, availability), _| availability != Availability::EmptyCluster);
        }
    }

    /// The log is no longer than the list of nodes, since beyond that a new tree is cheaper.
    fn log_change(&mut self, id: NodeId) {
        if self.change_log.len() >= self.node_count().max(MIN_LOGGED_CHANGES) {
            self.change_log.pop_front();
        }
        self.change_log.push_back(id);
        self.last_change += 1;
    }

    fn invalidate_all_caches(&mut self) {
        self.version += 1;
        self.change_log.clear();
        self.last_change += 1;
        self.domain_tree.take();
        self.ideals.get_mut().clear();
        self.score_trees.get_mut().trees.clear();
    }
}

/// The caches.
impl Inventory {
    pub fn domain_tree(&self) -> &Arc<DomainTree> {
        self.domain_tree.get_or_init(|| {
            let nodes = || self.by_name.values().map(|&id| (id, &self[id]));
            let branches = hierarchy::branches(self.domains.as_deref(), nodes());
            let tree = DomainTree::new(&branches, &self.weights.clone().unwrap_or_default());
            for (id, node) in nodes() {
                tree.update_free_gpus(id, 0, node.free().len());
            }
            Arc::new(tree)
        })
    }

    /// The tree of all nodes, or of the one node that a query names.
    pub fn domain_tree_for(&self, query: &PlacementQuery) -> Arc<DomainTree> {
        match &query.node {
            Some(name) => Arc::new(DomainTree::of_one_node(self.id(name))),
            None => Arc::clone(self.domain_tree()),
        }
    }

    /// The answers to `node_query` of all the nodes that `query` may use.
    pub fn score_tree(
        &self,
        query: &PlacementQuery,
        node_query: &NodeQuery,
        availability: Availability,
    ) -> Arc<ScoreTree> {
        let follows_changes = availability != Availability::EmptyCluster;
        let score = |id| node_query.score(&self[id], availability);
        let build =
            || Arc::new(ScoreTree::new(self.domain_tree_for(query), follows_changes, score));
        if query.node.is_some() {
            return build();
        }

        let cache = &mut *self.score_trees.borrow_mut();
        cache.uses += 1;
        let key = (node_query.clone(), availability);
        let Some(cached) = cache.trees.get_mut(&key) else {
            let tree = build();
            cache.make_room(self.domain_tree().vertex_count());
            let cached = CachedTree {
                tree: Arc::clone(&tree),
                last_change: self.last_change,
                last_use: cache.uses,
            };
            cache.trees.insert(key, cached);
            return tree;
        };

        if follows_changes {
            match self.changed_since(cached.last_change) {
                Some(changed) => {
                    let tree = Arc::make_mut(&mut cached.tree);
                    for id in changed {
                        tree.update(id, score(id));
                    }
                }
                None => cached.tree = build(),
            }
        }
        cached.last_change = self.last_change;
        cached.last_use = cache.uses;
        Arc::clone(&cached.tree)
    }

    /// What an empty cluster offers a query: from the cache, or else from `find`.
    pub(super) fn cached_ideal(
        &self,
        query: &PlacementQuery,
        find: impl FnOnce() -> Option<IdealPlacement>,
    ) -> Option<IdealPlacement> {
        // Node filters are large, and soon replaced.
        if query.node_filter.is_some() {
            return find();
        }
        if let Some(&ideal) = self.ideals.borrow().get(query) {
            return ideal;
        }
        let ideal = find();
        let mut ideals = self.ideals.borrow_mut();
        if ideals.len() == MAX_CACHED_IDEALS {
            ideals.clear();
        }
        ideals.insert(query.clone(), ideal);
        ideal
    }
}

impl ScoreTreeCache {
    /// Drops the least recently used tree, if the cache has no room for one more of this size.
    fn make_room(&mut self, vertices: usize) {
        let capacity = (MAX_CACHED_VERTICES / vertices).clamp(MIN_CACHED_TREES, MAX_CACHED_TREES);
        if self.trees.len() >= capacity {
            let oldest = self.trees.values().map(|cached| cached.last_use).min();
            self.trees.retain(|_, cached| Some(cached.last_use) != oldest);
        }
    }
}
