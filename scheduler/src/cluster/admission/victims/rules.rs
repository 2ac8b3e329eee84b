//! Which allocations one preemptor may take as victims, and what harm that does.

use itertools::Itertools;
use smallvec::SmallVec;

use super::index::Holding;
use crate::cluster::admission::entry::PendingEntry;
use crate::cluster::admission::quotas::{Guarantees, QueueId, User};
use crate::cluster::admission::view::AdmissionView;
use crate::cluster::model::{Allocation, State, millis};
use crate::resources::MILLI;

const SECONDS_PER_HOUR: u64 = 3600;

/// What preempting some victims does to others. Harms compare by their fields, in order. A victim
/// that has notice already adds nothing.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Harm {
    /// By how much other queues fall below their guarantees.
    pub below_guarantee: usize,
    /// The class of the victim that should least be preempted.
    pub worst: Option<VictimClass>,
    /// The victims' charges.
    pub charge: usize,
    /// The GPU-seconds that the victims have run.
    pub lost_work: u64,
}

impl Harm {
    pub fn plus(self, other: Self) -> Self {
        Self {
            below_guarantee: self.below_guarantee + other.below_guarantee,
            worst: self.worst.max(other.worst),
            charge: self.charge + other.charge,
            lost_work: self.lost_work.saturating_add(other.lost_work),
        }
    }

    /// The harm with its lost work in whole GPU-hours. Between harms that are equal in this, the
    /// better placement decides.
    pub fn rounded(self) -> Self {
        Self { lost_work: self.lost_work / SECONDS_PER_HOUR, ..self }
    }
}

/// Victims of a lower class go first: those of other queues, then those of a lower priority.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct VictimClass {
    pub is_in_same_queue: bool,
    pub priority: i32,
}

#[derive(Clone, Copy)]
pub(super) struct Victim<'a> {
    pub allocation: &'a Allocation,
    pub queue: QueueId,
    /// Without the part that depends on the other victims.
    pub harm: Harm,
}

/// The charges of the victims that a selection would give notice.
#[derive(Clone, Default)]
pub(super) struct Taken {
    /// By leaf queue.
    by_queue: SmallVec<[(QueueId, usize); 4]>,
    /// Of the preemptor's user, in the preemptor's queue.
    pub of_user: usize,
}

impl Taken {
    /// What is taken from a queue, and from the queues in it.
    pub fn within(&self, queue: QueueId, view: &AdmissionView) -> usize {
        let inside =
            self.by_queue.iter().filter(|(leaf, _)| view.quotas[*leaf].path.contains(&queue));
        inside.map(|(_, charge)| charge).sum()
    }

    pub fn queues(&self) -> impl Iterator<Item = QueueId> {
        self.by_queue.iter().filter(|&&(_, charge)| charge > 0).map(|&(queue, _)| queue)
    }

    fn of_queue(&mut self, queue: QueueId) -> &mut usize {
        let position = self.by_queue.iter().position(|&(other, _)| other == queue);
        let position = position.unwrap_or_else(|| {
            self.by_queue.push((queue, 0));
            self.by_queue.len() - 1
        });
        &mut self.by_queue[position].1
    }
}

/// A leaf queue that holds more than its share, as far as one preemptor is concerned.
///
/// The paths of the two queues part somewhere in the tree. From there down, the preemptor's queues
/// must stay within their guarantees, and the lender's must be beyond theirs.
pub(super) struct Lender {
    pub queue: QueueId,
    /// The preemptor's side.
    pub claims: Guarantees,
    /// The lender's side.
    guarantees: Guarantees,
    /// How much it can lose without falling below a guarantee.
    excess: usize,
}

/// The victims that a search considers, from the least harmful on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    Borrowers,
    OwnQueue,
    /// Borrowers whose leaving takes their queue below its guarantee.
    BelowGuarantee,
}

impl Stage {
    pub const ALL: [Self; 3] = [Self::Borrowers, Self::OwnQueue, Self::BelowGuarantee];
}

pub(super) struct VictimRules<'a> {
    pub view: AdmissionView<'a>,
    pub preemptor: PendingEntry<'a>,
    /// In order of queue.
    lenders: Vec<Lender>,
    /// If set, no victim for room on a node may be of a higher class, or take its queue below its
    /// guarantee.
    pub ceiling: Option<VictimClass>,
}

impl<'a> VictimRules<'a> {
    /// With `trades`, the preemptor may first get within its guarantee by preempting in its own
    /// queue.
    pub fn new(view: &AdmissionView<'a>, preemptor: PendingEntry<'a>, trades: bool) -> Self {
        let quotas = view.quotas;
        let mut lenders = Vec::new();
        for (queue, other) in quotas.iter().enumerate() {
            if !other.may_lend() || queue == preemptor.queue {
                continue;
            }
            let claims = quotas.claim_path(preemptor.queue, queue);
            let is_owed = claims.iter().all(|claim| match trades {
                true => preemptor.charge <= claim.charge,
                false => quotas[claim.queue].stays_within(claim.charge, preemptor.charge),
            });
            let guarantees = quotas.lender_path(preemptor.queue, queue);
            let borrows = guarantees.iter().all(|share| quotas[share.queue].held > share.charge);
            if is_owed && borrows {
                let excesses = guarantees.iter().map(|share| {
                    quotas[share.queue].held_without_notice().saturating_sub(share.charge)
                });
                let excess = excesses.min().unwrap_or(0);
                lenders.push(Lender { queue, claims, guarantees, excess });
            }
        }
        Self { view: *view, preemptor, lenders, ceiling: None }
    }

    pub fn lenders(&self) -> &[Lender] {
        &self.lenders
    }

    pub fn lender(&self, queue: QueueId) -> Option<&Lender> {
        let position = self.lenders.binary_search_by_key(&queue, |lender| lender.queue).ok()?;
        Some(&self.lenders[position])
    }

    /// The holdings of the preemptor's queue, or of one user in it, that have a lower priority.
    pub fn own_holdings(&self, user: Option<&User>) -> impl Iterator<Item = &'a Holding> + use<'a> {
        let priority = self.preemptor.priority();
        let holdings = self.view.victims.of(self.preemptor.queue, user);
        holdings.running.iter().take_while(move |holding| holding.priority < priority)
    }

    /// The holdings of a stage, least harmful first. Lenders count only if they are `is_wanted`.
    pub fn holdings(
        &self,
        stage: Stage,
        is_wanted: impl Fn(QueueId) -> bool,
    ) -> Box<dyn Iterator<Item = &'a Holding> + 'a> {
        if stage == Stage::OwnQueue {
            return Box::new(self.own_holdings(None));
        }
        let mut by_lender = Vec::new();
        for lender in
            self.lenders.iter().filter(|lender| lender.excess > 0 && is_wanted(lender.queue))
        {
            let excess = lender.excess;
            let is_in_stage = move |holding: &&Holding| {
                (holding.charge as usize > excess) == (stage == Stage::BelowGuarantee)
            };
            by_lender
                .push(self.view.victims.of(lender.queue, None).running.iter().filter(is_in_stage));
        }
        Box::new(by_lender.into_iter().kmerge())
    }

    /// An allocation as a victim, if the preemptor has any right to its GPUs. It has if the
    /// allocation leaves anyway, has a lower priority in the same queue, or is in a queue that
    /// borrows.
    pub fn victim(&self, allocation: &'a Allocation) -> Option<Victim<'a>> {
        let queue = self.view.quotas.queue_of(&allocation.spec);
        let mut victim = Victim { allocation, queue, harm: Harm::default() };
        if leaves_anyway(allocation) {
            return Some(victim);
        }

        if allocation.state != State::Granted || !self.view.quotas[queue].status.preemptible {
            return None;
        }
        let is_in_same_queue = queue == self.preemptor.queue;
        let class = VictimClass { is_in_same_queue, priority: allocation.spec.priority };
        if is_in_same_queue && class.priority >= self.preemptor.priority() {
            return None;
        }
        if !allocation.is_leaving() {
            let charge = allocation.spec.charge();
            let lost_work =
                self.seconds_run(allocation).saturating_mul(charge as u64) / MILLI as u64;
            victim.harm = Harm { below_guarantee: 0, worst: Some(class), charge, lost_work };
        }
        self.harm_beside(&victim, &Taken::default()).map(|_| victim)
    }

    fn seconds_run(&self, allocation: &Allocation) -> u64 {
        let Some(granted_ms) = allocation.granted_ms else { return 0 };
        millis(self.view.now).saturating_sub(granted_ms) / 1000
    }

    /// The harm of a victim beside those `taken` so far; `None` if its queue no longer borrows.
    pub fn harm_beside(&self, victim: &Victim, taken: &Taken) -> Option<Harm> {
        if victim.queue == self.preemptor.queue || leaves_anyway(victim.allocation) {
            return Some(victim.harm);
        }
        let mut below_guarantee = 0;
        for share in &self.lender(victim.queue)?.guarantees {
            // The queue's nominations do not count: they are no reason to take what it holds.
            let mut held = self.view.quotas[share.queue].held_without_notice();
            if victim.allocation.is_leaving() {
                held += victim.allocation.spec.charge();
            }
            let excess = held.checked_sub(share.charge + taken.within(share.queue, &self.view))?;
            if excess == 0 {
                return None;
            }
            below_guarantee = below_guarantee.max(victim.harm.charge.saturating_sub(excess));
        }
        Some(Harm { below_guarantee, ..victim.harm })
    }

    pub fn is_under_ceiling(&self, harm: Harm) -> bool {
        self.ceiling.is_none_or(|ceiling| harm.below_guarantee == 0 && harm.worst <= Some(ceiling))
    }

    pub fn take(&self, victim: &Victim, taken: &mut Taken) {
        *taken.of_queue(victim.queue) += victim.harm.charge;
        taken.of_user += self.charge_of_own_user(victim);
    }

    pub fn give_back(&self, victim: &Victim, taken: &mut Taken) {
        *taken.of_queue(victim.queue) -= victim.harm.charge;
        taken.of_user -= self.charge_of_own_user(victim);
    }

    fn charge_of_own_user(&self, victim: &Victim) -> usize {
        let is_own = victim.queue == self.preemptor.queue
            && victim.allocation.spec.user == *self.preemptor.user;
        if is_own { victim.harm.charge } else { 0 }
    }
}

/// Whether an allocation has a notice that no change of plan can withdraw: that of a drain, that
/// for idle GPUs, or one that has run out.
fn leaves_anyway(allocation: &Allocation) -> bool {
    let Some(notice) = &allocation.notice else { return false };
    match allocation.state {
        State::Released => false,
        State::Granted => !notice.cause.is_preemption(),
        State::Queued | State::Expired | State::Preempted => true,
    }
}
