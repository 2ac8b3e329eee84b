//! Puts one question to all the nodes that a query may use, by asking one node of each group.

use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::smallvec;

use super::access::Access;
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
}

/// The nodes that a query may use.
pub(super) enum Scope<'a> {
    All(&'a Layer),
    Selected(Arc<Selection>),
    /// The one node that the query names, if it is registered.
    Pinned(Option<Cell>),
}

/// A group whose nodes fit.
#[derive(Debug, Clone, Copy)]
pub(super) struct Fit {
    /// The group's position in its grouping.
    group: usize,
    pub node_count: usize,
    pub score: NodeScore,
}

impl Scope<'_> {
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
        let least_gpus = node_query.gpus * node_query.least_containers();
        let mut fits = Vec::with_capacity(scope.grouping().map_or(1, |all| all.groups().len()));
        self.ask(&scope, node_query, access, least_gpus, |group, node_count, answer| {
            if let Ok(score) = answer {
                fits.push(Fit { group, node_count, score });
            }
        });
        Survey { inventory: self, scope, fits }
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
        self.ask(&scope, node_query, access, 0, |_, node_count, answer| {
            if let Err(reason) = answer {
                *counts.entry(reason).or_default() += node_count;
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

    /// Gives `visit` the position, size and answer of each group with at least `least_gpus` open.
    fn ask(
        &self,
        scope: &Scope,
        query: &NodeQuery,
        access: Access,
        least_gpus: usize,
        mut visit: impl FnMut(usize, usize, Result<NodeScore, UnfitReason>),
    ) {
        self.trim_caches();
        self.count_steps(1);
        let Some(grouping) = scope.grouping() else {
            if let Scope::Pinned(Some(cell)) = scope {
                let node = &self[cell.nodes[0]];
                visit(0, 1, query.score(node, access.on(node)));
            }
            return;
        };

        let mut all_answers = self.caches.answers.borrow_mut();
        for (start, of_shape) in grouping.by_shape() {
            let too_full = |group: &Group| usize::from(group.key.open_gpus) < least_gpus;
            let skipped = of_shape.partition_point(too_full);
            let groups = &of_shape[skipped..];
            let Some(first) = groups.first() else { continue };
            self.count_steps(groups.len());
            let positions = start + skipped..;

            let suitable = match query.filter_shape(&self[first.sample()], access) {
                Ok(suitable) => suitable,
                Err(reason) => {
                    for (position, group) in positions.zip(groups) {
                        visit(position, group.node_count, Err(reason));
                    }
                    continue;
                }
            };
            let mut answers = all_answers.to(query, suitable);
            for (position, group) in positions.zip(groups) {
                let availability = access.under_reservation(group.key.reserved_for);
                let ask_sample = || query.score_gpus(&self[group.sample()], suitable, availability);
                let answer = answers.of(group.key.state, availability, ask_sample);
                let answer = query.within_capacity(answer, group.key.capacity, availability);
                visit(position, group.node_count, answer);
            }
        }
    }
}

fn node_count(groups: &[Group]) -> usize {
    groups.iter().map(|group| group.node_count).sum()
}

impl Survey<'_> {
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
        let groups = self.scope.grouping().map_or(&[][..], Grouping::groups);
        self.fits.iter().filter_map(|fit| groups.get(fit.group)?.key.reserved_for)
    }

    /// How many containers a node holds.
    pub fn room_on(&self, id: NodeId) -> usize {
        self.fit_of(id).map_or(0, |fit| fit.score.containers)
    }

    fn fit_of(&self, id: NodeId) -> Option<&Fit> {
        let membership = match &self.scope {
            Scope::All(layer) => layer.membership(id)?,
            Scope::Selected(selection) => selection.membership(id)?,
            Scope::Pinned(cell) => {
                return self.fits.first().filter(|_| cell.iter().any(|cell| cell.nodes[0] == id));
            }
        };
        let group = self.scope.grouping()?.position_of(&membership.key).ok()?;
        let position = self.fits.binary_search_by_key(&group, |fit| fit.group).ok()?;
        Some(&self.fits[position])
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
        match &self.scope {
            Scope::All(layer) => &layer.grouping.groups()[fit.group].cells,
            Scope::Selected(selection) => &selection.grouping.groups()[fit.group].cells,
            Scope::Pinned(cell) => cell.as_slice(),
        }
    }
}
