//! The nodes in the tree of their domains, and the weight of a link between two nodes.
//!
//! A domain with many members is split into bundles, so that no vertex has more than a few children.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use tightknit_topology::{self as topology, Domain, Domains, LinkType, Weights};

use super::{Inventory, NodeId};
use crate::cluster::Level;

pub(crate) const MAX_DOMAIN_DEPTH: usize = 16;
const MAX_CHILDREN: usize = 8;
/// The NVLinks of one GPU of an NVL72 rack.
const FABRIC_NVLINKS: u8 = 18;
pub(super) const ROOT: usize = 0;

#[derive(Debug, Default)]
pub(crate) struct Layout {
    pub(super) vertices: Vec<Vertex>,
    /// The whole cluster, then the domains that have a node.
    pub(super) areas: Vec<Area>,
    /// Areas that are equally tight, tightest first.
    pub(super) tiers: Vec<Vec<usize>>,
    /// The vertex of each node id.
    leaves: Vec<u32>,
}

#[derive(Debug, Clone, Default)]
pub(super) struct Vertex {
    pub parent: u32,
    pub children: Range<u32>,
    /// The innermost area that it is or lies in.
    pub area: u32,
    pub node: Option<NodeId>,
}

/// A domain, or the whole cluster.
#[derive(Debug)]
pub(crate) struct Area {
    pub name: Option<Arc<str>>,
    pub level: Level,
    /// For a spine, how many spines deep it is.
    pub height: u8,
    /// What a pair of GPUs weighs whose nodes meet here.
    pub weight: u64,
    pub vertex: usize,
    pub(super) parent: Option<usize>,
    free_gpus: AtomicU32,
}

impl Area {
    pub fn free_gpus(&self) -> u32 {
        self.free_gpus.load(Relaxed)
    }
}

/// An area while the tree is being put together. Draft 0 is the whole cluster.
struct Draft {
    name: Option<Arc<str>>,
    level: Level,
    members: Vec<Member>,
}

#[derive(Clone, Copy)]
enum Member {
    Node(NodeId),
    Draft(usize),
}

impl Layout {
    pub(super) fn of(inventory: &Inventory) -> Self {
        let mut layout = Self { vertices: vec![Vertex::default()], ..Self::default() };
        layout.add_area(&drafts(inventory), 0, ROOT, None, &inventory.weights());
        let mut tiers = BTreeMap::<_, Vec<usize>>::new();
        for (at, area) in layout.areas.iter().enumerate() {
            tiers.entry((area.level, area.height)).or_default().push(at);
        }
        layout.tiers = tiers.into_values().collect();
        for &id in inventory.by_name().values() {
            layout.count_free(id, 0, inventory[id].free().len());
        }
        layout
    }

    /// One node alone, or none, in no area.
    pub(super) fn of_one(node: Option<NodeId>) -> Self {
        Self { vertices: vec![Vertex { node, ..Vertex::default() }], ..Self::default() }
    }

    pub(super) fn leaf(&self, node: NodeId) -> usize {
        self.leaves.get(node.0 as usize).map_or(ROOT, |&vertex| vertex as usize)
    }

    /// The areas around a node, innermost first, with their numbers.
    pub fn areas_of(&self, node: NodeId) -> impl Iterator<Item = (usize, &Area)> {
        let innermost = self.vertices[self.leaf(node)].area as usize;
        std::iter::successors(Some(innermost), |&area| self.areas[area].parent)
            .map(|area| (area, &self.areas[area]))
    }

    pub(super) fn count_free(&self, node: NodeId, before: usize, after: usize) {
        for (_, area) in self.areas_of(node) {
            area.free_gpus.store(area.free_gpus() + after as u32 - before as u32, Relaxed);
        }
    }

    /// For GPUs on several nodes: the innermost area around all, and the cost of the pairs between nodes.
    pub(super) fn between(&self, gpus: impl Iterator<Item = (NodeId, u64)>) -> (&Area, u64) {
        let mut counts = BTreeMap::<usize, u64>::new();
        let (mut cost, mut total) = (0, 0);
        for (node, own) in gpus {
            let mut nearer = 0;
            for (number, area) in self.areas_of(node) {
                let within = counts.entry(number).or_default();
                cost += area.weight * own * (*within - nearer);
                nearer = *within;
                *within += own;
            }
            total += own;
        }
        // An area's number is higher than that of the area around it.
        let innermost = counts.iter().rfind(|&(_, &within)| within == total);
        (&self.areas[innermost.map_or(0, |(&number, _)| number)], cost)
    }

    fn add_area(
        &mut self,
        drafts: &[Draft],
        draft: usize,
        vertex: usize,
        parent: Option<usize>,
        weights: &Weights,
    ) {
        let (Draft { name, level, members }, area) = (&drafts[draft], self.areas.len());
        let (name, level, free_gpus) = (name.clone(), *level, AtomicU32::new(0));
        self.areas.push(Area { name, level, height: 0, weight: 0, vertex, parent, free_gpus });
        self.vertices[vertex].area = area as u32;
        self.add_children(drafts, members, vertex, weights);
        let spines = self.areas[area + 1..].iter().filter(|inner| inner.level == Level::Spine);
        let height = spines.map(|inner| inner.height + 1).max().unwrap_or(0);
        (self.areas[area].height, self.areas[area].weight) =
            (height, weight(level, height, weights));
    }

    fn add_children(
        &mut self,
        drafts: &[Draft],
        members: &[Member],
        parent: usize,
        weights: &Weights,
    ) {
        let bundles = members.chunks(members.len().div_ceil(MAX_CHILDREN).max(1));
        // Leaves are best in full bundles, which makes for the fewest vertices.
        let bundles = match members.len() {
            count if (MAX_CHILDREN + 1..=MAX_CHILDREN.pow(2)).contains(&count) => {
                members.chunks(MAX_CHILDREN)
            }
            _ => bundles,
        };
        let (first, area) = (self.vertices.len(), self.vertices[parent].area);
        self.vertices[parent].children = first as u32..(first + bundles.len()) as u32;
        let child = Vertex { parent: parent as u32, area, ..Vertex::default() };
        self.vertices.resize(first + bundles.len(), child);
        for (vertex, bundle) in (first..).zip(bundles) {
            match *bundle {
                [Member::Node(id)] => {
                    self.vertices[vertex].node = Some(id);
                    self.leaves.resize(self.leaves.len().max(id.0 as usize + 1), 0);
                    self.leaves[id.0 as usize] = vertex as u32;
                }
                [Member::Draft(draft)] => {
                    self.add_area(drafts, draft, vertex, Some(area as usize), weights)
                }
                _ => self.add_children(drafts, bundle, vertex, weights),
            }
        }
    }
}

/// `docs/weights.md` gives the reasons.
fn weight(level: Level, height: u8, weights: &Weights) -> u64 {
    let of = |kind| u64::from(weights.weight(kind));
    let costliest = LinkType::all().map(of).max().unwrap_or(0);
    let height = u64::from(height);
    match level {
        Level::Nvlink => LinkType::nvlink(FABRIC_NVLINKS).map_or(0, of),
        Level::Node | Level::Rack => costliest * 6 / 5,
        Level::Spine => costliest * 3 / 2 + costliest * height / (2 * height + 2),
        Level::Anywhere => costliest * 2,
    }
}

/// Each domain's position, and those of the domains directly in it.
fn inner_domains(domains: &[&Domain]) -> Vec<Vec<usize>> {
    let positions: HashMap<&str, usize> =
        domains.iter().enumerate().map(|(at, domain)| (domain.name.as_str(), at)).collect();
    let inner =
        |domain: &&Domain| domain.domains.iter().map(|name| positions[name.as_str()]).collect();
    domains.iter().map(inner).collect()
}

/// How many domains deep the deepest nesting is, counted no further than past the limit.
pub(crate) fn domain_depth(domains: &Domains) -> usize {
    let inner = inner_domains(&Vec::from_iter(domains.iter()));
    let mut layer = Vec::from_iter(0..inner.len());
    let mut depth = 0;
    while !layer.is_empty() && depth <= MAX_DOMAIN_DEPTH {
        layer = layer.iter().flat_map(|&domain| &inner[domain]).copied().collect();
        layer.sort_unstable();
        layer.dedup();
        depth += 1;
    }
    depth
}

/// Gives each node and domain one home: the tightest that lists it, then the largest, then the first.
fn drafts(inventory: &Inventory) -> Vec<Draft> {
    let domains = Vec::from_iter(inventory.domains().iter().flat_map(|domains| domains.iter()));
    let draft = |name, level| Draft { name, level, members: Vec::new() };
    let level = |domain: &Domain| match domain.level {
        topology::Level::Nvlink => Level::Nvlink,
        topology::Level::Rack => Level::Rack,
        _ => Level::Spine,
    };
    let mut drafts = vec![draft(None, Level::Anywhere)];
    drafts.extend(
        domains.iter().map(|domain| draft(Some(domain.name.as_str().into()), level(domain))),
    );

    let mut by_claim = Vec::from_iter(0..domains.len());
    by_claim.sort_by_key(|&at| {
        (domains[at].level, Reverse(domains[at].nodes.len() + domains[at].domains.len()))
    });
    let (inner, mut parents) = (inner_domains(&domains), vec![0; drafts.len()]);
    let mut homes = HashMap::<&str, usize>::new();
    for &at in by_claim.iter().rev() {
        inner[at].iter().for_each(|&domain| parents[domain + 1] = at + 1);
    }
    for &at in &by_claim {
        for node in &domains[at].nodes {
            // A rack may list the nodes of its NVLink domain instead of the domain itself.
            let mut home = *homes.entry(node).or_insert(at + 1);
            while parents[home] != 0 && drafts[parents[home]].level < drafts[at + 1].level {
                home = parents[home];
            }
            if parents[home] == 0 && drafts[home].level < drafts[at + 1].level {
                parents[home] = at + 1;
            }
        }
    }

    let mut fabrics = HashMap::new();
    for (name, &id) in inventory.by_name() {
        let mut home = homes.get(&*name.0).copied().unwrap_or(0);
        if let Some(fabric) = inventory[id].fabric().filter(|_| drafts[home].level != Level::Nvlink)
        {
            home = *fabrics.entry((home, &fabric.cluster_uuid, fabric.clique_id)).or_insert_with(
                || {
                    let name = format!("{}.{}", fabric.cluster_uuid, fabric.clique_id);
                    drafts.push(draft(Some(name.into()), Level::Nvlink));
                    parents.push(home);
                    drafts.len() - 1
                },
            );
        }
        // A domain joins its own home with its first member, so that empty ones stay out.
        let mut member = Member::Node(id);
        loop {
            drafts[home].members.push(member);
            if home == 0 || drafts[home].members.len() > 1 {
                break;
            }
            (member, home) = (Member::Draft(home), parents[home]);
        }
    }
    drafts
}
