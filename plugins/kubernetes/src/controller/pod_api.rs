//! Changes pods through the API server.
//!
//! Each call names the pod's UID, so it never hits a later pod of the same name.

use std::sync::Arc;

use futures_util::{StreamExt, stream};
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::Api;
use kube::api::{DeleteParams, ListParams, Patch, PatchParams, Preconditions};
use serde_json::{Value, json};

use super::cache::Pod;
use super::names;
use crate::api_server::{self, CallError};

const MAX_CONCURRENT_CALLS: usize = 16;
const PODS_PER_PAGE: u32 = 500;

/// One of the conditions in a pod's status.
pub struct Condition<'a> {
    pub kind: &'a str,
    pub is_true: bool,
    pub reason: &'a str,
    pub message: &'a str,
}

/// Makes all the calls, several at a time and even after one has failed. Returns the first error.
pub async fn run_all(
    calls: impl IntoIterator<Item = impl Future<Output = Result<(), CallError>>>,
) -> Result<(), CallError> {
    let mut outcomes = stream::iter(calls).buffer_unordered(MAX_CONCURRENT_CALLS);
    let mut result = Ok(());
    while let Some(outcome) = outcomes.next().await {
        result = result.and(outcome);
    }
    result
}

/// Lists the cluster's unbound pods, and acts on those that are wanted, even after a failure.
/// Returns their number, or the first error.
pub async fn for_each_unbound(
    kube: &kube::Client,
    is_wanted: impl Fn(&Pod) -> bool,
    act: impl AsyncFn(&Pod) -> Result<(), CallError>,
) -> Result<usize, CallError> {
    let api = Api::<core::Pod>::all(kube.clone());
    let mut query = ListParams::default().fields("spec.nodeName=").limit(PODS_PER_PAGE);
    let mut count = 0;
    let mut result = Ok(());
    loop {
        let page = api_server::call(api.list(&query)).await?;
        // Only gates and claims matter here, so no resource is counted as GPUs.
        let pods = page.items.into_iter().map(|pod| Pod::from_api(pod, ""));
        let wanted: Vec<Pod> = pods.filter(&is_wanted).collect();
        result = result.and(run_all(wanted.iter().map(|pod| act(pod))).await);
        count += wanted.len();
        match page.metadata.continue_ {
            Some(token) if !token.is_empty() => query = query.continue_token(&token),
            _ => return result.map(|()| count),
        }
    }
}

/// Applies a strategic merge patch.
pub async fn patch(kube: &kube::Client, pod: &Pod, mut change: Value) -> Result<(), CallError> {
    change["metadata"]["uid"] = json!(pod.uid);
    let patch = Patch::Strategic(change);
    api_server::ensure(api(kube, pod).patch(pod.name(), &PatchParams::default(), &patch)).await
}

/// Adds a condition to the pod's status, or replaces the one of the same type.
pub async fn set_condition(
    kube: &kube::Client,
    pod: &Pod,
    condition: &Condition<'_>,
) -> Result<(), CallError> {
    let condition = json!({
        "type": condition.kind,
        "status": if condition.is_true { "True" } else { "False" },
        "reason": condition.reason,
        "message": condition.message,
        "lastTransitionTime": Time(jiff::Timestamp::now()),
    });
    let change = json!({"metadata": {"uid": pod.uid}, "status": {"conditions": [condition]}});
    let patch = Patch::Strategic(change);
    let params = PatchParams::default();
    api_server::ensure(api(kube, pod).patch_status(pod.name(), &params, &patch)).await
}

pub async fn annotate(kube: &kube::Client, pod: &Pod, annotations: Value) -> Result<(), CallError> {
    patch(kube, pod, json!({"metadata": {"annotations": annotations}})).await
}

/// Removes the scheduling gates of gangs and queues, and leaves any others.
pub async fn ungate(kube: &kube::Client, pod: &Pod) -> Result<(), CallError> {
    let gates = [names::GATE, names::QUEUE_GATE].map(|it| json!({"$patch": "delete", "name": it}));
    patch(kube, pod, json!({"spec": {"schedulingGates": gates}})).await
}

/// Deletes the pods, and first gives them the condition `DisruptionTarget`. By that a Job's
/// `podFailurePolicy` tells them from pods that failed by themselves.
pub async fn evict_all(
    kube: &kube::Client,
    pods: &[Arc<Pod>],
    message: &str,
) -> Result<(), CallError> {
    let condition =
        Condition { kind: "DisruptionTarget", is_true: true, reason: names::GANG_ENDED, message };
    // All are marked before any is deleted, since a rank fails as soon as it loses a peer.
    let marked = run_all(pods.iter().map(|pod| set_condition(kube, pod, &condition))).await;
    if let Err(error) = marked {
        // The pods go anyway, because others wait for their GPUs.
        tracing::warn!("cannot mark a pod as disrupted, so its Job counts it as failed: {error}");
    }
    run_all(pods.iter().map(|pod| delete(kube, pod))).await
}

async fn delete(kube: &kube::Client, pod: &Pod) -> Result<(), CallError> {
    let preconditions = Preconditions { uid: Some(pod.uid.clone()), resource_version: None };
    let params = DeleteParams { preconditions: Some(preconditions), ..DeleteParams::default() };
    api_server::ensure(api(kube, pod).delete(pod.name(), &params)).await
}

fn api(kube: &kube::Client, pod: &Pod) -> Api<core::Pod> {
    Api::namespaced(kube.clone(), pod.namespace())
}
