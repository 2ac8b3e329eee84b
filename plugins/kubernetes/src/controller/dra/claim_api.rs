//! Creates and deletes claims, and changes which one a pod names.

use k8s_openapi::api::core::v1 as core;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use kube::Api;
use kube::api::{DeleteParams, Patch, PatchParams, PostParams, Preconditions};
use serde_json::{Value, json};

use crate::api_server::{self, CallError};
use crate::controller::cache::Pod;
use crate::controller::cache::dra::{Claim, Pin, name_of_copy};
use crate::controller::{names, pod_api};
use crate::resource_api::{GPU_DRIVER, ResourceClaim, items};

/// `original` with one more selector on the request at `position`. Kubernetes deletes the copy when
/// the pod ends, as it does the original.
pub fn pinned_copy(pod: &Pod, original: &Claim, position: usize, pin: &Pin) -> ResourceClaim {
    let mut spec = original.spec.clone();
    if let Some(request) = spec.pointer_mut(&format!("/devices/requests/{position}/exactly")) {
        let attributes = format!("device.attributes['{GPU_DRIVER}']");
        // A MIG device may have no UUID, and an error would end kube-scheduler's whole search.
        let expression =
            format!("'uuid' in {attributes} && {attributes}.uuid in {}", json!(pin.uuids));
        let mut selectors = items(&request["selectors"]).to_vec();
        selectors.push(json!({"cel": {"expression": expression}}));
        request["selectors"] = selectors.into();
    }

    let mut annotations = original.annotations.clone();
    annotations.insert(names::ORIGINAL_CLAIM.into(), original.name.clone());
    annotations.insert(names::PINNED_NODE.into(), pin.node.clone());
    annotations.insert(names::PINNED_UUIDS.into(), pin.uuids.join(","));
    let owner = OwnerReference {
        api_version: "v1".into(),
        kind: "Pod".into(),
        name: pod.name().into(),
        uid: pod.uid.clone(),
        controller: Some(true),
        ..OwnerReference::default()
    };
    let metadata = ObjectMeta {
        name: Some(name_of_copy(&pod.uid, pin.attempt)),
        labels: Some(original.labels.clone()),
        annotations: Some(annotations),
        owner_references: Some(vec![owner]),
        ..ObjectMeta::default()
    };
    ResourceClaim { metadata, spec, status: Value::Null }
}

pub async fn create(kube: &kube::Client, pod: &Pod, copy: &ResourceClaim) -> Result<(), CallError> {
    api_server::create(claims(kube, pod).create(&PostParams::default(), copy)).await
}

pub async fn get(kube: &kube::Client, pod: &Pod, name: &str) -> Result<Option<Claim>, CallError> {
    Ok(api_server::call(claims(kube, pod).get_opt(name)).await?.map(Claim::from_api))
}

/// Fails with a conflict if the claim has changed since it was read, as by an allocation.
pub async fn delete(kube: &kube::Client, pod: &Pod, claim: &Claim) -> Result<(), CallError> {
    let resource_version = Some(claim.resource_version.clone());
    let preconditions = Some(Preconditions { uid: None, resource_version });
    let params = DeleteParams { preconditions, ..DeleteParams::default() };
    api_server::call(claims(kube, pod).delete(&claim.name, &params)).await?;
    Ok(())
}

/// A change to what a pod's status says of its claim.
#[derive(Default)]
pub struct StatusChange<'a> {
    /// The claim to name. It must have been made for the pod.
    pub claim: Option<&'a Claim>,
    /// The node that kube-scheduler should try first. Unlike a node affinity, this can be taken
    /// back. It spares kube-scheduler the copy's selector on every other node.
    pub node: Option<&'a str>,
    /// Whether the change is made even if the pod has changed since it was read.
    pub is_forced: bool,
}

pub async fn change_status(
    kube: &kube::Client,
    pod: &Pod,
    change: &StatusChange<'_>,
) -> Result<(), CallError> {
    let mut patch = json!({"metadata": {"uid": pod.uid}, "status": {}});
    if !change.is_forced {
        patch["metadata"]["resourceVersion"] = json!(pod.resource_version);
    }
    let status = &mut patch["status"];
    if let Some(claim) = change.claim {
        status["resourceClaimStatuses"] =
            json!([{"name": claim.entry(), "resourceClaimName": claim.name}]);
    }
    if pod.node.is_none() {
        status["nominatedNodeName"] = json!(change.node);
    }
    // From here on, `Unschedulable` means that kube-scheduler has refused this very claim.
    if pod.is_unschedulable() && change.node.is_some() {
        let message = "Tightknit has chosen the pod's node";
        status["conditions"] =
            json!([{"type": "PodScheduled", "reason": "NodeChosen", "message": message}]);
    }
    let pods = Api::<core::Pod>::namespaced(kube.clone(), pod.namespace());
    let params = PatchParams::default();
    api_server::call(pods.patch_status(pod.name(), &params, &Patch::Strategic(patch))).await?;
    Ok(())
}

pub async fn ungate(kube: &kube::Client, pod: &Pod) -> Result<(), CallError> {
    let gate = json!({"$patch": "delete", "name": names::CLAIM_GATE});
    pod_api::patch(kube, pod, json!({"spec": {"schedulingGates": [gate]}})).await
}

fn claims(kube: &kube::Client, pod: &Pod) -> Api<ResourceClaim> {
    Api::namespaced(kube.clone(), pod.namespace())
}
