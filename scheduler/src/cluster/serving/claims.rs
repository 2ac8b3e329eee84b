//! What is set aside for waiting allocations: the one reservation, and preemption's promises.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::Job;
use super::limits::Firsts;
use super::line::Memo;
use crate::GpuSet;
use crate::cluster::placing::{Need, NodeId};
use crate::cluster::{Cause, Cluster, State};

/// Allocations go by their sequence numbers here.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Step {
    Reserve(Option<Reservation>),
    Promise(u64, Promise, Pass),
    /// The victims have left: the promised GPUs are free again, and the allocation chooses first.
    Loosen(u64),
    Dissolve(u64),
    /// The search for victims rests.
    Rest(Pass),
    StopHoldingOut(u64),
}

#[derive(Debug, Default)]
pub(crate) struct Claims {
    pub reservation: Option<Reservation>,
    pub promises: BTreeMap<u64, Promise>,
    /// For each victim, the allocations whose promises rest on it.
    pub awaited_by: BTreeMap<u64, Vec<u64>>,
    /// Those whose notice no promise needs.
    pub needless_notices: BTreeSet<u64>,
    pub pass: Pass,
}

impl Claims {
    pub fn has_victims(&self) -> bool {
        !self.awaited_by.is_empty() || !self.needless_notices.is_empty()
    }
}

/// Nodes that are kept for the head of the line.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Reservation {
    pub sequence: u64,
    pub need: Need,
    /// The containers that each node is to hold, and when it has room for them at the latest.
    pub nodes: BTreeMap<NodeId, (usize, Option<Duration>)>,
}

/// GPUs that are being cleared for an allocation.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Promise {
    pub gpus: Vec<(NodeId, GpuSet)>,
    /// Those that have not left yet.
    pub victims: BTreeSet<u64>,
    pub memo: Memo,
}

/// How far the search for victims has come.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Pass {
    /// Whether anything has changed that it has not seen.
    pub is_needed: bool,
    pub not_before: Duration,
    /// The searches since it last rested.
    pub searches: usize,
    /// How many of the first in line it has found no victims for.
    pub failures: usize,
}

impl Cluster {
    pub(in crate::cluster) fn take_step(&mut self, step: Step) {
        match step {
            Step::Reserve(reservation) => self.reserve(reservation),
            Step::Promise(sequence, promise, pass) => {
                self.claims.pass = pass;
                self.promise(sequence, promise);
            }
            Step::Loosen(sequence) => {
                let gpus = self
                    .claims
                    .promises
                    .get_mut(&sequence)
                    .map(|promise| std::mem::take(&mut promise.gpus));
                self.take_back(gpus.unwrap_or_default());
            }
            Step::Dissolve(sequence) => self.dissolve(sequence),
            Step::Rest(pass) => self.claims.pass = pass,
            Step::StopHoldingOut(sequence) => {
                self.drop_claims_of(sequence);
                self.claims.pass.is_needed = true;
                let allocation = &self.allocations[&self.live[&sequence]];
                let job = Job::of(allocation, &self.shares);
                self.line.leave(allocation, &job);
                self.line.join(allocation, &job, false);
                self.line.firsts = Firsts::default();
                self.timers.stop(allocation);
            }
        }
    }

    fn reserve(&mut self, reservation: Option<Reservation>) {
        let old = std::mem::replace(&mut self.claims.reservation, reservation);
        for &id in old.iter().flat_map(|old| old.nodes.keys()) {
            self.inventory.change(id, |node| node.reserved = GpuSet::EMPTY);
        }
        for id in
            Vec::from_iter(self.claims.reservation.iter().flat_map(|new| new.nodes.keys().copied()))
        {
            self.refresh_reservation(id);
        }
    }

    /// A node that has room for its part keeps that much. One that has not keeps all that comes free.
    pub(in crate::cluster) fn refresh_reservation(&mut self, id: NodeId) {
        let Some(Reservation { need, nodes, .. }) = &mut self.claims.reservation else { return };
        let Some((containers, ready)) = nodes.get_mut(&id) else { return };
        self.inventory.change(id, |node| {
            let suitable = need.suitable(node).unwrap_or_default() - node.out_of_pool;
            let packing = need.pack(node, suitable - node.taken() - node.promised, *containers);
            node.reserved = packing.map_or(suitable, |packing| packing.gpus);
            *ready = need.ready_time(node, suitable, *containers);
        });
    }

    fn promise(&mut self, sequence: u64, promise: Promise) {
        self.drop_claims_of(sequence);
        for &(id, gpus) in &promise.gpus {
            self.inventory.change(id, |node| node.promised |= gpus);
            self.refresh_reservation(id);
        }
        for victim in &promise.victims {
            self.claims.awaited_by.entry(*victim).or_default().push(sequence);
            self.claims.needless_notices.remove(victim);
        }
        let allocation = &self.allocations[&self.live[&sequence]];
        self.line.stand_aside(allocation, &Job::of(allocation, &self.shares));
        self.shares.count_promised(&allocation.demand, 1);
        self.claims.promises.insert(sequence, promise);
    }

    fn take_back(&mut self, gpus: Vec<(NodeId, GpuSet)>) {
        for (id, gpus) in gpus {
            self.inventory.change(id, |node| node.promised -= gpus);
            self.refresh_reservation(id);
        }
    }

    fn dissolve(&mut self, sequence: u64) {
        let Some(promise) = self.claims.promises.remove(&sequence) else { return };
        self.take_back(promise.gpus);
        for victim in promise.victims {
            let waiting = self.claims.awaited_by.entry(victim).or_default();
            waiting.retain(|&other| other != sequence);
            if waiting.is_empty() {
                self.claims.awaited_by.remove(&victim);
                self.review_notice(victim);
            }
        }
        let allocation = &self.allocations[&self.live[&sequence]];
        self.line.compete(allocation, &Job::of(allocation, &self.shares));
        self.shares.count_promised(&allocation.demand, -1);
    }

    /// Brings the promises in line with an allocation that has changed.
    pub(in crate::cluster) fn review_notice(&mut self, sequence: u64) {
        self.claims.needless_notices.remove(&sequence);
        let awaited_by = self.claims.awaited_by.get(&sequence).cloned().unwrap_or_default();
        match self.live.get(&sequence).map(|id| &self.allocations[id]) {
            None => {
                self.claims.awaited_by.remove(&sequence);
                for waiting in awaited_by {
                    self.claims
                        .promises
                        .entry(waiting)
                        .and_modify(|promise| promise.victims.retain(|&victim| victim != sequence));
                }
            }
            Some(victim) => match &victim.notice {
                None => awaited_by.into_iter().for_each(|waiting| self.dissolve(waiting)),
                Some(notice)
                    if notice.cause != Cause::Drain
                        && victim.state == State::Granted
                        && awaited_by.is_empty() =>
                {
                    self.claims.needless_notices.insert(sequence);
                }
                Some(_) => {}
            },
        }
    }

    pub(in crate::cluster) fn drop_claims_of(&mut self, sequence: u64) {
        if self
            .claims
            .reservation
            .as_ref()
            .is_some_and(|reservation| reservation.sequence == sequence)
        {
            self.reserve(None);
        }
        self.dissolve(sequence);
    }

    /// Drops the claims that rest on a node, or with `None` all of them.
    pub(in crate::cluster) fn drop_claims_on(&mut self, node: Option<NodeId>) {
        let is_hit = |id: &NodeId| node.is_none_or(|node| node == *id);
        let reserved = self
            .claims
            .reservation
            .iter()
            .filter(|reservation| reservation.nodes.keys().any(is_hit));
        let promised =
            self.claims.promises.iter().filter(|(_, promise)| {
                node.is_none() || promise.gpus.iter().any(|(id, _)| is_hit(id))
            });
        let hit = reserved
            .map(|reservation| reservation.sequence)
            .chain(promised.map(|(&sequence, _)| sequence));
        Vec::from_iter(hit).into_iter().for_each(|sequence| self.drop_claims_of(sequence));
    }
}
