//! The calls that one round makes for one pod.

use std::sync::Arc;

use super::claim_api::{self, StatusChange};
use super::pod_claims::PodClaims;
use crate::api_server::CallError;
use crate::controller::cache::dra::{Claim, Pin};
use crate::controller::gang::NEEDS_NODES;
use crate::controller::pod_api;

pub enum Action {
    /// Create a copy with this pin.
    Create(Pin),
    /// Have the pod's status name this claim.
    Point(Arc<Claim>),
    Ungate,
    Delete(Arc<Claim>),
    /// Leave the pod to kube-scheduler with its original claim, for this reason.
    FirstFit(String),
    /// Show the gated pod to a node autoscaler.
    AskForNodes,
}

impl Action {
    pub async fn perform(&self, kube: &kube::Client, state: &PodClaims) -> Result<(), CallError> {
        let pod = &state.pod;
        match self {
            Self::Create(pin) => create_copy(kube, state, pin).await,
            Self::Point(claim) => {
                let node = claim.pin.as_ref().map(|pin| pin.node.as_str());
                let change = StatusChange { claim: Some(claim), node, is_forced: false };
                claim_api::change_status(kube, pod, &change).await
            }
            Self::Ungate => claim_api::ungate(kube, pod).await,
            Self::Delete(claim) => claim_api::delete(kube, pod, claim).await,
            Self::FirstFit(_) => leave_to_first_fit(kube, state).await,
            Self::AskForNodes => pod_api::set_condition(kube, pod, &NEEDS_NODES).await,
        }
    }
}

async fn create_copy(kube: &kube::Client, state: &PodClaims, pin: &Pin) -> Result<(), CallError> {
    let target = state.pod.gpu_need().and_then(|need| need.target.as_ref().ok());
    // If somebody has deleted the original, Kubernetes is about to make another.
    let (Some(target), Some(original)) = (target, state.original()) else { return Ok(()) };
    let copy = claim_api::pinned_copy(&state.pod, original, target.request, pin);
    claim_api::create(kube, &state.pod, &copy).await
}

/// A pod with a grant is still sent to its granted node.
async fn leave_to_first_fit(kube: &kube::Client, state: &PodClaims) -> Result<(), CallError> {
    let pod = &state.pod;
    let claim = state.original().filter(|original| !state.is_current(original)).map(Arc::as_ref);
    let node = state.granted_node.as_deref();
    if claim.is_some() || node.is_some() {
        claim_api::change_status(kube, pod, &StatusChange { claim, node, is_forced: false })
            .await?;
    }
    if pod.has_claim_gate() {
        claim_api::ungate(kube, pod).await?;
    }
    Ok(())
}
