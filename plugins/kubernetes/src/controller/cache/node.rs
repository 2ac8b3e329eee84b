//! What the cache keeps of a node.

use std::sync::Arc;

use tightknit_client as wire;
use tightknit_scheduler::{GpuSet, Solver};

use super::kube_node::KubeNode;
use super::pod::Pod;

/// All that is known under one node's name.
#[derive(Clone, Default)]
pub struct NodeInfo {
    /// `None` if Kubernetes has no such node.
    pub kube: Option<Arc<KubeNode>>,
    /// `None` if the service has no such node, or one whose GPUs no kubelet owns.
    pub service: Option<Arc<ServiceNode>>,
    /// The pods that are assumed on the node, or bound to it and not ended, oldest first.
    pub pods: Vec<Arc<Pod>>,
    /// The GPUs that the device plugin will have left once all of `pods` have started.
    pub free_gpus: GpuSet,
}

/// A node as the service has it.
pub struct ServiceNode {
    pub view: wire::Node,
    pub solver: Arc<Solver>,
}

impl ServiceNode {
    pub fn faulty_gpus(&self) -> GpuSet {
        GpuSet::from_indices(self.view.faults.iter().map(|fault| fault.gpu)).unwrap_or_default()
    }
}

impl NodeInfo {
    /// The pod's GPUs, once the device plugin has reported them to the service.
    pub fn tenant(&self, pod: &Pod) -> Option<&wire::Tenant> {
        self.tenant_named(&pod.key)
    }

    /// `key` is `namespace/pod`.
    pub fn tenant_named(&self, key: &str) -> Option<&wire::Tenant> {
        self.service.as_ref()?.view.tenants.iter().find(|tenant| tenant.name == key)
    }

    /// Whether the service hears from the node's device plugin.
    pub fn is_reporting(&self) -> bool {
        self.service.as_ref().is_some_and(|node| node.view.agent.as_deref() == Some("reporting"))
    }
}

/// The set of the GPUs in one of the service's lists.
pub fn gpu_set(indices: &[usize]) -> GpuSet {
    GpuSet::from_indices(indices.iter().copied()).unwrap_or_default()
}
