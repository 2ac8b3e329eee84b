//! Puts one question to all the nodes that a query may use, by asking one node of each group.

use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::{SmallVec, smallvec};

use super::access::Access;
use super::asking::{Reply, Unalike};
use super::domain_tree::DomainId;
use super::index::{Cell, Group, Grouping, Horizon, Layer, Selection, Shape};
use super::inventory::Inventory;
use super::node_query::{NodeQuery, NodeScore, UnfitReason};
use super::query::PlacementQuery;
use crate::cluster::model::NodeId;

/// The nodes that fit one question.
pub(crate) struct Survey<'a> {
    pub(super) inventory: &'a Inventory,
    scope: Scope<'a>,
    /// In order of group.
    pub(super) fits: Vec<Fit>,
    /// The cells of those fits that are only a part of their group.
    partial_cells: Vec<Vec<Cell>>,
    /// The position among `fits` of each node in those cells.
    partial_fits: FxHashMap<NodeId, usize>,
}

/// The nodes that a query may use.
pub(super) enum Scope<'a> {
    All(&'a Layer),
    Selected(Arc<Selection>),
    /// The one node that the query names, if it is registered.
    Pinned(Option<Cell>),
}

/// A group whose nodes fit, or those of its nodes that hold the same number of containers.
#[derive(Debug, Clone, Copy)]
pub(super) struct Fit {
    /// The group's position in its grouping.
    group: usize,
    pub node_count: usize,
    pub score: NodeScore,
    /// For a part of a group: the position of its cells in [`Survey::partial_cells`].
    partial: Option<u32>,
}

impl Fit {
    pub fn of_group(group: usize, node_count: usize, score: NodeScore) -> Self {
        Self { group, node_count, score, partial: None }
    }
}

impl Scope<'_> {
    /// A pinned scope has none.
    pub fn groups(&self) -> &[Group] {
        self.grouping().map_or(&[], Grouping::groups)
    }
    pub fn grouping(&self) -> Option<&Grouping> {
        match self {
            Self::All(layer) => Some(&layer.grouping),
            Self::Selected(selection) => Some(&selection.grouping),
            Self::Pinned(_) => None,
        }
    }
}

impl Inventory {
    pub(super) fn scope(
        &self,
        query: &PlacementQuery,
        node_query: &NodeQuery,
        horizon: Horizon,
    ) -> Scope<'_> {
        if let Some(name) = &query.node {
            let cell = |id| Cell { domain: self.domain_tree().of_node(id), nodes: smallvec![id] };
            return Scope::Pinned(self.id(name).map(cell));
        }
        match self.caches.selections.borrow_mut().get(self, node_query, horizon) {
            Some(selection) => Scope::Selected(selection),
            None => Scope::All(self.index.layer(horizon)),
        }
    }

    /// The nodes that `query` may use and that fit `node_query`.
    pub fn survey(
        &self,
        query: &PlacementQuery,
        node_query: &NodeQuery,
        access: Access,
    ) -> Survey<'_> {
        let scope = self.scope(query, node_query, Horizon::of(access));
        let least_gpus = node_query.whole_gpus() * node_query.least_containers();
        let mut fits = Vec::with_capacity(scope.grouping().map_or(1, |all| all.groups().len()));
        let mut partial_cells = Vec::new();
        let mut partial_fits = FxHashMap::default();
        self.ask(&scope, node_query, access, least_gpus, |group, reply| match reply {
            Reply::Alike { node_count, answer } => {
                fits.extend(answer.map(|score| Fit::of_group(group, node_count, score)));
            }
            Reply::Unalike(unalike) => {
                for (score, nodes) in self.split_by_room(unalike, node_query, access) {
                    partial_fits.extend(nodes.iter().map(|&id| (id, fits.len())));
                    let partial = Some(partial_cells.len() as u32);
                    fits.push(Fit { group, node_count: nodes.len(), score, partial });
                    partial_cells.push(self.cells_of(nodes));
                }
            }
        });
        Survey { inventory: self, scope, fits, partial_cells, partial_fits }
    }

    /// The nodes of a group that fit, in lists of those that hold the same number of containers.
    fn split_by_room(
        &self,
        unalike: Unalike,
        query: &NodeQuery,
        access: Access,
    ) -> impl Iterator<Item = (NodeScore, Vec<NodeId>)> {
        let mut by_room = BTreeMap::<usize, (NodeScore, Vec<NodeId>)>::new();
        for (id, score) in self.fitting_nodes(unalike, query, access) {
            by_room.entry(score.containers).or_insert((score, Vec::new())).1.push(id);
        }
        by_room.into_values()
    }

    fn cells_of(&self, mut nodes: Vec<NodeId>) -> Vec<Cell> {
        let domain_of = |id| self.domain_tree().of_node(id);
        nodes.sort_unstable_by_key(|&id| domain_of(id));
        let by_domain = nodes.chunk_by_mut(|&a, &b| domain_of(a) == domain_of(b));
        let cell_of = |nodes: &mut [NodeId]| {
            nodes.sort_unstable_by_key(|&id| self.index.name(id));
            Cell { domain: domain_of(nodes[0]), nodes: SmallVec::from_slice(nodes) }
        };
        by_domain.map(cell_of).collect()
    }

    /// Whether any node that `query` may use fits `node_query`.
    pub(super) fn has_fitting_node(
        &self,
        query: &PlacementQuery,
        node_query: &NodeQuery,
        access: Access,
    ) -> bool {
        let scope = self.scope(query, node_query, Horizon::of(access));
        let least_gpus = node_query.whole_gpus() * node_query.least_containers();
        let mut is_found = false;
        self.ask(&scope, node_query, access, least_gpus, |_, reply| {
            is_found = is_found
                || match reply {
                    Reply::Alike { answer, .. } => answer.is_ok(),
                    Reply::Unalike(unalike) => {
                        self.fitting_nodes(unalike, node_query, access).next().is_some()
                    }
                };
        });
        is_found
    }

    /// How many containers of some `gpus` all nodes hold at most, whatever else is asked of them.
    pub(super) fn most_containers(&self, gpus: usize, access: Access) -> usize {
        let groups = self.index.layer(Horizon::of(access)).grouping.groups();
        let room_of = |group: &Group| {
            let node = &self[group.sample()];
            group.node_count * (node.gpus.available(access.on(node)).len() / gpus)
        };
        groups.iter().filter(|group| usize::from(group.key.open_gpus) >= gpus).map(room_of).sum()
    }

    /// How many of the nodes do not fit for each reason, in the order of the reasons. A query that
    /// names a node counts only that one.
    pub fn unfit_counts(
        &self,
        query: &PlacementQuery,
        node_query: &NodeQuery,
        access: Access,
    ) -> Vec<(UnfitReason, usize)> {
        let horizon = Horizon::of(access);
        let scope = self.scope(query, node_query, horizon);
        let mut counts = BTreeMap::<UnfitReason, usize>::new();
        let mut count = |reason: Option<UnfitReason>, nodes: usize| {
            if let Some(reason) = reason.filter(|_| nodes > 0) {
                *counts.entry(reason).or_default() += nodes;
            }
        };
        self.ask(&scope, node_query, access, 0, |_, reply| match reply {
            Reply::Alike { node_count, answer } => count(answer.err(), node_count),
            Reply::Unalike(unalike) => {
                let mut others = unalike.group.node_count;
                for (_, answer) in self.answers_of(unalike, unalike.for_slice, node_query, access) {
                    count(answer.err(), 1);
                    others -= 1;
                }
                count(Some(UnfitReason::NoRoomForSlice), others);
            }
        });

        if let Scope::Selected(selection) = &scope {
            let mut selected = FxHashMap::<Shape, usize>::default();
            for (_, groups) in selection.grouping.by_shape() {
                selected.insert(groups[0].key.shape, node_count(groups));
            }
            for (_, groups) in self.index.layer(horizon).grouping.by_shape() {
                let others = node_count(groups) - selected.get(&groups[0].key.shape).unwrap_or(&0);
                if others > 0 {
                    let reason = node_query.why_unselected(&self[groups[0].sample()], access);
                    *counts.entry(reason).or_default() += others;
                }
            }
        }
        counts.into_iter().collect()
    }
}

fn node_count(groups: &[Group]) -> usize {
    groups.iter().map(|group| group.node_count).sum()
}

impl<'a> Survey<'a> {
    /// The survey in which only some whole groups fit.
    pub(super) fn of_groups(inventory: &'a Inventory, scope: Scope<'a>, fits: Vec<Fit>) -> Self {
        Self {
            inventory,
            scope,
            fits,
            partial_cells: Vec::new(),
            partial_fits: FxHashMap::default(),
        }
    }

    /// The nodes that fit, though others of their group may not.
    pub(super) fn nodes_of_partial_fits(&self) -> impl Iterator<Item = NodeId> {
        self.partial_cells.iter().flatten().flat_map(|cell| cell.nodes.iter().copied())
    }
    /// How many containers the nodes hold together.
    pub fn room(&self) -> usize {
        self.fits.iter().map(|fit| fit.node_count * fit.score.containers).sum()
    }

    /// The most containers that one node holds.
    pub fn most_on_one_node(&self) -> usize {
        self.fits.iter().map(|fit| fit.score.containers).max().unwrap_or(0)
    }

    /// The allocations that free GPUs on the fitting nodes are reserved for.
    pub fn reservation_holders(&self) -> impl Iterator<Item = u64> {
        let groups = self.scope.groups();
        self.fits.iter().filter_map(|fit| groups.get(fit.group)?.key.reserved_for)
    }

    /// How many containers a node holds.
    pub fn room_on(&self, id: NodeId) -> usize {
        self.fit_of(id).map_or(0, |fit| fit.score.containers)
    }

    fn fit_of(&self, id: NodeId) -> Option<&Fit> {
        if let Some(&position) = self.partial_fits.get(&id) {
            return Some(&self.fits[position]);
        }
        let membership = match &self.scope {
            Scope::All(layer) => layer.membership(id)?,
            Scope::Selected(selection) => selection.membership(id)?,
            Scope::Pinned(cell) => {
                return self.fits.first().filter(|_| cell.iter().any(|cell| cell.nodes[0] == id));
            }
        };
        let group = self.scope.grouping()?.position_of(&membership.key).ok()?;
        let position = self.fits.binary_search_by_key(&group, |fit| fit.group).ok()?;
        Some(&self.fits[position]).filter(|fit| fit.partial.is_none())
    }

    /// The nodes that fit and lie in a domain, or in a domain in it.
    pub fn nodes_in(&self, domain: DomainId) -> impl Iterator<Item = NodeId> {
        let tree = self.inventory.domain_tree();
        let mut unvisited = vec![domain];
        let domains = std::iter::from_fn(move || {
            let domain = unvisited.pop()?;
            unvisited.extend(tree.inner(domain).iter().rev());
            Some(domain)
        });
        let cells = domains.flat_map(move |domain| {
            self.fits.iter().filter_map(move |fit| self.cell_in(fit, domain))
        });
        cells.flat_map(|cell| cell.nodes.iter().copied())
    }

    /// The nodes of a group that fits which lie directly in a domain.
    pub(super) fn cell_in(&self, fit: &Fit, domain: DomainId) -> Option<&Cell> {
        let cells = self.cells(fit);
        Some(&cells[cells.binary_search_by_key(&domain, |cell| cell.domain).ok()?])
    }

    /// The nodes of a group that fits, by domain.
    pub(super) fn cells(&self, fit: &Fit) -> &[Cell] {
        if let Some(position) = fit.partial {
            return &self.partial_cells[position as usize];
        }
        match &self.scope {
            Scope::All(layer) => &layer.grouping.groups()[fit.group].cells,
            Scope::Selected(selection) => &selection.grouping.groups()[fit.group].cells,
            Scope::Pinned(cell) => cell.as_slice(),
        }
    }
}
