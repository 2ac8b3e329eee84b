//! What the cache keeps of a Kubernetes Node object.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{self as core, Taint};

use super::resources::Resources;

/// A node as Kubernetes has it.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct KubeNode {
    pub name: String,
    pub internal_ip: Option<String>,
    pub allocatable: Resources,
    pub labels: BTreeMap<String, String>,
    /// The taints that keep pods out. A cordon counts as one.
    pub hard_taints: Vec<Taint>,
}

impl KubeNode {
    pub fn from_api(node: core::Node) -> Self {
        let spec = node.spec.unwrap_or_default();
        let status = node.status.unwrap_or_default();

        let mut hard_taints = spec.taints.unwrap_or_default();
        hard_taints.retain(|taint| taint.effect != "PreferNoSchedule");
        if spec.unschedulable == Some(true) {
            hard_taints.push(Taint {
                key: "node.kubernetes.io/unschedulable".into(),
                effect: "NoSchedule".into(),
                ..Taint::default()
            });
        }
        let mut addresses = status.addresses.into_iter().flatten();
        let internal_ip = addresses.find(|address| address.type_ == "InternalIP");
        Self {
            name: node.metadata.name.unwrap_or_default(),
            internal_ip: internal_ip.map(|address| address.address),
            allocatable: Resources::from_quantities(status.allocatable.as_ref()),
            labels: node.metadata.labels.unwrap_or_default(),
            hard_taints,
        }
    }
}
