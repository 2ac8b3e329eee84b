//! Who is next: one step at a time, until nothing more can be done for those who wait.
//!
//! 1. An allocation that preemption has cleared GPUs for gets them.
//! 2. The head of the line gets a reservation if it does not fit.
//! 3. The first in line that fits, within its `limits` and beside the reservation, is granted.
//! 4. Now and then, `preemption` looks for victims.
//!
//! The `line` keeps allocations that ask alike together, so a step costs as many checks as there
//! are kinds of request, however many wait.

mod claims;
mod limits;
mod line;
mod preemption;
mod reservation;
mod victims;

use std::cmp::Ordering;
use std::time::Duration;

pub(super) use claims::{Claims, Step};
pub(super) use limits::Limits;
pub(super) use line::{Job, Line, Wish};

use super::placing::{Ask, Basis};
use super::{Allocation, Cluster, Event};

impl Cluster {
    pub(super) fn serve(&self, now: Duration) -> Vec<Event> {
        if let Some(events) = self.keep_a_promise(now) {
            return events;
        }
        let limits = Limits::new(self);
        if self.claims.reservation.is_none()
            && self.line.queues().all(|(queue, _)| limits.is_shut(queue))
        {
            return self.preempt(&limits, now);
        }
        let next = self.next_that_fits(&limits, now);
        if let Some(step) = self.move_reservation(&limits, next.as_ref().map(|(job, _)| job)) {
            return vec![step.into()];
        }
        let granted = next.and_then(|(job, basis)| self.grant(self.in_line(&job), basis, now));
        granted.unwrap_or_else(|| self.preempt(&limits, now))
    }

    fn keep_a_promise(&self, now: Duration) -> Option<Vec<Event>> {
        self.claims.promises.iter().find_map(|(&sequence, promise)| {
            let allocation = self.live(sequence);
            if promise.gpus.is_empty() {
                // The cluster may have shrunk, and the queue's maximum with it.
                let has_room = Limits::new(self).has_room_for_held(allocation);
                let granted = has_room
                    .then(|| {
                        self.grant_to_heir(allocation, now)
                            .or_else(|| self.grant(allocation, Basis::ReservedToo, now))
                    })
                    .flatten();
                return granted.or_else(|| Some(vec![Step::Dissolve(sequence).into()]));
            } else if promise.victims.is_empty()
                && !promise
                    .gpus
                    .iter()
                    .any(|&(id, gpus)| self.inventory[id].held_back.intersects(gpus))
            {
                return Some(vec![Step::Loosen(sequence).into()]);
            }
            // GPUs that come free elsewhere spare the victims.
            let ask = Ask::of(&allocation.demand);
            let fits =
                promise.memo.fits(&self.inventory, &ask, &ask.least_on_a_node(), Basis::Open)
                    && Limits::new(self).has_room_for_held(allocation);
            fits.then(|| self.grant(allocation, Basis::Open, now))?
        })
    }

    /// A higher priority that has come to the same queue meanwhile takes the cleared GPUs, if it can.
    fn grant_to_heir(&self, promised: &Allocation, now: Duration) -> Option<Vec<Event>> {
        let (limits, own, holder) =
            (Limits::new(self), Job::of(promised, &self.shares), self.holder());
        let (heir, _) = self.first_waiting(|job| {
            let takes_its_room = job.gpus <= own.gpus && job.user == own.user;
            job.queue == own.queue
                && job.priority() > own.priority()
                && (takes_its_room || limits.check(job, false).is_ok())
        })?;
        let granted =
            self.grant(self.in_line(&heir), self.basis_for(&heir, holder.as_ref(), false), now)?;
        Some([Step::Dissolve(promised.sequence).into()].into_iter().chain(granted).collect())
    }

    /// The first in line that can be granted now, with the GPUs that it may have.
    fn next_that_fits<'a>(&'a self, limits: &Limits, now: Duration) -> Option<(Job<'a>, Basis)> {
        let mut best: Option<(Job, Basis)> = None;
        let (holder, window) = (self.holder(), self.backfill_window(now));
        for kind in self.line.kinds().filter(|kind| kind.may_fit(&self.inventory)) {
            let mut consider = |job: Job<'a>| {
                let backfills = job.ends_within(window);
                if best.as_ref().is_none_or(|(best, _)| self.is_ahead(&job, best))
                    && limits.check(&job, backfills).is_ok()
                {
                    let basis = self.basis_for(&job, holder.as_ref(), backfills);
                    if kind.fits(&self.inventory, basis) {
                        best = Some((job, basis));
                    }
                }
            };
            for group in kind.groups().iter().filter(|group| !limits.is_shut(group.first().queue)) {
                consider(group.first());
                window
                    .and_then(|window| group.first_ending_within(window))
                    .into_iter()
                    .for_each(&mut consider);
            }
            holder.filter(|holder| kind.has(holder)).into_iter().for_each(consider);
        }
        best
    }

    /// Reserved GPUs are for their holder, for those that outrank it, and for those that backfill.
    pub(super) fn basis_for(&self, job: &Job, holder: Option<&Job>, backfills: bool) -> Basis {
        match holder {
            Some(holder)
                if !backfills && job.turn != holder.turn && !self.outranks(job, holder) =>
            {
                Basis::Open
            }
            _ => Basis::ReservedToo,
        }
    }

    /// By fair share, then priority, then age.
    fn order(&self, job: &Job, other: &Job) -> Ordering {
        let by_share = if job.queue == other.queue {
            Ordering::Equal
        } else {
            self.shares.compare(job.queue, other.queue)
        };
        by_share.then(job.turn.cmp(&other.turn))
    }

    pub(super) fn is_ahead(&self, job: &Job, other: &Job) -> bool {
        self.order(job, other).is_lt()
    }
}
