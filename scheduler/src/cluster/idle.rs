//! Finds the GPUs that are held but idle, and gives notice where a queue asks for it.
//!
//! Only what was measured counts. A GPU whose agent is silent, or cannot measure it, is never idle.

use std::time::Duration;

use super::event::Event;
use super::model::{
    Allocation, AllocationUtilization, Cause, IdleGpus, Node, NodeName, NodeUtilization, Notice,
    State,
};
use super::state::Cluster;

impl Cluster {
    /// How hard an allocation's GPUs work; `None` unless each was measured since the grant.
    pub fn utilization(&self, allocation: &Allocation) -> Option<AllocationUtilization> {
        utilization_by(allocation, |name| self.utilization.get(name))
    }

    /// The idle GPUs of each allocation and tenant on a node. No GPU is listed twice.
    pub(super) fn idle_gpus_on(&self, node: &Node) -> Vec<IdleGpus<'_>> {
        let mut idle = Vec::new();
        let Some(measured) = self.utilization.get(&node.name) else { return idle };
        let mut unlisted = node.gpus.all;
        for holder in &node.holders {
            let allocation = &self.allocations[&holder.id];
            let since_ms = allocation.granted_ms.unwrap_or(0);
            let gpus = measured.idle_among(holder.booking.gpus & unlisted, since_ms);
            idle.push(IdleGpus { queue: Some(allocation.spec.queue_name()), gpus });
            unlisted -= holder.booking.gpus;
        }
        for tenant in node.health.tenants.values() {
            let gpus = measured.idle_among(tenant.gpus & unlisted, tenant.since_ms);
            idle.push(IdleGpus { queue: None, gpus });
            unlisted -= tenant.gpus;
        }
        idle.retain(|held| !held.gpus.is_empty());
        idle
    }

    /// The notices for allocations that are past their queue's `max_idle_seconds`, once a node has
    /// reported what it `measured`.
    pub(super) fn idle_notices(&self, node: &Node, measured: &NodeUtilization) -> Vec<Event> {
        let mut events = Vec::new();
        for holder in &node.holders {
            let allocation = &self.allocations[&holder.id];
            let queue = &self.quotas[self.quotas.queue_of(&allocation.spec)].status;
            let Some(max_idle_seconds) = queue.max_idle_seconds else { continue };
            // Only a gang's first node looks, so that not each of its reports walks the whole gang.
            let is_first_node = allocation.containers[0].node == node.name;
            if !is_first_node || allocation.state != State::Granted || allocation.notice.is_some() {
                continue;
            }
            let utilization = utilization_by(allocation, |name| {
                if *name == node.name { Some(measured) } else { self.utilization.get(name) }
            });
            let limit = Duration::from_secs(max_idle_seconds.into());
            if utilization.is_some_and(|utilization| utilization.idle_time >= limit) {
                let grace_seconds = self.quotas.settings.grace_seconds;
                let notice = Notice::new(Cause::Idle, grace_seconds, measured.reported_at);
                events.push(Event::Allocation(allocation.with_notice(Some(notice))));
            }
        }
        events
    }
}

fn utilization_by<'a>(
    allocation: &Allocation,
    measured_on: impl Fn(&NodeName) -> Option<&'a NodeUtilization>,
) -> Option<AllocationUtilization> {
    let granted_ms = allocation.granted_ms?;
    let mut whole = AllocationUtilization { percent: 0, idle_time: Duration::MAX, idle_gpus: 0 };
    let mut gpu_count = 0;
    let mut percent_sum = 0;
    for (name, gpus) in allocation.held_gpus() {
        for index in gpus.iter() {
            let gpu = measured_on(name)?.of_holder(index, granted_ms)?;
            gpu_count += 1;
            percent_sum += usize::from(gpu.percent);
            whole.idle_time = whole.idle_time.min(gpu.idle_time);
            whole.idle_gpus += usize::from(gpu.is_idle());
        }
    }
    if gpu_count == 0 {
        return None;
    }
    whole.percent = percent_sum.div_ceil(gpu_count) as u8;
    Some(whole)
}
