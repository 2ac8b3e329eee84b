//! In words: why an allocation waits, or has ended.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::time::Duration;

use super::apply::by_node;
use super::names::{counted, listed};
use super::placing::{Ask, Basis};
use super::serving::{Job, Limits};
use super::{Allocation, Cause, Cluster, NodeAdmission, NodeName, State};

/// Why an allocation waits.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct WaitExplanation {
    /// Its place in line, from 1.
    pub position: usize,
    /// What is in its way.
    pub reason: String,
}

impl Cluster {
    /// Why an allocation waits, or would if it joined the line now; `None` if it is not queued.
    pub fn explain_wait(&self, allocation: &Allocation, now: Duration) -> Option<WaitExplanation> {
        if allocation.state != State::Queued {
            return None;
        }
        let job = Job::of(allocation, &self.shares);

        let ahead =
            self.line.queues().map(|(queue, turns)| match self.shares.compare(queue, job.queue) {
                std::cmp::Ordering::Less => turns.len(),
                std::cmp::Ordering::Equal => turns.range(..job.turn).count(),
                std::cmp::Ordering::Greater => 0,
            });
        let ask = Ask::of(&allocation.demand);
        let reason = (self.promise_to(allocation, now))
            .or_else(|| self.never_fits(&ask, Basis::Soonest))
            .or_else(|| Limits::new(self).never(&job))
            .unwrap_or_else(|| self.obstacle(allocation, now));
        Some(WaitExplanation { position: 1 + ahead.sum::<usize>(), reason })
    }

    pub(super) fn never_fits(&self, ask: &Ask, basis: Basis) -> Option<String> {
        self.lasting_lack(ask, basis).map(|lack| format!("even with every GPU free, {lack}"))
    }

    pub(super) fn lasting_lack(&self, ask: &Ask, basis: Basis) -> Option<String> {
        (!self.inventory.fits(ask, basis))
            .then(|| self.inventory.misfits(ask, basis).replace(" free GPUs", " GPUs"))
    }

    /// What keeps a queued allocation from being granted now.
    pub(super) fn obstacle(&self, allocation: &Allocation, now: Duration) -> String {
        let (job, limits, holder) =
            (Job::of(allocation, &self.shares), Limits::new(self), self.holder());
        let backfills = job.ends_within(self.backfill_window(now));
        if let Err(excess) = limits.check(&job, backfills) {
            return limits.describe(&excess, &job);
        }
        let (ask, basis) =
            (self.ask_of(allocation), self.basis_for(&job, holder.as_ref(), backfills));
        let mut reason = self.inventory.misfits(&ask, basis);
        if let Some(end) =
            allocation.hold_out_end().filter(|_| self.line.holds_out(allocation, &job))
        {
            let _ = write!(
                reason,
                "; it holds out for an ideal set for another {}",
                span(end.saturating_sub(now))
            );
        }
        let Some((holder, reservation)) = holder.zip(self.claims.reservation.as_ref()) else {
            return reason;
        };
        let start = self.backfill_window(now);
        if holder.turn == job.turn {
            let nodes = listed(reservation.nodes.keys().map(|&id| &self.inventory[id].name));
            let start = start.map(|start| format!(", due to be free within {}", span(start)));
            let _ = write!(
                reason,
                "; it holds the reservation on {nodes}{}",
                start.unwrap_or_default()
            );
            let holders = reservation.nodes.keys().flat_map(|&id| &self.inventory[id].holders);
            let ended = holders
                .map(|holder| &holder.id)
                .filter(|id| self.allocations[*id].state != State::Granted);
            let ids = listed(BTreeSet::from_iter(ended));
            if !ids.is_empty() {
                let _ = write!(reason, "; these have ended there but are not released: {ids}");
            }
            let nodes = reservation.nodes.keys().map(|&id| &self.inventory[id]);
            let unqueued = nodes.map(|node| (node.health.occupied() - node.held).len()).sum();
            if unqueued > 0 {
                let gpus = counted(unqueued, "GPU");
                let _ = write!(
                    reason,
                    "; pods in no queue, which pass a reservation, have {gpus} there"
                );
            }
        } else if basis == Basis::Open
            && (holder.queue == job.queue || self.inventory.fits(&ask, Basis::ReservedToo))
        {
            let backfill = start.filter(|start| start.as_secs() > 0);
            let backfill = backfill.map(|start| {
                format!(
                    ", and only a `max_run_seconds` of at most {} may backfill",
                    start.as_secs()
                )
            });
            let _ = write!(
                reason,
                "; allocation {} holds the reservation{}",
                self.in_line(&holder).id,
                backfill.unwrap_or_default()
            );
        }
        reason
    }

    fn promise_to(&self, allocation: &Allocation, now: Duration) -> Option<String> {
        let promise = self.claims.promises.get(&allocation.sequence)?;
        if promise.victims.is_empty() {
            return Some(
                "those that it preempted are released, but their GPUs are not yet reported idle"
                    .into(),
            );
        }
        let victims = || promise.victims.iter().map(|&victim| self.live(victim));
        let due = victims()
            .filter(|victim| victim.state == State::Granted)
            .filter_map(|victim| victim.notice.as_ref());
        let when = match due.map(|notice| Duration::from_millis(notice.due_ms)).max() {
            Some(due) => format!("the notice ends in {}", span(due.saturating_sub(now))),
            None => "the notice has ended, so release what no longer runs".into(),
        };
        let (count, ids) = (
            counted(promise.victims.len(), "allocation"),
            listed(victims().map(|victim| &victim.id)),
        );
        Some(format!("it waits for the release of {count} that it preempts ({ids}); {when}"))
    }

    /// Why an allocation has notice, or has ended while it still holds its GPUs.
    pub fn explain_ending(&self, allocation: &Allocation, now: Duration) -> Option<String> {
        let is_draining = |name: &&NodeName| {
            self.inventory
                .get(name)
                .is_some_and(|node| matches!(node.settings.admission, NodeAdmission::Draining(_)))
        };
        let cause = allocation.notice.as_ref().map(|notice| match &notice.cause {
            Cause::Drain => {
                match listed(by_node(allocation.held()).map(|(name, _)| name).filter(is_draining))
                    .as_str()
                {
                    "" => "its node was drained".into(),
                    nodes if nodes.contains(',') => format!("nodes {nodes} are being drained"),
                    nodes => format!("node {nodes} is being drained"),
                }
            }
            Cause::Priority(id) => format!("allocation {id} has a higher priority"),
            Cause::Share(id) => {
                format!("the queue of allocation {id} takes back a share that it lent")
            }
        });
        let cause = match (allocation.state, &allocation.notice) {
            (State::Granted, Some(notice)) => {
                let left = Duration::from_millis(notice.due_ms).saturating_sub(now);
                return Some(format!(
                    "{}; stop the job and release it within {}",
                    cause?,
                    span(left)
                ));
            }
            (State::Preempted, _) => cause?,
            (State::Expired, _) if allocation.run_end().is_some_and(|end| end <= now) => {
                "its `max_run_seconds` have passed".into()
            }
            (State::Expired, _) => "its lease was not renewed in time".into(),
            (State::Released, _) => {
                return allocation
                    .ended_as
                    .map(|state| format!("it was {state} before its release"));
            }
            _ => return None,
        };
        let has_agent =
            |(name, _)| self.inventory.get(name).is_some_and(|node| node.health.is_watched());
        let or_idle = if by_node(allocation.held()).all(has_agent) {
            " or they are reported idle"
        } else {
            ""
        };
        Some(format!("{cause}; it keeps its GPUs until it is released{or_idle}"))
    }
}

fn span(time: Duration) -> String {
    match time.as_millis().div_ceil(1000) {
        seconds @ ..120 => format!("{seconds} s"),
        seconds @ ..7200 => format!("{} min", seconds.div_ceil(60)),
        seconds => format!("{} h", seconds.div_ceil(3600)),
    }
}
