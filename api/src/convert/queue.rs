//! Converts the queues to their wire form.

use tightknit_client as wire;
use tightknit_scheduler::cluster::{Cluster, QueueStatus};

pub(crate) fn list(cluster: &Cluster) -> wire::QueueList {
    let mut view = wire::QueueList::default();
    view.gpus = cluster.usable_gpus();
    view.grace_seconds = cluster.queue_settings().grace_seconds();
    view.items = cluster.queues().map(to_wire).collect();
    view
}

fn to_wire(queue: &QueueStatus) -> wire::Queue {
    let mut view = wire::Queue::default();
    view.name = queue.name.to_string();
    view.parent = queue.parent.as_deref().map(String::from);
    view.guaranteed = queue.guaranteed;
    view.maximum = queue.maximum;
    view.user_limit = queue.user_limit;
    view.preemptible = queue.preemptible;
    view.held = queue.held;
    view.waiting = queue.waiting;
    view.waiting_gpus = queue.waiting_gpus;
    view
}
