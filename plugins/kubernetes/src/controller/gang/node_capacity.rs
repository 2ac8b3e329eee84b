//! Counts how many pods of a gang kube-scheduler would let onto each node.
//!
//! The service knows only GPUs, and its grant reserves nothing in Kubernetes. A pinned pod that
//! kube-scheduler then refuses ends its whole gang, so the service is told these counts beforehand.

use std::collections::BTreeMap;
use std::sync::Arc;

use tightknit_client::Room;

use crate::controller::cache::dra::GpuNeed;
use crate::controller::cache::{Headroom, NodeConstraints, NodeSnapshot, Pod, Resources};

/// The most that any one pod of a gang needs of a node.
pub struct PodNeeds<'a> {
    pods: &'a [Arc<Pod>],
    gpu_resource: &'a str,
    /// The largest request of each resource.
    requests: Resources,
    /// The distinct constraints of the pods. A node must meet all of them.
    constraints: Vec<&'a NodeConstraints>,
    host_ports: Vec<i32>,
    /// The distinct needs of the pods' claims.
    claims: Vec<&'a GpuNeed>,
}

/// Whether GPUs limit a count, like any other resource.
#[derive(Clone, Copy, PartialEq)]
enum GpuLimit {
    Counted,
    Ignored,
}

impl<'a> PodNeeds<'a> {
    pub fn of(pods: &'a [Arc<Pod>], gpu_resource: &'a str) -> Self {
        let mut requests = Resources::default();
        let mut constraints = Vec::new();
        let mut host_ports = Vec::new();
        let mut claims = Vec::new();
        for pod in pods {
            if let Some(need) = pod.gpu_need()
                && !claims.contains(&need)
            {
                claims.push(need);
            }
            requests.raise_to(&pod.requests);
            host_ports.extend(&pod.host_ports);
            if let Some(pending) = &pod.pending
                && !constraints.contains(&&pending.constraints)
            {
                constraints.push(&pending.constraints);
            }
        }
        host_ports.sort_unstable();
        host_ports.dedup();
        Self { pods, gpu_resource, requests, constraints, host_ports, claims }
    }

    /// For each node that the pods may go to: how many of them fit now, and how many would fit once
    /// the node's GPU pods had left.
    pub fn node_capacity(&self, snapshot: &NodeSnapshot) -> BTreeMap<String, Room> {
        snapshot
            .headrooms()
            .filter(|node| self.may_go_to(node))
            .map(|node| (node.kube.name.clone(), self.capacity_of(node)))
            .collect()
    }

    fn capacity_of(&self, mut node: Headroom) -> Room {
        // The service counts GPUs itself. They count here only while Kubernetes has fewer free, so
        // that the capacity seldom changes.
        let gpu_limit = if self.has_fewer_gpus_than_service(&node) {
            GpuLimit::Counted
        } else {
            GpuLimit::Ignored
        };
        // Until the service knows a new node's zone, a gang on that node could span zones.
        let now = if node.has_stale_domains { 0 } else { self.pods_that_fit(&node, gpu_limit) };
        node.remove_pods(Pod::has_gpus);
        let ever = self.pods_that_fit(&node, GpuLimit::Ignored);

        // Changes above what the empty node's GPUs allow would be of no use to the service.
        let gpus_per_pod = self.requests.count(self.gpu_resource).max(1);
        let most = (node.gpu_count() / gpus_per_pod).max(1);
        let now = u16::try_from(now.min(most)).unwrap_or(u16::MAX);
        let ever = u16::try_from(ever.min(most)).unwrap_or(u16::MAX);
        Room::new(now, ever)
    }

    fn has_fewer_gpus_than_service(&self, node: &Headroom) -> bool {
        match self.claims.iter().map(|need| node.unclaimed_gpus(need)).min() {
            Some(left) => left < node.free_at_service(),
            None => node.has_fewer_gpus_than_service(self.gpu_resource),
        }
    }

    /// Whether kube-scheduler would let one of the pods onto the node, if its GPUs were free.
    pub fn has_room_apart_from_gpus(&self, node: &Headroom) -> bool {
        self.may_go_to(node) && self.pods_that_fit(node, GpuLimit::Ignored) > 0
    }

    /// The first node that cannot take its pods now. `granted_nodes` has one entry for each pod.
    pub fn first_overfull_node<'n>(
        &self,
        snapshot: &NodeSnapshot,
        granted_nodes: &[&'n str],
    ) -> Option<&'n str> {
        granted_nodes.iter().copied().find(|&name| {
            let granted_pods = granted_nodes.iter().filter(|&&other| other == name).count();
            self.own_pods_that_fit(snapshot, name) < granted_pods
        })
    }

    /// How many pods fit on a node if the gang's own grant there is not counted against them.
    fn own_pods_that_fit(&self, snapshot: &NodeSnapshot, name: &str) -> usize {
        let Some(mut node) = snapshot.headroom(name) else { return 0 };
        if !self.may_go_to(&node) {
            return 0;
        }
        node.remove_pods(|pod| self.pods.iter().any(|own| own.uid == pod.uid));
        self.pods_that_fit(&node, GpuLimit::Counted)
    }

    fn may_go_to(&self, node: &Headroom) -> bool {
        self.constraints.iter().all(|constraints| constraints.allows(node.kube))
    }

    fn pods_that_fit(&self, node: &Headroom, gpu_limit: GpuLimit) -> usize {
        let needs_channel = self.claims.iter().any(|need| need.has_compute_domain);
        if !node.are_ports_free(&self.host_ports) || needs_channel && !node.is_imex_channel_free() {
            return 0;
        }
        let is_one_per_node = needs_channel
            || !self.host_ports.is_empty()
            || self.constraints.iter().any(|constraints| constraints.has_self_anti_affinity);
        let mut count = if is_one_per_node { 1 } else { self.pods.len() };
        for (resource, request) in self.requests.iter() {
            if resource == self.gpu_resource && gpu_limit == GpuLimit::Ignored {
                continue;
            }
            // A pod's requests have no zero.
            let fitting = node.thousandths(resource) / request;
            count = count.min(usize::try_from(fitting).unwrap_or(usize::MAX));
        }
        for need in &self.claims {
            // The service knows no selectors, so the GPUs that they match always limit the count.
            let gpus = match gpu_limit {
                GpuLimit::Counted => node.unclaimed_gpus(need),
                GpuLimit::Ignored => node.matching_gpus(need),
            };
            count = count.min(gpus / need.count);
        }
        count
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::controller::cache::tests::{GPU, cache, pod};

    fn gang(more: Value) -> Vec<Arc<Pod>> {
        (0..4).map(|index| Arc::new(pod(&format!("w{index}"), 1, more.clone()))).collect()
    }

    #[test]
    fn cpus_count_now_and_for_good() {
        let mut cache = cache(&[("a", json!({"job": [0]})), ("b", json!({}))]);
        cache.set_pod(pod("daemon", 0, json!({"spec": {"nodeName": "a"}})));
        cache.set_pod(pod("granted", 1, json!({})));
        cache.set_granted_nodes([("granted".into(), "b".into())].into_iter().collect());
        let snapshot = cache.snapshot();
        let pods = gang(json!({}));
        let needs = PodNeeds::of(&pods, GPU);
        let expected = [("a".into(), Room::new(2, 3)), ("b".into(), Room::new(3, 4))];
        assert_eq!(needs.node_capacity(&snapshot), expected.into());
        assert_eq!(needs.first_overfull_node(&snapshot, &["a", "a", "b", "b"]), None);
        assert_eq!(needs.first_overfull_node(&snapshot, &["b", "a", "a", "a"]), Some("a"));
    }

    #[test]
    fn a_node_has_no_room_until_the_service_knows_its_zone() {
        let mut cache = cache(&[("a", json!({}))]);
        let mut node = cache.kube_node("a").unwrap().clone();
        node.labels.insert("topology.kubernetes.io/zone".into(), "west".into());
        cache.set_kube_node("a", Some(node.clone()));
        let pods = gang(json!({}));
        for (labels, room) in [(BTreeMap::new(), Room::new(0, 4)), (node.labels, Room::new(4, 4))] {
            cache.set_service_labels("a", Some(labels));
            assert_eq!(PodNeeds::of(&pods, GPU).node_capacity(&cache.snapshot())["a"], room);
        }
    }

    #[test]
    fn selectors_and_anti_affinity_narrow_the_capacity() {
        let snapshot = cache(&[("a", json!({}))]).snapshot();
        let capacity = |more| PodNeeds::of(&gang(more), GPU).node_capacity(&snapshot);
        assert!(capacity(json!({"spec": {"nodeSelector": {"zone": "west"}}})).is_empty());
        let term = json!({
            "topologyKey": "kubernetes.io/hostname",
            "labelSelector": {"matchLabels": {"app": "w"}},
        });
        let affinity =
            json!({"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}});
        let apart = json!({"metadata": {"labels": {"app": "w"}}, "spec": {"affinity": affinity}});
        assert_eq!(capacity(apart)["a"], Room::new(1, 1));
    }
}
