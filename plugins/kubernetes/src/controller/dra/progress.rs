//! What only the loop remembers of a pod: calls that the watches have yet to show, and refusals.

use std::time::{Duration, Instant};

use tightknit_scheduler::GpuSet;

use super::pod_claims::PodClaims;
use crate::controller::cache::dra::Pin;
use crate::controller::cache::{Cache, Pod};

/// After a call, how long the next one waits for the watches to show any change.
const RETRY_INTERVAL: Duration = Duration::from_secs(2);
/// How long a new copy keeps its GPUs without showing in the watch.
const CREATE_TIMEOUT: Duration = Duration::from_secs(15);
/// How long kube-scheduler may refuse a copy whose GPUs are free before we try another node. It
/// must outlast kube-scheduler's own back-off, which is at most 10 s by default.
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(12);
/// After this many refused nodes a pod gets first fit.
const MAX_REFUSED_NODES: usize = 2;
/// How long a pod that cannot take first fit avoids the nodes that were refused.
const REFUSAL_MEMORY: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Progress {
    /// The nodes that kube-scheduler has refused for what we do not check, such as a volume.
    pub refused_nodes: Vec<String>,
    /// The attempt of the last copy that kube-scheduler refused, and when we gave that copy up.
    refused_attempt: Option<(u32, Instant)>,
    /// Since when kube-scheduler has been refusing the current copy.
    refused_since: Option<Instant>,
    /// Why the API server did not let us create a copy.
    refused_copy: Option<String>,
    /// A copy that we have created, until the watch shows it.
    created: Option<(Pin, Instant)>,
    /// The versions that our last call acted on.
    last_call: Option<(Vec<String>, Instant)>,
}

impl Progress {
    /// Returns the node and the GPUs of the pod's newest copy, if that can still be allocated.
    pub fn observe(&mut self, cache: &Cache, state: &PodClaims) -> Option<(String, GpuSet)> {
        let pod = &state.pod;
        let watched = state.newest_pin();
        self.created.take_if(|(pin, time)| {
            watched.is_some_and(|it| it.attempt >= pin.attempt) || time.elapsed() > CREATE_TIMEOUT
        });
        let pin = self.created.as_ref().map(|(pin, _)| pin).or(watched)?.clone();
        let is_given_up = self.refused_attempt.is_some_and(|(attempt, _)| attempt == pin.attempt);
        if is_given_up || !pod.is_ours_to_pin() {
            return None;
        }
        let Some(gpus) = state.gpus_if_available(cache, &pin) else {
            self.refused_since = None;
            return None;
        };

        // A pod with a grant has no other node. Its gang's deadline for binding holds instead.
        let is_with_scheduler = self.created.is_none()
            && !pod.has_claim_gate()
            && state.newest_copy().is_some_and(|copy| state.is_current(copy));
        if !is_with_scheduler || !pod.is_unschedulable() || state.granted_node.is_some() {
            self.refused_since = None;
        } else if self.refused_since.get_or_insert_with(Instant::now).elapsed() > REFUSAL_TIMEOUT {
            self.refused_since = None;
            self.refused_attempt = Some((pin.attempt, Instant::now()));
            self.refused_nodes.push(pin.node);
            return None;
        }
        Some((pin.node, gpus))
    }

    /// Whether the cache may not show our last call yet, so that its next step would be a repeat.
    pub fn awaits_watch(&self, state: &PodClaims) -> bool {
        let is_repeat = |(acted_on, time): &(Vec<String>, Instant)| {
            time.elapsed() < RETRY_INTERVAL && *acted_on == versions(state)
        };
        self.created.is_some() || self.last_call.as_ref().is_some_and(is_repeat)
    }

    /// Why the pod should get first fit, and no further copy.
    pub fn reason_to_give_up(&self, pod: &Pod) -> Option<String> {
        if !accepts_first_fit(pod) {
            return None;
        }
        if let Some(error) = &self.refused_copy {
            return Some(format!("a copy of the claim was refused: {error}"));
        }
        let is_out_of_tries = self.refused_nodes.len() >= MAX_REFUSED_NODES;
        is_out_of_tries.then(|| "kube-scheduler refused the nodes that we chose".into())
    }

    pub fn forget_old_refusals(&mut self) {
        if self.refused_attempt.is_some_and(|(_, time)| time.elapsed() > REFUSAL_MEMORY) {
            self.refused_nodes.clear();
        }
    }

    pub fn note_call(&mut self, state: &PodClaims) {
        self.last_call = Some((versions(state), Instant::now()));
    }

    pub fn note_created(&mut self, pin: Pin) {
        self.created = Some((pin, Instant::now()));
    }

    pub fn note_refused_copy(&mut self, error: String) {
        self.refused_copy = Some(error);
    }
}

/// Whether any set will do for the pod.
pub fn accepts_first_fit(pod: &Pod) -> bool {
    pod.required_links().is_none()
}

fn versions(state: &PodClaims) -> Vec<String> {
    let of_claims = state.claims.iter().map(|claim| &claim.resource_version);
    of_claims.chain([&state.pod.resource_version]).cloned().collect()
}
