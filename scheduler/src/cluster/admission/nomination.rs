//! What follows once victims have notice: steps 5 and 6 of the way that `preemption` describes.

use super::entry::PendingEntry;
use super::grantable::GrantableSearch;
use super::limits::Limits;
use super::plan::{Nomination, PlanChange};
use super::step::Step;
use super::view::AdmissionView;
use crate::cluster::model::Allocation;
use crate::cluster::placement::Access;

impl<'a> AdmissionView<'a> {
    /// The next step of the oldest nominee that is ready, or else of one that fits elsewhere.
    pub(super) fn advance_nominations(
        &self,
        limits: &Limits<'a>,
        search: &GrantableSearch<'a, '_>,
    ) -> Option<Step> {
        if let Some(&nominee) = self.plan.ready_nominees.first() {
            let nomination = &self.plan.nominations[&nominee];
            if !nomination.is_cleared {
                return Some(Step::Replan(PlanChange::MarkCleared(nominee)));
            }
            return Some(self.grant_nominee(limits, self.allocations.live(nominee), nomination));
        }
        // GPUs that have come free elsewhere spare the nominee's victims.
        let nominee = search.first_nominee()?;
        self.grant_in_turn(self.allocation_of(&nominee), &nominee).map(Step::Grant)
    }

    /// Grants a nominee whose GPUs are cleared, or drops the nomination if that cannot be done.
    fn grant_nominee(
        &self,
        limits: &Limits<'a>,
        nominee: &'a Allocation,
        nomination: &Nomination,
    ) -> Step {
        let entry = self.entry_of(nominee);
        // The cluster may have shrunk, and the queue's maximum with it.
        if limits.have_room_for_nominee(&entry) {
            if let Some(granted) = self.grant_higher_priority(limits, &entry) {
                return Step::GrantInstead { nominee: nominee.sequence, granted };
            }
            // A reservation on a nominated node has no right to the cleared GPUs.
            let nodes = nomination.shares.iter().map(|share| &self.inventory[share.node]);
            let passed: Vec<u64> = nodes.filter_map(|node| node.reserved_for).collect();
            let may_use =
                |holder| passed.contains(&holder) || self.may_use_reservation(&entry, holder);
            if let Some(granted) = self.grant(nominee, Access::Now(&may_use)) {
                return Step::Grant(granted);
            }
        }
        Step::Replan(PlanChange::DropNomination(nominee.sequence))
    }

    /// A higher priority that has come to the nominee's queue meanwhile takes the cleared GPUs,
    /// if it can.
    fn grant_higher_priority(
        &self,
        limits: &Limits<'a>,
        nominee: &PendingEntry<'a>,
    ) -> Option<Allocation> {
        let (_, line) = self.pending.lines_from(nominee.queue).next()?;
        let heads = line.heads.values().map(|&id| self.pending.cohort(id).head());
        // The nominee's own room under its user's limit may be all that holds that user back.
        let of_same_user = self.pending.first_of_user(nominee.queue, nominee.user, self.quotas);
        let is_higher = |entry: &PendingEntry| entry.priority() > nominee.priority();
        let is_within_limits = |entry: &PendingEntry<'a>| {
            // The limits still count the nominee, whose room under them the entry would take over.
            let takes_nominees_room = entry.charge <= nominee.charge && entry.user == nominee.user;
            takes_nominees_room || limits.check(entry).is_ok()
        };
        let first_head = heads.take_while(is_higher).find(is_within_limits);
        let of_same_user = of_same_user.filter(is_higher).filter(is_within_limits);
        let higher = first_head.into_iter().chain(of_same_user).min_by_key(|entry| entry.key)?;
        self.grant_in_turn(self.allocation_of(&higher), &higher)
    }
}
