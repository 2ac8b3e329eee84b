//! Works out what is free on a node. Only `dra::planner` does so too, for single devices.
//!
//! There are two questions. The extender asks which GPUs the device plugin will have left, which
//! [`free_gpus`] answers. The gang loop asks how much kube-scheduler will find unrequested, which
//! [`Headroom`] answers.

use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use tightknit_scheduler::GpuSet;

use super::dra::{DraCache, DraNode, GpuNeed};
use super::kube_node::KubeNode;
use super::labels::LabelDrift;
use super::node::{NodeInfo, ServiceNode, gpu_set};
use super::pod::Pod;

/// The GPUs that the device plugin will have left once all of the node's pods have started.
///
/// Kubernetes says which pods there are. The service says which GPUs they have, a moment later. So
/// a deleted pod's GPUs count as free at once, and a new pod's GPUs are forecast.
pub fn free_gpus(node: &NodeInfo, granted_nodes: &FxHashMap<String, String>) -> GpuSet {
    let Some(service @ ServiceNode { view, solver }) = node.service.as_deref() else {
        return GpuSet::EMPTY;
    };
    let mut free = solver.usable_gpus() - service.faulty_gpus();
    for gpus in view.allocations.values() {
        free -= gpu_set(gpus);
    }
    for tenant in node.pods.iter().filter_map(|pod| node.tenant(pod)) {
        free -= gpu_set(&tenant.gpus);
    }
    for pod in &node.pods {
        // The GPUs of a pod with a grant are among the allocations above.
        if !pod.has_gpus() || node.tenant(pod).is_some() || granted_nodes.contains_key(&pod.uid) {
            continue;
        }
        free = match solver.forecast(&pod.gpus_per_container, free, None) {
            Ok(forecast) => free - forecast.gpus,
            Err(_) => GpuSet::EMPTY,
        };
    }
    free
}

/// The nodes of Kubernetes that the service or NVIDIA's DRA driver also has, at one moment.
pub struct NodeSnapshot {
    nodes: BTreeMap<String, SnapshotEntry>,
}

struct SnapshotEntry {
    info: Arc<NodeInfo>,
    dra: Option<DraNode>,
    has_stale_domains: bool,
    /// The pods that have a grant on the node, and are neither bound nor assumed yet.
    granted_pods: Vec<Arc<Pod>>,
}

impl NodeSnapshot {
    pub(super) fn of(
        nodes: &FxHashMap<String, Arc<NodeInfo>>,
        drift: &LabelDrift,
        dra: &DraCache,
    ) -> Self {
        let mut entries = BTreeMap::new();
        for (name, info) in nodes {
            if info.service.is_some() || dra.nodes.contains_key(name) {
                let entry = SnapshotEntry {
                    info: Arc::clone(info),
                    dra: dra.nodes.get(name).cloned(),
                    has_stale_domains: drift.changes.contains_key(name),
                    granted_pods: Vec::new(),
                };
                entries.insert(name.clone(), entry);
            }
        }
        Self { nodes: entries }
    }

    /// Counts a pod on the node that it is about to go to, unless it counts there already.
    pub fn add_granted_pod(&mut self, node: &str, pod: &Arc<Pod>) {
        let Some(entry) = self.nodes.get_mut(node) else { return };
        if !entry.info.pods.iter().chain(&entry.granted_pods).any(|known| known.uid == pod.uid) {
            entry.granted_pods.push(Arc::clone(pod));
        }
    }

    /// Stops counting a pod that was assumed on the node.
    pub fn remove_pod(&mut self, node: &str, uid: &str) {
        if let Some(entry) = self.nodes.get_mut(node) {
            Arc::make_mut(&mut entry.info).pods.retain(|pod| pod.uid != uid);
        }
    }

    /// The headroom of every node that the service has.
    pub fn headrooms(&self) -> impl Iterator<Item = Headroom<'_>> {
        let known = self.nodes.values().filter(|entry| entry.info.service.is_some());
        known.filter_map(SnapshotEntry::headroom)
    }

    pub fn headroom(&self, node: &str) -> Option<Headroom<'_>> {
        self.nodes.get(node)?.headroom()
    }
}

impl SnapshotEntry {
    fn headroom(&self) -> Option<Headroom<'_>> {
        Some(Headroom {
            kube: self.info.kube.as_deref()?,
            service: self.info.service.as_deref(),
            dra: self.dra.as_ref(),
            has_stale_domains: self.has_stale_domains,
            pods: self.info.pods.iter().chain(&self.granted_pods).map(Arc::as_ref).collect(),
        })
    }
}

/// What a node has left, as kube-scheduler counts it: its allocatable resources less the requests
/// of the pods that are bound, assumed or granted there.
pub struct Headroom<'a> {
    pub kube: &'a KubeNode,
    service: Option<&'a ServiceNode>,
    /// Whether the service has yet to get the labels that name the node's domains.
    pub has_stale_domains: bool,
    dra: Option<&'a DraNode>,
    pods: Vec<&'a Pod>,
}

impl Headroom<'_> {
    /// Counts on as if the pods for which `has_left` is true were not on the node.
    pub fn remove_pods(&mut self, has_left: impl Fn(&Pod) -> bool) {
        self.pods.retain(|pod| !has_left(pod));
    }

    /// How much of a resource is unrequested, in thousandths.
    pub fn thousandths(&self, resource: &str) -> u64 {
        let mut left = self.kube.allocatable.thousandths(resource);
        for pod in &self.pods {
            left = left.saturating_sub(pod.requests.thousandths(resource));
        }
        left
    }

    /// Whether Kubernetes counts fewer free GPUs on the node than the service does.
    pub fn has_fewer_gpus_than_service(&self, gpu_resource: &str) -> bool {
        let mut left = self.kube.allocatable.count(gpu_resource);
        for pod in &self.pods {
            left = left.saturating_sub(pod.gpu_count());
        }
        left < self.free_at_service()
    }

    /// How many GPUs the service counts as free.
    pub fn free_at_service(&self) -> usize {
        self.service.map_or(0, |service| service.view.free.len())
    }

    /// How many GPUs the service knows of.
    pub fn gpu_count(&self) -> usize {
        self.service.map_or(0, |service| service.view.gpu_count)
    }

    /// How many of the node's GPUs would do for a claim, free or not.
    pub fn matching_gpus(&self, need: &GpuNeed) -> usize {
        self.dra.map_or(0, |dra| dra.devices.matching_gpus(&need.selectors).len())
    }

    /// How many of those are left. The unbound pods here are taken to want the same GPUs.
    pub fn unclaimed_gpus(&self, need: &GpuNeed) -> usize {
        let Some(dra) = self.dra else { return 0 };
        let mut left = (dra.devices.matching_gpus(&need.selectors) - dra.allocated).len();
        for pod in self.pods.iter().filter(|pod| pod.node.is_none()) {
            left = left.saturating_sub(pod.gpu_count());
        }
        left
    }

    pub fn is_imex_channel_free(&self) -> bool {
        !self.pods.iter().any(|pod| pod.has_compute_domain())
    }

    pub fn are_ports_free(&self, host_ports: &[i32]) -> bool {
        let mut taken = self.pods.iter().flat_map(|pod| &pod.host_ports);
        !taken.any(|port| host_ports.contains(port))
    }
}
