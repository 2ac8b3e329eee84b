//! Preemption: when victims are searched for, and who gets notice.
//!
//! The way of one preemption:
//!
//! 1. The scheduling cycle can grant nothing, and calls `search_for_victims`. A *pass* goes through
//!    the pending allocations that others might have to make way for, in the order of service.
//! 2. For each of them, `victims` finds the least harmful victims that free enough GPUs.
//! 3. The victims get notice, and the allocation gets a nomination for those GPUs. From then on
//!    it is a *nominee*, and the GPUs are kept for it.
//! 4. The victims leave. A victim's user releases it, or else its notice runs out and the next tick
//!    makes it `Preempted`. The core kills nothing: the service then has agents stop the ranks that
//!    they launched, and other processes are left to whoever started them. A victim keeps its GPUs
//!    until it is released: by its user, or by reports that show all its GPUs idle.
//! 5. Once all victims are released and none of the GPUs is held back, `nomination` marks the
//!    nomination as cleared.
//! 6. The next cycle places the nominee afresh, with the cleared GPUs to choose from. A higher
//!    priority that has come to its queue meanwhile is granted in its place. If neither fits any
//!    more, the nomination is dropped.
//!
//! If the nominee fits elsewhere in the meantime, it is granted there. Its nomination goes, as it
//! does if the nominee is released or one of the nodes fails it. The end of the next pass then
//! withdraws the notices that no nomination needs. A nominee also gives up on GPUs that are not idle
//! long after the notices have run out, and then looks for other victims.
//!
//! A command does only a portion of a pass, and a tick that is due at once does the next portion.
//! So a pass never holds other callers up, and yet no allocation waits for another round of
//! notices.

use std::collections::BTreeMap;
use std::time::Duration;

use rustc_hash::FxHashSet;

use super::editor::PlanEditor;
use super::entry::{PendingEntry, QueueKey};
use super::limits::Limits;
use super::pending::CohortId;
use super::plan::{NOMINEE_PATIENCE, Nomination, PlanChange};
use super::quotas::{Queue, QueueId, User};
use super::step::Step;
use super::victims::{Preemption, Work, find_victims};
use super::view::AdmissionView;
use crate::cluster::model::{Allocation, Cause, Notice, State};

/// The work of one portion: about a millisecond.
const WORK_PER_PORTION: Work = 20_000;
/// The work of passing over an allocation that needs no search, beside one for each line.
const WORK_PER_SKIP: Work = 2;
/// The rest after a pass is the longer the more of its work was in vain, within these bounds.
const MIN_REST: Duration = Duration::from_secs(1);
const MAX_REST: Duration = Duration::from_secs(10);
const REST_PER_VAIN_PORTION: Duration = Duration::from_millis(20);

/// How much searching one command may still do.
pub(crate) struct SearchBudget {
    work_left: Work,
    /// Whether the command may go on with a pass that an earlier one began.
    may_resume: bool,
}

impl SearchBudget {
    pub fn new(is_tick: bool) -> Self {
        Self { work_left: WORK_PER_PORTION, may_resume: is_tick }
    }
}

/// How far the search for victims has come.
#[derive(Debug, Default)]
pub(super) struct SearchPass {
    /// Whether the cluster has changed since the last pass began.
    pub has_unseen_changes: bool,
    /// When the rest after the last pass ends.
    not_before: Duration,
    /// Whether the last pass wasted more than a portion.
    was_costly: bool,
    progress: Option<Progress>,
}

/// A pass that is under way.
#[derive(Debug, Default)]
struct Progress {
    /// The last allocation of each queue that the pass has dealt with.
    cursors: BTreeMap<QueueId, QueueKey>,
    /// The cohorts for which no victims were found. Those behind their heads would fare no better.
    /// With a user, that user's limit may have been the cause.
    failed: FxHashSet<(CohortId, Option<User>)>,
    /// Whether any queue had preemptible GPUs beyond its guarantee when the pass began.
    has_borrowers: bool,
    vain_work: Work,
}

impl SearchPass {
    /// Forgets a pass that is under way, since its queues and cohorts are gone.
    pub fn start_over(&mut self) {
        self.progress = None;
    }

    fn end(&mut self, vain_work: Work, now: Duration) {
        let vain_portions = u32::try_from(vain_work / WORK_PER_PORTION).unwrap_or(u32::MAX);
        let rest = REST_PER_VAIN_PORTION.saturating_mul(vain_portions).clamp(MIN_REST, MAX_REST);
        self.not_before = now.saturating_add(rest);
        self.was_costly = vain_portions > 0;
    }
}

impl PlanEditor<'_> {
    /// Makes one nomination. At the end of a pass, withdraws the needless notices.
    pub(super) fn search_for_victims(
        &mut self,
        now: Duration,
        budget: &mut SearchBudget,
    ) -> Option<Step> {
        let mut progress = match self.plan.search.progress.take() {
            Some(progress) => progress,
            None if self.view(now).should_begin_pass() => {
                self.plan.search.has_unseen_changes = false;
                budget.may_resume = true;
                let has_borrowers = self.quotas.iter().any(Queue::may_lend);
                Progress { has_borrowers, ..Progress::default() }
            }
            None => return self.view(now).withdraw_needless_notices(),
        };

        let view = self.view(now);
        let limits = Limits::new(&view);
        let mut step = None;
        while step.is_none() && budget.may_resume && budget.work_left > 0 {
            let Some(preemptor) = view.next_preemptor(&progress) else {
                self.plan.search.end(progress.vain_work, now);
                return self.view(now).withdraw_needless_notices();
            };
            let mut work = WORK_PER_SKIP + view.pending.lines().len();
            step = view.try_preemptor(&limits, &preemptor, &mut progress, &mut work);
            view.inventory.count_steps(work);
            budget.work_left = budget.work_left.saturating_sub(work);
            if step.is_none() {
                progress.vain_work += work;
            }
        }
        self.plan.search.progress = Some(progress);
        step
    }
}

impl<'a> AdmissionView<'a> {
    /// When the next search for victims is due; `None` if none is needed.
    pub fn next_victim_search(&self) -> Option<Duration> {
        let search = &self.plan.search;
        if search.progress.is_some() {
            return Some(Duration::ZERO);
        }
        (search.has_unseen_changes && self.has_possible_preemptors()).then_some(search.not_before)
    }

    fn has_possible_preemptors(&self) -> bool {
        self.quotas.settings.grace_seconds().is_some()
            && self.pending.len() > self.plan.nominations.len()
    }

    fn should_begin_pass(&self) -> bool {
        // Before a notice is withdrawn, a quick pass looks for another allocation that needs it.
        let may_need_notices =
            !self.plan.needless_notices.is_empty() && !self.plan.search.was_costly;
        self.next_victim_search().is_some_and(|due| due <= self.now)
            || may_need_notices && self.has_possible_preemptors()
    }

    /// The first pending allocation that a pass has not dealt with, in a queue that may preempt.
    fn next_preemptor(&self, progress: &Progress) -> Option<PendingEntry<'a>> {
        let mut first: Option<PendingEntry> = None;
        for (queue, line) in self.pending.lines() {
            if first.is_some_and(|first| self.quotas.compare(queue, first.queue).is_gt()) {
                continue;
            }
            let Some(key) = line.first_behind(progress.cursors.get(&queue).copied()) else {
                continue;
            };
            let may_reclaim = progress.has_borrowers && self.quotas.is_within_guarantee(queue, 1);
            if !may_reclaim && !self.is_above_some_priority(queue, key.priority()) {
                continue;
            }
            let (_, entry) = self.pending.find(key.sequence());
            if first.is_none_or(|first| self.is_ahead(&entry, &first)) {
                first = Some(entry);
            }
        }
        first
    }

    /// Whether a queue has a preemptible allocation of a lower priority.
    fn is_above_some_priority(&self, queue: QueueId, priority: i32) -> bool {
        let queue = &self.quotas[queue];
        queue.status.preemptible && queue.lowest_priority().is_some_and(|lowest| lowest < priority)
    }

    /// Searches for the victims of one allocation, unless that is known to be in vain.
    fn try_preemptor(
        &self,
        limits: &Limits<'a>,
        preemptor: &PendingEntry<'a>,
        progress: &mut Progress,
        work: &mut Work,
    ) -> Option<Step> {
        progress.cursors.insert(preemptor.queue, preemptor.key);
        let (id, _) = self.pending.find(preemptor.sequence());
        let cohort = self.pending.cohort(id);
        let class = self.pending.class_of(cohort);
        let may_preempt = self.is_within_guarantee(preemptor)
            || self.is_above_some_priority(preemptor.queue, preemptor.priority());
        // An allocation that holds out never preempts.
        if !may_preempt || cohort.key.is_nominated || class.holds_out() || !class.can_ever_fit {
            return None;
        }
        let mut of_user = limits.on(preemptor).filter(|limit| limit.user.is_some());
        let is_over_user_limit = of_user.any(|limit| limit.used + preemptor.charge > limit.maximum);
        let failure = (id, is_over_user_limit.then(|| preemptor.user.clone()));
        if progress.failed.contains(&(id, None)) || progress.failed.contains(&failure) {
            return None;
        }

        let allocation = self.allocation_of(preemptor);
        let Some(preemption) = find_victims(self, limits, allocation, work) else {
            progress.failed.insert(failure);
            return None;
        };
        self.nominate(allocation, preemption)
    }

    fn nominate(&self, preemptor: &Allocation, preemption: Preemption) -> Option<Step> {
        let grace_seconds = self.quotas.settings.grace_seconds()?;
        let mut victims = Vec::new();
        for &sequence in &preemption.victims {
            let victim = self.allocations.live(sequence);
            if let Some(notice) = self.notice_for(victim, preemptor, grace_seconds) {
                victims.push(victim.with_notice(Some(notice)));
            }
        }
        // The deadline moves on if a notice turns out to end later.
        let deadline = self.now + Duration::from_secs(grace_seconds.into()) + NOMINEE_PATIENCE;
        let Preemption { shares, victims: awaited } = preemption;
        let nomination = Nomination { shares, victims: awaited, is_cleared: false, deadline };
        let change = PlanChange::Nominate { nominee: preemptor.sequence, nomination };
        Some(Step::Preempt { victims, change })
    }

    /// The new notice of a victim; `None` if the notice that it has stays as it is.
    fn notice_for(
        &self,
        victim: &Allocation,
        preemptor: &Allocation,
        grace_seconds: u32,
    ) -> Option<Notice> {
        let id = preemptor.id.clone();
        let cause = if victim.spec.queue_name() == preemptor.spec.queue_name() {
            Cause::Priority(id)
        } else {
            Cause::Reclaim(id)
        };
        let Some(old) = victim.notice.as_deref() else {
            return Some(Notice::new(cause, grace_seconds, self.now));
        };
        // A notice that had become needless gets the new cause, and keeps its deadline.
        let is_needless = self.plan.needless_notices.contains(&victim.sequence);
        (is_needless && victim.state == State::Granted).then(|| Notice { cause, ..old.clone() })
    }

    fn withdraw_needless_notices(&self) -> Option<Step> {
        let spared = self.plan.needless_notices.iter().map(|&victim| self.allocations.live(victim));
        let spared: Vec<Allocation> = spared.map(|victim| victim.with_notice(None)).collect();
        (!spared.is_empty()).then_some(Step::Spare(spared))
    }
}
