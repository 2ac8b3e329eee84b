//! The maximum of each queue and user.
//!
//! Under each limit, room is kept for the first pending allocation. Otherwise small jobs could
//! hold a queue at its limit, and a large job out, for ever.

use super::entry::PendingEntry;
use super::pending::{CohortId, keeps_room_from};
use super::quotas::{QueueId, User};
use super::view::AdmissionView;

/// One limit: that of a queue, or that of one user in a queue. Amounts are charges.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Limit<'a> {
    pub queue: QueueId,
    pub user: Option<&'a User>,
    /// What is held, and what nominees are yet to get.
    pub used: usize,
    pub nominated: usize,
    pub maximum: usize,
}

impl Limit<'_> {
    fn is_passed_by(&self, more: usize) -> bool {
        self.used + more > self.maximum
    }

    pub fn held(&self) -> usize {
        self.used - self.nominated
    }
}

/// A limit that an allocation would pass.
pub(crate) struct Excess<'a> {
    pub limit: Limit<'a>,
    /// The allocation that room is kept for, if only that room is lacking.
    pub kept_for: Option<PendingEntry<'a>>,
}

/// The limits at one instant.
pub(crate) struct Limits<'a> {
    view: AdmissionView<'a>,
}

impl<'a> Limits<'a> {
    pub fn new(view: &AdmissionView<'a>) -> Self {
        Self { view: *view }
    }

    /// The limits on an entry, innermost first.
    pub fn on(&self, entry: &PendingEntry<'a>) -> impl Iterator<Item = Limit<'a>> {
        let leaf = &self.view.quotas[entry.queue];
        let of_user = leaf.quota.user_limit.map(|maximum| Limit {
            queue: entry.queue,
            user: Some(entry.user),
            used: leaf.used_by(entry.user),
            nominated: leaf.nominated_for(entry.user),
            maximum,
        });
        of_user.into_iter().chain(leaf.limited.iter().map(|&queue| self.of_queue(queue)))
    }

    fn of_queue(&self, id: QueueId) -> Limit<'a> {
        let queue = &self.view.quotas[id];
        let maximum = queue.quota.maximum;
        Limit { queue: id, user: None, used: queue.used(), nominated: queue.nominated(), maximum }
    }

    /// Checks that an entry may be granted now.
    pub fn check(&self, entry: &PendingEntry<'a>) -> Result<(), Excess<'a>> {
        self.check_with(entry, |first| self.view.backfills(entry, first.sequence()))
    }

    /// Whether an entry may have a reservation: whether it could be granted whenever it fits.
    pub fn allow_reservation(&self, entry: &PendingEntry<'a>) -> bool {
        self.check_with(entry, |_| false).is_ok()
    }

    /// An entry may use the room of an allocation that it `ends_before`.
    fn check_with(
        &self,
        entry: &PendingEntry<'a>,
        ends_before: impl Fn(&PendingEntry) -> bool,
    ) -> Result<(), Excess<'a>> {
        if let Some(limit) = self.on(entry).find(|limit| limit.is_passed_by(entry.charge)) {
            return Err(Excess { limit, kept_for: None });
        }
        for limit in self.on(entry) {
            let Some(first) = self.first_under(&limit) else { continue };
            if !limit.is_passed_by(entry.charge + first.charge) {
                continue;
            }
            let is_room_kept = match limit.user {
                Some(_) => {
                    keeps_room_from(&first, entry, self.view.quotas.guarantee_of(entry.queue))
                }
                None => {
                    self.view.is_ahead(&first, entry)
                        && !self.view.outranks(entry, &first)
                        && !ends_before(&first)
                }
            };
            // A reservation would be of no use if the order's shifts could keep its holder out.
            if is_room_kept && !self.view.plan.unpinned_holders.contains(&entry.sequence()) {
                return Err(Excess { limit, kept_for: Some(first) });
            }
        }
        Ok(())
    }

    /// A limit that an entry passes even if nothing else runs.
    pub fn always_passed(&self, entry: &PendingEntry<'a>) -> Option<Limit<'a>> {
        self.on(entry).find(|limit| entry.charge > limit.maximum)
    }

    /// Whether a nominee stays within its limits beside what is held now, whatever the other
    /// nominees are to get.
    pub fn have_room_for_nominee(&self, nominee: &PendingEntry<'a>) -> bool {
        self.on(nominee).all(|limit| limit.held() + nominee.charge <= limit.maximum)
    }

    /// A quick check for a queue in which nothing can be granted: a limit on it is reached, or all
    /// in it wait behind an allocation that is itself over that limit. An allocation with a
    /// reservation may be granted all the same.
    pub fn is_blocked(&self, queue: QueueId) -> bool {
        self.view.quotas[queue].limited.iter().any(|&limited| {
            let limit = self.of_queue(limited);
            limit.is_passed_by(1)
                || self.first_under(&limit).is_some_and(|first| {
                    limit.is_passed_by(first.charge) && !self.may_outrank(queue, &first)
                })
        })
    }

    /// Whether the guarantee of a queue may let one of its allocations outrank an entry.
    fn may_outrank(&self, queue: QueueId, entry: &PendingEntry) -> bool {
        let quotas = self.view.quotas;
        let could_be_outranked = if queue == entry.queue {
            entry.charge > quotas.guarantee_of(queue)
        } else {
            !self.view.is_within_guarantee(entry)
        };
        could_be_outranked && quotas.is_within_guarantee(queue, 1)
    }

    /// The pending allocation that room is kept for under a limit.
    fn first_under(&self, limit: &Limit<'a>) -> Option<PendingEntry<'a>> {
        if let Some(user) = limit.user {
            return self.view.pending.first_of_user(limit.queue, user, self.view.quotas);
        }
        let find = || self.find_first_under(limit.queue);
        self.view.pending.first_under_limit(limit.queue, self.view.quotas, find)
    }

    /// The first pending allocation under a queue's limit that no other limit stops before that
    /// one does. The heads of the lines are within their users' limits.
    fn find_first_under(&self, limited: QueueId) -> Option<CohortId> {
        let AdmissionView { pending, quotas, .. } = self.view;
        let mut first: Option<PendingEntry> = None;
        for (queue, line) in pending.lines_from(limited) {
            let leaf = &quotas[queue];
            if !leaf.path.contains(&limited) {
                break;
            }
            if first.is_some_and(|first| quotas.compare(queue, first.queue).is_gt()) {
                continue;
            }
            let inner = leaf.limited.iter().take_while(|&&inner| inner != limited);
            let rooms = inner
                .map(|&inner| quotas[inner].quota.maximum.saturating_sub(quotas[inner].used()));
            let room = rooms.fold(leaf.quota.maximum, usize::min);
            if room == 0 {
                continue;
            }
            let mut heads = line.heads.values().map(|&id| pending.cohort(id).head());
            let Some(head) = heads.find(|head| head.charge <= room) else { continue };
            if first.is_none_or(|first| self.view.is_ahead(&head, &first)) {
                first = Some(head);
            }
        }
        first.map(|first| pending.find(first.sequence()).0)
    }
}
