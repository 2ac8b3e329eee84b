//! Why an allocation is not granted: why it waits, or why it is refused.

use std::collections::BTreeSet;
use std::time::Duration;

use super::diagnosis::Diagnosis;
use crate::cluster::admission::{
    AdmissionView, Excess, Limit, Limits, Nomination, PendingEntry, Reservation,
};
use crate::cluster::model::{Allocation, AllocationId, NodeName, State};
use crate::cluster::placement::{Access, PlacementQuery};

/// Why a pending allocation waits.
pub(crate) enum WaitReason<'a> {
    /// The allocation has a nomination, and these of its victims are not released yet.
    VictimsRemain {
        victims: Vec<&'a AllocationId>,
        /// How long the last notice still runs; `None` if all have run out.
        notice_left: Option<Duration>,
    },
    /// The allocation has a nomination, whose GPUs are still held back.
    VictimsNotIdle,
    NeverFits(NeverFits<'a>),
    Obstacle(Obstacle<'a>),
}

/// Why an allocation would not be granted even if nothing else ran.
pub(crate) enum NeverFits<'a> {
    Nodes(Diagnosis),
    Limit { wanted: Wanted, limit: NamedLimit<'a> },
}

/// What keeps an allocation from being granted now.
pub(crate) enum Obstacle<'a> {
    Limit {
        wanted: Wanted,
        limit: NamedLimit<'a>,
        kept: Option<KeptRoom<'a>>,
    },
    Nodes {
        diagnosis: Box<Diagnosis>,
        /// How much longer the allocation holds out for an ideal set.
        hold_out_left: Option<Duration>,
        reservation: Option<ReservationRole<'a>>,
    },
}

/// Why a request that does not wait is refused.
pub(crate) struct Rejection<'a> {
    pub(super) obstacle: Obstacle<'a>,
    /// Why the request would not fit an empty cluster either, unless `obstacle` says just that.
    pub(super) in_empty_cluster: Option<Diagnosis>,
}

/// What an allocation would add under a limit.
pub(crate) struct Wanted {
    pub(super) charge: usize,
    /// Whether the charge stands for cores or memory.
    pub(super) is_without_gpus: bool,
}

impl Wanted {
    fn of(entry: &PendingEntry) -> Self {
        Self { charge: entry.charge, is_without_gpus: entry.milligpus == 0 }
    }
}

/// A limit, with the name of its queue.
pub(crate) struct NamedLimit<'a> {
    pub(super) queue: &'a str,
    pub(super) limit: Limit<'a>,
}

/// Room under a limit that is kept for an allocation ahead.
pub(crate) struct KeptRoom<'a> {
    pub(super) charge: usize,
    pub(super) allocation: &'a AllocationId,
}

/// What a reservation has to do with an allocation that does not fit.
pub(crate) enum ReservationRole<'a> {
    /// The allocation has a reservation.
    Own {
        nodes: Vec<&'a NodeName>,
        starts_within: Option<Duration>,
        /// The allocations on those nodes that have ended, and are not released.
        unreleased: BTreeSet<&'a AllocationId>,
        /// The GPUs on those nodes that tenants have without an allocation.
        foreign_gpus: usize,
    },
    /// Another allocation has a reservation that is in the way.
    InTheWay { allocation: &'a AllocationId, backfill_window: Duration },
}

impl<'a> WaitReason<'a> {
    /// Why a queued allocation waits, or would if it joined the pending queue now.
    pub fn of(view: &AdmissionView<'a>, allocation: &'a Allocation) -> Self {
        if let Some(nomination) = view.plan.nominations.get(&allocation.sequence) {
            return Self::of_nominee(view, nomination);
        }
        match NeverFits::of(view, allocation, Access::Eventually) {
            Some(never) => Self::NeverFits(never),
            None => Self::Obstacle(Obstacle::of(view, allocation)),
        }
    }

    fn of_nominee(view: &AdmissionView<'a>, nomination: &Nomination) -> Self {
        if nomination.victims.is_empty() {
            return Self::VictimsNotIdle;
        }
        let victims = nomination.victims.iter().map(|&victim| view.allocations.live(victim));
        let running = victims.clone().filter(|victim| victim.state == State::Granted);
        let last_notice_end = running.filter_map(Allocation::notice_end).max();
        Self::VictimsRemain {
            victims: victims.map(|victim| &victim.id).collect(),
            notice_left: last_notice_end.map(|end| end.saturating_sub(view.now)),
        }
    }
}

impl<'a> NeverFits<'a> {
    /// `None` if the allocation could be granted once the GPUs of this `access` are free.
    pub fn of(
        view: &AdmissionView<'a>,
        allocation: &'a Allocation,
        access: Access,
    ) -> Option<Self> {
        let query = view.needs_of(allocation);
        if let Some(diagnosis) = Diagnosis::unless_fits(view.inventory, query, access) {
            return Some(Self::Nodes(diagnosis));
        }
        let entry = view.entry_of(allocation);
        let limit = Limits::new(view).always_passed(&entry)?;
        Some(Self::Limit { wanted: Wanted::of(&entry), limit: NamedLimit::new(view, limit) })
    }
}

impl<'a> Obstacle<'a> {
    fn of(view: &AdmissionView<'a>, allocation: &'a Allocation) -> Self {
        let entry = view.entry_of(allocation);
        if let Err(Excess { limit, kept_for }) = Limits::new(view).check(&entry) {
            let kept = kept_for.map(|first| KeptRoom {
                charge: first.charge,
                allocation: &view.allocation_of(&first).id,
            });
            let limit = NamedLimit::new(view, limit);
            return Self::Limit { wanted: Wanted::of(&entry), limit, kept };
        }

        let query = view.query_of(allocation);
        let may_use = |holder| view.may_use_reservation(&entry, holder);
        let reservation = ReservationRole::of(view, &entry, &query);
        let mut hold_out_left = None;
        if view.pending.standing(allocation).holds_out {
            hold_out_left = allocation.hold_out_end().map(|end| end.saturating_sub(view.now));
        }
        let diagnosis = Diagnosis::new(view.inventory, query, Access::Now(&may_use));
        Self::Nodes { diagnosis: Box::new(diagnosis), hold_out_left, reservation }
    }
}

impl<'a> Rejection<'a> {
    /// Why a new allocation that does not wait cannot be granted now.
    pub fn of(view: &AdmissionView<'a>, allocation: &'a Allocation) -> Self {
        let obstacle = Obstacle::of(view, allocation);
        // GPUs that are in use would hide a shortage that outlasts them.
        let query = view.needs_of(allocation);
        let lasting = Diagnosis::unless_fits(view.inventory, query, Access::EmptyCluster);
        let in_empty_cluster = lasting.filter(|lasting| match &obstacle {
            Obstacle::Limit { .. } => true,
            Obstacle::Nodes { diagnosis, .. } => diagnosis.shortage != lasting.shortage,
        });
        Self { obstacle, in_empty_cluster }
    }
}

impl<'a> NamedLimit<'a> {
    fn new(view: &AdmissionView<'a>, limit: Limit<'a>) -> Self {
        Self { queue: &view.quotas[limit.queue].status.name, limit }
    }
}

impl<'a> ReservationRole<'a> {
    fn of(view: &AdmissionView<'a>, entry: &PendingEntry, query: &PlacementQuery) -> Option<Self> {
        if let Some(reservation) = view.plan.reservation_of(entry.sequence()) {
            return Some(Self::own(view, reservation));
        }
        let (holder, reservation) = view.reservation_in_the_way(entry, query)?;
        Some(Self::InTheWay {
            allocation: &view.allocations.live(holder).id,
            backfill_window: view.backfill_window(reservation),
        })
    }

    fn own(view: &AdmissionView<'a>, reservation: &Reservation) -> Self {
        let mut nodes = Vec::new();
        let mut unreleased = BTreeSet::new();
        let mut foreign_gpus = 0;
        for &id in reservation.nodes.keys() {
            let node = &view.inventory[id];
            nodes.push(&node.name);
            foreign_gpus += node.gpus.with_foreign_tenant().len();
            for holder in &node.holders {
                if view.allocations[&holder.id].state != State::Granted {
                    unreleased.insert(&holder.id);
                }
            }
        }
        let starts_within = reservation.start().and_then(|start| start.checked_sub(view.now));
        Self::Own { nodes, starts_within, unreleased, foreign_gpus }
    }
}
