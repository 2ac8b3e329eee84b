//! What a queue demands of a new request.

use tightknit_topology::MAX_GPUS;
use tightknit_topology::shared::excerpt;

use super::{QueueId, Quotas};
use crate::cluster::model::{AllocationSpec, DEFAULT_QUEUE, Refusal, is_of_model};
use crate::cluster::placement::Inventory;
use crate::cluster::words::{in_thousandths, listed};
use crate::resources::{Amounts, GpuShare, MILLI};

impl Quotas {
    /// Checks a new request against its queue, and gives it its charge and the queue's defaults.
    pub fn accept_request(
        &self,
        mut spec: AllocationSpec,
        inventory: &Inventory,
    ) -> Result<AllocationSpec, Refusal> {
        let leaf = self.named_queue(&spec)?;
        spec.container_charge = self.container_charge(&spec, inventory);
        add_default_amounts(&mut spec, self[leaf].status.amounts_per_gpu);
        self.check_required_model(leaf, &spec)?;
        self.check_priority(leaf, spec.priority)?;

        let queue = &self[leaf].status;
        let name = &queue.name;
        let Some(longest) = queue.max_run_seconds else { return Ok(spec) };
        match spec.max_run_seconds {
            Some(seconds) if seconds > longest => {
                return Err(Refusal::Invalid(format!(
                    "`max_run_seconds` is {seconds}, and queue {name} allows at most {longest}; \
                     lower it, or use another queue"
                )));
            }
            Some(_) => {}
            None => {
                spec.max_run_seconds = Some(longest);
                spec.run_limit_from_queue = true;
            }
        }
        Ok(spec)
    }

    /// Refuses a priority that is over the queue's highest.
    pub fn check_priority(&self, leaf: QueueId, priority: i32) -> Result<(), Refusal> {
        let queue = &self[leaf].status;
        match queue.max_priority {
            Some(highest) if priority > highest => Err(Refusal::Invalid(format!(
                "`priority` is {priority}, and queue {} allows at most {highest}; \
                 lower it, or use another queue",
                queue.name
            ))),
            _ => Ok(()),
        }
    }

    /// See [`AllocationSpec::container_charge`].
    fn container_charge(&self, spec: &AllocationSpec, inventory: &Inventory) -> Option<u32> {
        let charge = match &spec.slice {
            Some(slice) => inventory.largest_share(slice).unwrap_or(GpuShare::WHOLE).thousandths(),
            None if spec.gpus > 0 => return None,
            None => {
                let share = spec.amounts.dominant_share_of(self.size.amounts);
                (share * (self.size.gpus * MILLI) as f64).round() as usize
            }
        };
        Some(charge.clamp(1, MAX_GPUS * MILLI) as u32)
    }

    /// Refuses a request that requires a model, and by itself is over a limit on that model.
    fn check_required_model(&self, leaf: QueueId, spec: &AllocationSpec) -> Result<(), Refusal> {
        let Some(required) = spec.needs.as_ref().and_then(|needs| needs.model.as_deref()) else {
            return Ok(());
        };
        let milligpus = spec.milligpus();
        for limit in self.model_limits_on(leaf) {
            // Every GPU whose name has the required words then has the limit's words too.
            if milligpus > limit.maximum * MILLI
                && required.split('|').all(|model| is_of_model(Some(model), &limit.model))
            {
                let reason = format!(
                    "it asks for {} of model {}, and queue {} may have {}",
                    in_thousandths(milligpus, "GPU"),
                    limit.model,
                    self[limit.queue].status.name,
                    limit.maximum
                );
                return Err(if spec.wait {
                    Refusal::NeverFits(reason)
                } else {
                    Refusal::OverLimit(reason)
                });
            }
        }
        Ok(())
    }

    /// The queue that a new request names, by its name or its path. It must take allocations.
    pub fn named_queue(&self, spec: &AllocationSpec) -> Result<QueueId, Refusal> {
        let given = spec.queue.as_deref().unwrap_or(DEFAULT_QUEUE);
        if let Some(id) = self.find(spec)
            && self.path_ends_with(id, given)
        {
            return Ok(id);
        }
        let leaves = self.iter().filter(|queue| queue.status.is_leaf);
        Err(Refusal::Invalid(format!(
            "no queue `{}` takes allocations; set the queue to one of {}",
            excerpt(given),
            listed(leaves.map(|queue| &queue.status.name))
        )))
    }

    /// Whether a queue's path, such as `root.research.vision`, ends with these dotted names.
    fn path_ends_with(&self, id: QueueId, dotted: &str) -> bool {
        let upwards = self[id].path.iter().rev().map(|&id| &*self[id].status.name);
        let mut upwards = upwards.chain(["root"]);
        dotted.rsplit('.').all(|name| upwards.next() == Some(name))
    }
}

/// Gives a request the amounts that it does not name, in proportion to its GPUs.
fn add_default_amounts(spec: &mut AllocationSpec, per_gpu: Amounts) {
    // A pod's own requests are its kubelet's business.
    if spec.external_gang.is_some() {
        return;
    }
    let milligpus = (spec.milligpus() / spec.containers) as u64;
    let defaults = per_gpu.zip(per_gpu, |amount, _| amount * milligpus / MILLI as u64);
    spec.amounts_from_queue = spec.amounts.or(defaults) - spec.amounts;
    spec.amounts += spec.amounts_from_queue;
}
