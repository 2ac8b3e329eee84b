//! The modular decomposition of a node.
//!
//! A *group* is a set of GPUs that every GPU outside sees over one kind of link. The cost between
//! a group and the rest then depends only on how many of its GPUs are taken, not on which.
//! Groups nest, and each splits into parts in one of two ways:
//!
//! - all parts are linked alike, as under a switch: stored as a chain of [`Split::Two`];
//! - they are not, as in a cube mesh: [`Split::Irregular`].

use std::hash::{BuildHasher, Hash};
use std::ops::Range;

use rustc_hash::FxBuildHasher;
use smallvec::{SmallVec, smallvec};

use super::flat_topology::{Edge, FlatTopology};
use crate::GpuSet;

/// A position in [`Tree::groups`].
pub(super) type GroupId = usize;

type Parts = SmallVec<[GpuSet; 8]>;

#[derive(Debug)]
pub(super) struct Tree {
    /// Parts come before their whole; the last group is the node.
    pub groups: Vec<Group>,
    /// The parts of all irregular groups, one group after another.
    irregular_parts: Vec<GroupId>,
}

#[derive(Debug)]
pub(super) struct Group {
    pub gpus: GpuSet,
    pub split: Split,
}

#[derive(Debug)]
pub(super) enum Split {
    /// The group is a single GPU.
    Gpu,
    Two(TwoParts),
    Irregular {
        /// For [`Tree::parts`].
        parts: Range<usize>,
        /// A hash that is equal for groups whose parts are linked in the same way and order.
        pattern: u64,
    },
}

/// One step of a chain of parts that are all linked alike.
#[derive(Debug)]
pub(super) struct TwoParts {
    /// The earlier parts of the chain.
    pub left: GroupId,
    /// The next part.
    pub right: GroupId,
    /// The link between any GPU on the left and any on the right.
    pub edge: Edge,
    pub ends_chain: bool,
}

impl Tree {
    pub fn new(node: &FlatTopology) -> Self {
        let groups = Vec::with_capacity(2 * node.gpus().len());
        let mut tree = Self { groups, irregular_parts: Vec::new() };
        tree.add(node, node.gpus());
        tree
    }

    pub fn root(&self) -> GroupId {
        self.groups.len() - 1
    }

    #[inline]
    pub fn gpus(&self, group: GroupId) -> GpuSet {
        self.groups[group].gpus
    }

    /// The parts of an irregular group.
    pub fn parts(&self, parts: &Range<usize>) -> &[GroupId] {
        &self.irregular_parts[parts.clone()]
    }

    /// Adds a group and all the groups inside it.
    fn add(&mut self, node: &FlatTopology, gpus: GpuSet) -> GroupId {
        if is_single_gpu(gpus) {
            return self.push(gpus, Split::Gpu);
        }
        match parts_linked_alike(node, gpus) {
            Some((edge, parts)) => self.add_chain(node, gpus, edge, parts),
            None => self.add_irregular(node, gpus),
        }
    }

    fn add_chain(
        &mut self,
        node: &FlatTopology,
        gpus: GpuSet,
        edge: Edge,
        mut parts: Parts,
    ) -> GroupId {
        // With NUMA neighbours side by side, their sets survive when a list of ties is shortened.
        parts.sort_by_key(|&part| node.vertex(representative(part)).numa);
        let mut left = self.add(node, parts[0]);
        for &part in &parts[1..] {
            let right = self.add(node, part);
            let joined = self.gpus(left) | part;
            let ends_chain = joined == gpus;
            left = self.push(joined, Split::Two(TwoParts { left, right, edge, ends_chain }));
        }
        left
    }

    fn add_irregular(&mut self, node: &FlatTopology, gpus: GpuSet) -> GroupId {
        let mut representatives = GpuSet::EMPTY;
        let mut part_ids = SmallVec::<[GroupId; 8]>::new();
        for part in irregular_parts(node, gpus) {
            representatives.insert(representative(part));
            part_ids.push(self.add(node, part));
        }
        let mut pattern = 0;
        for (a, b) in representatives.pairs() {
            pattern = mixed_hash((pattern, node.edge(a, b)));
        }
        let start = self.irregular_parts.len();
        self.irregular_parts.extend(part_ids);
        let parts = start..self.irregular_parts.len();
        self.push(gpus, Split::Irregular { parts, pattern })
    }

    fn push(&mut self, gpus: GpuSet, split: Split) -> GroupId {
        self.groups.push(Group { gpus, split });
        self.groups.len() - 1
    }
}

/// A hash that stays well spread when such hashes are added up. It ends with SplitMix64's mixer.
pub(super) fn mixed_hash(value: impl Hash) -> u64 {
    let hash = FxBuildHasher.hash_one(value).wrapping_add(0x9E37_79B9_7F4A_7C15);
    let hash = (hash ^ (hash >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let hash = (hash ^ (hash >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    hash ^ (hash >> 31)
}

/// One GPU of a group, to stand for all of it.
pub(super) fn representative(group: GpuSet) -> usize {
    group.lowest().expect("a group is never empty")
}

fn is_single_gpu(group: GpuSet) -> bool {
    group == GpuSet::one(representative(group))
}

/// Finds a kind of link without which `gpus` falls into several parts.
fn parts_linked_alike(node: &FlatTopology, gpus: GpuSet) -> Option<(Edge, Parts)> {
    // Such a link joins every GPU to some other, so one GPU's links are all that need trying.
    let first = representative(gpus);
    let mut tried = SmallVec::<[Edge; 8]>::new();
    for other in gpus.without(first).iter() {
        let edge = node.edge(first, other);
        if tried.contains(&edge) {
            continue;
        }
        tried.push(edge);
        let parts = components_without(node, gpus, edge);
        if parts.len() > 1 {
            return Some((edge, parts));
        }
    }
    None
}

/// The connected components of `gpus` once every link that equals `removed` is taken away.
fn components_without(node: &FlatTopology, gpus: GpuSet, removed: Edge) -> Parts {
    let mut components = Parts::new();
    let mut rest = gpus;
    while let Some(seed) = rest.pop() {
        let mut component = GpuSet::one(seed);
        let mut unexplored = component;
        while let Some(gpu) = unexplored.pop() {
            let joined = rest.filter(|other| node.edge(gpu, other) != removed);
            rest -= joined;
            component |= joined;
            unexplored |= joined;
        }
        components.push(component);
    }
    components
}

/// The largest groups inside `gpus`, by lowest index, given that they are not linked alike.
fn irregular_parts(node: &FlatTopology, gpus: GpuSet) -> Parts {
    // Set one GPU aside, and split the others until no outsider tells two members of a part apart.
    let first = representative(gpus);
    let mut settled = Parts::new();
    let mut unsettled: Parts = smallvec![gpus.without(first)];
    while let Some(part) = unsettled.pop() {
        match split_by_outsider(node, part, gpus - part) {
            Some(alike) => unsettled.extend([alike, part - alike]),
            None => settled.push(part),
        }
    }

    // That has also split the group of the GPU set aside; put that group back together.
    let mut parts = Parts::new();
    let mut group_of_first = GpuSet::one(first);
    for part in settled {
        if smallest_group(node, gpus, part.with(first)) == gpus {
            parts.push(part);
        } else {
            group_of_first |= part;
        }
    }
    parts.push(group_of_first);
    parts.sort_by_key(|&part| representative(part));
    parts
}

/// If an outsider tells members of `part` apart, those that it sees like the representative.
fn split_by_outsider(node: &FlatTopology, part: GpuSet, outsiders: GpuSet) -> Option<GpuSet> {
    if is_single_gpu(part) {
        return None;
    }
    let representative = representative(part);
    for outsider in outsiders.iter() {
        let edge = node.edge(outsider, representative);
        let alike = part.filter(|gpu| node.edge(outsider, gpu) == edge);
        if alike != part {
            return Some(alike);
        }
    }
    None
}

/// Grows `seed` by every GPU of `gpus` that tells two of its members apart.
fn smallest_group(node: &FlatTopology, gpus: GpuSet, seed: GpuSet) -> GpuSet {
    let first = representative(seed);
    let mut outside = gpus - seed;
    let mut unexplored = seed.without(first);
    while let Some(member) = unexplored.pop() {
        let joined = outside.filter(|gpu| node.edge(member, gpu) != node.edge(first, gpu));
        outside -= joined;
        unexplored |= joined;
    }
    gpus - outside
}
