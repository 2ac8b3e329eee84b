//! Admission webhooks for new pods. The chart's selectors send only the pods that are meant.

use std::sync::Arc;

use axum::extract::{DefaultBodyLimit, Path, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use k8s_openapi::api::core::v1 as core;
use serde::Deserialize;
use serde_json::{Value, json};

use super::cluster::{Pod, Resources};
use super::{Shared, gangs, names};

/// A review holds an object that etcd can store, twice.
const MAX_BODY_BYTES: usize = 7 << 20;

#[derive(Deserialize)]
struct Review {
    request: Request,
}

#[derive(Deserialize)]
struct Request {
    uid: String,
    object: core::Pod,
}

pub fn router(shared: Arc<Shared>) -> Router {
    let gang = async |State(shared): State<Arc<Shared>>, Json(Review { request }): Json<Review>| {
        reply(&request.uid, gang_patch(request.object, &shared.resource, &request.uid))
    };
    let scheduler = async |Path(name): Path<String>, Json(Review { request }): Json<Review>| {
        reply(&request.uid, Ok(vec![add("/spec/schedulerName", json!(name))]))
    };
    let ready = async |State(shared): State<Arc<Shared>>| match *shared.lists_missing.borrow() {
        0 => StatusCode::OK,
        _ => StatusCode::SERVICE_UNAVAILABLE,
    };
    let routes =
        Router::new().route("/gang", post(gang)).route("/scheduler/{name}", post(scheduler));
    let routes = routes.route("/healthz", get("")).route("/readyz", get(ready));
    routes.layer(DefaultBodyLimit::max(MAX_BODY_BYTES)).with_state(shared)
}

fn reply(uid: &str, patch: Result<Vec<Value>, String>) -> Json<Value> {
    let response = match patch {
        Ok(patch) => {
            let patch = BASE64_STANDARD.encode(Value::from(patch).to_string());
            json!({"uid": uid, "allowed": true, "patchType": "JSONPatch", "patch": patch})
        }
        Err(message) => {
            json!({"uid": uid, "allowed": false, "status": {"code": 400, "message": message}})
        }
    };
    Json(
        json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}),
    )
}

fn add(path: &str, value: Value) -> Value {
    json!({"op": "add", "path": path, "value": value})
}

/// Adds the gate, and a Secret to read variables from. A pod's variables are fixed when it is created, long
/// before its rank is known, so the Secret is made later.
fn gang_patch(pod: core::Pod, resource: &str, unique: &str) -> Result<Vec<Value>, String> {
    let read = Pod::read(pod.clone(), resource);
    gangs::check(&read)?;
    let (spec, secret) =
        (pod.spec.unwrap_or_default(), format!("{}{unique}", names::OBJECT_PREFIX));
    let mut gates = spec.scheduling_gates.unwrap_or_default();
    gates.extend((!read.is_gated()).then(|| core::PodSchedulingGate { name: names::GATE.into() }));
    // The pod may be a copy of one that ran.
    let mut annotations = pod.metadata.annotations.unwrap_or_default();
    annotations.retain(|name, _| ![names::ALLOCATION, names::GPUS, names::COST].contains(&&**name));
    annotations.insert(names::ENVIRONMENT.into(), secret.clone());
    let mut patch = vec![
        add("/spec/schedulingGates", json!(gates)),
        add("/metadata/annotations", json!(annotations)),
    ];

    let with_gpus = spec
        .containers
        .iter()
        .enumerate()
        .filter(|(_, it)| Resources::of_container(it).count(resource) > 0);
    for (index, container) in with_gpus {
        let is_ours = |source: &&core::EnvFromSource| {
            source.secret_ref.as_ref().is_some_and(|it| it.name.starts_with(names::OBJECT_PREFIX))
        };
        // First, so that the user's own sources win; optional, so that the pod can start after an uninstall.
        let ours = json!({"secretRef": {"name": secret, "optional": true}});
        let theirs = container
            .env_from
            .iter()
            .flatten()
            .filter(|source| !is_ours(source))
            .map(|source| json!(source));
        patch.push(add(
            &format!("/spec/containers/{index}/envFrom"),
            std::iter::once(ours).chain(theirs).collect(),
        ));
    }
    Ok(patch)
}
