//! What a queue demands of a new request.

use tightknit_topology::shared::excerpt;

use super::{QueueId, Quotas};
use crate::cluster::model::{AllocationSpec, DEFAULT_QUEUE, Refusal};
use crate::cluster::words::listed;

impl Quotas {
    /// Checks a new request against its queue, and gives it the queue's run limit if it names none.
    pub fn accept_request(&self, mut spec: AllocationSpec) -> Result<AllocationSpec, Refusal> {
        let queue = &self[self.named_queue(&spec)?].status;
        let name = &queue.name;

        let priority = spec.priority;
        if let Some(highest) = queue.max_priority
            && priority > highest
        {
            return Err(Refusal::Invalid(format!(
                "`priority` is {priority}, and queue {name} allows at most {highest}; \
                 lower it, or use another queue"
            )));
        }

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

    /// The queue that a new request names, by its name or its path. It must take allocations.
    fn named_queue(&self, spec: &AllocationSpec) -> Result<QueueId, Refusal> {
        let given = spec.queue.as_deref().unwrap_or(DEFAULT_QUEUE);
        if let Some(id) = self.find(spec)
            && self.path_ends_with(id, given)
        {
            return Ok(id);
        }
        let leaves = self.iter().filter(|queue| queue.status.is_leaf);
        Err(Refusal::Invalid(format!(
            "no queue `{}` takes allocations; set `queue` to one of {}",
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
