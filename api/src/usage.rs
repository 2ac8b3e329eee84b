//! What each GPU of a node is doing, for the metrics and the overview.

use tightknit_scheduler::GpuSet;
use tightknit_scheduler::cluster::{Admission, NodeStatus};

/// Each GPU is in the first of these that holds for it.
pub(crate) struct Usage {
    pub faulty: GpuSet,
    /// To an allocation or a tenant.
    pub allocated: GpuSet,
    pub held_back: GpuSet,
    /// With a process that belongs to no allocation.
    pub busy: GpuSet,
    pub withheld: GpuSet,
    /// Idle on a node that takes no job.
    pub closed: GpuSet,
    pub free: GpuSet,
}

impl Usage {
    pub fn of(node: &NodeStatus) -> Self {
        let (health, all) = (node.health, node.solver.gpus());
        let holders = node.holders.iter().map(|&(_, gpus)| gpus);
        let tenants = health.tenants.values().map(|tenant| tenant.gpus);
        let is_open =
            node.settings.admission == Admission::Open && !health.silent && !health.unconfirmed;
        let mut left = all;
        let mut take = |gpus: GpuSet| {
            let taken = gpus & left;
            left -= taken;
            taken
        };
        Self {
            faulty: take(GpuSet::from_indices(health.faults.keys().copied()).unwrap_or_default()),
            allocated: take(holders.chain(tenants).fold(GpuSet::EMPTY, |all, gpus| all | gpus)),
            held_back: take(
                GpuSet::from_indices(health.held_back.keys().copied()).unwrap_or_default(),
            ),
            busy: take(health.busy),
            withheld: take(all - node.free),
            closed: take(if is_open { GpuSet::EMPTY } else { all }),
            free: take(all),
        }
    }
}
