//! kube-scheduler's extender: filter, prioritize and bind.

mod choice;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Json, Router};
use k8s_openapi::api::core::v1 as core;
use kube::Api;
use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::Shared;
use super::cluster::{Cluster, Pod};
use crate::api_server;
pub use choice::{Judge, needs_grant};

/// Without its node cache, kube-scheduler sends 5,000 whole nodes of up to 50 kB.
const MAX_BODY_BYTES: usize = 256 << 20;
const TOP_SCORE: u8 = 10;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Question<'a> {
    #[serde(alias = "pod")]
    pod: core::Pod,
    #[serde(borrow, alias = "nodes")]
    nodes: Option<NodeList<'a>>,
    #[serde(borrow, alias = "nodenames", alias = "nodeNames")]
    node_names: Option<Vec<Name<'a>>>,
}

#[derive(Deserialize, Serialize)]
struct NodeList<'a> {
    #[serde(borrow)]
    items: Option<Vec<&'a RawValue>>,
}

#[derive(Deserialize, Serialize)]
struct Name<'a>(#[serde(borrow)] Cow<'a, str>);

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct Filtered<'a> {
    nodes: Option<NodeList<'a>>,
    node_names: Option<Vec<&'a str>>,
    /// Under `FailedNodes`, kube-scheduler would look for pods to preempt, which cannot help.
    failed_and_unresolvable_nodes: BTreeMap<&'a str, String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Binding {
    pod_name: String,
    pod_namespace: String,
    #[serde(rename = "PodUID")]
    pod_uid: String,
    node: String,
}

type Refusal = (StatusCode, String);

pub fn router(shared: Arc<Shared>) -> Router {
    let routes =
        Router::new().route("/filter", post(filter)).route("/prioritize", post(prioritize));
    routes
        .route("/bind", post(bind))
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .with_state(shared)
}

fn parse<'a, T: Deserialize<'a>>(json: &'a [u8]) -> Result<T, Refusal> {
    serde_json::from_slice(json).map_err(|error| {
        (StatusCode::BAD_REQUEST, format!("this is not what kube-scheduler sends: {error}"))
    })
}

/// The pod, the names of the nodes, and those nodes whole if they came so.
type Asked<'a> = (Arc<Pod>, Vec<Name<'a>>, Option<Vec<&'a RawValue>>);

fn read<'a>(shared: &Shared, body: &'a [u8]) -> Result<Asked<'a>, Refusal> {
    #[derive(Deserialize)]
    struct Node {
        metadata: Metadata,
    }
    #[derive(Deserialize)]
    struct Metadata {
        name: String,
    }
    let Question { pod, nodes, node_names } = parse(body)?;
    let whole = nodes.filter(|_| node_names.is_none()).map(|list| list.items.unwrap_or_default());
    let name =
        |node: &&RawValue| Ok(Name(parse::<Node>(node.get().as_bytes())?.metadata.name.into()));
    let names = node_names.map_or_else(|| whole.iter().flatten().map(name).collect(), Ok)?;
    Ok((Arc::new(Pod::read(pod, &shared.resource)), names, whole))
}

/// A pod that is tried again must not stand in its own way.
fn afresh<'a>(shared: &'a Shared, pod: &Pod) -> std::sync::MutexGuard<'a, Cluster> {
    let mut cluster = shared.cluster();
    cluster.expire_promises(Instant::now());
    cluster.withdraw(&pod.uid);
    cluster
}

fn has_wishes(pod: &Pod) -> bool {
    pod.waiting.as_ref().is_some_and(|waiting| waiting.selection.has_wishes)
}

async fn filter(State(shared): State<Arc<Shared>>, body: Bytes) -> Result<Response, Refusal> {
    let (pod, names, whole) = read(&shared, &body)?;
    let mut cluster = afresh(&shared, &pod);
    let mut judge = Judge::new(&cluster, &pod, shared.queue_by_namespace);
    let (mut passed, mut failed) = (Vec::with_capacity(names.len()), BTreeMap::new());
    for Name(name) in &names {
        match judge.objection(name) {
            None => passed.push(&**name),
            Some(reason) => drop(failed.insert(&**name, format!("Tightknit: {reason}"))),
        }
    }
    // With one node left, kube-scheduler scores none, which saves it more time than we cost it.
    if !has_wishes(&pod)
        && !pod.sizes.is_empty()
        && let [best, ..] = judge.cheapest(passed.iter().copied())[..]
    {
        passed = vec![best];
    }
    if let [only] = passed[..] {
        cluster.promise(&pod, only, Instant::now());
    }
    drop(cluster);
    if passed.is_empty() {
        shared.refused().insert(pod.uid.clone());
    }
    let nodes = whole.map(|all| {
        let passed = FxHashSet::from_iter(passed.iter().copied());
        let kept = all.into_iter().zip(&names).filter(|(_, Name(name))| passed.contains(&**name));
        NodeList { items: Some(kept.map(|(node, _)| node).collect()) }
    });
    let reply = Filtered {
        node_names: nodes.is_none().then_some(passed),
        nodes,
        failed_and_unresolvable_nodes: failed,
    };
    let text = serde_json::to_vec(&reply)
        .map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))?;
    Ok(([(header::CONTENT_TYPE, "application/json")], text).into_response())
}

/// Scores one node, so that we know where the pod goes; but a pod's own wishes may choose among equal costs.
async fn prioritize(
    State(shared): State<Arc<Shared>>,
    body: Bytes,
) -> Result<Json<Vec<Value>>, Refusal> {
    let (pod, names, _) = read(&shared, &body)?;
    let mut cluster = afresh(&shared, &pod);
    let candidates = names.iter().map(|Name(name)| &**name).filter(|_| !pod.sizes.is_empty());
    let mut best = Judge::new(&cluster, &pod, shared.queue_by_namespace).cheapest(candidates);
    if let Some(first) = best.first() {
        cluster.promise(&pod, first, Instant::now());
    }
    drop(cluster);
    if !has_wishes(&pod) {
        best.truncate(1);
    }
    Ok(Json(best.iter().map(|node| json!({"Host": node, "Score": TOP_SCORE})).collect()))
}

async fn bind(State(shared): State<Arc<Shared>>, body: Bytes) -> Result<Json<Value>, Refusal> {
    let Binding { pod_name, pod_namespace, pod_uid, node } = parse(&body)?;
    let is_name = |name: &str| {
        name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.bytes().all(|c| c.is_ascii_alphanumeric() || b"-.".contains(&c))
    };
    if !is_name(&pod_name) || !is_name(&pod_namespace) {
        return Err((
            StatusCode::BAD_REQUEST,
            "PodName and PodNamespace must be Kubernetes names".into(),
        ));
    }
    {
        let mut cluster = shared.cluster();
        if let Some(pod) = cluster.pods.get(&pod_uid).cloned() {
            cluster.promise(&pod, &node, Instant::now());
        }
    }
    let binding = json!({"apiVersion": "v1", "kind": "Binding", "metadata": {"name": pod_name, "uid": pod_uid},
                         "target": {"kind": "Node", "name": node}});
    let (pods, options) =
        (Api::<core::Pod>::namespaced(shared.kube.clone(), &pod_namespace), Default::default());
    let outcome = api_server::call(
        pods.create_subresource::<_, Value>("binding", &pod_name, &options, &binding),
    )
    .await;
    let problem = outcome.err().map(|error| {
        shared.cluster().withdraw(&pod_uid);
        format!("Tightknit cannot bind the pod: {error}")
    });
    Ok(Json(json!({"Error": problem.unwrap_or_default()})))
}
