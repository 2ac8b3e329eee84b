//! The limits on how many GPUs of a model a queue may hold.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::{QueueId, Quotas};
use crate::GpuSet;
use crate::cluster::model::{
    Allocation, AllocationSpec, AllocationTable, Conditions, Model, Node, NodeName, is_of_model,
};
use crate::cluster::placement::Inventory;
use crate::resources::MILLI;

/// A queue's limit on the GPUs of one model, for itself and the queues in it together.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ModelLimit {
    pub(crate) queue: QueueId,
    /// Words of the model's name, as in [`Conditions::model`](crate::cluster::Conditions::model).
    pub model: Arc<str>,
    /// How many GPUs of the model the queue's allocations hold, or are clearing by preemption.
    pub used: usize,
    /// The same in thousandths, and not rounded up.
    pub(crate) used_milligpus: usize,
    /// The most GPUs of the model that they may hold.
    pub maximum: usize,
}

impl ModelLimit {
    fn set_used(&mut self, milligpus: usize) {
        self.used_milligpus = milligpus;
        self.used = milligpus.div_ceil(MILLI);
    }

    /// Whether some thousandths of GPUs would pass the limit, beside those `used`.
    fn is_passed_by(&self, milligpus: usize, used: usize) -> bool {
        milligpus > 0 && used + milligpus > self.maximum * MILLI
    }
    /// Whether the GPUs of a model count against the limit.
    pub(crate) fn covers(&self, model: &Model) -> bool {
        is_of_model(model.as_deref(), &self.model)
    }

    fn as_conditions(&self) -> Conditions {
        Conditions { model: Some(self.model.to_string()), ..Conditions::default() }
    }
}

/// What each allocation counts against the limits, by its sequence number. It is kept because a
/// node can be registered with other models while its GPUs are held.
pub(super) type ModelCharges = FxHashMap<u64, SmallVec<[Charge; 1]>>;

/// Some GPUs that count against one limit.
#[derive(Debug)]
pub(super) struct Charge {
    queue: QueueId,
    /// The limit's position among those of the queue.
    position: usize,
    milligpus: usize,
}

impl Quotas {
    /// The models of which a leaf may not have this many more thousandths of GPUs.
    pub fn barred_models(&self, leaf: QueueId, more: usize) -> Vec<Conditions> {
        let passed = self
            .model_limits_on(leaf)
            .filter(|limit| limit.is_passed_by(more, limit.used_milligpus));
        passed.map(ModelLimit::as_conditions).collect()
    }

    /// The same if the leaf holds nothing else.
    pub fn always_barred_models(&self, leaf: QueueId, milligpus: usize) -> Vec<Conditions> {
        let passed = self.model_limits_on(leaf).filter(|limit| limit.is_passed_by(milligpus, 0));
        passed.map(ModelLimit::as_conditions).collect()
    }

    /// The thousandths of GPUs that are left under each limit on a leaf's path.
    pub fn model_rooms(&self, leaf: QueueId) -> impl Iterator<Item = usize> {
        self.model_limits_on(leaf)
            .map(|limit| (limit.maximum * MILLI).saturating_sub(limit.used_milligpus))
    }

    /// The limits on a leaf's path, innermost first.
    pub(super) fn model_limits_on(&self, leaf: QueueId) -> impl Iterator<Item = &ModelLimit> {
        self[leaf].limiting_models.iter().flat_map(|&queue| &self[queue].status.model_limits)
    }

    /// Counts the allocations on a node again, after it has been registered with a new topology.
    pub fn recount_models_on(
        &mut self,
        name: &NodeName,
        allocations: &AllocationTable,
        inventory: &Inventory,
    ) {
        let Some(node) = inventory.get(name) else { return };
        for holder in &node.holders {
            let allocation = &allocations[&holder.id];
            self.refund_models(allocation);
            self.charge_models(allocation, held_on_nodes(allocation, inventory));
        }
    }

    /// Counts the GPUs that an allocation holds, or has a nomination for.
    pub fn charge_models<'a>(
        &mut self,
        allocation: &Allocation,
        on_nodes: impl Iterator<Item = OnNode<'a>>,
    ) {
        let leaf = self.queue_of(&allocation.spec);
        if self[leaf].limiting_models.is_empty() {
            return;
        }
        let on_nodes: Vec<_> = on_nodes.collect();
        let mut charges = SmallVec::new();
        for index in 0..self[leaf].limiting_models.len() {
            let queue = self[leaf].limiting_models[index];
            let limits = &mut self.queues[queue].status.model_limits;
            for (position, limit) in limits.iter_mut().enumerate() {
                let milligpus = milligpus_under(limit, &allocation.spec, &on_nodes);
                if milligpus > 0 {
                    limit.set_used(limit.used_milligpus + milligpus);
                    charges.push(Charge { queue, position, milligpus });
                }
            }
        }
        if !charges.is_empty() {
            self.model_charges.insert(allocation.sequence, charges);
        }
    }

    pub fn refund_models(&mut self, allocation: &Allocation) {
        let Some(charges) = self.model_charges.remove(&allocation.sequence) else { return };
        for Charge { queue, position, milligpus } in charges {
            let limit = &mut self.queues[queue].status.model_limits[position];
            limit.set_used(limit.used_milligpus - milligpus);
        }
    }
}

/// Some containers of an allocation on one node, and the GPUs that they have all or a slice of.
pub(crate) struct OnNode<'a> {
    pub node: &'a Node,
    pub containers: usize,
    pub gpus: GpuSet,
}

/// How many thousandths of the GPUs on some nodes count against a limit.
fn milligpus_under(limit: &ModelLimit, spec: &AllocationSpec, on_nodes: &[OnNode]) -> usize {
    let each = spec.milligpus() / spec.containers;
    let mut milligpus = 0;
    for OnNode { node, containers, gpus } in on_nodes {
        let covered = *gpus & node.gpus_of_models(|model| limit.covers(model));
        milligpus += (each * containers * covered.len()).checked_div(gpus.len()).unwrap_or(0);
    }
    milligpus
}

pub(super) fn held_on_nodes<'a>(
    allocation: &'a Allocation,
    inventory: &'a Inventory,
) -> impl Iterator<Item = OnNode<'a>> {
    allocation.held_by_node().filter_map(|(name, containers)| {
        let gpus = containers.iter().fold(GpuSet::EMPTY, |all, container| all | container.gpus);
        Some(OnNode { node: inventory.get(name)?, containers: containers.len(), gpus })
    })
}
