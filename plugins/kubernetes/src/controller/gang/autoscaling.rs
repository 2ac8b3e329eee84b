//! Shows a node autoscaler the gated pods that more nodes would let start.
//!
//! The cluster autoscaler and Karpenter both act on pods whose condition `PodScheduled` has the
//! reason `Unschedulable`. The API server gives a gated pod the reason `SchedulingGated`, and
//! kube-scheduler leaves such a pod alone. So we switch between the two, and the gate stays.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use tightknit_client::{Allocation, AllocationRequest, Queue, QueueList};

use crate::api_server::CallError;
use crate::controller::cache::Pod;
use crate::controller::pod_api::{self, Condition};

const DEFAULT_QUEUE: &str = "default";

pub const NEEDS_NODES: Condition = Condition {
    kind: "PodScheduled",
    is_true: false,
    reason: "Unschedulable",
    message: "Tightknit: the pod is within its quota, and no nodes have room; its events say why",
};
const GATED: Condition = Condition {
    kind: "PodScheduled",
    is_true: false,
    reason: "SchedulingGated",
    message: "Tightknit: the pod does not wait for nodes; its events say what it waits for",
};

/// A whole gang that has its GPUs or wants them.
pub struct Demand {
    /// The queue's name or path.
    queue: Option<String>,
    user: Option<String>,
    gpus: usize,
    pod_uids: Vec<String>,
}

impl Demand {
    pub fn of_allocation(allocation: &Allocation) -> Self {
        Self {
            queue: Some(allocation.queue.clone()),
            user: allocation.user.clone(),
            gpus: allocation.total_gpus,
            pod_uids: allocation.pods.iter().map(|pod| pod.uid.clone()).collect(),
        }
    }

    /// `request` is that of each of the pods.
    pub fn of_request(request: AllocationRequest, pods: &[Arc<Pod>]) -> Self {
        Self {
            queue: request.queue,
            user: request.user,
            gpus: request.gpus.saturating_mul(pods.len()),
            pod_uids: pods.iter().map(|pod| pod.uid.clone()).collect(),
        }
    }

    fn leaf(&self) -> &str {
        self.queue.as_deref().and_then(|path| path.rsplit('.').next()).unwrap_or(DEFAULT_QUEUE)
    }

    fn leaf_and_user(&self) -> (&str, Option<&str>) {
        (self.leaf(), self.user.as_deref())
    }
}

/// The UIDs of the pods that their quotas would let start. `waiting` is in the order of service,
/// and each gang that passes uses up quota for those behind it.
pub fn pods_within_quota<'a>(
    queues: &QueueList,
    granted: &[Demand],
    waiting: &'a [Demand],
) -> FxHashSet<&'a str> {
    let by_name: FxHashMap<&str, &Queue> =
        queues.items.iter().map(|queue| (queue.name.as_str(), queue)).collect();
    let mut added_by_queue: FxHashMap<&str, usize> = FxHashMap::default();
    let mut used_by_user: FxHashMap<_, usize> = FxHashMap::default();
    for demand in granted {
        *used_by_user.entry(demand.leaf_and_user()).or_default() += demand.gpus;
    }
    let is_within = |gpus: usize, limit: usize, ceiling: Option<usize>| match ceiling {
        Some(ceiling) => gpus <= ceiling,
        // A queue without a maximum shows the cluster's size as one, which grows with the nodes.
        None => gpus <= limit || limit == queues.gpus,
    };

    let mut uids = FxHashSet::default();
    for demand in waiting {
        let Some(&leaf) = by_name.get(demand.leaf()) else { continue };
        let parent = |queue: &&Queue| by_name.get(queue.parent.as_deref()?).copied();
        let path: Vec<&Queue> = std::iter::successors(Some(leaf), parent).collect();
        let fits_queues = path.iter().all(|queue| {
            let added = added_by_queue.get(queue.name.as_str()).unwrap_or(&0);
            is_within(queue.held + added + demand.gpus, queue.maximum, queue.maximum_ceiling)
        });
        let of_user = used_by_user.entry(demand.leaf_and_user()).or_default();
        let fits_user = leaf
            .user_limit
            .is_none_or(|it| is_within(*of_user + demand.gpus, it, leaf.user_limit_ceiling));
        if !fits_queues || !fits_user {
            continue;
        }
        *of_user += demand.gpus;
        for queue in path {
            *added_by_queue.entry(queue.name.as_str()).or_default() += demand.gpus;
        }
        uids.extend(demand.pod_uids.iter().map(String::as_str));
    }
    uids
}

/// Marks the gated pods in `needing_nodes` as `Unschedulable`, and unmarks the rest.
pub async fn mark_pods(
    kube: &kube::Client,
    gated: &[Arc<Pod>],
    needing_nodes: &FxHashSet<&str>,
) -> Result<(), CallError> {
    let mut calls = Vec::new();
    for pod in gated {
        let needs_nodes = needing_nodes.contains(pod.uid.as_str());
        if needs_nodes != pod.is_unschedulable() {
            let condition = if needs_nodes { &NEEDS_NODES } else { &GATED };
            calls.push(pod_api::set_condition(kube, pod, condition));
        }
    }
    pod_api::run_all(calls).await
}

#[cfg(test)]
mod tests {
    use super::*;

    fn queue(name: &str, parent: Option<&str>, held: usize, maximum: usize) -> Queue {
        let mut queue = Queue::default();
        queue.name = name.into();
        queue.parent = parent.map(Into::into);
        queue.held = held;
        queue.maximum = maximum;
        queue
    }

    fn demand(uid: &str, queue: &str, user: &str, gpus: usize) -> Demand {
        let pod_uids = vec![uid.into()];
        Demand { queue: Some(queue.into()), user: Some(user.into()), gpus, pod_uids }
    }

    #[test]
    fn gangs_ask_for_nodes_in_turn_until_a_quota_is_used_up() {
        let mut queues = QueueList::default();
        queues.gpus = 16;
        queues.items = vec![
            queue("default", None, 10, 16),
            queue("org", None, 2, 8),
            queue("a", Some("org"), 2, 6),
            queue("b", Some("org"), 0, 8),
            queue("shared", None, 4, 16),
        ];
        queues.items[4].user_limit = Some(6);
        let granted = [demand("running", "shared", "user-a", 4)];
        let waiting = [
            demand("larger-than-the-cluster", "default", "user-a", 64),
            demand("over-its-leaf", "a", "user-a", 5),
            demand("within-its-leaf", "org.a", "user-a", 4),
            demand("over-its-parent", "b", "user-a", 3),
            demand("over-its-user", "shared", "user-a", 3),
            demand("of-another-user", "shared", "user-b", 3),
            demand("in-no-queue", "nowhere", "user-a", 1),
        ];
        let expected = ["larger-than-the-cluster", "within-its-leaf", "of-another-user"];
        assert_eq!(pods_within_quota(&queues, &granted, &waiting), FxHashSet::from_iter(expected));
    }

    #[test]
    fn a_cluster_that_is_smaller_than_a_quota_grows_only_to_that_quota() {
        let mut queues = QueueList::default();
        queues.gpus = 8;
        queues.items = vec![queue("capped", None, 8, 8), queue("shared", None, 0, 8)];
        queues.items[0].maximum_ceiling = Some(16);
        queues.items[1].user_limit = Some(8);
        queues.items[1].user_limit_ceiling = Some(8);
        let waiting = [
            demand("within", "capped", "user-a", 8),
            demand("beyond", "capped", "user-a", 1),
            demand("beyond-its-user", "shared", "user-a", 9),
        ];
        assert_eq!(pods_within_quota(&queues, &[], &waiting), FxHashSet::from_iter(["within"]));
    }
}
