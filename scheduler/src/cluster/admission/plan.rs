//! What is set aside for pending allocations: the reservations, and the nominations.
//!
//! Allocations go by their sequence numbers here.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::preemption::SearchPass;

use crate::cluster::model::NodeId;
use crate::cluster::multiset::Multiset;
use crate::cluster::placement::{NodeCount, NodeQuery, NodeShare};

#[derive(Debug, Default)]
pub(crate) struct Plan {
    /// By *holder*, which is the allocation that the nodes are kept for.
    pub(super) reservations: FxHashMap<u64, Reservation>,
    /// The holders that are not pinned to a node. They are few, and each cycle looks at them.
    pub(super) unpinned_holders: BTreeSet<u64>,
    /// The holders whose reservations have idle GPUs.
    pub(super) holders_with_idle_gpus: BTreeSet<u64>,

    /// By *nominee*, which is the allocation that preempts.
    pub nominations: BTreeMap<u64, Nomination>,
    pub(super) nominees_by_node: BTreeSet<(NodeId, u64)>,
    /// For each victim, the nominees that wait for it to leave.
    pub(super) nominees_by_victim: BTreeMap<u64, BTreeSet<u64>>,
    /// The nominees whose victims have left and whose GPUs are idle.
    pub(super) ready_nominees: BTreeSet<u64>,
    /// The nominees by [`Nomination::deadline`].
    pub(super) nominees_by_deadline: BTreeSet<(Duration, u64)>,
    /// The victims whose notice no nomination needs.
    pub(super) needless_notices: BTreeSet<u64>,
    pub(super) search: SearchPass,
}

impl Plan {
    /// Whether any allocation has notice because of a preemption.
    pub fn has_victims(&self) -> bool {
        !self.nominees_by_victim.is_empty() || !self.needless_notices.is_empty()
    }

    /// Notes that the cluster has changed, so that a search for victims is worth repeating.
    pub fn note_change(&mut self) {
        self.search.has_unseen_changes = true;
    }

    /// When the first nomination runs out.
    pub fn next_deadline(&self) -> Option<Duration> {
        self.nominees_by_deadline.first().map(|&(deadline, _)| deadline)
    }

    pub fn reservation_of(&self, holder: u64) -> Option<&Reservation> {
        self.reservations.get(&holder)
    }

    /// The nominees that count on a node.
    pub(super) fn nominees_on(&self, node: NodeId) -> Vec<u64> {
        let on_node = self.nominees_by_node.range((node, 0)..=(node, u64::MAX));
        on_node.map(|&(_, nominee)| nominee).collect()
    }
}

/// Nodes that are kept for one pending allocation. A node is in at most one reservation.
#[derive(Debug)]
pub(crate) struct Reservation {
    /// What each node must be able to answer.
    pub(super) node_query: NodeQuery,
    /// Tells the nodes that are of any use to the holder, reserved or not.
    pub(super) usable: NodeQuery,
    pub nodes: BTreeMap<NodeId, ReservedNode>,
    /// Each node's [`ReservedNode::ready`].
    pub(super) ready_times: Multiset<Duration>,
    /// The nodes on which something that is reserved may be idle.
    pub(super) idle_nodes: BTreeSet<NodeId>,
    /// The inventory's count of openings at which the holder was last found not to fit; `None` if
    /// it may fit without another opening.
    pub(super) unfit_at: Cell<Option<u64>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct ReservedNode {
    /// How many containers the node is to hold.
    pub containers: usize,
    /// When the node has room for them at the latest; [`Duration::MAX`] if that is unknown.
    pub ready: Duration,
}

impl Reservation {
    /// When all nodes have room at the latest, if that is known.
    pub fn start(&self) -> Option<Duration> {
        self.ready_times.highest().copied().filter(|&start| start != Duration::MAX)
    }
}

/// How long a nominee waits for its GPUs after the last notice has run out. It is well over the
/// time that an agent gives ranks to stop.
pub(super) const NOMINEE_PATIENCE: Duration = Duration::from_secs(300);

/// GPUs that preemption is clearing for one allocation.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Nomination {
    /// What no other allocation may have, until it is cleared.
    pub(super) shares: Vec<NodeShare>,
    /// The victims that are not released yet.
    pub victims: BTreeSet<u64>,
    /// See [`PlanChange::MarkCleared`].
    pub(super) is_cleared: bool,
    /// When the nominee gives up on GPUs that are still not idle.
    pub(super) deadline: Duration,
}

/// A change to the plan.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum PlanChange {
    /// Makes a reservation, and ends those that it `displaces`.
    Reserve {
        holder: u64,
        node_query: Box<NodeQuery>,
        counts: Vec<NodeCount>,
        displaces: BTreeSet<u64>,
    },
    DropReservation(u64),
    Nominate {
        nominee: u64,
        nomination: Nomination,
    },
    /// A nominee's victims have left, and their GPUs are idle. The GPUs count as free again, and
    /// the nominee is the first to choose.
    MarkCleared(u64),
    DropNomination(u64),
    /// An allocation's time to wait for an ideal set is over.
    StopHoldingOut(u64),
}
