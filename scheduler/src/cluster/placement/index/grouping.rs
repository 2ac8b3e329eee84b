//! Some nodes, in groups of those that are alike.

use smallvec::SmallVec;

use super::likeness::GroupKey;
use crate::cluster::model::{NodeId, NodeName};
use crate::cluster::placement::domain_tree::DomainId;
use crate::cluster::room_tree::RoomTree;
use crate::resources::{GpuShare, Headroom};

/// Some nodes, in groups of those that are alike.
#[derive(Debug, Clone, Default)]
pub(in crate::cluster::placement) struct Grouping {
    /// In order of key. None is empty.
    groups: Vec<Group>,
}

#[derive(Debug, Clone)]
pub(in crate::cluster::placement) struct Group {
    pub key: GroupKey,
    pub node_count: usize,
    /// In order of domain id. None is empty.
    pub cells: Vec<Cell>,
    /// The nodes with their headroom, the one with the least left of a sliced GPU first. It is empty
    /// if the nodes have no known amounts, and their parts are idle.
    pub by_headroom: RoomTree<(GpuShare, NodeId), NodeId>,
}

/// The nodes of a group that lie directly in one domain. Nothing but their names tells them apart.
#[derive(Debug, Clone)]
pub(in crate::cluster::placement) struct Cell {
    pub domain: DomainId,
    /// In order of name.
    pub nodes: SmallVec<[NodeId; 4]>,
}

/// Where a node is in a grouping.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::cluster::placement) struct Membership {
    pub key: GroupKey,
    pub domain: DomainId,
    pub headroom: Option<Headroom>,
}

impl Group {
    /// A node that stands for all of the group.
    pub fn sample(&self) -> NodeId {
        self.cells[0].nodes[0]
    }

    pub fn nodes(&self) -> impl Iterator<Item = NodeId> {
        self.cells.iter().flat_map(|cell| cell.nodes.iter().copied())
    }
}

impl Grouping {
    pub fn groups(&self) -> &[Group] {
        &self.groups
    }

    /// The groups of each shape, with the position of the first among all groups.
    pub fn by_shape(&self) -> impl Iterator<Item = (usize, &[Group])> {
        let mut next = 0;
        std::iter::from_fn(move || {
            let start = next;
            let rest = &self.groups[start..];
            let shape = rest.first()?.key.shape;
            next += rest.partition_point(|group| group.key.shape == shape);
            Some((start, &self.groups[start..next]))
        })
    }

    /// The position of the group that has a key, or else where that group would go.
    pub fn position_of(&self, key: &GroupKey) -> Result<usize, usize> {
        self.groups.binary_search_by(|group| group.key.cmp(key))
    }

    pub(super) fn insert<'a>(
        &mut self,
        id: NodeId,
        Membership { key, domain, headroom }: Membership,
        name_of: impl Fn(NodeId) -> &'a NodeName,
    ) {
        let position = self.position_of(&key).unwrap_or_else(|position| {
            self.groups.insert(
                position,
                Group { key, node_count: 0, cells: Vec::new(), by_headroom: RoomTree::default() },
            );
            position
        });
        let group = &mut self.groups[position];
        group.node_count += 1;
        if let Some(headroom) = headroom {
            group.by_headroom.insert((headroom.share, id), id, headroom);
        }

        let cells = &mut group.cells;
        let found = cells.binary_search_by_key(&domain, |cell| cell.domain);
        let position = found.unwrap_or_else(|position| {
            cells.insert(position, Cell { domain, nodes: SmallVec::new() });
            position
        });
        let nodes = &mut cells[position].nodes;
        let position = nodes.partition_point(|&other| name_of(other) < name_of(id));
        nodes.insert(position, id);
    }

    pub(super) fn remove(&mut self, id: NodeId, Membership { key, domain, headroom }: Membership) {
        const IS_MEMBER: &str = "a node is where its membership says";
        let group_position = self.position_of(&key).expect(IS_MEMBER);
        let group = &mut self.groups[group_position];
        group.node_count -= 1;
        if group.node_count == 0 {
            self.groups.remove(group_position);
            return;
        }

        if let Some(headroom) = headroom {
            group.by_headroom.remove(&(headroom.share, id));
        }
        let found = group.cells.binary_search_by_key(&domain, |cell| cell.domain);
        let cell_position = found.expect(IS_MEMBER);
        let nodes = &mut group.cells[cell_position].nodes;
        let position = nodes.iter().position(|&other| other == id).expect(IS_MEMBER);
        nodes.remove(position);
        if nodes.is_empty() {
            group.cells.remove(cell_position);
        }
    }
}
