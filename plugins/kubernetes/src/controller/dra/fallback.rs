//! Hands pods with claims back to kube-scheduler, when no controller is there to go on with them.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use k8s_openapi::api::apps::v1::Deployment;
use kube::Api;
use tokio::time::sleep;

use super::claim_api::{self, StatusChange};
use crate::api_server::{self, CallError, is_object_name};
use crate::controller::cache::Pod;
use crate::controller::{names, pod_api};
use crate::error::Error;

const POLL_INTERVAL: Duration = Duration::from_secs(5);

/// Watches the controller's Deployment. While that is down, it gives first fit to the pods with
/// claims that wait for nothing else. Pods in a gang or a queue keep waiting for their turn.
#[derive(Debug)]
pub struct DraFallback {
    /// The Deployment's name, in the namespace of this process's pod or context.
    pub deployment: String,
    /// How long the Deployment may have no ready pod.
    pub patience: Duration,
}

impl DraFallback {
    /// Watches until the future is dropped.
    pub async fn run(self) -> Result<Infallible, Error> {
        if !is_object_name(&self.deployment) {
            return Err(Error::Settings("--deployment must be the name of a Deployment".into()));
        }
        let kube = api_server::connect().await?;
        let mut last_ready = Instant::now();
        loop {
            match self.is_controller_ready(&kube).await {
                Ok(true) => last_ready = Instant::now(),
                Ok(false) if last_ready.elapsed() >= self.patience => release_pods(&kube).await,
                Ok(false) => {}
                Err(error) => tracing::warn!("cannot read the controller's Deployment: {error}"),
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    async fn is_controller_ready(&self, kube: &kube::Client) -> Result<bool, CallError> {
        let deployments = Api::<Deployment>::default_namespaced(kube.clone());
        let deployment = api_server::call(deployments.get_opt(&self.deployment)).await?;
        Ok(deployment.and_then(|it| it.status?.ready_replicas).is_some_and(|ready| ready > 0))
    }
}

async fn release_pods(kube: &kube::Client) {
    let waits_for_us_alone = |pod: &Pod| pod.is_ours_to_pin() && !pod.has_our_gate();
    let release = async |pod: &Pod| fall_back_to_first_fit(kube, pod).await;
    match pod_api::for_each_unbound(kube, waits_for_us_alone, release).await {
        Ok(0) => {}
        Ok(pods) => tracing::warn!(pods, "the controller is down, so pods get first fit"),
        Err(error) => tracing::warn!("cannot hand a pod to kube-scheduler: {error}; trying again"),
    }
}

/// Has an unbound pod name its original claim again, and lifts the gate of pods with claims.
pub async fn fall_back_to_first_fit(kube: &kube::Client, pod: &Pod) -> Result<(), CallError> {
    if let Some(copy) = pod.current_copy() {
        match restore_original(kube, pod, copy).await {
            Err(error) if error.status() != Some(404) => return Err(error),
            _ => {}
        }
    }
    if pod.has_claim_gate() {
        claim_api::ungate(kube, pod).await?;
    }
    Ok(())
}

async fn restore_original(kube: &kube::Client, pod: &Pod, copy: &str) -> Result<(), CallError> {
    let Some(copy) = claim_api::get(kube, pod, copy).await? else { return Ok(()) };
    let name = copy.annotations.get(names::ORIGINAL_CLAIM).filter(|name| is_object_name(name));
    let Some(name) = name.filter(|_| !copy.is_allocated) else { return Ok(()) };
    let Some(original) = claim_api::get(kube, pod, name).await? else { return Ok(()) };

    let naming = |claim| StatusChange { claim: Some(claim), node: None, is_forced: true };
    claim_api::change_status(kube, pod, &naming(&original)).await?;
    // kube-scheduler may be binding the pod with the copy right now. Either the deletion comes
    // first and that binding fails, or the allocation does and the pod must name the copy.
    match claim_api::delete(kube, pod, &copy).await {
        Err(error) if error.status() == Some(409) => {
            claim_api::change_status(kube, pod, &naming(&copy)).await
        }
        outcome => outcome,
    }
}
