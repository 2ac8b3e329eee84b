//! The invariants, checked from the allocations up.

use std::collections::HashMap;
use std::time::Duration;

use super::model::{Allocation, NodeName, State};
use super::state::Cluster;
use crate::GpuSet;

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
    /// Checks that every held GPU exists and is in one allocation, that no gang is half placed, and
    /// that the nodes and the queues agree with the allocations.
    ///
    /// The limits on new requests play no part: a stored allocation may come from a version with
    /// other limits, and must not keep this one from starting.
    pub fn check(&self) -> Result<(), BrokenInvariant> {
        let mut held_by_node: HashMap<&NodeName, GpuSet> = HashMap::new();
        let mut held_by_queue = vec![0; self.quotas.iter().len()];
        for allocation in self.live_from(0) {
            if let Err(problem) = self.check_record(allocation) {
                return Err(BrokenInvariant::of_allocation(allocation, problem));
            }
            for container in allocation.held_containers() {
                let name = &container.node;
                let existing = self.inventory.get(name).map(|node| node.gpus.all);
                let held = held_by_node.entry(name).or_default();
                let unclaimed = existing.unwrap_or_default() - *held;
                if let Some(gpu) = (container.gpus - unclaimed).lowest() {
                    let problem = format!(
                        "holds GPU {gpu} of node {name}, which is missing or has another owner"
                    );
                    return Err(BrokenInvariant::of_allocation(allocation, &problem));
                }
                *held |= container.gpus;
                for &queue in &self.quotas[self.quotas.queue_of(&allocation.spec)].path {
                    held_by_queue[queue] += container.gpus.len();
                }
            }
        }

        for node in self.inventory.nodes() {
            let name = &node.name;
            if node.gpus.allocated != held_by_node.get(name).copied().unwrap_or_default() {
                return Err(BrokenInvariant(format!("node {name} and its allocations disagree")));
            }
        }
        for (queue, held) in self.queues().zip(held_by_queue) {
            let name = &queue.name;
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
        let are_whole = containers.iter().all(|container| container.gpus.len() == spec.gpus);
        if containers.len() != expected_containers || !are_whole {
            return Err("holds a part of what it asked for");
        }
        if self.quotas.find(spec).is_none() {
            return Err("is in a queue that does not exist");
        }
        Ok(())
    }
}
