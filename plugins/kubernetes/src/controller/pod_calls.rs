//! What we do to a pod in Kubernetes. Each call names the UID, so it never hits a later pod of that name.

use futures_util::{StreamExt, stream};
use k8s_openapi::api::core::v1 as core;
use kube::Api;
use kube::api::{DeleteParams, ListParams, Patch, Preconditions};
use serde_json::{Value, json};

use super::cluster::Pod;
use super::names;
use crate::Error;
use crate::api_server::{self, CallError};

const CALLS_AT_ONCE: usize = 16;

/// Makes all the calls, and gives the first failure.
pub async fn all<F: Future<Output = Result<(), CallError>>>(
    calls: Vec<F>,
) -> Result<(), CallError> {
    stream::iter(calls)
        .buffer_unordered(CALLS_AT_ONCE)
        .fold(Ok(()), async |first, next| first.and(next))
        .await
}

fn api(kube: &kube::Client, pod: &Pod) -> Api<core::Pod> {
    Api::namespaced(kube.clone(), pod.namespace())
}

pub async fn patch(kube: &kube::Client, pod: &Pod, mut change: Value) -> Result<(), CallError> {
    change["metadata"]["uid"] = json!(pod.uid);
    api_server::ensure(api(kube, pod).patch(
        pod.name(),
        &Default::default(),
        &Patch::Strategic(change),
    ))
    .await
}

pub async fn annotate(kube: &kube::Client, pod: &Pod, annotations: Value) -> Result<(), CallError> {
    patch(kube, pod, json!({"metadata": {"annotations": annotations}})).await
}

pub async fn ungate(kube: &kube::Client, pod: &Pod) -> Result<(), CallError> {
    patch(
        kube,
        pod,
        json!({"spec": {"schedulingGates": [{"$patch": "delete", "name": names::GATE}]}}),
    )
    .await
}

pub async fn delete(kube: &kube::Client, pod: &Pod) -> Result<(), CallError> {
    let preconditions = Some(Preconditions { uid: Some(pod.uid.clone()), resource_version: None });
    api_server::ensure(
        api(kube, pod)
            .delete(pod.name(), &DeleteParams { preconditions, ..DeleteParams::default() }),
    )
    .await
}

/// Takes our scheduling gate from every pod in the cluster, and says how many had it.
pub async fn ungate_all() -> Result<usize, Error> {
    let (kube, mut count) = (api_server::connect().await?, 0);
    let failed = |error: CallError| Error::Failed(format!("cannot remove the gates: {error}"));
    let mut query = ListParams::default().fields("spec.nodeName=").limit(500);
    loop {
        let page = api_server::call(Api::<core::Pod>::all(kube.clone()).list(&query))
            .await
            .map_err(failed)?;
        let gated = Vec::from_iter(
            page.items.into_iter().map(|pod| Pod::read(pod, "")).filter(Pod::is_gated),
        );
        all(gated.iter().map(|pod| ungate(&kube, pod)).collect()).await.map_err(failed)?;
        count += gated.len();
        match page.metadata.continue_.filter(|token| !token.is_empty()) {
            Some(token) => query = query.continue_token(&token),
            None => return Ok(count),
        }
    }
}
