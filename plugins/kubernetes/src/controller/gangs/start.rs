//! Starts a granted gang. Every step can be repeated, and the gates go last, since they cannot be put back.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use k8s_openapi::api::core::v1::{
    NodeSelectorRequirement, NodeSelectorTerm, Secret, Service, ServiceSpec,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use kube::Api;
use serde_json::json;
use tightknit_client::{Allocation, Container, env};

use crate::api_server::{self, CallError};
use crate::controller::cluster::Pod;
use crate::controller::{Shared, names, pod_calls};

/// On a host's network, gangs take two ports each from here up, below the range of NodePorts.
const FIRST_PORT: u16 = 20_000;
const PORT_PAIRS: u32 = 4500;

/// `pods` are in the allocation's order, and all exist.
pub async fn start(
    shared: &Shared,
    allocation: &Allocation,
    pods: &[Arc<Pod>],
) -> Result<(), CallError> {
    let (kube, id) = (&shared.kube, &allocation.id);
    let gated = || {
        pods.iter().zip(&allocation.containers).enumerate().filter(|(_, (pod, _))| pod.is_gated())
    };
    let (Some(leader), Some(home)) = (pods.first(), allocation.containers.first()) else {
        return Ok(());
    };
    let Some((_, (sample, _))) = gated().next() else {
        // A pod that only waited for its queue. Being changed has kube-scheduler try it again.
        return pod_calls::annotate(kube, leader, json!({names::ALLOCATION: id})).await;
    };
    let unsteered = gated().filter(|(_, (pod, _))| pod.note(names::ALLOCATION) != Some(id));
    pod_calls::all(
        unsteered
            .map(|(index, (pod, seat))| steer(kube, pod, id, &seat.node, index == 0))
            .collect(),
    )
    .await?;

    let on_host = sample.waiting.as_ref().is_some_and(|waiting| waiting.host_network);
    let address = shared
        .cluster()
        .machines
        .get(&home.node)
        .and_then(|machine| machine.host.as_ref()?.address.clone());
    let host = match address.filter(|_| on_host) {
        Some(address) => address,
        None => name_the_leader(kube, leader, id).await?,
    };
    let secrets = gated()
        .map(|(index, (pod, seat))| give(kube, pod, variables(allocation, index, seat, &host)));
    pod_calls::all(secrets.collect()).await?;
    pod_calls::all(gated().map(|(_, (pod, _))| pod_calls::ungate(kube, pod)).collect()).await
}

/// A gated pod's node affinity may be narrowed, so each of its terms gets the node's name.
async fn steer(
    kube: &kube::Client,
    pod: &Pod,
    id: &str,
    node: &str,
    is_leader: bool,
) -> Result<(), CallError> {
    let mut terms =
        pod.waiting.as_ref().map(|waiting| waiting.selection.terms.clone()).unwrap_or_default();
    terms.resize(terms.len().max(1), NodeSelectorTerm::default());
    let rule = NodeSelectorRequirement {
        key: "metadata.name".into(),
        operator: "In".into(),
        values: Some(vec![node.into()]),
    };
    terms.iter_mut().for_each(|term| term.match_fields.get_or_insert_default().push(rule.clone()));
    let required =
        json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}});
    let metadata = json!({"annotations": {names::ALLOCATION: id}, "labels": {names::LEADER: is_leader.then_some(id)}});
    pod_calls::patch(
        kube,
        pod,
        json!({"metadata": metadata, "spec": {"affinity": {"nodeAffinity": required}}}),
    )
    .await
}

/// Kubernetes deletes the object with its pod.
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

/// The first pod has no address before it starts, so a headless Service gives it a name.
async fn name_the_leader(kube: &kube::Client, leader: &Pod, id: &str) -> Result<String, CallError> {
    let name = format!("{}{id}", names::OBJECT_PREFIX);
    let spec = ServiceSpec {
        cluster_ip: Some("None".into()),
        publish_not_ready_addresses: Some(true),
        selector: Some([(names::LEADER.into(), id.into())].into()),
        ..ServiceSpec::default()
    };
    let service = Service { metadata: owned_by(leader, &name), spec: Some(spec), status: None };
    api_server::ensure(
        Api::namespaced(kube.clone(), leader.namespace()).create(&Default::default(), &service),
    )
    .await?;
    Ok(format!("{name}.{}.svc", leader.namespace()))
}

async fn give(
    kube: &kube::Client,
    pod: &Pod,
    variables: BTreeMap<String, String>,
) -> Result<(), CallError> {
    let Some(name) =
        pod.note(names::ENVIRONMENT).filter(|name| name.starts_with(names::OBJECT_PREFIX))
    else {
        return Ok(());
    };
    let secret = Secret {
        metadata: owned_by(pod, name),
        immutable: Some(true),
        string_data: Some(variables),
        ..Secret::default()
    };
    api_server::ensure(
        Api::namespaced(kube.clone(), pod.namespace()).create(&Default::default(), &secret),
    )
    .await
}

/// The kubelet chooses the GPUs, so ranks follow local indices. Rank 0 hosts the clique, which so needs no service.
fn variables(
    allocation: &Allocation,
    index: usize,
    seat: &Container,
    host: &str,
) -> BTreeMap<String, String> {
    let (pods, gpus) = (allocation.containers.len(), seat.gpus.len());
    let pair = allocation.id.bytes().fold(0, |sum, byte| (sum * 31 + u32::from(byte)) % PORT_PAIRS);
    let port = FIRST_PORT + 2 * pair as u16;
    let root = host
        .parse::<IpAddr>()
        .map_or(format!("{host}:{}", port + 1), |ip| SocketAddr::new(ip, port + 1).to_string());
    let ranks =
        Vec::from_iter((index * gpus..(index + 1) * gpus).map(|rank| rank.to_string())).join(",");
    let mut all = vec![
        (env::ROOT, root),
        (env::CLIQUE_SECRET, seat.env.get(env::CLIQUE_SECRET).cloned().unwrap_or_default()),
        (env::CLIQUE_SIZE, (pods * gpus).to_string()),
        (env::RANKS, ranks),
        (env::WORLD_SIZE, (pods * gpus).to_string()),
        ("MASTER_ADDR", host.into()),
        ("MASTER_PORT", port.to_string()),
        ("PET_MASTER_ADDR", host.into()),
        ("PET_MASTER_PORT", port.to_string()),
        ("PET_NNODES", pods.to_string()),
        ("PET_NODE_RANK", index.to_string()),
        ("PET_NPROC_PER_NODE", gpus.to_string()),
    ];
    if gpus == 1 {
        all.extend([(env::RANK, index.to_string()), (env::LOCAL_RANK, "0".into())]);
    }
    all.into_iter().map(|(name, value)| (name.into(), value)).collect()
}
