//! The scheduling cycle. It runs after every command, again and again until it has nothing to do.
//!
//! Each run decides at most one [`Step`], which is applied before the next run. So every decision
//! sees the effect of all earlier ones.

use super::entry::PendingEntry;
use super::limits::Limits;
use super::step::Step;
use super::view::AdmissionView;
use crate::resources::Availability;

/// A pending allocation that can be granted now.
struct Grantable<'a> {
    entry: PendingEntry<'a>,
    /// The GPUs that the allocation may have.
    availability: Availability,
}

impl<'a> AdmissionView<'a> {
    /// Runs the cycle once. `None` means that nothing more can be done for the pending allocations.
    pub fn run_cycle(&self) -> Option<Step> {
        let limits = Limits::new(self);

        // 1. A preemption that is under way goes on. Its nominee has the first choice of GPUs.
        if let Some(step) = self.advance_nominations(&limits) {
            return Some(step);
        }

        if !self.is_everything_blocked(&limits) {
            // 2. Find the first pending allocation that fits and is within its limits.
            let next = self.first_grantable(&limits);

            // 3. An allocation ahead of that one, which does not fit, first gets the reservation.
            let next_entry = next.as_ref().map(|next| &next.entry);
            if let Some(change) = self.update_reservation(&limits, next_entry) {
                return Some(Step::Replan(change));
            }

            // 4. Grant the allocation of step 2.
            if let Some(next) = next
                && let Some(granted) =
                    self.grant(self.allocation_of(&next.entry), next.availability)
            {
                return Some(Step::Grant(granted));
            }
        }

        // 5. Nothing can be granted. Search for victims, if a search is due.
        self.start_preemption(&limits)
    }

    /// A quick check for the usual case of a full cluster, or of no pending allocation at all.
    fn is_everything_blocked(&self, limits: &Limits) -> bool {
        self.plan.reservation.is_none()
            && self.pending.queues().all(|(queue, _)| limits.is_blocked(queue))
    }

    /// The first pending allocation that can be granted now.
    ///
    /// The allocations of a group fit alike and have the same limits. So only these can be the
    /// first: a group's own first, its first that backfills, and the one with the reservation.
    fn first_grantable(&self, limits: &Limits) -> Option<Grantable<'a>> {
        let reserved_for = self.reserved_for();
        let backfill_window = self.backfill_window();
        let mut first: Option<Grantable> = None;

        for class in self.pending.classes() {
            if !class.may_fit(self.inventory) {
                continue;
            }
            let mut consider = |entry: PendingEntry<'a>| {
                if first.as_ref().is_some_and(|first| !self.is_ahead(&entry, &first.entry)) {
                    return;
                }
                let backfills = backfill_window.is_some_and(|window| entry.ends_within(window));
                if limits.check(&entry, backfills).is_err() {
                    return;
                }
                let availability = self.availability_for(&entry, reserved_for.as_ref(), backfills);
                if class.fits(self.inventory, availability) {
                    first = Some(Grantable { entry, availability });
                }
            };

            for group in class.groups() {
                if limits.is_blocked(group.first().queue) {
                    continue;
                }
                consider(group.first());
                if let Some(window) = backfill_window
                    && let Some(short) = group.first_ending_within(window)
                {
                    consider(short);
                }
            }
            if let Some(entry) = reserved_for
                && class.contains(&entry)
            {
                consider(entry);
            }
        }
        first
    }
}
