//! The nodes in the tree of their domains, and the weight of a link between two nodes.
//!
//! A vertex of the tree is a node, a domain, or a *bundle*: a domain with many members is split
//! into bundles, so that no vertex has more than a few children. Children come after their parent.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use tightknit_topology::{LinkType, Weights};

use super::hierarchy::{Branch, CLUSTER, Child};
use crate::cluster::model::{Level, NodeId};

/// The vertex above all nodes.
pub(crate) const ROOT: usize = 0;
const MAX_CHILDREN: usize = 8;
/// The NVLinks of one GPU of an NVL72 rack.
const FABRIC_NVLINKS: u8 = 18;

#[derive(Debug, Default)]
pub(crate) struct DomainTree {
    vertices: Vec<Vertex>,
    /// The whole cluster, then the domains that have a node, each before those in it.
    domains: Vec<Domain>,
    /// The numbers of the domains, by *tier*: those that are equally tight. The tightest are first.
    tiers: Vec<Vec<usize>>,
    /// The vertex of each node id.
    leaves: Vec<u32>,
}

#[derive(Debug, Clone, Default)]
struct Vertex {
    parent: u32,
    children: Range<u32>,
    /// The innermost domain that the vertex is or lies in.
    domain: u32,
    node: Option<NodeId>,
}

/// A domain, or the whole cluster.
#[derive(Debug)]
pub(crate) struct Domain {
    pub name: Option<Arc<str>>,
    pub level: Level,
    /// What a pair of GPUs weighs whose nodes meet in this domain.
    pub weight: u64,
    pub vertex: usize,
    /// How many layers of spines lie within the domain.
    inner_spines: u8,
    parent: Option<usize>,
    /// Atomic only because all score trees share the domain tree.
    free_gpus: AtomicU32,
}

impl Domain {
    pub fn free_gpus(&self) -> u32 {
        self.free_gpus.load(Ordering::Relaxed)
    }
}

/// How GPUs on several nodes lie to each other.
pub(super) struct Span<'a> {
    /// The innermost domain around all the nodes.
    pub domain: &'a Domain,
    /// The cost of the pairs of GPUs that are on two nodes.
    pub cost: u64,
}

impl DomainTree {
    /// The tree of a hierarchy, with no free GPUs counted yet.
    pub(super) fn new(branches: &[Branch], weights: &Weights) -> Self {
        let tree = Self { vertices: vec![Vertex::default()], ..Self::default() };
        let mut builder = Builder { tree, branches, weights };
        builder.add_domain(CLUSTER, ROOT, None);
        let mut tree = builder.tree;

        let mut tiers = BTreeMap::<_, Vec<usize>>::new();
        for (number, domain) in tree.domains.iter().enumerate() {
            tiers.entry((domain.level, domain.inner_spines)).or_default().push(number);
        }
        tree.tiers = tiers.into_values().collect();
        tree
    }

    /// A tree of one node alone, or of none, in no domain.
    pub(super) fn of_one_node(node: Option<NodeId>) -> Self {
        Self { vertices: vec![Vertex { node, ..Vertex::default() }], ..Self::default() }
    }

    pub(super) fn vertex_count(&self) -> usize {
        self.vertices.len()
    }

    pub(super) fn parent(&self, vertex: usize) -> usize {
        self.vertices[vertex].parent as usize
    }

    pub(super) fn children(&self, vertex: usize) -> Range<usize> {
        let children = &self.vertices[vertex].children;
        children.start as usize..children.end as usize
    }

    /// The node at a vertex, if the vertex is a leaf.
    pub(super) fn node_at(&self, vertex: usize) -> Option<NodeId> {
        self.vertices[vertex].node
    }

    pub(super) fn leaf_of(&self, node: NodeId) -> usize {
        self.leaves.get(node.index()).map_or(ROOT, |&vertex| vertex as usize)
    }

    /// The domain at a vertex, unless the vertex is a node or a bundle.
    pub(super) fn domain_at(&self, vertex: usize) -> Option<&Domain> {
        let domain = self.domains.get(self.vertices[vertex].domain as usize)?;
        (domain.vertex == vertex).then_some(domain)
    }

    /// The innermost domain that a vertex is or lies in.
    pub(super) fn domain_around(&self, vertex: usize) -> &Domain {
        &self.domains[self.vertices[vertex].domain as usize]
    }

    /// The whole cluster, then the domains that have a node.
    pub fn domains(&self) -> &[Domain] {
        &self.domains
    }

    /// The domains around a node, innermost first. The whole cluster is the last.
    pub fn domains_of(&self, node: NodeId) -> impl Iterator<Item = &Domain> {
        self.domain_numbers_of(node).map(|number| &self.domains[number])
    }

    fn domain_numbers_of(&self, node: NodeId) -> impl Iterator<Item = usize> {
        let innermost = self.vertices[self.leaf_of(node)].domain as usize;
        std::iter::successors(Some(innermost), |&number| self.domains[number].parent)
    }

    /// Each tier with its level, tightest first.
    pub(super) fn tiers(&self) -> impl Iterator<Item = (usize, Level)> {
        self.tiers.iter().map(|numbers| self.domains[numbers[0]].level).enumerate()
    }

    pub(super) fn domains_in_tier(&self, tier: usize) -> impl Iterator<Item = &Domain> {
        self.tiers[tier].iter().map(|&number| &self.domains[number])
    }

    /// Tells the domains around a node that its number of free GPUs has changed.
    pub(super) fn update_free_gpus(&self, node: NodeId, before: usize, after: usize) {
        for domain in self.domains_of(node) {
            let free_gpus = domain.free_gpus() + after as u32 - before as u32;
            domain.free_gpus.store(free_gpus, Ordering::Relaxed);
        }
    }

    /// How some numbers of GPUs on several nodes lie to each other.
    pub(super) fn span(&self, gpus_by_node: impl Iterator<Item = (NodeId, usize)>) -> Span<'_> {
        let mut gpus_by_domain = BTreeMap::<usize, u64>::new();
        let mut total_gpus = 0;
        let mut cost = 0;
        for (node, gpus) in gpus_by_node {
            // Pairs this node's GPUs with those of the nodes before it, nearest first.
            let gpus = gpus as u64;
            let mut paired = 0;
            for number in self.domain_numbers_of(node) {
                let in_domain = gpus_by_domain.entry(number).or_default();
                cost += self.domains[number].weight * gpus * (*in_domain - paired);
                paired = *in_domain;
                *in_domain += gpus;
            }
            total_gpus += gpus;
        }
        // A domain's number is higher than that of the domain around it.
        let innermost = gpus_by_domain.iter().rfind(|&(_, &gpus)| gpus == total_gpus);
        let number = innermost.map_or(0, |(&number, _)| number);
        Span { domain: &self.domains[number], cost }
    }
}

struct Builder<'a> {
    tree: DomainTree,
    branches: &'a [Branch],
    weights: &'a Weights,
}

impl Builder<'_> {
    /// Makes a vertex the domain of a branch, and adds all that lies in the branch.
    fn add_domain(&mut self, branch: usize, vertex: usize, parent: Option<usize>) {
        let branch = &self.branches[branch];
        let number = self.tree.domains.len();
        self.tree.domains.push(Domain {
            name: branch.name.clone(),
            level: branch.level,
            weight: 0,
            vertex,
            inner_spines: 0,
            parent,
            free_gpus: AtomicU32::new(0),
        });
        self.tree.vertices[vertex].domain = number as u32;
        self.add_children(&branch.children, vertex);

        let inner = &self.tree.domains[number + 1..];
        let spines = inner.iter().filter(|domain| domain.level == Level::Spine);
        let inner_spines = spines.map(|spine| spine.inner_spines + 1).max().unwrap_or(0);
        let domain = &mut self.tree.domains[number];
        domain.inner_spines = inner_spines;
        domain.weight = pair_weight(branch.level, inner_spines, self.weights);
    }

    fn add_children(&mut self, children: &[Child], parent: usize) {
        let bundles = children.chunks(bundle_size(children.len()));
        let first = self.tree.vertices.len();
        let end = first + bundles.len();
        let domain = self.tree.vertices[parent].domain;
        self.tree.vertices[parent].children = first as u32..end as u32;
        self.tree
            .vertices
            .resize(end, Vertex { parent: parent as u32, domain, ..Vertex::default() });

        for (vertex, bundle) in (first..).zip(bundles) {
            match *bundle {
                [Child::Node(node)] => self.add_leaf(node, vertex),
                [Child::Branch(branch)] => self.add_domain(branch, vertex, Some(domain as usize)),
                _ => self.add_children(bundle, vertex),
            }
        }
    }

    fn add_leaf(&mut self, node: NodeId, vertex: usize) {
        self.tree.vertices[vertex].node = Some(node);
        if self.tree.leaves.len() <= node.index() {
            self.tree.leaves.resize(node.index() + 1, 0);
        }
        self.tree.leaves[node.index()] = vertex as u32;
    }
}

/// How many of a vertex's members go into each of its children.
fn bundle_size(members: usize) -> usize {
    // The lowest bundles are best full, which makes for the fewest vertices.
    if (MAX_CHILDREN + 1..=MAX_CHILDREN.pow(2)).contains(&members) {
        return MAX_CHILDREN;
    }
    members.div_ceil(MAX_CHILDREN).max(1)
}

/// What a pair of GPUs weighs whose nodes meet at a level. `docs/weights.md` gives the reasons.
fn pair_weight(level: Level, inner_spines: u8, weights: &Weights) -> u64 {
    let weight_of = |link| u64::from(weights.weight(link));
    let costliest = LinkType::all().map(weight_of).max().unwrap_or(0);
    let inner_spines = u64::from(inner_spines);
    match level {
        Level::Nvlink => LinkType::nvlink(FABRIC_NVLINKS).map_or(0, weight_of),
        Level::Node | Level::Rack => costliest * 6 / 5,
        Level::Spine => costliest * 3 / 2 + costliest * inner_spines / (2 * inner_spines + 2),
        Level::Anywhere => costliest * 2,
    }
}
