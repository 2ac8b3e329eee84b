//! The invariants, checked from the allocations up.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use super::model::{Allocation, Container, NodeName, State};
use super::state::Cluster;
use crate::GpuSet;
use crate::resources::{Booking, GpuShare};

/// The state is one that no sequence of decisions leads to, so its source is damaged.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct BrokenInvariant(String);

impl BrokenInvariant {
    /// `problem` completes "the allocation …".
    fn of_allocation(allocation: &Allocation, problem: &str) -> Self {
        Self(format!("allocation {} {problem}", allocation.id))
    }
}

impl Cluster {
    /// Checks that every held GPU exists and is not overbooked, that no gang is half placed, and
    /// that the nodes and the queues agree with the allocations.
    ///
    /// The limits on new requests play no part: a stored allocation may come from a version with
    /// other limits, and must not keep this one from starting.
    pub fn check(&self) -> Result<(), BrokenInvariant> {
        let mut held_by_node: HashMap<&NodeName, Held> = HashMap::new();
        let mut held_by_queue = vec![0; self.quotas.iter().len()];
        for allocation in self.live_from(0) {
            if let Err(problem) = self.check_record(allocation) {
                return Err(BrokenInvariant::of_allocation(allocation, problem));
            }
            for container in allocation.held_containers() {
                let name = &container.node;
                let existing = self.inventory.get(name).map(|node| node.gpus.all);
                let held = held_by_node.entry(name).or_default();
                held.booking.amounts += allocation.spec.amounts;
                if let Err(gpu) = held.add(container, existing.unwrap_or_default()) {
                    let problem = format!(
                        "holds GPU {gpu} of node {name}, which is missing or has another owner"
                    );
                    return Err(BrokenInvariant::of_allocation(allocation, &problem));
                }
            }
            if !allocation.held_containers().is_empty() {
                for &queue in &self.quotas[self.quotas.queue_of(&allocation.spec)].path {
                    held_by_queue[queue] += allocation.spec.charge();
                }
            }
        }

        for node in self.inventory.nodes() {
            let name = &node.name;
            let held = held_by_node.remove(name).unwrap_or_default().booking;
            // A lost GPU has no instances, so only the GPUs of those are compared.
            let booked = Booking { instances: held.instances, ..node.parts.booked.clone() };
            if node.gpus.allocated != held.gpus || booked != held {
                return Err(BrokenInvariant(format!("node {name} and its allocations disagree")));
            }
        }
        for (queue, held) in self.quotas.iter().zip(held_by_queue) {
            let name = &queue.status.name;
            if queue.held != held {
                return Err(BrokenInvariant(format!("queue {name} and its allocations disagree")));
            }
        }
        Ok(())
    }

    /// Checks every index and shortcut against a plain scan of all nodes and pending allocations,
    /// after a command at time `now`. This takes time in proportion to both, so it is for tests.
    pub fn check_indexes(&self, now: Duration) -> Result<(), BrokenInvariant> {
        self.admission_view(now).audit().map_err(BrokenInvariant)
    }

    /// Checks a live allocation by itself. A problem completes "the allocation …".
    fn check_record(&self, allocation: &Allocation) -> Result<(), &'static str> {
        let Allocation { spec, containers, state, .. } = allocation;
        if !spec.is_well_formed() || *state == State::Released {
            return Err("asks for what none can, or is both live and released");
        }
        let expected_containers = if *state == State::Queued { 0 } else { spec.containers };
        let are_whole = containers.iter().all(|container| {
            container.gpus.len() == spec.gpus && container.slice.is_some() == spec.slice.is_some()
        });
        if containers.len() != expected_containers || !are_whole {
            return Err("holds a part of what it asked for");
        }
        if self.quotas.find(spec).is_none() {
            return Err("is in a queue that does not exist");
        }
        Ok(())
    }
}

/// What the containers so far hold of one node.
#[derive(Default)]
struct Held<'a> {
    booking: Booking,
    /// The GPUs that are held whole.
    whole: GpuSet,
    mig_uuids: HashSet<&'a str>,
}

impl<'a> Held<'a> {
    /// Adds a container on a node with the `existing` GPUs. Fails with a GPU that it cannot have.
    fn add(&mut self, container: &'a Container, existing: GpuSet) -> Result<(), usize> {
        let taken = if container.slice.is_some() { self.whole } else { self.booking.gpus };
        if let Some(gpu) = (container.gpus - (existing - taken)).lowest() {
            return Err(gpu);
        }
        self.booking.gpus |= container.gpus;
        let Some(slice) = &container.slice else {
            self.whole |= container.gpus;
            return Ok(());
        };
        let gpu = container.gpus.lowest().unwrap_or_default();
        let has_room = match &slice.mig_uuid {
            Some(uuid) => self.mig_uuids.insert(uuid),
            None => {
                self.booking.add_fraction(gpu, slice.share);
                self.booking.fractions.iter().all(|&(_, booked)| booked <= GpuShare::WHOLE)
            }
        };
        if has_room { Ok(()) } else { Err(gpu) }
    }
}
