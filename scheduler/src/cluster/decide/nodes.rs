//! The commands that add, change and remove nodes.

use std::sync::Arc;
use std::time::Duration;

use tightknit_topology::{Topology, Withheld};

use crate::cluster::event::Event;
use crate::cluster::model::{
    Allocation, Cause, Health, MAX_MODELS, MAX_NODES, Measurement, Node, NodeAdmission, NodeName,
    NodeSettings, Notice, Refusal, State,
};
use crate::cluster::state::Cluster;
use crate::resources::Amounts;

impl Cluster {
    pub(super) fn register(
        &self,
        name: NodeName,
        topology: Arc<Topology>,
    ) -> Result<Vec<Event>, Refusal> {
        let old = self.inventory.get(&name);
        if old.is_some_and(|old| old.topology == topology) {
            return Ok(Vec::new());
        }
        if old.is_none() && self.inventory.node_count() >= MAX_NODES {
            return Err(Refusal::TooManyNodes);
        }
        if self.inventory.model_count_with(&topology) > MAX_MODELS {
            return Err(Refusal::TooManyModels);
        }
        for uuid in topology.gpus().filter_map(|gpu| gpu.uuid.as_ref()) {
            if let Some(other) = self.inventory.node_with_uuid(uuid)
                && other.name != name
            {
                return Err(Refusal::UuidTaken { uuid: uuid.clone(), node: other.name.clone() });
            }
        }
        if let Some(old) = old {
            for gpu in old.gpus.allocated.iter() {
                if !is_same_gpu(&old.topology, &topology, gpu) {
                    return Err(Refusal::GpuInUse { node: name, gpu });
                }
            }
            check_slices_stay(old, &topology)?;
        }
        let mut events = Vec::from_iter(old.and_then(|old| drop_outdated_pairs(old, &topology)));
        events.push(Event::Node(name, topology));
        Ok(events)
    }

    pub(super) fn register_by_agent(
        &self,
        name: NodeName,
        topology: Arc<Topology>,
    ) -> Result<Vec<Event>, Refusal> {
        let mut events = self.register(name.clone(), topology)?;
        if !self.has_node(&name) {
            events.push(Event::Health(name, Health::awaiting_report()));
        }
        Ok(events)
    }

    pub(super) fn remove_node(&self, name: NodeName) -> Result<Vec<Event>, Refusal> {
        let node = self.inventory.get(&name).ok_or(Refusal::UnknownNode)?;
        if let Some(holder) = node.holders.first() {
            return Err(Refusal::NodeInUse { node: name, allocation: holder.id.clone() });
        }
        Ok(vec![Event::NodeRemoved(name)])
    }

    /// A drain gives notice to the node's allocations, and its end withdraws those notices.
    pub(super) fn configure(
        &self,
        name: NodeName,
        settings: NodeSettings,
        now: Duration,
    ) -> Result<Vec<Event>, Refusal> {
        settings.check()?;
        let node = self.inventory.get(&name).ok_or(Refusal::UnknownNode)?;
        if node.settings == settings {
            return Ok(Vec::new());
        }

        check_bookings_stay(node, settings.amounts.or(node.health.amounts))?;
        let admission = settings.admission;
        let mut events = vec![Event::NodeSettings(name.clone(), settings)];
        for holder in &node.holders {
            let allocation = &self.allocations[&holder.id];
            if allocation.state != State::Granted {
                continue;
            }
            let old = allocation.notice.as_deref();
            let drain = self.earliest_drain_notice(allocation, &name, admission, now);
            let notice = combine_notices(drain, old);
            if notice.as_ref() != old {
                events.push(Event::Allocation(allocation.with_notice(notice)));
            }
        }
        Ok(events)
    }

    /// The earliest notice that a drain of any of its nodes gives an allocation, once the node
    /// `changed` has its `new_admission`.
    fn earliest_drain_notice(
        &self,
        allocation: &Allocation,
        changed: &NodeName,
        new_admission: NodeAdmission,
        now: Duration,
    ) -> Option<Notice> {
        let notices = allocation.held_gpus().filter_map(|(name, _)| {
            let admission = if name == changed {
                new_admission
            } else {
                self.inventory.get(name)?.settings.admission
            };
            let NodeAdmission::Draining(grace_seconds) = admission else { return None };
            // A running notice does not say which node it is for, but it has that node's grace.
            Some(match allocation.notice.as_deref() {
                Some(old) if old.cause == Cause::Drain && old.grace_seconds == grace_seconds => {
                    old.clone()
                }
                _ => Notice::new(Cause::Drain, grace_seconds, now),
            })
        });
        notices.min_by_key(|notice| notice.due_ms)
    }
}

/// An allocation's new notice, from what drains give it and from its `old` notice. A drain takes
/// the place of a preemption, but never puts off its deadline.
fn combine_notices(drain: Option<Notice>, old: Option<&Notice>) -> Option<Notice> {
    let preemption = old.filter(|old| old.cause != Cause::Drain);
    match (drain, preemption) {
        (Some(drain), Some(preemption)) if preemption.due_ms < drain.due_ms => {
            Some(Notice { cause: Cause::Drain, ..preemption.clone() })
        }
        (Some(drain), _) => Some(drain),
        (None, preemption) => preemption.cloned(),
    }
}

/// Whether an index stands for the same GPU in two topologies of a node, as far as can be told.
fn is_same_gpu(old: &Topology, new: &Topology, index: usize) -> bool {
    let Some(before) = old.gpu(index) else { return false };
    let Some(after) = new.gpu(index) else { return false };
    // A GPU that the driver has lost cannot tell its UUID.
    let is_lost = after.uuid.is_none() && after.withheld.is_some();
    is_lost || before.uuid.is_none() || before.uuid == after.uuid
}

/// Measured pairs go by their GPUs' indices, so they are dropped once those stand for other GPUs.
fn drop_outdated_pairs(old: &Node, new: &Topology) -> Option<Event> {
    let record = old.measured.record.as_deref().filter(|record| !record.pairs.is_empty())?;
    let count = old.topology.gpu_count();
    if new.gpu_count() == count && (0..count).all(|gpu| is_same_gpu(&old.topology, new, gpu)) {
        return None;
    }
    let without_pairs = Measurement { pairs: Vec::new(), ..record.clone() };
    Some(Event::Measurement(old.name.clone(), Arc::new(without_pairs)))
}

/// Refuses a topology that lacks an allocated MIG instance, unless the instance's GPU is lost.
fn check_slices_stay(old: &Node, new: &Topology) -> Result<(), Refusal> {
    for position in old.parts.instances.allocated.iter() {
        let instance = &old.parts.mig[position];
        let stays = new.gpu(instance.gpu).is_some_and(|gpu| {
            gpu.withheld == Some(Withheld::Lost)
                || gpu.mig_instances.iter().any(|each| each.uuid == *instance.uuid)
        });
        if !stays {
            let uuid = instance.uuid.to_string();
            return Err(Refusal::InstanceInUse { node: old.name.clone(), uuid });
        }
    }
    Ok(())
}

/// Refuses to lower a node's cores or memory below what is booked there.
fn check_bookings_stay(node: &Node, new: Amounts) -> Result<(), Refusal> {
    // An agent can report less than is booked, and other settings must then still change.
    let needed = node.parts.booked.amounts.zip(node.parts.total, u64::min);
    if needed.is_within(new) {
        return Ok(());
    }
    Err(Refusal::Invalid(format!(
        "the allocations on node {} have booked {} cores and {} MiB; \
         give at least that, or drain the node first",
        node.name,
        needed.millicpus as f64 / 1000.0,
        needed.host_memory_mib
    )))
}
