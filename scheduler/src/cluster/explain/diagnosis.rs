//! Why a query does not fit, with the nodes counted by reason.

use std::sync::Arc;

use crate::cluster::model::{Level, NodeName};
use crate::cluster::placement::{Ideal, Inventory, PlacementQuery, ROOT, ScoreTree, UnfitReason};
use crate::resources::Availability;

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
    pub fn new(inventory: &Inventory, query: PlacementQuery, availability: Availability) -> Self {
        let shortage = find_shortage(inventory, &query, availability);
        Self { query, shortage }
    }

    /// Diagnoses a query; `None` if it fits.
    pub fn unless_fits(
        inventory: &Inventory,
        query: PlacementQuery,
        availability: Availability,
    ) -> Option<Self> {
        if inventory.fits(&query, availability) {
            return None;
        }
        Some(Self::new(inventory, query, availability))
    }
}

fn find_shortage(
    inventory: &Inventory,
    query: &PlacementQuery,
    availability: Availability,
) -> Shortage {
    if inventory.node_count() == 0 {
        return Shortage::NoNodes;
    }
    if let Some(name) = &query.node
        && inventory.id(name).is_none()
    {
        return Shortage::NodeRemoved(name.clone());
    }

    let scores = inventory.score_tree(query, &query.least_on_one_node(), availability);
    let total = if query.node.is_some() { 1 } else { inventory.node_count() };
    let nodes = NodeTally { total, unfit: scores.unfit_counts().collect() };
    if query.containers == 1 {
        return Shortage::NoNodeFits(nodes);
    }
    if scores.room() < query.containers {
        return Shortage::TooLittleRoom { room: scores.room(), nodes };
    }

    let mut by_family = Vec::new();
    for family in inventory.families_for(query) {
        let node_query = query.count_on_one_node(Some(family));
        by_family.push(inventory.score_tree(query, &node_query, availability));
    }
    let most = most_room_below(&by_family, ROOT);
    if most < query.containers {
        let mixed = PlacementQuery { mix_models: true, ..query.clone() };
        let mixing_would_help = inventory.fits(&mixed, availability);
        return Shortage::NoSingleModel { most, mixing_would_help };
    }

    if let Some(ideal) = query.insists_on
        && inventory.fits(&query.without_hold_out(), availability)
    {
        return Shortage::NotIdeal(ideal);
    }

    let level = query.widest_level();
    let one_node_would_do = level <= Level::Node || query.node.is_some();
    let one_domain_would_do = level != Level::Node && query.node.is_none();
    Shortage::NotWithinLevel {
        nodes: one_node_would_do.then(|| node_shortage(&by_family, total, query.containers)),
        domains: one_domain_would_do.then(|| domain_shortage(inventory, &by_family, level)),
    }
}

/// The most containers that any one family of GPUs holds below a vertex.
fn most_room_below(by_family: &[Arc<ScoreTree>], vertex: usize) -> usize {
    by_family.iter().map(|scores| scores.room_below(vertex)).max().unwrap_or(0)
}

fn node_shortage(by_family: &[Arc<ScoreTree>], total: usize, containers: usize) -> NodeShortage {
    let nodes = by_family.iter().flat_map(|scores| scores.sorted_below(ROOT));
    let most = nodes.map(|node| node.room).max().unwrap_or(0);
    if most < containers {
        NodeShortage::TooSmall { total, most }
    } else {
        NodeShortage::NotLinked { total }
    }
}

fn domain_shortage(
    inventory: &Inventory,
    by_family: &[Arc<ScoreTree>],
    level: Level,
) -> DomainShortage {
    let domains = inventory.domain_tree().domains().iter().filter(|domain| domain.level == level);
    let total = domains.clone().count();
    // In reverse, so that the first of several equals is named.
    let roomiest = domains.rev().max_by_key(|domain| most_room_below(by_family, domain.vertex));
    let Some(roomiest) = roomiest else { return DomainShortage::NoDomains(level) };
    let room = most_room_below(by_family, roomiest.vertex);
    DomainShortage::TooSmall { level, total, roomiest: roomiest.name.clone(), room }
}
