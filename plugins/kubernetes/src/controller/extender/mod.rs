//! Answers kube-scheduler's calls of the extender: filter, prioritize, preempt and bind.

mod filter;
mod messages;
mod preemption;

use std::collections::BTreeMap;
use std::sync::{Arc, MutexGuard};
use std::time::Instant;

use axum::body::Body;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Json, Router};
use k8s_openapi::api::core::v1 as core;
use kube::Api;
use kube::api::PostParams;
use serde_json::{Value, json};
use tightknit_api::shared::{BufferedBody, Problem};
use tightknit_topology::shared::shortened;

use super::cache::{Cache, Pod};
use super::context::Context;
use crate::api_server::{self, CallError, is_object_name};
pub use filter::{Filter, required_links};
use messages::BindingArgs;

/// The largest request. Without `nodeCacheCapable`, kube-scheduler sends up to 5,000 Node objects
/// of up to 50 kB.
const MAX_BODY_BYTES: usize = 256 << 20;
/// A request to bind has four names.
const MAX_BIND_BYTES: usize = 64 << 10;
/// The highest score that an extender may give.
const MAX_SCORE: u8 = 10;

pub fn router(context: Arc<Context>) -> Router {
    Router::new()
        .route("/filter", post(filter))
        .route("/prioritize", post(prioritize))
        .route("/preempt", post(preempt))
        .route("/bind", post(bind))
        .with_state(context)
}

/// Rejects the nodes that the pod must not go to, and usually passes only the best of the rest.
async fn filter(State(context): State<Arc<Context>>, body: Body) -> Result<Response, Problem> {
    let body = BufferedBody::read(body, MAX_BODY_BYTES).await?;
    let (pod, candidates) = messages::parse_args(&body).map_err(bad_request)?;
    let pod = Arc::new(Pod::from_api(pod, &context.resource));
    let mut cache = lock_cache_without(&context, &pod);

    let mut filter = Filter::new(&cache, &pod, context.queue_by_namespace);
    let mut passed = Vec::with_capacity(candidates.names().len());
    let mut failed = BTreeMap::new();
    for node in candidates.names() {
        if let Some(reason) = filter.rejection(node) {
            failed.insert(node, format!("Tightknit: {reason}"));
        } else {
            passed.push(node);
        }
    }
    // With one node left kube-scheduler skips scoring, which saves it more time than we cost it.
    if pod.has_gpus() && !has_preferences(&pod) {
        let cheapest = filter.cheapest_nodes(passed.iter().copied());
        if let Some(&best) = cheapest.first() {
            passed = vec![best];
        }
    }
    if let [only] = passed[..] {
        cache.assume_pod(&pod, only, Instant::now());
    }
    drop(cache);
    if passed.is_empty() {
        context.rejected_pods().insert(pod.uid.clone());
    }

    let json = serde_json::to_vec(&candidates.filter_result(passed, failed))
        .map_err(|error| Problem::new(StatusCode::INTERNAL_SERVER_ERROR, "internal", error))?;
    Ok(([(header::CONTENT_TYPE, "application/json")], json).into_response())
}

/// Gives the top score to one node, so that we know where the pod goes. For a pod with preferences
/// of its own, all the cheapest nodes get that score, and the preferences decide.
async fn prioritize(
    State(context): State<Arc<Context>>,
    body: Body,
) -> Result<Json<Vec<Value>>, Problem> {
    let body = BufferedBody::read(body, MAX_BODY_BYTES).await?;
    let (pod, candidates) = messages::parse_args(&body).map_err(bad_request)?;
    let pod = Arc::new(Pod::from_api(pod, &context.resource));
    let mut cache = lock_cache_without(&context, &pod);
    if !pod.has_gpus() {
        return Ok(Json(Vec::new()));
    }

    let mut filter = Filter::new(&cache, &pod, context.queue_by_namespace);
    let mut cheapest = filter.cheapest_nodes(candidates.names());
    if let Some(best) = cheapest.first() {
        cache.assume_pod(&pod, best, Instant::now());
    }
    drop(cache);
    if !has_preferences(&pod) {
        cheapest.truncate(1);
    }
    Ok(Json(cheapest.iter().map(|node| json!({"Host": node, "Score": MAX_SCORE})).collect()))
}

/// Keeps those of kube-scheduler's choices of victims that do not go round the queues.
async fn preempt(State(context): State<Arc<Context>>, body: Body) -> Result<Json<Value>, Problem> {
    let body = BufferedBody::read(body, MAX_BODY_BYTES).await?;
    let (pod, mut candidates) = preemption::parse_args(&body).map_err(bad_request)?;
    let pod = Pod::from_api(pod, &context.resource);
    preemption::keep_allowed(&mut candidates, &context.cache(), &pod, context.queue_by_namespace);
    Ok(Json(json!({"NodeNameToMetaVictims": candidates})))
}

/// Binds the pod to the node that kube-scheduler has chosen, and assumes it there at once.
async fn bind(State(context): State<Arc<Context>>, body: Body) -> Result<Json<Value>, Problem> {
    let body = BufferedBody::read(body, MAX_BIND_BYTES).await?;
    let args: BindingArgs = serde_json::from_slice(&body).map_err(bad_request)?;
    // Both names become part of a URL.
    if !is_object_name(&args.pod_name) || !is_object_name(&args.pod_namespace) {
        let message = "PodName and PodNamespace must be Kubernetes names";
        return Err(Problem::malformed(message));
    }
    assume_cached_pod(&context, &args);
    match create_binding(&context.kube, &args).await {
        Ok(()) => Ok(Json(json!({"Error": ""}))),
        Err(error) => {
            context.cache().forget_assumed_pod(&args.pod_uid);
            Ok(Json(json!({"Error": format!("Tightknit cannot bind the pod: {error}")})))
        }
    }
}

fn assume_cached_pod(context: &Context, args: &BindingArgs) {
    let mut cache = context.cache();
    if let Some(pod) = cache.pods.get(&args.pod_uid).cloned() {
        cache.assume_pod(&pod, &args.node, Instant::now());
    }
}

async fn create_binding(kube: &kube::Client, args: &BindingArgs) -> Result<(), CallError> {
    let binding = json!({
        "apiVersion": "v1",
        "kind": "Binding",
        "metadata": {"name": args.pod_name, "uid": args.pod_uid},
        "target": {"kind": "Node", "name": args.node},
    });
    let pods = Api::<core::Pod>::namespaced(kube.clone(), &args.pod_namespace);
    let params = PostParams::default();
    let create = pods.create_subresource::<_, Value>("binding", &args.pod_name, &params, &binding);
    api_server::call(create).await?;
    Ok(())
}

/// Locks the cache, and forgets where `pod` was assumed. A pod that is tried again would otherwise
/// stand in its own way.
fn lock_cache_without<'a>(context: &'a Context, pod: &Pod) -> MutexGuard<'a, Cache> {
    let mut cache = context.cache();
    cache.expire_assumed_pods(Instant::now());
    cache.forget_assumed_pod(&pod.uid);
    cache
}

fn has_preferences(pod: &Pod) -> bool {
    pod.pending.as_ref().is_some_and(|pending| pending.constraints.has_preferences)
}

fn bad_request(error: serde_json::Error) -> Problem {
    Problem::malformed(format!("this is not what kube-scheduler sends: {}", shortened(error, 400)))
}
