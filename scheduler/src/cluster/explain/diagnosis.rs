//! Why a query does not fit, with the nodes counted by reason.

use std::sync::Arc;

use crate::cluster::model::{Level, NodeName};
use crate::cluster::placement::{
    Access, DomainId, Ideal, Inventory, PlacementQuery, Rooms, Survey, UnfitReason,
};

/// Why a query does not fit.
pub(crate) struct Diagnosis {
    pub(super) query: PlacementQuery,
    pub(super) shortage: Shortage,
}

/// What the cluster lacks for a query. The first of these that holds is given.
#[derive(PartialEq, Eq)]
pub(super) enum Shortage {
    NoNodes,
    /// The one node that the query names is gone.
    NodeRemoved(NodeName),
    /// No node fits the query's one container.
    NoNodeFits(NodeTally),
    /// All nodes together have `room` for too few of a gang's containers.
    TooLittleRoom {
        room: usize,
        nodes: NodeTally,
    },
    /// No one model has room for the gang. The best has room for `most` containers.
    NoSingleModel {
        most: usize,
        mixing_would_help: bool,
    },
    /// The gang fits, but holds out for a better placement.
    NotIdeal(Ideal),
    /// The cluster has room for the gang, but not within its level. At least one part is set.
    NotWithinLevel {
        nodes: Option<NodeShortage>,
        domains: Option<DomainShortage>,
    },
}

/// How the nodes answer the question whether they hold one container.
#[derive(PartialEq, Eq)]
pub(super) struct NodeTally {
    pub total: usize,
    /// How many nodes do not fit for each reason.
    pub unfit: Vec<(UnfitReason, usize)>,
}

/// Why no one node holds a whole gang.
#[derive(PartialEq, Eq)]
pub(super) enum NodeShortage {
    /// None of the `total` nodes has room for more than `most` containers.
    TooSmall { total: usize, most: usize },
    /// Some of the `total` nodes have the room, but not over NVLink.
    NotLinked { total: usize },
}

/// Why no one domain of a level holds a whole gang.
#[derive(PartialEq, Eq)]
pub(super) enum DomainShortage {
    NoDomains(Level),
    /// Of the `total` domains, the `roomiest` has `room` for too few containers.
    TooSmall {
        level: Level,
        total: usize,
        roomiest: Option<Arc<str>>,
        room: usize,
    },
}

impl Diagnosis {
    /// Diagnoses a query that does not fit.
    pub fn new(inventory: &Inventory, query: PlacementQuery, access: Access) -> Self {
        let shortage = find_shortage(inventory, &query, access);
        Self { query, shortage }
    }

    /// Diagnoses a query; `None` if it fits.
    pub fn unless_fits(
        inventory: &Inventory,
        query: PlacementQuery,
        access: Access,
    ) -> Option<Self> {
        if inventory.fits(&query, access) {
            return None;
        }
        Some(Self::new(inventory, query, access))
    }
}

fn find_shortage(inventory: &Inventory, query: &PlacementQuery, access: Access) -> Shortage {
    if inventory.node_count() == 0 {
        return Shortage::NoNodes;
    }
    if let Some(name) = &query.node
        && inventory.id(name).is_none()
    {
        return Shortage::NodeRemoved(name.clone());
    }

    let least = query.least_on_one_node();
    let total = if query.node.is_some() { 1 } else { inventory.node_count() };
    let tally = || NodeTally { total, unfit: inventory.unfit_counts(query, &least, access) };
    if query.containers == 1 {
        return Shortage::NoNodeFits(tally());
    }
    let room = inventory.survey(query, &least, access).room();
    if room < query.containers {
        return Shortage::TooLittleRoom { room, nodes: tally() };
    }

    let mut by_family = Vec::new();
    for family in inventory.families_for(query) {
        by_family.push(inventory.survey(query, &query.count_on_one_node(Some(family)), access));
    }
    let most = by_family.iter().map(Survey::room).max().unwrap_or(0);
    if most < query.containers {
        let mixed = PlacementQuery { mix_models: true, ..query.clone() };
        let mixing_would_help = inventory.fits(&mixed, access);
        return Shortage::NoSingleModel { most, mixing_would_help };
    }

    if let Some(ideal) = query.insists_on
        && inventory.fits(&query.without_hold_out(), access)
    {
        return Shortage::NotIdeal(ideal);
    }

    let level = query.widest_level();
    let one_node_would_do = level <= Level::Node || query.node.is_some();
    let one_domain_would_do = level != Level::Node && query.node.is_none();
    Shortage::NotWithinLevel {
        nodes: one_node_would_do.then(|| node_shortage(&by_family, total, query.containers)),
        domains: one_domain_would_do
            .then(|| domain_shortage(inventory, &by_family, level, query.containers)),
    }
}

fn node_shortage(by_family: &[Survey], total: usize, containers: usize) -> NodeShortage {
    let most = by_family.iter().map(Survey::most_on_one_node).max().unwrap_or(0);
    if most < containers {
        NodeShortage::TooSmall { total, most }
    } else {
        NodeShortage::NotLinked { total }
    }
}

fn domain_shortage(
    inventory: &Inventory,
    by_family: &[Survey],
    level: Level,
    containers: usize,
) -> DomainShortage {
    let tree = inventory.domain_tree();
    let rooms: Vec<Rooms> = by_family.iter().map(|survey| Rooms::new(survey, containers)).collect();
    let room_in = |domain: DomainId| rooms.iter().map(|rooms| rooms.in_domain(domain)).max();
    // The first in order is the whole cluster.
    let domains =
        tree.in_order()[1..].iter().copied().filter(|&domain| tree[domain].level == level);
    let total = domains.clone().count();
    // In reverse, so that the first of several equals is named.
    let roomiest = domains.rev().max_by_key(|&domain| room_in(domain));
    let Some(roomiest) = roomiest else { return DomainShortage::NoDomains(level) };
    let room = room_in(roomiest).unwrap_or(0);
    DomainShortage::TooSmall { level, total, roomiest: tree[roomiest].name.clone(), room }
}
