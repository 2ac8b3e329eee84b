//! Which allocation is the head of its cohort.
//!
//! A group that its user's limit holds back is *parked*, and the next user's group leads the
//! cohort. So the scheduling cycle never passes over users who are at their limit.

use std::collections::BTreeSet;

use super::PendingQueue;
use super::cohort::CohortId;
use super::line::UserQuota;
use crate::cluster::admission::entry::{PendingEntry, QueueKey};
use crate::cluster::admission::quotas::{QueueId, Quotas, User};
use crate::cluster::model::Allocation;

/// Whether a user's limit keeps room for the user's `first` allocation from a `later` one. It does
/// unless the first is too large for the queue's guarantee, and the later one is not.
pub(in crate::cluster::admission) fn keeps_room_from(
    first: &PendingEntry,
    later: &PendingEntry,
    guarantee: usize,
) -> bool {
    let may_claim_past_first = later.charge <= guarantee && guarantee < first.charge;
    first.key < later.key && !may_claim_past_first
}

impl PendingQueue {
    /// Changes the allocations of a group, and all that follows from its first.
    pub(super) fn edit_group(
        &mut self,
        id: CohortId,
        user: &User,
        edit: impl FnOnce(&mut BTreeSet<QueueKey>) -> bool,
    ) {
        let cohort = &mut self.cohorts[id];
        let group = cohort.groups.entry(user.clone()).or_default();
        let old = group.keys.first().copied();
        edit(&mut group.keys);
        let new = group.keys.first().copied();
        if old == new {
            return;
        }

        if let Some(old) = old {
            cohort.unparked.remove(&old);
        }
        match new {
            Some(new) if !group.is_parked => drop(cohort.unparked.insert(new, user.clone())),
            Some(_) => {}
            None => drop(cohort.groups.remove(user)),
        }

        let queue = cohort.key.queue;
        let line = self.lines.get_mut(&queue).expect("a cohort is in a line");
        if line.tells_users_apart {
            let groups = line.groups_by_user.entry(user.clone()).or_default();
            if let Some(old) = old {
                groups.remove(&old);
            }
            groups.extend(new.map(|new| (new, id)));
            if groups.is_empty() {
                line.groups_by_user.remove(user);
            }
            self.users_to_review.insert((queue, user.clone()));
        }
        self.relist(id);
    }

    /// Lists a cohort under its present head, or not at all if it has none.
    pub(super) fn relist(&mut self, id: CohortId) {
        let cohort = &mut self.cohorts[id];
        let class = &self.classes[cohort.key.class];
        let head = cohort.unparked.first_key_value().filter(|_| class.can_ever_fit);
        let new = head.map(|(&key, _)| key);
        let old = cohort.head.as_ref().map(|&(key, _)| key);
        if old == new {
            return;
        }
        self.heads_version += 1;
        cohort.head = head.map(|(&key, user)| (key, user.clone()));

        let queue = cohort.key.queue;
        let line = self.lines.get_mut(&queue).expect("a cohort is in a line");
        let worklist = line.worklist_mut(cohort.key.is_nominated);
        if let Some(old) = old {
            worklist.remove(old, cohort.is_unfit, class);
        }
        // A head that is further ahead may use reserved GPUs that the old one could not.
        if old.is_none() || new < old {
            cohort.is_unfit = false;
            cohort.unfit_at.set(None);
        }
        if let Some(new) = new {
            worklist.insert(new, id, cohort.is_unfit, class);
        }

        if !cohort.key.is_nominated {
            if let Some(old) = old {
                line.heads.remove(&old);
            }
            line.heads.extend(new.map(|new| (new, id)));
            self.pools.replace_head(class.pool, (queue, id), old, new);
        }
    }

    /// Notes that an allocation has changed what counts against its user's limit.
    pub fn note_usage_of(&mut self, allocation: &Allocation, quotas: &Quotas) {
        let user = &allocation.spec.user;
        if let Some(queue) = quotas.find(&allocation.spec)
            && self.lines.get(&queue).is_some_and(|line| line.groups_by_user.contains_key(user))
        {
            self.users_to_review.insert((queue, user.clone()));
        }
    }

    /// The allocation that room is kept for under a user's limit.
    pub(in crate::cluster::admission) fn first_of_user<'a>(
        &self,
        queue: QueueId,
        user: &'a User,
        quotas: &Quotas,
    ) -> Option<PendingEntry<'a>> {
        let largest_request = UserQuota::of(queue, quotas)?.largest_request;
        self.groups_of(queue, user).find_map(|(key, id)| {
            let cohort = &self.cohorts[id];
            let can_be_granted =
                cohort.key.charge <= largest_request && self.class_of(cohort).can_ever_fit;
            (can_be_granted && !cohort.key.is_nominated).then(|| cohort.entry(key, user))
        })
    }

    /// Parks the groups that their users' limits now hold back, and lets the others go.
    pub(in crate::cluster::admission) fn review_users(&mut self, quotas: &Quotas) {
        while let Some((queue, user)) = self.users_to_review.pop_first() {
            let Some(quota) = UserQuota::of(queue, quotas) else { continue };
            let room = quota.limit.saturating_sub(quotas[queue].used_by(&user));
            let first = self.first_of_user(queue, &user, quotas);
            for (key, id) in self.groups_of(queue, &user).collect::<Vec<_>>() {
                let cohort = &self.cohorts[id];
                let entry = cohort.entry(key, &user);
                let kept = first.filter(|first| keeps_room_from(first, &entry, quota.guarantee));
                let is_held_back = entry.charge + kept.map_or(0, |first| first.charge) > room;
                // A nominee counts against the limit already.
                self.set_parked(id, &user, key, is_held_back && !cohort.key.is_nominated);
            }
        }
    }

    fn set_parked(&mut self, id: CohortId, user: &User, first: QueueKey, is_parked: bool) {
        let cohort = &mut self.cohorts[id];
        let Some(group) = cohort.groups.get_mut(user) else { return };
        if group.is_parked == is_parked {
            return;
        }
        group.is_parked = is_parked;
        if is_parked {
            cohort.unparked.remove(&first);
        } else {
            cohort.unparked.insert(first, user.clone());
        }
        self.relist(id);
    }
}
