//! Tells a monitor from a tenant. A claim with admin access has GPUs without taking them from
//! anybody, and the kubelet lists it like any other.

use std::collections::BTreeMap;

use kube::Api;

use crate::api_server::{self, CallError};
use crate::node::kubelet::Assignment;
use crate::resource_api::ResourceClaim;

pub struct AdminAccess {
    kube: kube::Client,
    /// Whether each listed claim only watches its GPUs, by `namespace/pod` and the claim's name.
    known: BTreeMap<(String, String), bool>,
}

impl AdminAccess {
    pub fn new(kube: kube::Client) -> Self {
        Self { kube, known: BTreeMap::new() }
    }

    /// Drops the containers whose claims all have admin access. A claim that cannot be read counts
    /// as a tenant's, and is read again at the next call.
    pub async fn remove_monitors(&mut self, assignments: &mut Vec<Assignment>) {
        let earlier = std::mem::take(&mut self.known);
        let mut has_failed = false;
        for key in assignments.iter().flat_map(keys) {
            if let Some(&only_watches) = earlier.get(&key) {
                self.known.insert(key, only_watches);
                continue;
            }
            // While the API server is down, more calls would only hold up the node's report.
            if has_failed {
                continue;
            }
            match self.only_watches(&key.0, &key.1).await {
                Ok(only_watches) => {
                    self.known.insert(key, only_watches);
                }
                Err(error) => {
                    tracing::warn!(pod = key.0, "cannot read the claim {}: {error}", key.1);
                    has_failed = true;
                }
            }
        }
        assignments.retain(|assignment| {
            let is_monitor = keys(assignment).all(|key| self.known.get(&key) == Some(&true));
            assignment.claims.is_empty() || !is_monitor
        });
    }

    async fn only_watches(&self, pod: &str, name: &str) -> Result<bool, CallError> {
        let (namespace, _) = pod.split_once('/').unwrap_or_default();
        let claims = Api::<ResourceClaim>::namespaced(self.kube.clone(), namespace);
        let claim = api_server::call(claims.get_opt(name)).await?;
        Ok(claim.is_some_and(|claim| claim.held_devices().is_empty()))
    }
}

fn keys(assignment: &Assignment) -> impl Iterator<Item = (String, String)> {
    assignment.claims.iter().map(|claim| (assignment.pod.clone(), claim.clone()))
}
