//! Finds the first pending allocation that can be granted now.
//!
//! Only the heads of cohorts are tried: the unchecked ones, and the unfit ones that an opened node
//! could help. Each cohort that does not fit is stamped, so that no later run of the cycle tries it
//! again before another node opens.

use itertools::Itertools;
use smallvec::SmallVec;

use super::entry::PendingEntry;
use super::limits::Limits;
use super::pending::{Class, Cohort, CohortId, OpenedRoom, Worklist};
use super::view::AdmissionView;
use crate::cluster::model::Node;
use crate::cluster::placement::Access;
use crate::resources::{Availability, Headroom};

/// With more opened nodes than this, asking the index is quicker than asking each.
const MAX_ASKED_NODES: usize = 16;

pub(super) struct GrantableSearch<'a, 'b> {
    view: &'b AdmissionView<'a>,
    limits: &'b Limits<'a>,
    /// The opened nodes that still have anything available; `None` if there are many.
    opened: Option<SmallVec<[&'a Node; 4]>>,
    /// `None` if no opened node has anything available.
    room: Option<OpenedRoom>,
}

impl<'a, 'b> GrantableSearch<'a, 'b> {
    pub fn new(view: &'b AdmissionView<'a>, limits: &'b Limits<'a>) -> Self {
        let ids = view.pending.opened();
        if ids.len() > MAX_ASKED_NODES {
            let room = OpenedRoom { gpus: usize::MAX, headroom: Headroom::UNLIMITED };
            return Self { view, limits, opened: None, room: Some(room) };
        }
        let mut opened = SmallVec::new();
        let mut room = OpenedRoom::default();
        for &id in ids {
            let node = &view.inventory[id];
            let gpus = node.gpus.available(Availability::IncludingReserved).len();
            let headroom = node.open_headroom();
            if gpus > 0 || headroom != Headroom::default() {
                room = OpenedRoom {
                    gpus: room.gpus.max(gpus),
                    headroom: room.headroom.most(headroom),
                };
                opened.push(node);
            }
        }
        let room = (!opened.is_empty()).then_some(room);
        Self { view, limits, opened: Some(opened), room }
    }

    /// The first pending allocation that fits and is within its limits. Nominees do not count.
    pub fn first(&self) -> Option<PendingEntry<'a>> {
        let quotas = self.view.quotas;
        let mut first = self.first_holder();
        let lines = self.view.pending.lines();
        let mut lines: SmallVec<[_; 16]> =
            lines.filter(|(_, line)| line.worklist.has_work(self.room.is_some())).collect();
        // A find in the line that is served first spares the search of all others.
        let foremost = lines.iter().position_min_by(|one, other| quotas.compare(one.0, other.0));
        if let Some(foremost) = foremost {
            lines.swap(0, foremost);
        }
        for (queue, line) in lines {
            let is_behind = |first: PendingEntry| quotas.compare(queue, first.queue).is_gt();
            if !first.is_some_and(is_behind) && !self.limits.is_blocked(queue) {
                self.search(&line.worklist, &mut first);
            }
        }
        first
    }

    /// The first nominee that fits on GPUs which have come free elsewhere.
    pub fn first_nominee(&self) -> Option<PendingEntry<'a>> {
        let mut first = None;
        if !self.view.plan.nominations.is_empty() {
            for (_, line) in self.view.pending.lines() {
                self.search(&line.nominees, &mut first);
            }
        }
        first
    }

    /// The unfit cohorts that an opened node could help, and that the search has not tried.
    pub fn missed_cohorts(&self) -> Vec<CohortId> {
        let mut missed = Vec::new();
        if self.room.is_none() {
            return missed;
        }
        for (queue, line) in self.view.pending.lines() {
            let is_limited = !self.view.quotas[queue].limited.is_empty();
            if !is_limited && self.view.plan.nominations.is_empty() {
                continue;
            }
            let worklists =
                [&line.nominees].into_iter().chain(is_limited.then_some(&line.worklist));
            for id in worklists.flat_map(|worklist| self.unfit_of(worklist)).flatten() {
                let cohort = self.view.pending.cohort(id);
                let class = self.view.pending.class_of(cohort);
                if !self.is_stamped(cohort) && self.could_help(class, Access::INCLUDING_RESERVED) {
                    missed.push(id);
                }
            }
        }
        missed
    }

    /// The first unpinned holder of a reservation that can be granted. A holder need not be the
    /// head of its cohort, and its queue may be blocked for all others.
    fn first_holder(&self) -> Option<PendingEntry<'a>> {
        let AdmissionView { plan, pending, inventory, .. } = *self.view;
        let mut first: Option<PendingEntry> = None;
        for holder in &plan.unpinned_holders {
            let stamp = &plan.reservations[holder].unfit_at;
            if stamp.get() == Some(inventory.openings()) {
                continue;
            }
            let was_unfit = stamp.take().is_some();
            let (cohort, entry) = pending.find(*holder);
            let class = pending.class_of(pending.cohort(cohort));
            let may_use = |holder| self.view.may_use_reservation(&entry, holder);
            let access = Access::Now(&may_use);
            if was_unfit && !self.could_help(class, access) {
                stamp.set(Some(inventory.openings()));
                continue;
            }
            let is_ahead = first.is_none_or(|first| self.view.is_ahead(&entry, &first));
            if !is_ahead || self.limits.check(&entry).is_err() {
                continue;
            }
            if self.fits(&entry, class, access) {
                first = Some(entry);
            } else {
                stamp.set(Some(inventory.openings()));
            }
        }
        first
    }

    /// Replaces `first` by the first grantable head of a worklist, if that is ahead of it.
    fn search(&self, worklist: &'a Worklist, first: &mut Option<PendingEntry<'a>>) {
        self.search_list(worklist, worklist.unchecked.values().copied(), false, first);
        for unfit in self.unfit_of(worklist) {
            self.search_list(worklist, unfit, true, first);
        }
    }

    /// The unfit cohorts of a worklist that an opened node may help, in lists that are in order.
    fn unfit_of(
        &self,
        worklist: &Worklist,
    ) -> impl Iterator<Item = impl Iterator<Item = CohortId>> {
        let AdmissionView { inventory, pending, .. } = *self.view;
        let has_opened = move |target| {
            let opened = self.opened.as_deref();
            opened
                .is_none_or(|nodes| pending.target(target).has_opened(nodes, inventory.openings()))
        };
        self.room.iter().flat_map(move |room| worklist.unfit_within(room, has_opened))
    }

    fn search_list(
        &self,
        worklist: &Worklist,
        cohorts: impl Iterator<Item = CohortId>,
        are_unfit: bool,
        first: &mut Option<PendingEntry<'a>>,
    ) {
        for id in cohorts {
            let cohort = self.view.pending.cohort(id);
            let head = cohort.head();
            if first.is_some_and(|first| !self.view.is_ahead(&head, &first)) {
                break;
            }
            if self.is_grantable(cohort, &head, are_unfit) {
                *first = Some(head);
                break;
            }
            if !are_unfit && self.is_stamped(cohort) {
                worklist.has_findings.set(true);
            }
        }
    }

    fn is_stamped(&self, cohort: &Cohort) -> bool {
        cohort.unfit_at.get() == Some(self.view.inventory.openings())
    }

    /// Whether a cohort's head can be granted. If it `was_unfit`, it needs an opened node.
    fn is_grantable(&self, cohort: &Cohort, head: &PendingEntry<'a>, was_unfit: bool) -> bool {
        self.view.inventory.count_steps(1);
        if self.is_stamped(cohort) {
            return false;
        }
        let class = self.view.pending.class_of(cohort);
        let is_nominee = cohort.key.is_nominated;
        let may_use = |holder| self.view.may_use_reservation(head, holder);
        let access = Access::Now(&may_use);

        if !was_unfit || self.could_help(class, access) {
            let is_within_limits = match is_nominee {
                true => self.limits.have_room_for_nominee(head),
                false => self.limits.check(head).is_ok(),
            };
            if !is_within_limits {
                return false;
            }
            if self.fits(head, class, access) {
                return true;
            }
        }
        cohort.unfit_at.set(Some(self.view.inventory.openings()));
        false
    }

    /// A quick check that never says no if an opened node has room for a container of a class.
    fn could_help(&self, class: &Class, access: Access) -> bool {
        let Some(opened) = &self.opened else { return true };
        let openings = Some(self.view.inventory.openings());
        if class.unhelped_at.get() == openings {
            return false;
        }
        let has_room = |node: &&Node| {
            let availability = access.on(node);
            node.gpus.available(availability).len() >= class.query.whole_gpus()
                && class.least.score(node, availability).is_ok()
        };
        let could_help = opened.iter().any(has_room);
        // Another cohort of the class may have a claim to what is reserved.
        if !could_help && opened.iter().all(|node| node.reserved_for.is_none()) {
            class.unhelped_at.set(openings);
        }
        could_help
    }

    fn fits(&self, entry: &PendingEntry, class: &Class, access: Access) -> bool {
        self.view.inventory.fits(&self.view.query_for(entry, class), access)
    }
}
