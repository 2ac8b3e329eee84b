//! Which cohorts a change to the cluster concerns. To *wake* a cohort is to make it unchecked.

use std::ops::RangeInclusive;

use super::PendingQueue;
use super::class::ClassId;
use super::cohort::CohortId;
use super::line::QuotaSummary;
use crate::cluster::admission::quotas::{QueueId, Quotas};
use crate::cluster::placement::{Inventory, NodeChanges};
use crate::resources::Availability;

/// The allocations of a queue that have lost their claim to its guarantee, by their charges.
pub(in crate::cluster::admission) struct LostClaims {
    pub queue: QueueId,
    pub charges: RangeInclusive<usize>,
}

impl PendingQueue {
    /// Follows some changes to the nodes.
    pub(in crate::cluster::admission) fn follow_nodes(
        &mut self,
        changes: &NodeChanges,
        inventory: &Inventory,
    ) {
        if changes.domains || !changes.lasting.is_empty() {
            self.has_news = true;
            for class in self.classes.follow(changes, inventory) {
                self.wake_class(class);
                self.review_users_of(class);
                self.pools.review_afresh(self.classes[class].pool);
            }
        }
        for &id in &changes.opened {
            let node = &inventory[id];
            let available = node.gpus.available(Availability::IncludingReserved);
            if node.closure().is_none() && self.classes.has_container_within(available.len()) {
                self.has_news = true;
                self.opened.insert(id);
            }
            for class in self.classes.pinned_to(&node.name).collect::<Vec<_>>() {
                self.has_news = true;
                self.wake_class(class);
                self.pools.review(self.classes[class].pool);
            }
        }
    }

    fn wake_class(&mut self, class: ClassId) {
        for id in self.classes[class].cohorts.clone() {
            self.relist(id);
            self.wake(id);
        }
    }

    fn review_users_of(&mut self, class: ClassId) {
        for &id in &self.classes[class].cohorts {
            let cohort = &self.cohorts[id];
            let users = cohort.groups.keys().map(|user| (cohort.key.queue, user.clone()));
            self.users_to_review.extend(users);
        }
    }

    /// Follows the quotas of the queues, and says whether anything has to be looked at again.
    ///
    /// An allocation within its guarantee outranks one that would borrow. So allocations that gain
    /// a claim are woken here, and the caller deals with the reservations of those in `lost`.
    pub(in crate::cluster::admission) fn follow_quotas(
        &mut self,
        quotas: &Quotas,
        has_reservations: bool,
        lost: &mut Vec<LostClaims>,
    ) -> bool {
        let mut to_wake = Vec::new();
        for (&queue, line) in &mut self.lines {
            let version = quotas.version_around(queue);
            if std::mem::replace(&mut line.seen_version, version) == version {
                continue;
            }
            let new = QuotaSummary::of(queue, quotas);
            if new == line.seen {
                continue;
            }
            let old = std::mem::replace(&mut line.seen, new.clone());
            let largest = line.largest_request();

            if new.per_user != old.per_user {
                let users = line.groups_by_user.keys().map(|user| (queue, user.clone()));
                self.users_to_review.extend(users);
            }
            let mut gains = Vec::new();
            for (&old_room, &new_room) in old.model_rooms.iter().zip(&new.model_rooms) {
                gains.push(old_room + 1..=new_room.min(largest));
            }
            if has_reservations {
                gains.push(old.headroom + 1..=new.headroom.min(largest));
                for (old, new) in [(old.headroom, new.headroom), (old.guarantee, new.guarantee)] {
                    let charges = new + 1..=old.min(largest);
                    lost.extend((!charges.is_empty()).then_some(LostClaims { queue, charges }));
                }
            }
            for charges in gains.into_iter().filter(|charges| !charges.is_empty()) {
                let heads = line.heads.values().copied();
                to_wake.extend(heads.filter(|&id| charges.contains(&self.cohorts[id].key.charge)));
            }
        }

        let has_work = !to_wake.is_empty() || !lost.is_empty() || !self.users_to_review.is_empty();
        for id in to_wake {
            self.wake(id);
            self.pools.review(self.class_of(&self.cohorts[id]).pool);
        }
        has_work
    }

    /// Forgets the opened nodes, once the cycle finds nothing to grant. The `missed` cohorts could
    /// use one of them, but a limit kept the cycle from trying them.
    pub(in crate::cluster::admission) fn close_openings(&mut self, missed: &[CohortId]) {
        for &id in missed {
            self.wake(id);
        }
        self.opened.clear();
    }

    /// Files the unchecked cohorts that the cycle has found not to fit at this count of openings.
    pub(in crate::cluster::admission) fn file_unfit(&mut self, openings: u64) {
        let mut unfit = Vec::new();
        for worklist in self.lines.values().flat_map(|line| [&line.worklist, &line.nominees]) {
            if worklist.has_findings.take() {
                let unchecked = worklist.unchecked.values().copied();
                unfit.extend(
                    unchecked.filter(|&id| self.cohorts[id].unfit_at.get() == Some(openings)),
                );
            }
        }
        for id in unfit {
            self.set_unfit(id, true);
        }
    }

    fn wake(&mut self, id: CohortId) {
        self.cohorts[id].unfit_at.set(None);
        self.set_unfit(id, false);
    }

    fn set_unfit(&mut self, id: CohortId, is_unfit: bool) {
        let cohort = &mut self.cohorts[id];
        let was_unfit = std::mem::replace(&mut cohort.is_unfit, is_unfit);
        if was_unfit != is_unfit
            && let Some((head, _)) = cohort.head
            && let Some(line) = self.lines.get_mut(&cohort.key.queue)
        {
            let class = &self.classes[cohort.key.class];
            let worklist = line.worklist_mut(cohort.key.is_nominated);
            worklist.remove(head, was_unfit, class);
            worklist.insert(head, id, is_unfit, class);
        }
    }
}
