//! Starts the pods of a granted gang.

use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::api::core::v1::{
    NodeSelectorRequirement, NodeSelectorTerm, Secret, Service, ServiceSpec,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use kube::Api;
use kube::api::PostParams;
use serde_json::json;
use tightknit_client::{Allocation, Container};

use super::variables::pod_variables;
use crate::api_server::{self, CallError};
use crate::controller::cache::Pod;
use crate::controller::context::Context;
use crate::controller::{names, pod_api};

/// A pod with its part of the allocation.
struct Member<'a> {
    /// The pod's place in the gang. The first pod is the leader.
    index: usize,
    pod: &'a Pod,
    container: &'a Container,
}

/// `pods` are all of the allocation's pods, in its order.
///
/// After a failure this is called again, so every step can be repeated. The gates are lifted last,
/// since they cannot be put back.
pub async fn start_pods(
    context: &Context,
    allocation: &Allocation,
    pods: &[Arc<Pod>],
) -> Result<(), CallError> {
    let kube = &context.kube;
    let id = allocation.id.as_str();
    let mut members = Vec::new();
    for (index, (pod, container)) in pods.iter().zip(&allocation.containers).enumerate() {
        members.push(Member { index, pod, container });
    }
    let Some(leader) = members.first() else { return Ok(()) };
    let gated: Vec<&Member> = members.iter().filter(|member| member.pod.is_gated()).collect();
    let Some(first_gated) = gated.first() else {
        return start_single_pod(kube, leader.pod, id).await;
    };

    // 1. Pin each pod to its granted node.
    let unpinned = gated.iter().filter(|it| it.pod.annotation(names::ALLOCATION) != Some(id));
    pod_api::run_all(unpinned.map(|member| pin_to_node(kube, member, id))).await?;

    // 2. Find the address at which the other pods will reach the leader.
    let is_on_host_network = first_gated.pod.pending.as_ref().is_some_and(|it| it.host_network);
    let leader_host = match node_ip(context, &leader.container.node) {
        Some(ip) if is_on_host_network => ip,
        _ => create_leader_service(kube, leader.pod, id).await?,
    };

    // 3. Create the Secrets with the pods' variables.
    let secrets = gated.iter().map(|member| {
        let variables = pod_variables(allocation, member.index, member.container, &leader_host);
        create_secret(kube, member.pod, variables)
    });
    pod_api::run_all(secrets).await?;

    // 4. Lift the gates.
    pod_api::run_all(gated.iter().map(|member| pod_api::ungate(kube, member.pod))).await
}

/// A single pod in a queue is not pinned. The extender sends it to its granted node.
async fn start_single_pod(kube: &kube::Client, pod: &Pod, id: &str) -> Result<(), CallError> {
    // If the pod has no gate, this change makes kube-scheduler try it again.
    pod_api::annotate(kube, pod, json!({names::ALLOCATION: id})).await?;
    if pod.has_queue_gate() {
        pod_api::ungate(kube, pod).await?;
    }
    Ok(())
}

/// Adds the node's name to each term of the pod's node affinity. Kubernetes lets a gated pod's
/// affinity be narrowed in this way.
async fn pin_to_node(kube: &kube::Client, member: &Member<'_>, id: &str) -> Result<(), CallError> {
    let mut terms = match &member.pod.pending {
        Some(pending) => pending.constraints.affinity_terms.clone(),
        None => Vec::new(),
    };
    if terms.is_empty() {
        terms.push(NodeSelectorTerm::default());
    }
    for term in &mut terms {
        term.match_fields.get_or_insert_default().push(NodeSelectorRequirement {
            key: "metadata.name".into(),
            operator: "In".into(),
            values: Some(vec![member.container.node.clone()]),
        });
    }
    // A null removes the label, which a copy of an earlier leader would have.
    let leader_label = if member.index == 0 { Some(id) } else { None };
    let node_affinity =
        json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}});
    let change = json!({
        "metadata": {
            "annotations": {names::ALLOCATION: id},
            "labels": {names::LEADER: leader_label},
        },
        "spec": {"affinity": {"nodeAffinity": node_affinity}},
    });
    pod_api::patch(kube, member.pod, change).await
}

fn node_ip(context: &Context, node: &str) -> Option<String> {
    context.cache().kube_node(node)?.internal_ip.clone()
}

/// Creates a headless Service for the leader, and returns its DNS name. The leader has no address
/// of its own before it starts.
async fn create_leader_service(
    kube: &kube::Client,
    leader: &Pod,
    id: &str,
) -> Result<String, CallError> {
    let name = format!("{}{id}", names::OBJECT_PREFIX);
    let spec = ServiceSpec {
        cluster_ip: Some("None".into()),
        publish_not_ready_addresses: Some(true),
        selector: Some([(names::LEADER.into(), id.into())].into()),
        ..ServiceSpec::default()
    };
    let service = Service { metadata: owned_by(leader, &name), spec: Some(spec), status: None };
    let api = Api::namespaced(kube.clone(), leader.namespace());
    api_server::create(api.create(&PostParams::default(), &service)).await?;
    Ok(format!("{name}.{}.svc", leader.namespace()))
}

/// Creates the Secret that the webhook named in the pod.
async fn create_secret(
    kube: &kube::Client,
    pod: &Pod,
    variables: BTreeMap<String, String>,
) -> Result<(), CallError> {
    let Some(name) = pod.annotation(names::ENVIRONMENT) else { return Ok(()) };
    // A user can edit the annotation, and must not have us create a Secret of any name.
    if !name.starts_with(names::OBJECT_PREFIX) {
        return Ok(());
    }
    let secret = Secret {
        metadata: owned_by(pod, name),
        immutable: Some(true),
        string_data: Some(variables),
        ..Secret::default()
    };
    let api = Api::namespaced(kube.clone(), pod.namespace());
    api_server::create(api.create(&PostParams::default(), &secret)).await
}

/// The metadata of an object that Kubernetes deletes together with `pod`.
fn owned_by(pod: &Pod, name: &str) -> ObjectMeta {
    let owner = OwnerReference {
        api_version: "v1".into(),
        kind: "Pod".into(),
        name: pod.name().into(),
        uid: pod.uid.clone(),
        ..OwnerReference::default()
    };
    ObjectMeta {
        name: Some(name.into()),
        owner_references: Some(vec![owner]),
        ..ObjectMeta::default()
    }
}
