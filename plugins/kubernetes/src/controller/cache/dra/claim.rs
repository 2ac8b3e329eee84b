//! What the cache keeps of a ResourceClaim, and of a pod's reference to one.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1 as core;
use serde_json::Value;

use crate::controller::names;
use crate::resource_api::{HeldDevice, ResourceClaim};

/// One entry of a pod's `resourceClaims`.
#[derive(Debug, Clone, PartialEq)]
pub struct PodClaim {
    /// The entry's name within the pod.
    pub entry: String,
    /// The ResourceClaim that the entry stands for. `None` until Kubernetes has made it.
    pub claim: Option<String>,
    /// Whether the claim comes from a template, so that the pod's status names it.
    pub is_from_template: bool,
}

impl PodClaim {
    pub fn all_of(spec: &core::PodSpec, status: &core::PodStatus) -> Vec<Self> {
        let made: BTreeMap<&String, &Option<String>> = (status.resource_claim_statuses.iter())
            .flatten()
            .map(|status| (&status.name, &status.resource_claim_name))
            .collect();
        let mut claims = Vec::new();
        for entry in spec.resource_claims.iter().flatten() {
            let claim = match made.get(&entry.name) {
                // Kubernetes has found that the entry needs no claim.
                Some(None) => continue,
                Some(Some(name)) => Some(name.clone()),
                None => entry.resource_claim_name.clone(),
            };
            let is_from_template = entry.resource_claim_name.is_none();
            claims.push(Self { entry: entry.name.clone(), claim, is_from_template });
        }
        claims
    }
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Claim {
    pub name: String,
    pub resource_version: String,
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    /// The UID of the pod that the claim was made for.
    pub owner: Option<String>,
    pub spec: Value,
    pub is_allocated: bool,
    pub held_devices: Vec<HeldDevice>,
    /// Is set if the claim is one of our copies.
    pub pin: Option<Pin>,
}

/// The GPUs that a copy of a claim admits.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Pin {
    /// Counts a pod's copies, from 0.
    pub attempt: u32,
    pub node: String,
    pub uuids: Vec<String>,
}

impl Claim {
    pub fn from_api(claim: ResourceClaim) -> Self {
        let held_devices = claim.held_devices();
        let metadata = claim.metadata;
        let mut owners = metadata.owner_references.into_iter().flatten();
        let owner = owners.find(|owner| owner.kind == "Pod" && owner.controller == Some(true));
        let mut kept = Self {
            name: metadata.name.unwrap_or_default(),
            resource_version: metadata.resource_version.unwrap_or_default(),
            labels: metadata.labels.unwrap_or_default(),
            annotations: metadata.annotations.unwrap_or_default(),
            owner: owner.map(|owner| owner.uid),
            spec: claim.spec,
            is_allocated: claim.status["allocation"].is_object(),
            held_devices,
            pin: None,
        };
        kept.pin = kept.read_pin();
        kept
    }

    /// The entry of the owner's `resourceClaims` that the claim was made for.
    pub fn entry(&self) -> Option<&str> {
        self.annotations.get(names::POD_CLAIM_NAME).map(String::as_str)
    }

    /// A copy is known by its name, since a template can give its claims any annotation.
    fn read_pin(&self) -> Option<Pin> {
        let uuids = self.annotations.get(names::PINNED_UUIDS)?;
        Some(Pin {
            attempt: attempt_of_copy(&self.name, self.owner.as_ref()?)?,
            node: self.annotations.get(names::PINNED_NODE)?.clone(),
            uuids: uuids.split(',').map(String::from).collect(),
        })
    }
}

pub fn name_of_copy(pod_uid: &str, attempt: u32) -> String {
    format!("{}{pod_uid}-{attempt}", names::COPY_PREFIX)
}

/// `None` if `name` is not that of a copy for this pod.
pub fn attempt_of_copy(name: &str, pod_uid: &str) -> Option<u32> {
    name.strip_prefix(names::COPY_PREFIX)?.strip_prefix(pod_uid)?.strip_prefix('-')?.parse().ok()
}
