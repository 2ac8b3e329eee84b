//! The least harmful victims whose leaving frees a good set for one job, and room under its limits.
//!
//! A good set on a node is the cheapest that preemption could free there. Nodes where that is as
//! cheap as on the empty node go first, and among those the one with the least harm.

use std::collections::BTreeSet;
use std::time::Duration;

use super::{Job, Limits};
use crate::GpuSet;
use crate::cluster::allocation::millis;
use crate::cluster::node::Node;
use crate::cluster::placing::{Ask, Basis, Lack, Need, NodeId, Offer, Route, SIMULATED, View};
use crate::cluster::queues::QueueId;
use crate::cluster::{Allocation, Cause, Cluster, State};

/// Enough to try every choice among eight allocations of one node.
const MAX_STEPS_PER_NODE: usize = 512;

/// Compares by its fields, in order. One that is leaving anyway adds nothing.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Harm {
    /// The worst of the victims: borrowers before the job's own queue, then by priority.
    worst: u64,
    gpus: usize,
    /// The GPU-seconds that they have run.
    lost_work: u64,
}

impl Harm {
    fn and(self, other: Self) -> Self {
        let lost_work = self.lost_work.saturating_add(other.lost_work);
        Self { worst: self.worst.max(other.worst), gpus: self.gpus + other.gpus, lost_work }
    }
}

#[derive(Clone, Copy)]
struct Victim<'a> {
    allocation: &'a Allocation,
    queue: QueueId,
    harm: Harm,
    /// Its GPUs on the node in question.
    gpus: GpuSet,
}

/// Victims, and the GPUs that their leaving frees for the job.
#[derive(Clone, Default)]
struct Choice<'a> {
    victims: Vec<Victim<'a>>,
    gpus: Vec<(NodeId, GpuSet)>,
    harm: Harm,
    /// Whether some node's set costs more than on the empty node.
    is_flawed: bool,
}

impl<'a> Choice<'a> {
    fn has(&self, allocation: &Allocation) -> bool {
        self.victims.iter().any(|victim| victim.allocation.sequence == allocation.sequence)
    }

    fn add(&mut self, victim: Victim<'a>) {
        if !self.has(victim.allocation) {
            self.harm = self.harm.and(victim.harm);
            self.victims.push(victim);
        }
    }
}

pub(super) struct Hunt<'a> {
    cluster: &'a Cluster,
    limits: &'a Limits<'a>,
    job: &'a Job<'a>,
    ask: Ask,
    basis: Basis,
    now: Duration,
}

impl<'a> Hunt<'a> {
    pub fn new(
        cluster: &'a Cluster,
        limits: &'a Limits<'a>,
        job: &'a Job<'a>,
        now: Duration,
    ) -> Self {
        let basis = cluster.basis_for(job, cluster.holder().as_ref(), false);
        Self { cluster, limits, job, ask: Ask::of(&cluster.in_line(job).demand), basis, now }
    }

    /// The GPUs that the job would get, and the sequence numbers of the victims.
    #[allow(clippy::type_complexity)]
    pub fn run(&self) -> Option<(Vec<(NodeId, GpuSet)>, BTreeSet<u64>)> {
        let choice = self.cluster.inventory.routes(&self.ask).iter().find_map(|routes| {
            routes
                .iter()
                .filter_map(|route| self.along(route))
                .min_by_key(|choice| (choice.is_flawed, choice.harm))
        })?;
        let victims =
            BTreeSet::from_iter(choice.victims.iter().map(|victim| victim.allocation.sequence));
        (!victims.is_empty()).then_some((choice.gpus, victims))
    }

    fn along(&self, route: &Route) -> Option<Choice<'a>> {
        let (inventory, need) = (&self.cluster.inventory, &route.need);
        let view = View::new(inventory.layout_for(&self.ask), true, |id| {
            let mut choice = Choice::default();
            let containers = self.clear(id, need, usize::MAX, &mut choice).ok_or(Lack::FreeGpus)?;
            let Harm { worst, gpus, lost_work } = choice.harm;
            let simulated = if inventory[id].simulated { SIMULATED } else { 0 };
            let gpus_each = (16 * gpus / containers).min((1 << 28) - 1) as u64;
            let first = simulated | u64::from(choice.is_flawed) << 62 | worst << 28 | gpus_each;
            Ok(Offer { containers, rank: (first, lost_work.try_into().unwrap_or(u32::MAX - 1)) })
        });
        let fill = |vertex| {
            let (mut choice, mut wanted) = (Choice::default(), self.ask.containers);
            view.ranked_below(vertex).find(|&(node, ..)| {
                wanted -= self.clear(node, need, wanted, &mut choice).unwrap_or(0);
                wanted == 0
            })?;
            self.make_room_under_limits(choice)
        };
        let vertices = self.cluster.promising_vertices(&self.ask, route, &view);
        vertices.into_iter().filter_map(fill).min_by_key(|choice| (choice.is_flawed, choice.harm))
    }

    /// Adds to a choice what frees up to `wanted` containers on a node, and says how many.
    fn clear(
        &self,
        id: NodeId,
        need: &Need,
        wanted: usize,
        choice: &mut Choice<'a>,
    ) -> Option<usize> {
        let node = &self.cluster.inventory[id];
        let suitable = need.suitable(node).ok().filter(|_| node.admits().is_ok())?;
        let pool = suitable
            - node.out_of_pool
            - (node.occupied - node.held)
            - node.promised
            - if self.basis == Basis::Open { node.reserved } else { GpuSet::EMPTY };
        let (mut free, mut candidates) = (pool - node.held, Vec::new());
        for holder in node.holders.iter().filter(|holder| holder.gpus.intersects(pool)) {
            let allocation = &*self.cluster.allocations[&holder.id];
            match choice.has(allocation) {
                true => free |= holder.gpus & pool,
                false => candidates.extend(self.victim(allocation, holder.gpus & pool)),
            }
        }
        candidates.sort_by_key(|victim| (victim.harm, victim.allocation.sequence));
        // Taking the least harmful first tells how much could be freed at most.
        let mut most = choice.victims.clone();
        for &victim in &candidates {
            most.extend(self.may_take(&victim, &most).then_some(victim));
        }
        let reach =
            most[choice.victims.len()..].iter().fold(free, |reach, victim| reach | victim.gpus);
        let containers = need.room(node, reach).ok()?.min(wanted);
        let cost = need.pack(node, reach, containers).ok()?.cost;
        let taken = std::mem::take(&mut choice.victims);
        let mut search = NodeSearch {
            hunt: self,
            node,
            need,
            containers,
            cost,
            taken,
            best: None,
            steps_left: MAX_STEPS_PER_NODE,
        };
        search.extend(&candidates, free, Harm::default());
        choice.victims = search.taken;
        let gpus =
            search.best.map_or(need.pack(node, reach, containers).ok()?.gpus, |(_, gpus)| gpus);
        candidates
            .into_iter()
            .filter(|victim| victim.gpus.intersects(gpus))
            .for_each(|victim| choice.add(victim));
        choice.gpus.push((id, gpus));
        choice.is_flawed |=
            need.pack(node, suitable, containers).is_ok_and(|ideal| ideal.cost != cost);
        Some(containers)
    }

    fn make_room_under_limits(&self, mut choice: Choice<'a>) -> Option<Choice<'a>> {
        for scope in self.limits.scopes(self.job) {
            let is_inside = |victim: &Victim| {
                self.limits.covers(&scope, &Job::of(victim.allocation, &self.cluster.shares))
            };
            let gpus = |victim: &Victim| victim.allocation.demand.total_gpus();
            let freed: usize =
                choice.victims.iter().filter(|victim| is_inside(victim)).map(gpus).sum();
            let mut excess = (scope.used + self.job.gpus).saturating_sub(scope.limit + freed);
            if excess == 0 {
                continue;
            }
            let others = self
                .cluster
                .live_from(0)
                .filter_map(|allocation| self.victim(allocation, GpuSet::EMPTY));
            let mut others = Vec::from_iter(
                others.filter(|victim| is_inside(victim) && !choice.has(victim.allocation)),
            );
            others.sort_by_key(|victim| victim.harm);
            let mut taken = choice.victims.clone();
            let mut needed = Vec::new();
            for victim in others {
                if needed.iter().map(gpus).sum::<usize>() < excess && self.may_take(&victim, &taken)
                {
                    taken.push(victim);
                    needed.push(victim);
                }
            }
            // A large last victim can make earlier ones needless.
            for victim in needed.into_iter().rev() {
                if excess > 0 {
                    excess = excess.saturating_sub(gpus(&victim));
                    choice.add(victim);
                }
            }
            if excess > 0 {
                return None;
            }
        }
        Some(choice)
    }

    /// The allocation as a victim, if the job has any right to its GPUs.
    fn victim(&self, allocation: &'a Allocation, gpus: GpuSet) -> Option<Victim<'a>> {
        let (shares, demand) = (&self.cluster.shares, &allocation.demand);
        let queue = shares.id_of(demand);
        let mut victim = Victim { allocation, queue, harm: Harm::default(), gpus };
        if leaves_anyway(allocation) {
            return Some(victim);
        } else if !allocation.is_leaving() {
            let ran_seconds = allocation
                .granted_ms
                .map_or(0, |granted| millis(self.now).saturating_sub(granted) / 1000);
            victim.harm = Harm {
                worst: u64::from(queue == self.job.queue) << 33
                    | (demand.priority.abs_diff(i32::MIN) as u64 + 1),
                gpus: demand.total_gpus(),
                lost_work: ran_seconds.saturating_mul(demand.total_gpus() as u64),
            };
        }
        let is_below = queue != self.job.queue || demand.priority < self.job.priority();
        (allocation.state == State::Granted
            && shares[queue].status.preemptible
            && is_below
            && self.may_take(&victim, &[]))
        .then_some(victim)
    }

    /// From where their queues part, the job's must be within their guarantees and the victim's
    /// beyond theirs, even without the victims taken so far.
    fn may_take(&self, victim: &Victim, taken: &[Victim]) -> bool {
        let shares = &self.cluster.shares;
        if victim.queue == self.job.queue || leaves_anyway(victim.allocation) {
            return true;
        }
        let (own, theirs) = (&shares[self.job.queue].path, &shares[victim.queue].path);
        let shared = own.iter().zip(theirs).take_while(|(a, b)| a == b).count();
        let gpus = |victim: &Victim| victim.allocation.demand.total_gpus();
        let borrows = |&queue: &QueueId| {
            let is_newly_gone = |other: &&Victim| {
                !other.allocation.is_leaving() && shares[other.queue].path.contains(&queue)
            };
            let gone: usize = taken.iter().filter(is_newly_gone).map(gpus).sum();
            let itself = if victim.allocation.is_leaving() { gpus(victim) } else { 0 };
            // What it is promised is no reason to take what it holds.
            let staying = shares[queue].status.held - shares[queue].leaving;
            staying + itself > shares[queue].status.guaranteed + gone
        };
        own[shared..].iter().all(|&queue| shares.is_owed(queue, self.job.gpus))
            && theirs[shared..].iter().all(borrows)
    }
}

fn leaves_anyway(allocation: &Allocation) -> bool {
    let notice = allocation.notice.as_ref().filter(|_| allocation.is_leaving());
    notice.is_some_and(|notice| notice.cause == Cause::Drain || allocation.state != State::Granted)
}

/// Tries the choices of victims on one node, the least harmful first.
struct NodeSearch<'a, 'b> {
    hunt: &'b Hunt<'a>,
    node: &'b Node,
    need: &'b Need,
    containers: usize,
    /// What the freed set must cost.
    cost: u64,
    taken: Vec<Victim<'a>>,
    best: Option<(Harm, GpuSet)>,
    steps_left: usize,
}

impl<'a> NodeSearch<'a, '_> {
    fn good_set(&self, free: GpuSet) -> Option<GpuSet> {
        let packing = self.need.pack(self.node, free, self.containers).ok()?;
        (self.need.score(packing.cost) <= self.need.score(self.cost)).then_some(packing.gpus)
    }

    fn extend(&mut self, candidates: &[Victim<'a>], free: GpuSet, harm: Harm) {
        if self.steps_left == 0 || self.best.is_some_and(|(best, _)| best <= harm) {
            return;
        }
        self.steps_left -= 1;
        if let Some(gpus) = self.good_set(free) {
            self.best = Some((harm, gpus));
        } else if let [next, others @ ..] = candidates
            && self
                .good_set(candidates.iter().fold(free, |reach, victim| reach | victim.gpus))
                .is_some()
        {
            if self.hunt.may_take(next, &self.taken) {
                self.taken.push(*next);
                self.extend(others, free | next.gpus, harm.and(next.harm));
                self.taken.pop();
            }
            self.extend(others, free, harm);
        }
    }
}
