//! What is set aside for pending allocations: the reservation, and the nominations.
//!
//! Allocations go by their sequence numbers here.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::fit_memo::FitMemo;
use crate::GpuSet;
use crate::cluster::model::NodeId;
use crate::cluster::placement::NodeQuery;

#[derive(Debug, Default)]
pub(crate) struct Plan {
    pub reservation: Option<Reservation>,
    /// By *nominee*, which is the allocation that preempts.
    pub nominations: BTreeMap<u64, Nomination>,
    /// For each victim, the nominees that wait for it to leave.
    pub(super) nominees_by_victim: BTreeMap<u64, Vec<u64>>,
    /// The victims whose notice no nomination needs.
    pub(super) needless_notices: BTreeSet<u64>,
    pub(super) cursor: SearchCursor,
}

impl Plan {
    /// Whether any allocation has notice because of a preemption.
    pub fn has_victims(&self) -> bool {
        !self.nominees_by_victim.is_empty() || !self.needless_notices.is_empty()
    }

    /// Notes that the cluster has changed, so that a search for victims is worth repeating.
    pub fn note_change(&mut self) {
        self.cursor.has_unseen_changes = true;
    }

    /// The allocation that has the reservation.
    pub fn reserved_for(&self) -> Option<u64> {
        self.reservation.as_ref().map(|reservation| reservation.sequence)
    }
}

/// Nodes that are kept for the head of the pending queue.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Reservation {
    /// The allocation that the nodes are kept for.
    pub sequence: u64,
    pub(super) node_query: NodeQuery,
    pub nodes: BTreeMap<NodeId, ReservedNode>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct ReservedNode {
    /// How many containers the node is to hold.
    pub containers: usize,
    /// When the node has room for them at the latest, if that is known.
    pub ready: Option<Duration>,
}

impl Reservation {
    /// When all nodes have room at the latest, if that is known.
    pub fn start(&self) -> Option<Duration> {
        let mut start = Duration::ZERO;
        for node in self.nodes.values() {
            start = start.max(node.ready?);
        }
        Some(start)
    }
}

/// GPUs that preemption is clearing for one allocation.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Nomination {
    /// The GPUs that no other allocation may have. [`PlanChange::MarkCleared`] empties the list.
    pub(super) gpus: Vec<(NodeId, GpuSet)>,
    /// The victims that are not released yet.
    pub victims: BTreeSet<u64>,
    /// Whether the nominee fits on other GPUs.
    pub(super) fits_elsewhere: FitMemo,
}

impl Nomination {
    pub(super) fn is_cleared(&self) -> bool {
        self.gpus.is_empty()
    }
}

/// How far the search for victims has come. A *pass* tries each possible preemptor once, in order,
/// and may rest several times on its way.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct SearchCursor {
    /// Whether the cluster has changed in a way that the search has not seen.
    pub has_unseen_changes: bool,
    /// When the present rest ends.
    pub not_before: Duration,
    /// The searches since the last rest.
    pub searches: usize,
    /// For how many of the first preemptors this pass has found no victims.
    pub failures: usize,
}

/// A change to the plan.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum PlanChange {
    /// Replaces the reservation.
    Reserve(Reservation),
    DropReservation,
    Nominate {
        nominee: u64,
        nomination: Nomination,
        cursor: SearchCursor,
    },
    /// A nominee's victims have left, and their GPUs are idle. The GPUs count as free again, and
    /// the nominee is the first to choose.
    MarkCleared(u64),
    DropNomination(u64),
    /// The search for victims rests.
    RestSearch(SearchCursor),
    /// An allocation's time to wait for an ideal set is over.
    StopHoldingOut(u64),
}
