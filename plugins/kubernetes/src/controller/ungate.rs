//! Frees all gated pods, which an uninstall would otherwise leave waiting for ever.

use k8s_openapi::api::core::v1 as core;
use kube::Api;
use kube::api::ListParams;

use super::cache::Pod;
use super::pod_api;
use crate::api_server::{self, CallError};
use crate::error::Error;

const PODS_PER_PAGE: u32 = 500;

/// Removes our scheduling gates from every pod in the cluster. Returns how many pods had one.
pub async fn ungate_all() -> Result<usize, Error> {
    let kube = api_server::connect().await?;
    ungate_unbound_pods(&kube)
        .await
        .map_err(|error| Error::Failed(format!("cannot remove the gates: {error}")))
}

async fn ungate_unbound_pods(kube: &kube::Client) -> Result<usize, CallError> {
    let api = Api::<core::Pod>::all(kube.clone());
    let mut query = ListParams::default().fields("spec.nodeName=").limit(PODS_PER_PAGE);
    let mut count = 0;
    loop {
        let page = api_server::call(api.list(&query)).await?;
        // Only the gates matter here, so no resource is counted as GPUs.
        let pods = page.items.into_iter().map(|pod| Pod::from_api(pod, ""));
        let gated: Vec<Pod> = pods.filter(Pod::has_our_gate).collect();
        pod_api::run_all(gated.iter().map(|pod| pod_api::ungate(kube, pod))).await?;
        count += gated.len();
        match page.metadata.continue_ {
            Some(token) if !token.is_empty() => query = query.continue_token(&token),
            _ => return Ok(count),
        }
    }
}
