//! Makes the grants on a node follow its tenants, where the node's owner binds the GPUs.
//!
//! A grant on such a node is only a *booking* for each member of its gang. The owner chooses the
//! GPUs when the member starts, and reports it as a tenant. The booking then moves to those GPUs,
//! and the bookings of members that have not started move out of the way. No two bookings overlap.

use std::sync::Arc;

use crate::cluster::model::{
    Allocation, AllocationTable, Bottleneck, Cost, Health, Node, PlacementInfo,
};
use crate::resources::NodeGpus;
use crate::{GpuSet, Request};

/// One container of an external gang, while its new GPUs are being found.
struct Booking<'a> {
    allocation: &'a Allocation,
    /// The container's position in the allocation.
    position: usize,
    /// The new GPUs so far.
    gpus: GpuSet,
}

impl Booking<'_> {
    fn old_gpus(&self) -> GpuSet {
        self.allocation.containers[self.position].gpus
    }

    fn wanted_gpus(&self) -> usize {
        self.allocation.spec.gpus
    }
}

/// The allocations of a node that move once the node has this `health`, as they then stand.
pub(super) fn rebind(
    node: &Node,
    health: &Health,
    allocations: &AllocationTable,
) -> Vec<Allocation> {
    let gpus = health.applied_to(node.gpus);
    let mut unbooked = gpus.all;

    // 1. A member that has started books the GPUs that it has.
    let mut bookings = Vec::new();
    for holder in &node.holders {
        let allocation = &allocations[&holder.id];
        let with_members = allocation.containers.iter().zip(allocation.spec.members());
        for (position, (container, member)) in with_members.enumerate() {
            if container.node != node.name {
                continue;
            }
            let actual = health.tenants.get(&member.name).map(|tenant| tenant.gpus);
            let booked = (actual.unwrap_or_default() & unbooked).take_lowest(allocation.spec.gpus);
            unbooked -= booked;
            bookings.push(Booking { allocation, position, gpus: booked });
        }
    }

    // 2. Any other member keeps its booking, if nobody has taken those GPUs.
    for booking in &mut bookings {
        let old = booking.old_gpus();
        if booking.gpus.is_empty() && old.is_subset(unbooked - gpus.with_tenant) {
            booking.gpus = old;
            unbooked -= old;
        }
    }

    // 3. A booking that is still short gets the best of what is left.
    for booking in &mut bookings {
        if booking.gpus.len() < booking.wanted_gpus() {
            booking.gpus = complete(booking, node, &gpus, unbooked);
            unbooked -= booking.gpus;
        }
    }

    let by_allocation = bookings.chunk_by(|a, b| a.allocation.id == b.allocation.id);
    by_allocation.filter_map(|bookings| moved_allocation(node, bookings)).collect()
}

/// The GPUs of a booking, filled up from those that are `unbooked`.
fn complete(booking: &Booking, node: &Node, gpus: &NodeGpus, unbooked: GpuSet) -> GpuSet {
    let wanted = booking.wanted_gpus();
    let free = unbooked & gpus.available_to_tenants();
    let request = Request { include: booking.gpus, ..Request::new(wanted, free | booking.gpus) };
    if let Ok(placement) = node.solver.place(&request) {
        return placement.gpus;
    }
    // Other tenants have taken the member's room, so its gang will miss its deadline for starting.
    // Until then any GPUs will do, free ones first.
    let mut booked = booking.gpus;
    for source in [free, unbooked] {
        booked |= (source - booked).take_lowest(wanted - booked.len());
    }
    booked
}

/// The allocation of some bookings, with its containers at their new GPUs; `None` if none has
/// moved.
fn moved_allocation(node: &Node, bookings: &[Booking]) -> Option<Allocation> {
    if bookings.iter().all(|booking| booking.gpus == booking.old_gpus()) {
        return None;
    }
    let old_gpus = bookings.iter().fold(GpuSet::EMPTY, |all, booking| all | booking.old_gpus());
    let new_gpus = bookings.iter().fold(GpuSet::EMPTY, |all, booking| all | booking.gpus);
    let old_cost = node.solver.cost(old_gpus);
    let new_cost = node.solver.cost(new_gpus);

    let mut allocation = bookings[0].allocation.clone();
    for booking in bookings {
        let container = &mut allocation.containers[booking.position];
        let value = node.solver.cost(booking.gpus);
        let optimal = container.cost.optimal && new_cost <= old_cost;
        *container = node.container(booking.gpus, Cost { value, optimal, lower_bound: value });
    }
    if allocation.containers.len() > bookings.len() {
        node.name_nics(&mut allocation.containers);
    }
    if let Some(placement) = &mut allocation.placement {
        let PlacementInfo { cost, bottleneck, .. } = Arc::make_mut(placement);
        let nics = node.solver.nics().count(new_gpus);
        if let Some(bottleneck) = bottleneck.as_mut().filter(|old| nics < old.nics) {
            let is_assumed = node.solver.nics().is_assumed;
            *bottleneck = Bottleneck { node: node.name.clone(), nics, is_assumed };
        }
        cost.value = cost.value.saturating_sub(old_cost) + new_cost;
        cost.lower_bound = cost.lower_bound.min(cost.value);
        cost.optimal = cost.value == cost.lower_bound;
    }
    Some(allocation)
}
