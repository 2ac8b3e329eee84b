//! Changes pods through the API server.
//!
//! Each call names the pod's UID, so it never hits a later pod of the same name.

use futures_util::{StreamExt, stream};
use k8s_openapi::api::core::v1 as core;
use kube::Api;
use kube::api::{DeleteParams, Patch, PatchParams, Preconditions};
use serde_json::{Value, json};

use super::cache::Pod;
use super::names;
use crate::api_server::{self, CallError};

const MAX_CONCURRENT_CALLS: usize = 16;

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

/// Applies a strategic merge patch.
pub async fn patch(kube: &kube::Client, pod: &Pod, mut change: Value) -> Result<(), CallError> {
    change["metadata"]["uid"] = json!(pod.uid);
    let patch = Patch::Strategic(change);
    api_server::ensure(api(kube, pod).patch(pod.name(), &PatchParams::default(), &patch)).await
}

pub async fn annotate(kube: &kube::Client, pod: &Pod, annotations: Value) -> Result<(), CallError> {
    patch(kube, pod, json!({"metadata": {"annotations": annotations}})).await
}

/// Removes our scheduling gate, and leaves any others.
pub async fn ungate(kube: &kube::Client, pod: &Pod) -> Result<(), CallError> {
    let change = json!({"spec": {"schedulingGates": [{"$patch": "delete", "name": names::GATE}]}});
    patch(kube, pod, change).await
}

pub async fn delete(kube: &kube::Client, pod: &Pod) -> Result<(), CallError> {
    let preconditions = Preconditions { uid: Some(pod.uid.clone()), resource_version: None };
    let params = DeleteParams { preconditions: Some(preconditions), ..DeleteParams::default() };
    api_server::ensure(api(kube, pod).delete(pod.name(), &params)).await
}

fn api(kube: &kube::Client, pod: &Pod) -> Api<core::Pod> {
    Api::namespaced(kube.clone(), pod.namespace())
}
