//! The tree of the domains, and the weight of a link between two nodes.
//!
//! A node brings its domains with it, and a domain lasts as long as it has a node. So a node that
//! joins, leaves or moves touches only the domains around it.
//!
//! Directly in the cluster lie the zones, whose level is `Anywhere`. The nodes that name no zone
//! share one without a name.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Index;
use std::sync::Arc;

use tightknit_topology::{LinkType, Weights};

use super::hierarchy::{DomainKey, Hierarchy};
use crate::cluster::model::{Level, Node, NodeId};

/// A domain's number in the tree. It passes to another domain once its own is gone.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct DomainId(u32);

impl DomainId {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// The domain that stands for the whole cluster.
pub(crate) const CLUSTER: DomainId = DomainId(0);
/// The NVLinks of one GPU of an NVL72 rack.
const FABRIC_NVLINKS: u8 = 18;

#[derive(Debug)]
pub(crate) struct DomainTree {
    weights: Weights,
    hierarchy: Hierarchy,
    /// By id. The first is the whole cluster.
    domains: Vec<Domain>,
    vacant_ids: Vec<DomainId>,
    /// The domains that have a node, by their parent and key.
    ids: HashMap<(DomainId, DomainKey), DomainId>,
    /// The innermost domain around each node, by node id.
    of_nodes: Vec<DomainId>,
    /// The domains with a node directly in them, by [`Domain::least_free_around`].
    by_fullness: BTreeSet<(FreeGpusAround, DomainId)>,
    /// Made again when a domain gets its first node or loses its last.
    layout: OnceCell<Layout>,
}

/// A domain, or the whole cluster.
#[derive(Debug)]
pub(crate) struct Domain {
    pub name: Option<Arc<str>>,
    pub level: Level,
    pub parent: Option<DomainId>,
    /// As in its [`DomainKey`].
    order: usize,
    /// The nodes in the domain, and in the domains in it.
    pub nodes: usize,
    pub free_gpus: usize,
    /// Those of its nodes that are in no domain within it.
    own_nodes: usize,
}

/// The domains that have a node, and how they lie to each other.
#[derive(Debug)]
struct Layout {
    /// Each domain comes before those in it.
    in_order: Vec<DomainId>,
    /// By domain id.
    places: Vec<Place>,
    /// The domains by *tier*: those that are equally tight. The tightest are first.
    tiers: Vec<Vec<DomainId>>,
}

#[derive(Debug, Clone, Default)]
struct Place {
    /// The domain's position in [`Layout::in_order`].
    position: usize,
    tier: usize,
    inner: Vec<DomainId>,
    /// How many layers of spines lie within the domain.
    inner_spines: u8,
    weight: u64,
}

/// How GPUs on several nodes lie to each other.
pub(super) struct Span {
    /// The innermost domain around all the nodes.
    pub domain: DomainId,
    /// The cost of the pairs of GPUs that are on two nodes.
    pub cost: u64,
}

/// The free GPUs of the domains around a node; 0 at a level where it is in none. They compare in
/// the order of the fields, and a node in fuller domains is filled first.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct FreeGpusAround {
    nvlink_domain: usize,
    rack: usize,
    spine: usize,
}

impl Default for DomainTree {
    fn default() -> Self {
        Self::new(Hierarchy::default(), Weights::default())
    }
}

impl Index<DomainId> for DomainTree {
    type Output = Domain;

    fn index(&self, id: DomainId) -> &Domain {
        &self.domains[id.index()]
    }
}

/// Changing the tree.
impl DomainTree {
    /// A tree with no node in it yet.
    pub(super) fn new(hierarchy: Hierarchy, weights: Weights) -> Self {
        Self {
            weights,
            hierarchy,
            domains: vec![Domain::empty(DomainKey::unlisted(Level::Anywhere, None), None)],
            vacant_ids: Vec::new(),
            ids: HashMap::new(),
            of_nodes: Vec::new(),
            by_fullness: BTreeSet::new(),
            layout: OnceCell::new(),
        }
    }

    pub(super) fn add_node(&mut self, id: NodeId, node: &Node) {
        let mut innermost = CLUSTER;
        for key in self.hierarchy.path_of(node).into_iter().rev() {
            innermost = self.bring_domain(innermost, key);
        }
        if self.of_nodes.len() <= id.index() {
            self.of_nodes.resize(id.index() + 1, CLUSTER);
        }
        self.of_nodes[id.index()] = innermost;

        if self[innermost].nodes == 0 {
            self.layout.take();
        }
        self.update(innermost, |domain| domain.own_nodes += 1);
        self.update_around(id, |domain| {
            domain.nodes += 1;
            domain.free_gpus += node.free().len();
        });
    }

    /// The domain of some key in a parent, which is made if no node has brought it yet.
    fn bring_domain(&mut self, parent: DomainId, key: DomainKey) -> DomainId {
        if let Some(&id) = self.ids.get(&(parent, key.clone())) {
            return id;
        }
        let domain = Domain::empty(key.clone(), Some(parent));
        let id = match self.vacant_ids.pop() {
            Some(id) => {
                self.domains[id.index()] = domain;
                id
            }
            None => {
                self.domains.push(domain);
                DomainId(self.domains.len() as u32 - 1)
            }
        };
        self.ids.insert((parent, key), id);
        id
    }

    pub(super) fn remove_node(&mut self, id: NodeId, node: &Node) {
        self.update(self.of_node(id), |domain| domain.own_nodes -= 1);
        self.update_around(id, |domain| {
            domain.nodes -= 1;
            domain.free_gpus -= node.free().len();
        });
        let emptied = self.around(self.of_node(id)).take_while(|&domain| self[domain].nodes == 0);
        for id in emptied.collect::<Vec<_>>() {
            self.layout.take();
            if let Some(parent) = self[id].parent {
                self.ids.remove(&(parent, self[id].key()));
                self.vacant_ids.push(id);
            }
        }
    }

    /// Tells the domains around a node that its number of free GPUs has changed.
    pub(super) fn update_free_gpus(&mut self, node: NodeId, before: usize, after: usize) {
        self.update_around(node, |domain| domain.free_gpus = domain.free_gpus + after - before);
    }

    fn update_around(&mut self, node: NodeId, change: impl Fn(&mut Domain)) {
        let mut next = Some(self.of_node(node));
        while let Some(id) = next {
            self.update(id, &change);
            next = self[id].parent;
        }
    }

    fn update(&mut self, id: DomainId, change: impl FnOnce(&mut Domain)) {
        let domain = &mut self.domains[id.index()];
        let old = domain.least_free_around();
        change(domain);
        let new = domain.least_free_around();
        if old != new {
            if let Some(old) = old {
                self.by_fullness.remove(&(old, id));
            }
            self.by_fullness.extend(new.map(|new| (new, id)));
        }
    }
}

/// Reading the tree.
impl DomainTree {
    /// One more than the highest id.
    pub fn id_count(&self) -> usize {
        self.domains.len()
    }

    /// The innermost domain around a node.
    pub fn of_node(&self, node: NodeId) -> DomainId {
        self.of_nodes[node.index()]
    }

    /// Whether a node is still in the domains that its labels name.
    pub(super) fn is_in_place(&self, id: NodeId, node: &Node) -> bool {
        let around = self.around(self.of_node(id)).filter(|&domain| domain != CLUSTER);
        around.map(|domain| self[domain].key()).eq(self.hierarchy.path_of(node))
    }

    /// A domain and those around it, innermost first. The whole cluster is the last.
    pub fn around(&self, domain: DomainId) -> impl Iterator<Item = DomainId> {
        std::iter::successors(Some(domain), |&id| self[id].parent)
    }

    /// Whether a node lies in a domain, or in a domain in it.
    pub fn contains(&self, domain: DomainId, node: NodeId) -> bool {
        self.around(self.of_node(node)).any(|around| around == domain)
    }

    /// The whole cluster, then the domains that have a node, each before those in it.
    pub fn in_order(&self) -> &[DomainId] {
        &self.layout().in_order
    }

    /// A domain's position among those [in order](Self::in_order).
    pub fn position(&self, domain: DomainId) -> usize {
        self.layout().places[domain.index()].position
    }

    /// The domains that lie directly in one, and have a node.
    pub(super) fn inner(&self, domain: DomainId) -> &[DomainId] {
        &self.layout().places[domain.index()].inner
    }

    /// What a pair of GPUs weighs whose nodes meet in a domain.
    pub(super) fn weight(&self, domain: DomainId) -> u64 {
        self.layout().places[domain.index()].weight
    }

    /// Each tier with its level, tightest first. The last is that of the zones, unless a gang may
    /// span several.
    pub(super) fn tiers(&self, span_zones: bool) -> impl Iterator<Item = (usize, Level)> {
        let with_cluster = span_zones && self.inner(CLUSTER).len() > 1;
        let tiers =
            self.layout().tiers.iter().filter(move |tier| with_cluster || tier[0] != CLUSTER);
        tiers.map(|domains| self[domains[0]].level).enumerate()
    }

    pub fn in_tier(&self, tier: usize) -> &[DomainId] {
        &self.layout().tiers[tier]
    }

    /// The domain of a tier that is around a node.
    pub fn domain_in_tier(&self, node: NodeId, tier: usize) -> Option<DomainId> {
        let places = &self.layout().places;
        self.around(self.of_node(node)).find(|domain| places[domain.index()].tier == tier)
    }

    pub fn is_whole_cluster(&self, tier: usize) -> bool {
        matches!(*self.in_tier(tier), [only] if self[only].level == Level::Anywhere)
    }

    /// The domains that have free GPUs and a node directly in them, fullest first. Each comes with
    /// a bound below what [`Self::free_gpus_around`] gives for it.
    pub(super) fn fullest_first(&self) -> impl Iterator<Item = (FreeGpusAround, DomainId)> {
        self.by_fullness.iter().copied()
    }

    pub(super) fn free_gpus_around(&self, innermost: DomainId) -> FreeGpusAround {
        let mut around = FreeGpusAround::default();
        for id in self.around(innermost) {
            let free_gpus = match self[id].level {
                Level::Nvlink => &mut around.nvlink_domain,
                Level::Node | Level::Rack => &mut around.rack,
                Level::Spine => &mut around.spine,
                Level::Anywhere => break,
            };
            // Of nested domains of one level, the innermost counts.
            if *free_gpus == 0 {
                *free_gpus = self[id].free_gpus;
            }
        }
        around
    }

    /// How some numbers of GPUs on several nodes lie to each other.
    pub(super) fn span(&self, gpus_by_node: impl Iterator<Item = (NodeId, usize)>) -> Span {
        let mut gpus_by_domain = BTreeMap::<DomainId, u64>::new();
        let mut total_gpus = 0;
        let mut cost = 0;
        let mut last_domain = CLUSTER;
        for (node, gpus) in gpus_by_node {
            // Pairs this node's GPUs with those of the nodes before it, nearest first.
            let gpus = gpus as u64;
            let mut paired = 0;
            last_domain = self.of_node(node);
            for domain in self.around(last_domain) {
                let in_domain = gpus_by_domain.entry(domain).or_default();
                cost += self.weight(domain) * gpus * (*in_domain - paired);
                paired = *in_domain;
                *in_domain += gpus;
            }
            total_gpus += gpus;
        }
        let holds_all = |domain: &DomainId| gpus_by_domain.get(domain) == Some(&total_gpus);
        Span { domain: self.around(last_domain).find(holds_all).unwrap_or(CLUSTER), cost }
    }

    fn layout(&self) -> &Layout {
        self.layout.get_or_init(|| Layout::of(self))
    }
}

impl Domain {
    fn empty(key: DomainKey, parent: Option<DomainId>) -> Self {
        let DomainKey { order, name, level } = key;
        Self { name, level, parent, order, nodes: 0, free_gpus: 0, own_nodes: 0 }
    }

    fn key(&self) -> DomainKey {
        DomainKey { order: self.order, name: self.name.clone(), level: self.level }
    }

    /// A bound below the [`FreeGpusAround`] of the domain's own nodes, which does not change with
    /// the domains around it. `None` if no search could end on such a node.
    fn least_free_around(&self) -> Option<FreeGpusAround> {
        let mut least = FreeGpusAround::default();
        match self.level {
            Level::Nvlink => least.nvlink_domain = self.free_gpus,
            Level::Node | Level::Rack => least.rack = self.free_gpus,
            Level::Spine | Level::Anywhere => {}
        }
        (self.own_nodes > 0 && self.free_gpus > 0).then_some(least)
    }
}

impl Layout {
    fn of(tree: &DomainTree) -> Self {
        // By key, so that the layout does not depend on the order in which the nodes joined.
        let all = (0..tree.domains.len() as u32).map(DomainId);
        let mut with_nodes: Vec<DomainId> = all.filter(|&id| tree[id].nodes > 0).collect();
        with_nodes.sort_by_cached_key(|&id| tree[id].key());
        let mut places = vec![Place::default(); tree.domains.len()];
        for id in with_nodes {
            if let Some(parent) = tree[id].parent {
                places[parent.index()].inner.push(id);
            }
        }

        let mut layout = Self { in_order: Vec::new(), places, tiers: Vec::new() };
        layout.add(tree, CLUSTER);
        let mut tiers = BTreeMap::<_, Vec<DomainId>>::new();
        for &id in &layout.in_order {
            // All zones are one tier, whatever lies in them, and the cluster is the last.
            let height = match tree[id].level {
                Level::Anywhere => u8::from(id == CLUSTER),
                _ => layout.places[id.index()].inner_spines,
            };
            tiers.entry((tree[id].level, height)).or_default().push(id);
        }
        layout.tiers = tiers.into_values().collect();
        for (tier, domains) in layout.tiers.iter().enumerate() {
            for domain in domains {
                layout.places[domain.index()].tier = tier;
            }
        }
        layout
    }

    /// Adds a domain and all in it. Returns how many layers of spines those have.
    fn add(&mut self, tree: &DomainTree, id: DomainId) -> u8 {
        let position = self.in_order.len();
        self.in_order.push(id);
        let inner = std::mem::take(&mut self.places[id.index()].inner);
        let mut inner_spines = 0;
        for &child in &inner {
            inner_spines = inner_spines.max(self.add(tree, child));
        }
        let level = tree[id].level;
        let weight = pair_weight(&tree[id], inner_spines, &tree.weights);
        self.places[id.index()] = Place { position, tier: 0, inner, inner_spines, weight };
        inner_spines + u8::from(level == Level::Spine)
    }
}

/// What a pair of GPUs weighs whose nodes meet in a domain. `docs/weights.md` gives the reasons.
fn pair_weight(domain: &Domain, inner_spines: u8, weights: &Weights) -> u64 {
    let weight_of = |link| u64::from(weights.weight(link));
    let costliest = LinkType::all().map(weight_of).max().unwrap_or(0);
    let inner_spines = u64::from(inner_spines);
    match domain.level {
        Level::Nvlink => LinkType::nvlink(FABRIC_NVLINKS).map_or(0, weight_of),
        Level::Node | Level::Rack => costliest * 6 / 5,
        Level::Spine => costliest * 3 / 2 + costliest * inner_spines / (2 * inner_spines + 2),
        Level::Anywhere if domain.parent.is_some() => costliest * 2,
        Level::Anywhere => costliest * 3,
    }
}
