//! Puts one question to each group of the index. Most groups have one answer for all their nodes.
//! In the others, the nodes with enough headroom are asked one by one.

use itertools::Either;

use super::access::Access;
use super::index::{Group, PartsState};
use super::inventory::Inventory;
use super::node_query::{NodeQuery, NodeScore, Rank, UnfitReason};
use super::survey::Scope;
use crate::GpuSet;
use crate::cluster::model::NodeId;
use crate::resources::{Amounts, Availability, Headroom};

pub(super) type Answer = Result<NodeScore, UnfitReason>;

/// What the nodes of one group answer.
pub(super) enum Reply<'a> {
    Alike { node_count: usize, answer: Answer },
    Unalike(Unalike<'a>),
}

/// A group whose nodes may answer differently.
#[derive(Clone, Copy)]
pub(super) struct Unalike<'a> {
    pub group: &'a Group,
    /// The rank of those nodes that fit.
    pub rank: Rank,
    /// A node without this headroom has no room for the slice.
    pub for_slice: Headroom,
    /// If the nodes differ only in the amounts of their headroom: what they answer with enough.
    on_gpus: Option<NodeScore>,
}

impl Unalike<'_> {
    /// The headroom that a node needs to fit.
    pub fn needs(&self, query: &NodeQuery) -> Headroom {
        Headroom { amounts: query.needs().amounts, ..self.for_slice }
    }
}

impl Inventory {
    /// Gives `visit` the position and reply of each group with at least `least_gpus` open.
    pub(super) fn ask<'a>(
        &self,
        scope: &'a Scope,
        query: &NodeQuery,
        access: Access,
        least_gpus: usize,
        mut visit: impl FnMut(usize, Reply<'a>),
    ) {
        self.trim_caches();
        self.count_steps(1);
        let Some(grouping) = scope.grouping() else {
            if let Scope::Pinned(Some(cell)) = scope {
                let node = &self[cell.nodes[0]];
                let answer = query.score(node, access.on(node));
                visit(0, Reply::Alike { node_count: 1, answer });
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
                        visit(position, alike(group, Err(reason)));
                    }
                    continue;
                }
            };
            if query.whole_gpus() == 0 {
                for (position, group) in positions.zip(groups) {
                    let availability = access.under_reservation(group.key.reserved_for);
                    visit(position, self.ask_for_slices(group, query, suitable, availability));
                }
                continue;
            }
            let mut answers = all_answers.to(query, suitable);
            for (position, group) in positions.zip(groups) {
                let availability = access.under_reservation(group.key.reserved_for);
                let ask_sample = || query.score_gpus(&self[group.sample()], suitable, availability);
                let answer = answers.of(group.key.state, availability, ask_sample);
                let answer = query.within_capacity(answer, group.key.capacity, availability);
                visit(position, within_amounts(group, query, answer));
            }
        }
    }

    /// The reply of a group to a query without whole GPUs.
    fn ask_for_slices<'a>(
        &self,
        group: &'a Group,
        query: &NodeQuery,
        suitable: GpuSet,
        availability: Availability,
    ) -> Reply<'a> {
        let sample = &self[group.sample()];
        if query.slice.is_none() || group.key.parts == PartsState::Idle {
            let on_gpus = query.score_slices(sample, suitable, availability);
            return within_amounts(group, query, on_gpus);
        }
        let unallocated = sample.gpus.unhindered(availability) & sample.gpus.usable;
        let mut for_slice = Headroom::needed_for(query.slice.as_ref(), Amounts::NONE);
        if query.takes_fractions() && unallocated.intersects(suitable) {
            for_slice = Headroom::default();
        }
        let rank = Rank::without_links(sample);
        Reply::Unalike(Unalike { group, rank, for_slice, on_gpus: None })
    }

    /// The nodes of a group that have some headroom.
    pub(super) fn nodes_with(
        &self,
        group: &Group,
        needs: Headroom,
    ) -> impl Iterator<Item = NodeId> {
        let nodes = group.by_headroom.matching(move |bounds| {
            self.count_steps(1);
            needs.is_within(&bounds.most)
        });
        // Nodes without known amounts are in no tree while their parts are idle.
        let untracked = group.by_headroom.bounds().is_none().then(|| group.nodes());
        nodes.chain(untracked.into_iter().flatten())
    }

    /// The nodes that fit in a group whose nodes answer differently, with their answers.
    pub(super) fn fitting_nodes(
        &self,
        unalike: Unalike,
        query: &NodeQuery,
        access: Access,
    ) -> impl Iterator<Item = (NodeId, NodeScore)> {
        let answers = self.answers_of(unalike, unalike.needs(query), query, access);
        answers.filter_map(|(id, answer)| Some((id, answer.ok()?)))
    }

    /// The answers of those nodes of a group that have some headroom.
    pub(super) fn answers_of(
        &self,
        Unalike { group, on_gpus, .. }: Unalike,
        needs: Headroom,
        query: &NodeQuery,
        access: Access,
    ) -> impl Iterator<Item = (NodeId, Answer)> {
        let Some(score) = on_gpus else {
            let ask = move |id| (id, query.score(&self[id], access.on(&self[id])));
            return Either::Left(self.nodes_with(group, needs).map(ask));
        };
        let nodes = group.by_headroom.matching_entries(move |bounds| {
            self.count_steps(1);
            needs.is_within(&bounds.most)
        });
        Either::Right(nodes.map(move |(id, room)| (id, query.within_amounts(score, room.amounts))))
    }
}

fn alike(group: &Group, answer: Answer) -> Reply<'static> {
    Reply::Alike { node_count: group.node_count, answer }
}

/// The reply of a group whose nodes would all give one answer if they had any amounts.
fn within_amounts<'a>(group: &'a Group, query: &NodeQuery, on_gpus: Answer) -> Reply<'a> {
    let score = match on_gpus {
        Ok(score) if !query.amounts.is_none() => score,
        _ => return alike(group, on_gpus),
    };
    let mut unalike =
        Unalike { group, rank: score.rank, for_slice: Headroom::default(), on_gpus: None };
    if let Some(bounds) = group.by_headroom.bounds()
        && group.key.parts != PartsState::Claimed
    {
        let worst = query.within_amounts(score, bounds.least.amounts);
        let best = query.within_amounts(score, bounds.most.amounts);
        if worst.map(|score| score.containers) == best.map(|score| score.containers) {
            return alike(group, best);
        }
        unalike.on_gpus = Some(score);
    }
    Reply::Unalike(unalike)
}
