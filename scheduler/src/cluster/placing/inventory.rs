//! The nodes, and what is kept to find them fast. All that is kept can be made again from them.

use std::borrow::Cow;
use std::cell::{OnceCell, RefCell};
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ops::Index;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use tightknit_topology::{Domains, Topology, Weights};

use super::layout::Layout;
use super::need::{Ask, Basis, Family, Need};
use super::search::Ideal;
use super::view::View;
use crate::cluster::NodeName;
use crate::cluster::node::Node;
use crate::solver::Solvers;

/// The views together have about this many vertices at most, which is 50 MB.
const MAX_VIEW_VERTICES: usize = 1_500_000;
const MAX_VIEWS: usize = 1024;
const MIN_VIEWS: usize = 16;
const MIN_LOGGED_CHANGES: usize = 64;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct NodeId(pub u32);

#[derive(Debug, Default)]
pub(crate) struct Inventory {
    weights: Option<Weights>,
    solvers: Solvers,
    nodes: Vec<Option<Node>>,
    vacant: Vec<NodeId>,
    by_name: BTreeMap<NodeName, NodeId>,
    /// The same, for lookups that do not slow down as the cluster grows.
    ids: FxHashMap<NodeName, NodeId>,
    by_uuid: HashMap<String, NodeId>,
    /// How many nodes have each model.
    pub(super) families: BTreeMap<Family, usize>,
    /// How many nodes have each number of GPUs.
    sizes: BTreeMap<usize, usize>,
    usable_gpus: usize,
    domains: Option<Arc<Domains>>,
    /// Rises with each change but those of who has which GPU.
    version: u64,
    /// The latest changes, up to number `changes`.
    log: VecDeque<NodeId>,
    changes: u64,
    layout: OnceCell<Arc<Layout>>,
    views: RefCell<Views>,
    pub(super) ideals: RefCell<FxHashMap<Ask, Option<Ideal>>>,
}

#[derive(Debug, Default)]
struct Views {
    kept: FxHashMap<(Need, Basis), KeptView>,
    uses: u64,
}

#[derive(Debug)]
struct KeptView {
    view: Arc<View>,
    changes: u64,
    last_use: u64,
}

impl Index<NodeId> for Inventory {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        self.nodes[id.0 as usize].as_ref().expect("no id outlives its node")
    }
}

impl Inventory {
    pub fn new(weights: Option<Weights>) -> Self {
        Self { weights, ..Self::default() }
    }

    pub fn id(&self, name: &NodeName) -> Option<NodeId> {
        self.ids.get(name).copied()
    }

    pub fn get(&self, name: &NodeName) -> Option<&Node> {
        self.id(name).map(|id| &self[id])
    }

    pub fn by_name(&self) -> &BTreeMap<NodeName, NodeId> {
        &self.by_name
    }

    pub fn with_uuid(&self, uuid: &str) -> Option<&Node> {
        self.by_uuid.get(&uuid.to_ascii_lowercase()).map(|&id| &self[id])
    }

    /// How many models there would be with this node's.
    pub fn models_with(&self, topology: &Topology) -> usize {
        let mut new = Vec::from_iter(topology.gpus().map(|gpu| gpu.model.as_deref()));
        new.sort_unstable();
        new.dedup();
        let family =
            |model: Option<&str>| Family::of(topology.is_simulated(), model.map(Arc::from));
        new.retain(|&model| !self.families.contains_key(&family(model)));
        self.families.len() + new.len()
    }

    pub fn usable_gpus(&self) -> usize {
        self.usable_gpus
    }

    pub fn largest_node_gpus(&self) -> usize {
        self.sizes.last_key_value().map_or(0, |(&gpus, _)| gpus)
    }

    pub fn domains(&self) -> Option<&Arc<Domains>> {
        self.domains.as_ref()
    }

    pub fn version(&self) -> u64 {
        self.version
    }

    pub fn changes(&self) -> u64 {
        self.changes
    }

    /// The nodes that changed after change number `seen`; `None` if that is too long ago.
    pub fn changed_since(&self, seen: u64) -> Option<impl Iterator<Item = NodeId>> {
        let first = self.log.len().checked_sub(usize::try_from(self.changes - seen).ok()?)?;
        let mut last = None;
        Some(self.log.range(first..).copied().filter(move |&id| last.replace(id) != Some(id)))
    }

    pub fn set_domains(&mut self, domains: Option<Arc<Domains>>) {
        self.domains = domains;
        self.rearrange();
    }

    pub fn weighted<'a>(&self, topology: &'a Topology) -> Cow<'a, Topology> {
        match &self.weights {
            Some(weights) => Cow::Owned(topology.clone().with_weights(weights)),
            None => Cow::Borrowed(topology),
        }
    }

    /// Adds a node, or replaces its topology. Its holders and settings stay.
    pub fn register(&mut self, name: NodeName, topology: Arc<Topology>) {
        let solver = self.solvers.share(&self.weighted(&topology));
        let mut node = Node::new(name.clone(), topology, solver);
        if let Some(old) = self.remove(&name) {
            (node.settings, node.held, node.holders) = (old.settings, old.held, old.holders);
            node.set_health(*old.health);
        }
        // A replaced node gets back the id that it has just given up.
        let id = self.vacant.pop().unwrap_or_else(|| {
            self.nodes.push(None);
            NodeId(self.nodes.len() as u32 - 1)
        });
        self.ids.insert(name.clone(), id);
        self.by_name.insert(name, id);
        self.by_uuid.extend(node.uuids().map(|uuid| (uuid, id)));
        for (model, _) in &mut node.models {
            let family = self.families.entry(Family::of(node.simulated, model.clone()));
            // With one copy of the name, a pass over all nodes finds it in the CPU's cache.
            *model = family.key().model.clone().flatten();
            *family.or_default() += 1;
        }
        *self.sizes.entry(node.topology.gpu_count()).or_default() += 1;
        self.usable_gpus += node.shared_gpus();
        self.nodes[id.0 as usize] = Some(node);
        self.rearrange();
    }

    pub fn remove(&mut self, name: &NodeName) -> Option<Node> {
        let id = self.ids.remove(name)?;
        self.by_name.remove(name);
        let node = self.nodes[id.0 as usize].take()?;
        self.vacant.push(id);
        for uuid in node.uuids() {
            self.by_uuid.remove(&uuid);
        }
        for (model, _) in &node.models {
            count_down(&mut self.families, Family::of(node.simulated, model.clone()));
        }
        count_down(&mut self.sizes, node.topology.gpu_count());
        self.usable_gpus -= node.shared_gpus();
        self.rearrange();
        Some(node)
    }

    /// Changes who has a node's GPUs.
    pub fn change(&mut self, id: NodeId, change: impl FnOnce(&mut Node)) {
        let Some(node) = &mut self.nodes[id.0 as usize] else { return };
        let before = node.free().len();
        change(node);
        if let Some(layout) = self.layout.get() {
            layout.count_free(id, before, node.free().len());
        }
        if self.log.len() >= self.by_name.len().max(MIN_LOGGED_CHANGES) {
            self.log.pop_front();
        }
        self.log.push_back(id);
        self.changes += 1;
    }

    /// Changes what an operator set on a node, or its owner.
    pub fn configure(&mut self, id: NodeId, change: impl FnOnce(&mut Node)) {
        self.usable_gpus -= self[id].shared_gpus();
        self.review(id, change);
        self.usable_gpus += self[id].shared_gpus();
        self.ideals.get_mut().clear();
        self.views.get_mut().kept.retain(|(_, basis), _| *basis != Basis::Empty);
    }

    /// Changes which of a node's GPUs can be counted on.
    pub fn review(&mut self, id: NodeId, change: impl FnOnce(&mut Node)) {
        self.change(id, change);
        self.version += 1;
    }

    fn rearrange(&mut self) {
        self.version += 1;
        self.log.clear();
        self.changes += 1;
        self.layout.take();
        self.ideals.get_mut().clear();
        self.views.get_mut().kept.clear();
    }

    pub(super) fn weights(&self) -> Weights {
        self.weights.clone().unwrap_or_default()
    }

    pub fn layout(&self) -> &Arc<Layout> {
        self.layout.get_or_init(|| Arc::new(Layout::of(self)))
    }

    /// The tree of all nodes, or of the one that an ask names.
    pub fn layout_for(&self, ask: &Ask) -> Arc<Layout> {
        match &ask.node {
            Some(name) => Arc::new(Layout::of_one(self.id(name))),
            None => Arc::clone(self.layout()),
        }
    }

    /// Every node's answer to a need of this ask.
    pub fn view(&self, ask: &Ask, need: &Need, basis: Basis) -> Arc<View> {
        let offer = |id| need.offer(&self[id], basis);
        let build = || Arc::new(View::new(self.layout_for(ask), basis != Basis::Empty, offer));
        if ask.node.is_some() {
            return build();
        }
        let views = &mut *self.views.borrow_mut();
        views.uses += 1;
        let key = (need.clone(), basis);
        if let Some(kept) = views.kept.get_mut(&key) {
            match self.changed_since(kept.changes) {
                _ if basis == Basis::Empty => {}
                Some(changed) => {
                    let view = Arc::make_mut(&mut kept.view);
                    changed.for_each(|id| view.update(id, offer(id)));
                }
                None => kept.view = build(),
            }
            (kept.changes, kept.last_use) = (self.changes, views.uses);
            return Arc::clone(&kept.view);
        }
        let most = (MAX_VIEW_VERTICES / self.layout().vertices.len()).clamp(MIN_VIEWS, MAX_VIEWS);
        if views.kept.len() >= most {
            let oldest = views.kept.values().map(|kept| kept.last_use).min();
            views.kept.retain(|_, kept| Some(kept.last_use) != oldest);
        }
        let view = build();
        let kept =
            KeptView { view: Arc::clone(&view), changes: self.changes, last_use: views.uses };
        views.kept.insert(key, kept);
        view
    }
}

pub(crate) fn count_down<K: Ord>(counts: &mut BTreeMap<K, usize>, key: K) {
    if let std::collections::btree_map::Entry::Occupied(mut count) = counts.entry(key) {
        *count.get_mut() -= 1;
        if *count.get() == 0 {
            count.remove();
        }
    }
}
