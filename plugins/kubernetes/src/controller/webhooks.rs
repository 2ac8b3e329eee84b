//! The admission webhooks for new pods, and the probes on the same port.
//!
//! The chart's selectors decide which pods reach which webhook.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use k8s_openapi::api::core::v1 as core;
use serde::Deserialize;
use serde_json::{Value, json};
use tightknit_api::shared::{BufferedBody, Problem};

use super::cache::{Pod, Resources};
use super::context::Context;
use super::pod_limits::{MAX_POD_BYTES, POD_LIMITS};
use super::{gang, names};

#[derive(Deserialize)]
struct AdmissionReview {
    request: AdmissionRequest,
}

#[derive(Deserialize)]
struct AdmissionRequest {
    uid: String,
    object: core::Pod,
}

pub fn router(context: Arc<Context>) -> Router {
    Router::new()
        .route("/gang", post(admit_gang_pod))
        .route("/queue", post(admit_queued_pod))
        .route("/claims", post(admit_pod_with_claims))
        .route("/scheduler/{name}", post(set_scheduler_name))
        .route("/healthz", get(""))
        .route("/readyz", get(readiness))
        .with_state(context)
}

async fn readiness(State(context): State<Arc<Context>>) -> StatusCode {
    if context.is_synced() { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }
}

/// Gives the pod to the chart's second kube-scheduler.
async fn set_scheduler_name(Path(name): Path<String>, body: Body) -> Result<Json<Value>, Problem> {
    let request = read_review(body).await?;
    Ok(allow(&request.uid, vec![set_field("/spec/schedulerName", json!(name))]))
}

/// Refuses a pod that cannot be in a gang, and gates any other.
async fn admit_gang_pod(
    State(context): State<Arc<Context>>,
    body: Body,
) -> Result<Json<Value>, Problem> {
    let AdmissionRequest { uid, mut object } = read_review(body).await?;
    // The webhook for claims may be skipped, and this one may not.
    if context.dra {
        add_claim_gate(&mut object);
    }
    let pod = Pod::from_api(object.clone(), &context.resource);
    if context.dra && pod.claims.is_empty() {
        let message = "under mode=dra a gang's pod asks for its GPUs by a ResourceClaimTemplate";
        return Ok(deny(&uid, message));
    }
    if let Err(message) = gang::validate_member(&pod) {
        return Ok(deny(&uid, &message));
    }
    // The pod has no UID yet, and may have no name, so the review's UID names its Secret.
    let secret = format!("{}{uid}", names::OBJECT_PREFIX);
    Ok(allow(&uid, gang_patch(object, pod.is_gated(), &secret, &context.resource)))
}

/// Gates a single pod in a queue. The extender alone cannot hold such a pod, because kube-scheduler
/// skips the extender while the controller is down.
async fn admit_queued_pod(
    State(context): State<Arc<Context>>,
    body: Body,
) -> Result<Json<Value>, Problem> {
    let AdmissionRequest { uid, object } = read_review(body).await?;
    let pod = Pod::from_api(object.clone(), &context.resource);
    // The API server refuses a pod that has both a node and a gate.
    let needs_gate = pod.node.is_none() && pod.is_queued_alone(context.queue_by_namespace);
    if !needs_gate || pod.has_queue_gate() {
        return Ok(allow(&uid, Vec::new()));
    }
    let mut gates = object.spec.and_then(|spec| spec.scheduling_gates).unwrap_or_default();
    gates.push(core::PodSchedulingGate { name: names::QUEUE_GATE.into() });
    Ok(allow(&uid, vec![set_field("/spec/schedulingGates", json!(gates))]))
}

/// Gates a pod with claims. They do not exist yet, so whether they are for GPUs is found out later.
async fn admit_pod_with_claims(
    State(context): State<Arc<Context>>,
    body: Body,
) -> Result<Json<Value>, Problem> {
    let AdmissionRequest { uid, mut object } = read_review(body).await?;
    if context.dra {
        add_claim_gate(&mut object);
    }
    let pod = Pod::from_api(object.clone(), &context.resource);
    let is_queued = pod.is_queued_alone(context.queue_by_namespace);
    let has_template = pod.claims.iter().any(|claim| claim.is_from_template);
    if !pod.has_claim_gate() || !(is_queued || has_template) {
        return Ok(allow(&uid, Vec::new()));
    }
    let mut gates = object.spec.and_then(|spec| spec.scheduling_gates).unwrap_or_default();
    if is_queued && !pod.has_queue_gate() {
        gates.push(core::PodSchedulingGate { name: names::QUEUE_GATE.into() });
    }
    Ok(allow(&uid, vec![set_field("/spec/schedulingGates", json!(gates))]))
}

/// Does nothing to a pod that has no claims, or has a node already.
fn add_claim_gate(pod: &mut core::Pod) {
    let Some(spec) = &mut pod.spec else { return };
    let has_claims = spec.resource_claims.as_ref().is_some_and(|claims| !claims.is_empty());
    let has_node = spec.node_name.as_ref().is_some_and(|node| !node.is_empty());
    let gate = core::PodSchedulingGate { name: names::CLAIM_GATE.into() };
    let gates = spec.scheduling_gates.get_or_insert_default();
    if has_claims && !has_node && !gates.contains(&gate) {
        gates.push(gate);
    }
}

async fn read_review(body: Body) -> Result<AdmissionRequest, Problem> {
    let body = BufferedBody::read(body, MAX_POD_BYTES).await?;
    POD_LIMITS.check_json(&body).map_err(Problem::invalid)?;
    let review: AdmissionReview = serde_json::from_slice(&body).map_err(Problem::invalid)?;
    Ok(review.request)
}

/// Adds our gate, and a Secret to read variables from. A pod's variables are fixed when the pod is
/// created, long before its rank is known, so the Secret is only created when the gang starts.
fn gang_patch(pod: core::Pod, is_gated: bool, secret: &str, resource: &str) -> Vec<Value> {
    let spec = pod.spec.unwrap_or_default();
    let mut patch = Vec::new();

    let mut gates = spec.scheduling_gates.unwrap_or_default();
    if !is_gated {
        gates.push(core::PodSchedulingGate { name: names::GATE.into() });
    }
    patch.push(set_field("/spec/schedulingGates", json!(gates)));

    let mut annotations = pod.metadata.annotations.unwrap_or_default();
    // The pod may be a copy of one that ran, with what we wrote on that one.
    for name in [names::ALLOCATION, names::GPUS, names::COST] {
        annotations.remove(name);
    }
    annotations.insert(names::ENVIRONMENT.into(), secret.into());
    patch.push(set_field("/metadata/annotations", json!(annotations)));

    // A sidecar is an init container.
    let init_containers = spec.init_containers.unwrap_or_default();
    for (field, list) in [("initContainers", init_containers), ("containers", spec.containers)] {
        for (index, container) in list.iter().enumerate() {
            let has_claims = container.resources.as_ref().is_some_and(|it| it.claims.is_some());
            if has_claims || Resources::of_container(container).count(resource) > 0 {
                let path = format!("/spec/{field}/{index}/envFrom");
                patch.push(set_field(&path, env_sources(container, secret)));
            }
        }
    }
    patch
}

/// The container's `envFrom`, with `secret` in place of any earlier Secret of ours.
fn env_sources(container: &core::Container, secret: &str) -> Value {
    // Our Secret comes first, so that the user's own sources override it. It is optional, so that
    // the pod can start after an uninstall.
    let mut sources = vec![json!({"secretRef": {"name": secret, "optional": true}})];
    for source in container.env_from.iter().flatten() {
        let is_ours = source
            .secret_ref
            .as_ref()
            .is_some_and(|secret| secret.name.starts_with(names::OBJECT_PREFIX));
        if !is_ours {
            sources.push(json!(source));
        }
    }
    sources.into()
}

/// A JSON Patch operation that adds the field or replaces it.
fn set_field(path: &str, value: Value) -> Value {
    json!({"op": "add", "path": path, "value": value})
}

fn allow(uid: &str, patch: Vec<Value>) -> Json<Value> {
    let patch = BASE64_STANDARD.encode(Value::from(patch).to_string());
    reply(json!({"uid": uid, "allowed": true, "patchType": "JSONPatch", "patch": patch}))
}

fn deny(uid: &str, message: &str) -> Json<Value> {
    reply(json!({"uid": uid, "allowed": false, "status": {"code": 400, "message": message}}))
}

fn reply(response: Value) -> Json<Value> {
    Json(json!({
        "apiVersion": "admission.k8s.io/v1",
        "kind": "AdmissionReview",
        "response": response,
    }))
}
