//! What the inventory keeps of a node outside the node, and so compares after a change.

use std::time::Duration;

use super::sizes::ClusterSize;
use crate::GpuSet;
use crate::cluster::model::{Closure, Launcher, Node, Owner};
use crate::resources::{Availability, Claim};

/// When the jobs on a node end. The lowest is the node that is known to be empty first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct JobEnds {
    gpus_without_end: usize,
    last_known_end: Duration,
}

impl JobEnds {
    pub fn of(node: &Node) -> Option<Self> {
        let last_known_end = node.holders.iter().filter_map(|holder| holder.end).max()?;
        let endless = node.holders.iter().filter(|holder| holder.end.is_none());
        let gpus_without_end = endless.map(|holder| holder.booking.gpus.len()).sum();
        Some(Self { gpus_without_end, last_known_end })
    }
}

/// Whether a node is open, and has room that will soon be free and that no nominee has a claim on.
pub(super) fn is_coming_free(node: &Node) -> bool {
    let parts = &node.parts;
    let mut leaving = Claim {
        gpus: node.gpus.held_back - node.gpus.allocated,
        instances: parts.instances.held_back - parts.instances.allocated,
        ..Claim::default()
    };
    for holder in node.holders.iter().filter(|holder| holder.is_leaving) {
        leaving.gpus |= holder.booking.gpus - parts.gpus_of(holder.booking.instances);
        leaving.instances |= holder.booking.instances;
        leaving.amounts += holder.booking.amounts;
    }
    let is_claimed = leaving.gpus.is_subset(node.gpus.nominated | node.overdue)
        && leaving.instances.is_subset(parts.instances.nominated | node.overdue_instances)
        && leaving.amounts.is_within(parts.nominated);
    node.closure().is_none() && !is_claimed
}

/// What the inventory keeps of a node outside the node.
pub(super) struct Snapshot {
    pub free_gpus: usize,
    unreserved: OpenRoom,
    including_reserved: OpenRoom,
    /// The sum of all fractions, in thousandths of a GPU.
    fractions: usize,
    pub ends: Option<JobEnds>,
    pub is_coming_free: bool,
    /// These three decide what an empty cluster offers.
    pub size: ClusterSize,
    pub owner: Owner,
    pub launcher: Launcher,
    /// These two only decide what fits eventually.
    pub closure: Option<Closure>,
    pub out_of_service: [GpuSet; 4],
}

/// What a search may count on.
struct OpenRoom {
    free: Claim,
    /// The GPUs that could take a fraction, if they have room.
    for_fractions: GpuSet,
}

impl OpenRoom {
    fn of(node: &Node, availability: Availability) -> Self {
        let parts = &node.parts;
        let free = Claim {
            gpus: node.gpus.available(availability),
            instances: parts.instances.available(availability),
            amounts: parts.available_amounts(availability),
        };
        let open = node.gpus.available_by_preemption(availability) - node.gpus.held_back;
        Self { free, for_fractions: free.gpus | (open & parts.booked.sliced_gpus()) }
    }

    fn is_within(&self, other: &Self) -> bool {
        self.free.gpus.is_subset(other.free.gpus)
            && self.free.instances.is_subset(other.free.instances)
            && self.free.amounts.is_within(other.free.amounts)
            && self.for_fractions.is_subset(other.for_fractions)
    }
}

impl Snapshot {
    pub fn of(node: &Node) -> Self {
        let instances = &node.parts.instances;
        let fractions = node.parts.booked.fractions.iter();
        Self {
            free_gpus: node.free().len(),
            unreserved: OpenRoom::of(node, Availability::Unreserved),
            including_reserved: OpenRoom::of(node, Availability::IncludingReserved),
            fractions: fractions.map(|&(_, booked)| booked.thousandths()).sum(),
            ends: JobEnds::of(node),
            is_coming_free: is_coming_free(node),
            size: ClusterSize::of_node(node),
            owner: node.owner,
            launcher: node.launcher,
            closure: node.closure(),
            out_of_service: [node.gpus.busy, node.gpus.faulty, instances.busy, instances.faulty],
        }
    }

    /// Whether a request that the node would have held once its jobs had left may no longer fit.
    pub fn may_have_lost_on(&self, old: &Self) -> bool {
        let mut out_of_service = self.out_of_service.iter().zip(old.out_of_service);
        let has_kept_all = self.closure.is_none()
            && self.owner == old.owner
            && self.launcher == old.launcher
            && old.size.amounts.is_within(self.size.amounts)
            && out_of_service.all(|(now, before)| now.is_subset(before));
        old.closure.is_none() && !has_kept_all
    }

    /// Whether the node has any room that it did not have before.
    pub fn has_gained_on(&self, old: &Self) -> bool {
        !self.unreserved.is_within(&old.unreserved)
            || !self.including_reserved.is_within(&old.including_reserved)
            || self.fractions < old.fractions
    }
}
