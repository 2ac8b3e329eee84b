//! The invariants, checked from the allocations up.

use std::collections::HashMap;

use super::serving::Job;
use super::{Allocation, Cluster, NodeName, State};
use crate::GpuSet;

/// The state is one that no sequence of decisions leads to, so its source is damaged.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct BrokenInvariant(String);

impl Cluster {
    /// Checks that every held GPU exists and has one owner, that no gang is half placed, and that
    /// the nodes and the queues agree with the allocations.
    pub fn check(&self) -> Result<(), BrokenInvariant> {
        let mut on_nodes: HashMap<&NodeName, GpuSet> = HashMap::new();
        let mut in_queues = vec![0; self.shares.iter().count()];
        for allocation in self.live_from(0) {
            let broken = |problem: String| {
                BrokenInvariant(format!("allocation {} {problem}", allocation.id))
            };
            self.check_alone(allocation).map_err(|problem| broken(problem.into()))?;
            for container in allocation.held() {
                let existing = self.solver(&container.node).map(|solver| solver.gpus());
                let so_far = on_nodes.entry(&container.node).or_default();
                if let Some(gpu) =
                    (container.gpus - (existing.unwrap_or_default() - *so_far)).lowest()
                {
                    let node = &container.node;
                    return Err(broken(format!(
                        "holds GPU {gpu} of node {node}, which is missing or has another owner"
                    )));
                }
                *so_far |= container.gpus;
                let path = &self.shares[Job::of(allocation, &self.shares).queue].path;
                path.iter().for_each(|&queue| in_queues[queue] += container.gpus.len());
            }
        }
        let mut nodes = self.inventory.by_name().iter();
        let node = nodes.find(|&(name, &id)| {
            self.inventory[id].held != on_nodes.get(name).copied().unwrap_or_default()
        });
        let queue = self.queues().zip(in_queues).find(|(queue, held)| queue.held != *held);
        let which = node
            .map(|(name, _)| format!("node {name}"))
            .or(queue.map(|(queue, _)| format!("queue {}", queue.name)));
        which.map_or(Ok(()), |which| {
            Err(BrokenInvariant(format!("{which} and its allocations disagree")))
        })
    }

    fn check_alone(&self, allocation: &Allocation) -> Result<(), &'static str> {
        let Allocation { demand, containers, state, .. } = allocation;
        let wanted = if *state == State::Queued { 0 } else { demand.containers };
        if demand.check().is_err() || *state == State::Released {
            Err("asks for what none can, or is both live and released")
        } else if containers.len() != wanted
            || containers.iter().any(|container| container.gpus.len() != demand.gpus)
        {
            Err("holds a part of what it asked for")
        } else if self.shares.find(demand).is_none() {
            Err("is in a queue that does not exist")
        } else {
            Ok(())
        }
    }
}
