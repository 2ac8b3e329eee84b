//! Converts the queues to their wire form.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::time::Duration;

use super::resources;
use tightknit_client as wire;
use tightknit_scheduler::cluster::{Cluster, ModelLimit, QueueStatus, RecentUsage};

pub(crate) fn list(cluster: &Cluster, now: Duration) -> wire::QueueList {
    let mut view = wire::QueueList::default();
    view.gpus = cluster.usable_gpus();
    view.grace_seconds = cluster.queue_settings().grace_seconds();
    view.backfill_seconds = cluster.queue_settings().backfill_seconds();
    for queue in cluster.queues() {
        view.items.push(to_wire(queue, cluster.recent_gpu_time(&queue.name, now)));
    }
    view
}

fn to_wire(queue: &QueueStatus, recent_gpu_time: Option<Duration>) -> wire::Queue {
    let mut view = wire::Queue::default();
    view.name = queue.name.to_string();
    view.parent = queue.parent.as_deref().map(String::from);
    view.guaranteed = queue.guaranteed;
    view.claimable = queue.claimable;
    view.maximum = queue.maximum;
    view.user_limit = queue.user_limit;
    view.maximum_ceiling = queue.maximum_ceiling;
    view.user_limit_ceiling = queue.user_limit_ceiling;
    view.model_limits = queue.model_limits.iter().map(model_limit).collect();
    view.max_run_seconds = queue.max_run_seconds;
    view.max_priority = queue.max_priority;
    view.max_idle_seconds = queue.max_idle_seconds;
    view.usage_half_life_seconds = queue.usage_half_life_seconds;
    view.recent_gpu_seconds = recent_gpu_time.map(|time| time.as_secs());
    view.preemptible = queue.preemptible;
    view.held = queue.held;
    if !queue.held_milligpus.is_multiple_of(1000) {
        view.held_gpus = Some(wire::Decimal::from_thousandths(queue.held_milligpus as u64));
    }
    view.held_cpus = resources::cpus(queue.held_amounts);
    view.held_host_memory_mib = resources::host_memory_mib(queue.held_amounts);
    view.cpus_per_gpu = resources::cpus(queue.amounts_per_gpu);
    view.host_memory_mib_per_gpu = resources::host_memory_mib(queue.amounts_per_gpu);
    view.stop_overuse = queue.stop_overuse;
    view.waiting = queue.waiting;
    view.waiting_gpus = queue.waiting_gpus;
    view
}

fn model_limit(limit: &ModelLimit) -> wire::ModelLimit {
    let mut view = wire::ModelLimit::default();
    view.model = limit.model.to_string();
    view.maximum = limit.maximum;
    view.held = limit.used;
    view
}

pub(crate) fn usage(usage: RecentUsage) -> wire::QueueUsage {
    let mut users = Vec::from_iter(usage.users);
    users.sort_by_key(|&(_, gpu_ms)| Reverse(gpu_ms));

    let mut view = wire::QueueUsage::default();
    view.recent_gpu_seconds = usage.gpu_ms / 1000;
    for (name, gpu_ms) in users {
        let mut user = wire::UserUsage::default();
        user.user = (!name.is_empty()).then(|| name.to_string());
        user.recent_gpu_seconds = gpu_ms / 1000;
        view.users.push(user);
    }
    view
}

/// The names of a queue and of all queues below it. `path` is a name, or a path as in `root.a.b`.
/// The queue need not exist any more.
pub(crate) fn with_descendants(cluster: &Cluster, path: &str) -> BTreeSet<String> {
    let name = path.rsplit('.').next().unwrap_or(path);
    let mut names = BTreeSet::from([name.to_owned()]);
    // A parent comes before its children.
    for queue in cluster.queues() {
        if queue.parent.as_deref().is_some_and(|parent| names.contains(parent)) {
            names.insert(queue.name.to_string());
        }
    }
    names
}
