//! Frees all gated pods, which an uninstall would otherwise leave waiting for ever.

use super::cache::Pod;
use super::{dra, pod_api};
use crate::api_server;
use crate::error::Error;

/// Removes our scheduling gates from every pod in the cluster, and gives each unbound pod its
/// original claim back. Returns how many pods that changed.
pub async fn ungate_all() -> Result<usize, Error> {
    let kube = api_server::connect().await?;
    let is_held = |pod: &Pod| pod.has_our_gate() || pod.is_ours_to_pin();
    let release = async |pod: &Pod| {
        dra::fall_back_to_first_fit(&kube, pod).await?;
        if pod.has_our_gate() {
            pod_api::ungate(&kube, pod).await?;
        }
        Ok(())
    };
    pod_api::for_each_unbound(&kube, is_held, release)
        .await
        .map_err(|error| Error::Failed(format!("cannot remove the gates: {error}")))
}
