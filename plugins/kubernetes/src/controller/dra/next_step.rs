//! Decides what to do next about one pod with claims. No I/O.
//!
//! A step is taken only once the watches show the one before it. So a restart can go on from any
//! point, and Kubernetes' claim controller has nearly always seen a copy before a pod names it.

use std::sync::Arc;

use super::pod_claims::PodClaims;
use crate::controller::cache::dra::{Claim, Verdict};

#[derive(Debug, Clone, PartialEq)]
pub enum Step {
    Wait,
    /// Choose GPUs, and create a copy that is pinned to them.
    Choose,
    /// Have the pod's status name this claim.
    Point(Arc<Claim>),
    Ungate,
    /// Delete this claim, unless it has been allocated meanwhile.
    Delete(Arc<Claim>),
    /// Leave the pod to kube-scheduler with its original claim, for this reason.
    FirstFit(String),
}

/// `is_pin_sound` says whether the newest copy, if there is one, can still be allocated.
pub fn next_step(state: &PodClaims, is_pin_sound: bool, queue_by_namespace: bool) -> Step {
    let pod = &state.pod;
    if let Some(allocated) = state.allocated() {
        return step_once_allocated(state, allocated);
    }
    if pod.node.is_some() {
        return Step::Wait;
    }
    if !pod.is_ours_to_pin() {
        return delete_spare(state, |claim| claim.pin.is_some());
    }
    if pod.has_our_gate() || pod.foreign_gate().is_some() {
        return Step::Wait;
    }
    let needs_grant = pod.is_in_gang() || pod.is_queued_alone(queue_by_namespace);
    if needs_grant && state.granted_node.is_none() {
        return Step::Wait;
    }
    let need = match pod.verdict.as_deref() {
        None => return Step::Wait,
        Some(Verdict::NoGpus) if pod.has_claim_gate() => return Step::Ungate,
        Some(Verdict::NoGpus) => return Step::Wait,
        Some(Verdict::Uncountable(reason)) => return Step::FirstFit(reason.clone()),
        Some(Verdict::Gpus(need)) => need,
    };
    if let Err(reason) = &need.target {
        return Step::FirstFit(reason.clone());
    }
    match state.newest_copy() {
        None => Step::Choose,
        Some(_) if !is_pin_sound => Step::Choose,
        Some(copy) if !state.is_current(copy) => Step::Point(Arc::clone(copy)),
        Some(_) if pod.has_claim_gate() => Step::Ungate,
        Some(_) => delete_spare(state, |claim| claim.pin.is_some()),
    }
}

fn step_once_allocated(state: &PodClaims, allocated: &Arc<Claim>) -> Step {
    // The status can change while kube-scheduler binds the pod with the claim that it read before.
    // The kubelet would then wait for a claim that nobody allocates.
    if !state.is_current(allocated) {
        return Step::Point(Arc::clone(allocated));
    }
    if state.pod.has_claim_gate() {
        return Step::Ungate;
    }
    // A ResourceQuota counts every claim. Until the pod is bound, we may need the original.
    if state.pod.node.is_some() && state.newest_copy().is_some() {
        return delete_spare(state, |_| true);
    }
    Step::Wait
}

/// Deletes the first claim that passes `may_go`, and is neither current nor allocated.
fn delete_spare(state: &PodClaims, may_go: impl Fn(&Claim) -> bool) -> Step {
    let is_spare = |claim: &Claim| !state.is_current(claim) && !claim.is_allocated;
    match state.claims.iter().find(|claim| is_spare(claim) && may_go(claim)) {
        Some(spare) => Step::Delete(Arc::clone(spare)),
        None => Step::Wait,
    }
}
