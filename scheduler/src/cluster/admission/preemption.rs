//! Preemption: when victims are searched for, and what follows once they are found.
//!
//! The way of one preemption:
//!
//! 1. The scheduling cycle can grant nothing, and calls `start_preemption`. That lists the pending
//!    allocations that others might have to make way for.
//! 2. For the first of them, `victims` finds the cheapest victims that free a good set of GPUs.
//! 3. The victims get notice, and the allocation gets a nomination for those GPUs. From then on
//!    it is a *nominee*, and the GPUs are kept for it.
//! 4. The victims leave. A victim's user releases it, or else its notice runs out and the next tick
//!    makes it `Preempted`. The core kills nothing: the service then has agents stop the ranks that
//!    they launched, and other processes are left to whoever started them. A victim keeps its GPUs
//!    until it is released: by its user, or by reports that show all its GPUs idle.
//! 5. Once all victims are released and none of the GPUs is held back, `advance_nominations` marks
//!    the nomination as cleared.
//! 6. The next cycle places the nominee afresh, with the cleared GPUs to choose from. A higher
//!    priority that has come to its queue meanwhile is granted in its place. If neither fits any
//!    more, the nomination is dropped.
//!
//! If the nominee fits elsewhere in the meantime, it is granted there. Its nomination goes, as it
//! does if the nominee is released or one of the nodes changes. The next search then withdraws the
//! notices that no nomination needs.

use std::time::Duration;

use super::entry::PendingEntry;
use super::fit_memo::FitMemo;
use super::limits::Limits;
use super::plan::{Nomination, PlanChange, SearchCursor};
use super::step::Step;
use super::victims::{Preemption, VictimSearch};
use super::view::AdmissionView;
use crate::Request;
use crate::cluster::model::{self, Allocation, Cause, Cost, Notice, State};
use crate::cluster::placement::PlacementQuery;
use crate::cluster::state::Cluster;
use crate::resources::Availability;
use crate::solver::JointRequest;

/// A search for victims looks at every node, so searches are rationed: after about this many
/// nodes, they rest for [`REST`].
const NODES_BETWEEN_RESTS: usize = 50_000;
const REST: Duration = Duration::from_secs(1);
const MIN_SEARCHES_BETWEEN_RESTS: usize = 2;
const MAX_NOMINATIONS: usize = 256;

/// Steps 1 to 3.
impl<'a> AdmissionView<'a> {
    /// When the next search for victims is due; `None` if none is needed.
    pub fn next_victim_search(&self) -> Option<Duration> {
        let cursor = &self.plan.cursor;
        let is_enabled = self.quotas.settings.grace_seconds().is_some();
        let has_work = cursor.has_unseen_changes || cursor.failures > 0;
        let has_active_pending = self.pending.len() > self.plan.nominations.len();
        (is_enabled && has_work && has_active_pending).then_some(cursor.not_before)
    }

    /// Makes one nomination. If none can be made, withdraws the needless notices and rests.
    pub(super) fn start_preemption(&self, limits: &Limits) -> Option<Step> {
        let is_due = self.next_victim_search().is_some_and(|due| due <= self.now);
        if !is_due && self.plan.needless_notices.is_empty() {
            return None;
        }
        let mut cursor = self.plan.cursor;
        let Some(grace_seconds) = self.quotas.settings.grace_seconds() else {
            return Some(self.rest(cursor, 0));
        };
        if self.plan.nominations.len() >= MAX_NOMINATIONS {
            return Some(self.rest(cursor, 0));
        }

        // 1. List the possible preemptors, and go on where the pass last stopped.
        let preemptors = self.possible_preemptors(limits);
        let searches_left = self.searches_between_rests().saturating_sub(cursor.searches);
        for preemptor in preemptors.iter().skip(cursor.failures).take(searches_left) {
            // 2. Search for victims.
            cursor.searches += 1;
            let spec = &self.allocation_of(preemptor).spec;
            if let Some(preemption) = VictimSearch::new(self, limits, preemptor, spec).run() {
                // 3. Give notice, and nominate.
                return Some(self.nominate(preemptor, preemption, grace_seconds, cursor));
            }
            cursor.failures += 1;
        }
        Some(self.rest(cursor, preemptors.len()))
    }

    fn searches_between_rests(&self) -> usize {
        let searches = NODES_BETWEEN_RESTS / self.inventory.node_count().max(1);
        searches.clamp(MIN_SEARCHES_BETWEEN_RESTS, MAX_NOMINATIONS)
    }

    /// The pending allocations that others might have to make way for, in the order of service.
    /// One that holds out never preempts.
    fn possible_preemptors(&self, limits: &Limits) -> Vec<PendingEntry<'a>> {
        let does_any_queue_borrow = self.quotas.iter().any(|queue| {
            let status = &queue.status;
            status.is_leaf && status.preemptible && queue.used() > status.guaranteed
        });
        let mut preemptors = Vec::new();
        for class in self.pending.classes().filter(|class| !class.holds_out()) {
            for group in class.groups() {
                let entry = group.first();
                let may_reclaim = does_any_queue_borrow && self.is_within_guarantee(&entry);
                if (may_reclaim || self.is_above_some_priority(&entry))
                    && limits.always_passed(&entry).is_none()
                    && class.can_ever_fit(self.inventory)
                {
                    preemptors.push(entry);
                }
            }
        }
        preemptors.sort_by(|one, other| self.order(one, other));
        preemptors
    }

    /// Whether an entry's own queue has a preemptible allocation of a lower priority.
    fn is_above_some_priority(&self, entry: &PendingEntry) -> bool {
        let queue = &self.quotas[entry.queue];
        queue.status.preemptible
            && queue.lowest_priority().is_some_and(|lowest| lowest < entry.priority())
    }

    fn nominate(
        &self,
        preemptor: &PendingEntry,
        Preemption { gpus, victims }: Preemption,
        grace_seconds: u32,
        cursor: SearchCursor,
    ) -> Step {
        let mut allocations = Vec::new();
        for &sequence in &victims {
            let victim = self.allocations.live(sequence);
            if let Some(notice) = self.notice_for(victim, preemptor, grace_seconds) {
                allocations.push(victim.with_notice(Some(notice)));
            }
        }
        let nomination = Nomination { gpus, victims, fits_elsewhere: FitMemo::default() };
        let change = PlanChange::Nominate { nominee: preemptor.sequence(), nomination, cursor };
        Step::ChangeNotices { allocations, change }
    }

    /// The new notice of a victim; `None` if the notice that it has stays as it is.
    fn notice_for(
        &self,
        victim: &Allocation,
        preemptor: &PendingEntry,
        grace_seconds: u32,
    ) -> Option<Notice> {
        let id = self.allocation_of(preemptor).id.clone();
        let cause = if self.quotas.queue_of(&victim.spec) == preemptor.queue {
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

    /// Withdraws the needless notices, and lets the search rest. It has got to `cursor` in a list
    /// of this many `preemptors`.
    fn rest(&self, cursor: SearchCursor, preemptors: usize) -> Step {
        let is_pass_over = cursor.failures >= preemptors;
        // A change in the middle of a pass has not been seen by the pass's first part.
        let began_earlier = self.plan.cursor.failures > 0;
        let has_missed_changes = cursor.has_unseen_changes && began_earlier;
        // With no failure counted, nothing else would tell that the pass is still to be done.
        let is_at_start = !is_pass_over && cursor.failures == 0;
        let change = PlanChange::RestSearch(SearchCursor {
            has_unseen_changes: has_missed_changes || is_at_start,
            not_before: self.now.saturating_add(REST),
            searches: 0,
            failures: if is_pass_over { 0 } else { cursor.failures },
        });

        let spared = self.plan.needless_notices.iter().map(|&victim| self.allocations.live(victim));
        let allocations = spared.map(|victim| victim.with_notice(None)).collect();
        Step::ChangeNotices { allocations, change }
    }
}

/// Steps 5 and 6.
impl AdmissionView<'_> {
    /// The next step of the oldest nominee that can take one.
    pub(super) fn advance_nominations(&self, limits: &Limits) -> Option<Step> {
        for (&sequence, nomination) in &self.plan.nominations {
            let nominee = self.allocations.live(sequence);
            // 6. Grant the nominee.
            if nomination.is_cleared() {
                return Some(self.grant_nominee(limits, nominee));
            }
            // 5. Mark the nomination as cleared.
            if nomination.victims.is_empty() && !self.has_held_back_gpus(nomination) {
                return Some(Step::Replan(PlanChange::MarkCleared(sequence)));
            }
            if let Some(granted) = self.grant_elsewhere(limits, nominee, nomination) {
                return Some(Step::Grant(granted));
            }
        }
        None
    }

    fn has_held_back_gpus(&self, nomination: &Nomination) -> bool {
        nomination.gpus.iter().any(|&(id, gpus)| self.inventory[id].gpus.held_back.intersects(gpus))
    }

    /// Grants a nominee whose GPUs are cleared, or drops the nomination if that cannot be done.
    fn grant_nominee(&self, limits: &Limits, nominee: &Allocation) -> Step {
        let entry = self.entry_of(nominee);
        // The cluster may have shrunk, and the queue's maximum with it.
        if limits.have_room_for_nominee(&entry) {
            if let Some(granted) = self.grant_higher_priority(limits, &entry) {
                return Step::GrantInstead { nominee: nominee.sequence, granted };
            }
            if let Some(granted) = self.grant(nominee, Availability::IncludingReserved) {
                return Step::Grant(granted);
            }
        }
        Step::Replan(PlanChange::DropNomination(nominee.sequence))
    }

    /// A higher priority that has come to the nominee's queue meanwhile takes the cleared GPUs,
    /// if it can.
    fn grant_higher_priority(&self, limits: &Limits, nominee: &PendingEntry) -> Option<Allocation> {
        let (higher, _) = self.first_pending(|entry| {
            // The limits still count the nominee, whose room under them the entry would take over.
            let takes_nominees_room = entry.gpus <= nominee.gpus && entry.user == nominee.user;
            entry.queue == nominee.queue
                && entry.priority() > nominee.priority()
                && (takes_nominees_room || limits.check(entry, false).is_ok())
        })?;
        let availability = self.availability_for(&higher, self.reserved_for().as_ref(), false);
        self.grant(self.allocation_of(&higher), availability)
    }

    /// Grants a nominee GPUs that have come free elsewhere, which spares its victims.
    fn grant_elsewhere(
        &self,
        limits: &Limits,
        nominee: &Allocation,
        nomination: &Nomination,
    ) -> Option<Allocation> {
        let query = PlacementQuery::of(&nominee.spec);
        let least = query.least_on_one_node();
        let availability = Availability::Unreserved;
        let fits = nomination.fits_elsewhere.fits(self.inventory, &query, &least, availability);
        if !fits || !limits.have_room_for_nominee(&self.entry_of(nominee)) {
            return None;
        }
        self.grant(nominee, availability)
    }
}

impl Cluster {
    /// What a search for victims would find for a queued allocation now; `None` if it would
    /// preempt nothing. The allocation need not have joined the pending queue.
    pub fn would_preempt(
        &self,
        allocation: &Allocation,
        now: Duration,
    ) -> Option<model::Preemption> {
        let view = self.admission_view(now);
        let entry = view.entry_of(allocation);
        let limits = Limits::new(&view);
        if allocation.state != State::Queued
            || view.quotas.settings.grace_seconds().is_none()
            || view.pending.holds_out(allocation, view.quotas)
            || limits.always_passed(&entry).is_some()
        {
            return None;
        }
        let spec = &allocation.spec;
        let found = VictimSearch::new(&view, &limits, &entry, spec).run()?;

        let mut placement = Vec::new();
        for (id, gpus) in found.gpus {
            let node = &view.inventory[id];
            let each = Request {
                policy: spec.policy,
                require: spec.require,
                ..Request::new(spec.gpus, gpus)
            };
            let request = JointRequest { each, containers: gpus.len() / spec.gpus, linked: false };
            for set in node.solver.container_sets(&request) {
                let value = node.solver.cost(set);
                placement.push(node.container(set, Cost { value, optimal: false, lower_bound: 0 }));
            }
        }
        let victims = found.victims.iter().map(|&victim| view.allocations.live(victim).id.clone());
        Some(model::Preemption { victims: victims.collect(), placement })
    }
}
