//! The maximum of each queue and user.
//!
//! Under each limit, room is kept for the first pending allocation. Otherwise small jobs could
//! hold a queue at its limit, and a large job out, for ever.

use std::cell::{OnceCell, RefCell};

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::entry::PendingEntry;
use super::pending::CachedFirst;
use super::quotas::{QueueId, User};
use super::view::AdmissionView;

/// One limit: that of a queue, or that of one user in a queue. Amounts are GPUs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Limit<'a> {
    pub queue: QueueId,
    pub user: Option<&'a User>,
    pub used: usize,
    pub maximum: usize,
}

impl Limit<'_> {
    fn is_passed_by(&self, more_gpus: usize) -> bool {
        self.used + more_gpus > self.maximum
    }
}

/// A limit that an allocation would pass.
pub(crate) struct Excess<'a> {
    pub limit: Limit<'a>,
    /// The allocation that room is kept for, if only that room is lacking.
    pub kept_for: Option<PendingEntry<'static>>,
}

/// The limits at one instant.
pub(crate) struct Limits<'a> {
    view: &'a AdmissionView<'a>,
    first_under_user_limit: RefCell<FxHashMap<(QueueId, User), Option<PendingEntry<'static>>>>,
    /// In order of id.
    blocked_queues: OnceCell<SmallVec<[QueueId; 16]>>,
}

impl<'a> Limits<'a> {
    pub fn new(view: &'a AdmissionView<'a>) -> Self {
        Self { view, first_under_user_limit: RefCell::default(), blocked_queues: OnceCell::new() }
    }

    /// The limits on an entry, innermost first.
    pub fn on<'b>(&self, entry: &PendingEntry<'b>) -> impl Iterator<Item = Limit<'b>> {
        let leaf = &self.view.quotas[entry.queue];
        let of_user = leaf.status.user_limit.map(|maximum| Limit {
            queue: entry.queue,
            user: Some(entry.user),
            used: leaf.used_by(entry.user),
            maximum,
        });
        let of_queues = leaf.limited.iter().map(|&queue| -> Limit<'b> { self.of_queue(queue) });
        of_user.into_iter().chain(of_queues)
    }

    fn of_queue(&self, id: QueueId) -> Limit<'static> {
        let queue = &self.view.quotas[id];
        Limit { queue: id, user: None, used: queue.used(), maximum: queue.status.maximum }
    }

    /// Whether an entry counts against a limit.
    pub fn counts_against(&self, entry: &PendingEntry, limit: &Limit) -> bool {
        self.view.quotas[entry.queue].path.contains(&limit.queue)
            && limit.user.is_none_or(|user| user == entry.user)
    }

    /// Checks that an entry may be granted now.
    pub fn check<'b>(&self, entry: &PendingEntry<'b>, backfills: bool) -> Result<(), Excess<'b>> {
        if let Some(limit) = self.on(entry).find(|limit| limit.is_passed_by(entry.gpus)) {
            return Err(Excess { limit, kept_for: None });
        }

        let reserved_for = self.view.plan.reserved_for();
        if reserved_for == Some(entry.sequence()) {
            return Ok(());
        }
        for limit in self.on(entry) {
            // A limit with room for this entry and for the largest needs no search for the first.
            if !limit.is_passed_by(entry.gpus + self.view.pending.largest_request()) {
                continue;
            }
            let Some(first) = self.first_under(&limit) else { continue };
            let ends_before_first_starts = backfills && reserved_for == Some(first.sequence());
            if limit.is_passed_by(entry.gpus + first.gpus)
                && self.view.is_ahead(&first, entry)
                && !self.view.outranks(entry, &first)
                && !ends_before_first_starts
            {
                return Err(Excess { limit, kept_for: Some(first) });
            }
        }
        Ok(())
    }

    /// A limit that an entry passes even if nothing else runs.
    pub fn always_passed<'b>(&self, entry: &PendingEntry<'b>) -> Option<Limit<'b>> {
        self.on(entry).find(|limit| entry.gpus > limit.maximum)
    }

    /// Whether a nominee stays within its limits beside what is held now, whatever the other
    /// nominees are to get.
    pub fn have_room_for_nominee(&self, nominee: &PendingEntry) -> bool {
        self.on(nominee).all(|limit| {
            let mut held = limit.used;
            for &sequence in self.view.plan.nominations.keys() {
                let other = self.view.entry_of(self.view.allocations.live(sequence));
                if self.counts_against(&other, &limit) {
                    held -= other.gpus;
                }
            }
            held + nominee.gpus <= limit.maximum
        })
    }

    /// A quick check for a queue in which nothing can be granted: a limit on it is reached, or all
    /// in it wait behind an allocation that is itself over that limit. The allocation with the
    /// reservation may be granted all the same.
    pub fn is_blocked(&self, queue: QueueId) -> bool {
        let blocked = self.blocked_queues.get_or_init(|| self.find_blocked_queues());
        blocked.binary_search(&queue).is_ok()
    }

    fn find_blocked_queues(&self) -> SmallVec<[QueueId; 16]> {
        let quotas = self.view.quotas;
        let largest_request = self.view.pending.largest_request();
        let mut blocked = SmallVec::new();
        // Sibling queues come one after another, and have the same first under their parent's
        // limit.
        let mut last_searched = None;
        let mut first = None;
        for (queue, _) in self.view.pending.queues() {
            for &limited in &quotas[queue].limited {
                let limit = self.of_queue(limited);
                let mut is_blocked = limit.is_passed_by(1);
                if !is_blocked && limit.is_passed_by(largest_request) {
                    if last_searched != Some(limited) {
                        last_searched = Some(limited);
                        first = self.first_under(&limit);
                    }
                    is_blocked = first.is_some_and(|first| {
                        limit.is_passed_by(first.gpus) && !self.may_outrank(queue, &first)
                    });
                }
                if is_blocked {
                    blocked.push(queue);
                    break;
                }
            }
        }
        blocked
    }

    /// Whether the guarantee of a queue may let one of its allocations outrank an entry.
    pub fn may_outrank(&self, queue: QueueId, entry: &PendingEntry) -> bool {
        self.view.quotas.is_within_guarantee(queue, 1) && !self.view.is_within_guarantee(entry)
    }

    /// The pending allocation that room is kept for under a limit.
    fn first_under(&self, limit: &Limit) -> Option<PendingEntry<'static>> {
        if let Some(user) = limit.user {
            let mut cache = self.first_under_user_limit.borrow_mut();
            let cached = cache.entry((limit.queue, user.clone()));
            return *cached.or_insert_with(|| self.find_first_under(limit));
        }

        let queue_version = self.view.quotas[limit.queue].version;
        let inventory_version = self.view.inventory.version();
        let mut cache = self.view.pending.first_under_limit.borrow_mut();
        if let Some(cached) = cache.get(&limit.queue)
            && cached.queue_version == queue_version
            && cached.inventory_version == inventory_version
        {
            return cached.first;
        }
        let first = self.find_first_under(limit);
        cache.insert(limit.queue, CachedFirst { queue_version, inventory_version, first });
        first
    }

    /// The first pending allocation under a limit that no other limit stops before this one does.
    fn find_first_under(&self, limit: &Limit) -> Option<PendingEntry<'static>> {
        let (first, _) = self.view.first_pending(|entry| {
            if !self.counts_against(entry, limit) || self.always_passed(entry).is_some() {
                return false;
            }
            let mut inner_limits = self.on(entry).take_while(|inner| inner != limit);
            !inner_limits.any(|inner| inner.is_passed_by(entry.gpus))
        })?;
        Some(first.without_user())
    }
}
