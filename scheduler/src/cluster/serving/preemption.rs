//! When victims are looked for, and for whom.

use std::time::Duration;

use super::claims::{Pass, Promise};
use super::line::Memo;
use super::victims::Hunt;
use super::{Job, Limits, Step};
use crate::cluster::{Cause, Cluster, Event, Notice, State};

/// A search looks at every node, so they are rationed: after this many nodes it rests this long.
const NODES_PER_PASS: usize = 50_000;
const REST: Duration = Duration::from_secs(1);
const MAX_PROMISES: usize = 256;

impl Cluster {
    /// When the search for victims goes on.
    pub(in crate::cluster) fn preemption_deadline(&self) -> Option<Duration> {
        let Pass { is_needed, not_before, failures, .. } = self.claims.pass;
        let is_on = self.shares.settings.grace_seconds().is_some();
        (is_on && (is_needed || failures > 0) && self.line.len() > self.claims.promises.len())
            .then_some(not_before)
    }

    /// Makes one promise, or else withdraws the notices that nobody needs, and rests.
    pub(super) fn preempt(&self, limits: &Limits, now: Duration) -> Vec<Event> {
        let needless = &self.claims.needless_notices;
        if needless.is_empty() && self.preemption_deadline().is_none_or(|due| now < due) {
            return Vec::new();
        }
        let mut pass = self.claims.pass;
        let most_searches =
            (NODES_PER_PASS / self.inventory.by_name().len().max(1)).clamp(2, MAX_PROMISES);
        let grace_seconds = self
            .shares
            .settings
            .grace_seconds()
            .filter(|_| self.claims.promises.len() < MAX_PROMISES);
        let claimants = if grace_seconds.is_some() { self.claimants(limits) } else { Vec::new() };
        for job in
            claimants.iter().skip(pass.failures).take(most_searches.saturating_sub(pass.searches))
        {
            pass.searches += 1;
            match Hunt::new(self, limits, job, now).run() {
                Some((gpus, victims)) => {
                    let notices = victims
                        .iter()
                        .filter_map(|&victim| self.give_notice(victim, job, grace_seconds?, now));
                    let mut events = Vec::from_iter(notices);
                    events.push(
                        Step::Promise(
                            job.sequence(),
                            Promise { gpus, victims, memo: Memo::default() },
                            pass,
                        )
                        .into(),
                    );
                    return events;
                }
                None => pass.failures += 1,
            }
        }
        let is_done = pass.failures >= claimants.len();
        let failures = if is_done { 0 } else { pass.failures };
        // A change in the middle of a pass has not been seen by its first part.
        let is_needed =
            (pass.is_needed && self.claims.pass.failures > 0) || (!is_done && failures == 0);
        let rest = Step::Rest(Pass {
            is_needed,
            not_before: now.saturating_add(REST),
            searches: 0,
            failures,
        });
        let spared =
            needless.iter().map(|&victim| Event::Allocation(self.live(victim).with_notice(None)));
        spared.chain([rest.into()]).collect()
    }

    /// Those in line that somebody might have to make way for, in order.
    fn claimants(&self, limits: &Limits) -> Vec<Job<'_>> {
        let is_any_lent = self.shares.iter().any(|queue| {
            queue.status.is_leaf
                && queue.status.preemptible
                && queue.used() > queue.status.guaranteed
        });
        let has_a_claim = |job: &Job| {
            let queue = &self.shares[job.queue];
            let is_above_some = queue.status.preemptible
                && queue.lowest_priority().is_some_and(|lowest| lowest < job.priority());
            (is_above_some || is_any_lent && self.shares.is_owed(job.queue, job.gpus))
                && limits.never(job).is_none()
        };
        let mut claimants = Vec::new();
        for kind in self.line.kinds().filter(|kind| !kind.holds_out()) {
            let firsts = kind.groups().iter().map(|group| group.first());
            claimants.extend(
                firsts.filter(|job| has_a_claim(job) && kind.can_ever_fit(&self.inventory)),
            );
        }
        claimants.sort_by(|one, other| self.order(one, other));
        claimants
    }

    /// One that has notice keeps its date.
    fn give_notice(
        &self,
        victim: u64,
        job: &Job,
        grace_seconds: u32,
        now: Duration,
    ) -> Option<Event> {
        let (victim, id) = (self.live(victim), self.live(job.sequence()).id.clone());
        let cause = if self.shares.id_of(&victim.demand) == job.queue {
            Cause::Priority(id)
        } else {
            Cause::Share(id)
        };
        let notice = match victim.notice.as_deref() {
            None => Notice::new(cause, grace_seconds, now),
            Some(old)
                if victim.state == State::Granted
                    && self.claims.needless_notices.contains(&victim.sequence) =>
            {
                Notice { cause, ..old.clone() }
            }
            Some(_) => return None,
        };
        Some(Event::Allocation(victim.with_notice(Some(notice))))
    }
}
