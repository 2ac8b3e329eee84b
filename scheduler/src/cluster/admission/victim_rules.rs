//! Which allocations one preemptor may take as victims, and what each costs.

use super::entry::PendingEntry;
use super::quotas::{Guarantee, QueueId};
use super::view::AdmissionView;
use crate::GpuSet;
use crate::cluster::model::{Allocation, Cause, State, millis};
use crate::cluster::placement::{PreemptionCost, VictimClass};

#[derive(Clone, Copy)]
pub(super) struct Victim<'a> {
    pub allocation: &'a Allocation,
    pub queue: QueueId,
    pub cost: PreemptionCost,
    /// The victim's GPUs on the node in question.
    pub gpus: GpuSet,
}

impl Victim<'_> {
    /// The victim's GPUs on all nodes.
    pub fn total_gpus(&self) -> usize {
        self.allocation.spec.total_gpus()
    }
}

pub(super) struct VictimRules<'a> {
    pub view: &'a AdmissionView<'a>,
    pub preemptor: &'a PendingEntry<'a>,
}

impl<'a> VictimRules<'a> {
    /// An allocation as a victim, if the preemptor has any right to its GPUs. It has if the
    /// allocation leaves anyway, has a lower priority in the same queue, or is in a queue that
    /// borrows.
    pub fn victim(&self, allocation: &'a Allocation, gpus: GpuSet) -> Option<Victim<'a>> {
        let queue = self.view.quotas.queue_of(&allocation.spec);
        let mut victim = Victim { allocation, queue, cost: PreemptionCost::default(), gpus };
        if leaves_anyway(allocation) {
            return Some(victim);
        }

        if allocation.state != State::Granted || !self.view.quotas[queue].status.preemptible {
            return None;
        }
        let is_in_same_queue = queue == self.preemptor.queue;
        if is_in_same_queue && allocation.spec.priority >= self.preemptor.priority() {
            return None;
        }
        if !self.may_take(&victim, &[]) {
            return None;
        }

        // An allocation that already has notice costs nothing more.
        if !allocation.is_leaving() {
            let gpus = victim.total_gpus();
            victim.cost = PreemptionCost {
                worst: Some(VictimClass { is_in_same_queue, priority: allocation.spec.priority }),
                gpus,
                lost_work: self.seconds_run(allocation).saturating_mul(gpus as u64),
            };
        }
        Some(victim)
    }

    fn seconds_run(&self, allocation: &Allocation) -> u64 {
        let Some(granted_ms) = allocation.granted_ms else { return 0 };
        millis(self.view.now).saturating_sub(granted_ms) / 1000
    }

    /// Whether the quotas let the preemptor take a victim, beside those `taken` so far.
    ///
    /// The paths of their two queues part somewhere in the tree. From there down, the preemptor's
    /// queues must be within their guarantees, and the victim's beyond theirs.
    pub fn may_take(&self, victim: &Victim, taken: &[Victim]) -> bool {
        if victim.queue == self.preemptor.queue || leaves_anyway(victim.allocation) {
            return true;
        }
        let quotas = self.view.quotas;
        let PendingEntry { queue: own, gpus, .. } = *self.preemptor;
        let is_owed = |claim: &Guarantee| quotas[claim.queue].stays_within(claim.gpus, gpus);
        let borrows = |lender: &Guarantee| self.borrows(*lender, victim, taken);
        quotas.claim_path(own, victim.queue).iter().all(is_owed)
            && quotas.lender_path(own, victim.queue).iter().all(borrows)
    }

    /// Whether a queue around a victim is beyond its guarantee, even without the victims `taken`.
    fn borrows(&self, guarantee: Guarantee, victim: &Victim, taken: &[Victim]) -> bool {
        let id = guarantee.queue;
        let quotas = self.view.quotas;
        // The queue's nominations do not count: they are no reason to take what it holds.
        let mut held = quotas[id].held_without_notice();
        if victim.allocation.is_leaving() {
            held += victim.total_gpus();
        }
        let mut taken_gpus = 0;
        for other in taken {
            if !other.allocation.is_leaving() && quotas[other.queue].path.contains(&id) {
                taken_gpus += other.total_gpus();
            }
        }
        held > guarantee.gpus + taken_gpus
    }
}

/// Whether an allocation has a notice that no change of plan can withdraw: that of a drain, or
/// one that has run out.
fn leaves_anyway(allocation: &Allocation) -> bool {
    let Some(notice) = &allocation.notice else { return false };
    match allocation.state {
        State::Released => false,
        State::Granted => notice.cause == Cause::Drain,
        State::Queued | State::Expired | State::Preempted => true,
    }
}
