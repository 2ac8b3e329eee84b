//! What each GPU of a node is doing, with every GPU counted once.

use super::NodeGpus;
use crate::GpuSet;

/// What each GPU of a node is doing. A GPU is only in the first of these sets that applies to it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct GpuUsage {
    /// Reported as faulty.
    pub faulty: GpuSet,
    /// Given to an allocation or a tenant.
    pub allocated: GpuSet,
    /// Of an ended allocation, and not yet reported idle.
    pub held_back: GpuSet,
    /// With a process that belongs to no allocation.
    pub busy: GpuSet,
    /// In MIG mode, or lost.
    pub withheld: GpuSet,
    /// Idle on a node that takes no job.
    pub closed: GpuSet,
    /// Idle on a node that takes jobs.
    pub free: GpuSet,
}

impl GpuUsage {
    pub(crate) fn of(gpus: &NodeGpus, node_takes_jobs: bool) -> Self {
        let mut uncounted = gpus.all;
        let faulty = take(&mut uncounted, gpus.faulty);
        let allocated = take(&mut uncounted, gpus.allocated | gpus.with_tenant);
        let held_back = take(&mut uncounted, gpus.held_back);
        let busy = take(&mut uncounted, gpus.busy);
        let withheld = take(&mut uncounted, gpus.all - gpus.usable);
        let free = if node_takes_jobs { uncounted } else { GpuSet::EMPTY };
        let closed = uncounted - free;
        Self { faulty, allocated, held_back, busy, withheld, closed, free }
    }
}

/// Removes the `wanted` GPUs from a set, and returns those that the set had.
fn take(from: &mut GpuSet, wanted: GpuSet) -> GpuSet {
    let taken = *from & wanted;
    *from -= taken;
    taken
}
