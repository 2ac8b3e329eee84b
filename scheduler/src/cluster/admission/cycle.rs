//! The scheduling cycle. It runs after every command that changes something, again and again until
//! it has nothing to do.
//!
//! Each run decides at most one [`Step`], which is applied before the next run. So every decision
//! sees the effect of all earlier ones.

use std::time::Duration;

use super::editor::PlanEditor;
use super::grantable::GrantableSearch;
use super::limits::Limits;
use super::pending::CohortId;
use super::preemption::SearchBudget;
use super::reservation::Reviews;
use super::step::Step;
use super::view::AdmissionView;

/// What a run has learnt on its way, which spares later runs the same work.
#[derive(Default)]
struct Findings {
    reviews: Reviews,
    /// Set if nothing can be granted: the cohorts that a limit kept from the opened nodes.
    missed: Option<Vec<CohortId>>,
}

impl PlanEditor<'_> {
    /// Runs the cycle once. `None` means that nothing more can be done for the pending allocations.
    pub fn run_cycle(&mut self, now: Duration, budget: &mut SearchBudget) -> Option<Step> {
        self.give_up_overdue_nominations(now);
        loop {
            // 1. Wake the pending allocations that the latest changes can help.
            self.catch_up();
            if !self.pending.is_worth_a_look(self.quotas) && self.plan.ready_nominees.is_empty() {
                break;
            }
            self.pending.has_news = true;

            // 2 to 5. Grant, or reserve.
            let mut findings = Findings::default();
            let step = self.view(now).grant_or_reserve(&mut findings);
            self.file(findings);
            if step.is_some() {
                return step;
            }

            // 6. The steps so far may have given some allocations a claim to reserved GPUs.
            self.pending.has_news = self.catch_up_with_quotas();
            if !self.pending.has_news {
                break;
            }
        }

        // 7. Nothing can be granted. Search for victims, if a search is due.
        self.search_for_victims(now, budget)
    }

    fn file(&mut self, findings: Findings) {
        for (pool, blockers) in findings.reviews {
            self.pending.pools.end_review(pool, blockers);
        }
        if let Some(missed) = findings.missed {
            self.pending.close_openings(&missed);
        }
        self.pending.file_unfit(self.inventory.openings());
    }
}

impl AdmissionView<'_> {
    fn grant_or_reserve(&self, findings: &mut Findings) -> Option<Step> {
        let limits = Limits::new(self);
        let search = GrantableSearch::new(self, &limits);

        // 2. A preemption that is under way goes on. Its nominee has the first choice of GPUs.
        if let Some(step) = self.advance_nominations(&limits, &search) {
            return Some(step);
        }

        // 3. Find the first pending allocation that fits and is within its limits.
        let next = search.first();
        if next.is_none() {
            findings.missed = Some(search.missed_cohorts());
        }

        // 4. An allocation ahead of that one, which does not fit, first gets a reservation.
        if let Some(change) =
            self.update_reservations(&limits, next.as_ref(), &mut findings.reviews)
        {
            return Some(Step::Replan(change));
        }

        // 5. Grant the allocation of step 3.
        let next = next?;
        self.grant_in_turn(self.allocation_of(&next), &next).map(Step::Grant)
    }
}
