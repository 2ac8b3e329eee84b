//! Rules on the GPU nodes: whether our pods get there, and what they find.

use k8s_openapi::api::core::v1::Taint;
use tightknit_scheduler::shared::listed;

use super::Rule;
use crate::check::Problem;
use crate::check::cluster::{Cluster, Install, Node};
use crate::check::values::Values;
use crate::controller::tolerates;

const ROLE: &str = "tightknit/role";
/// The labels by which the chart knows a GPU node.
const GPU_LABELS: [&str; 3] = [
    "nvidia.com/gpu.present",
    "feature.node.kubernetes.io/pci-10de.present",
    "feature.node.kubernetes.io/pci-0302_10de.present",
];
const GKE_GPU: &str = "cloud.google.com/gke-accelerator";
const GKE_WITHOUT_PLUGIN: &str = "gke-no-default-nvidia-gpu-device-plugin";
const GKE_DRIVER_DIR: &str = "/home/kubernetes/bin/nvidia";
const NVLINK_CLIQUE: &str = "nvidia.com/gpu.clique";

pub const FOR_ANY_GPUS: &[Rule] = &[no_gpu_nodes, taints, other_device_plugin];
pub const FOR_REAL_GPUS: &[Rule] = &[unlabelled, managed_by_gke, bottlerocket, imex];

/// The nodes that the chart's DaemonSets select.
pub fn gpu_nodes<'a>(cluster: &'a Cluster, values: &Values) -> Vec<&'a Node> {
    cluster.nodes.iter().flatten().filter(|node| role(node, values).is_some()).collect()
}

/// The name of the DaemonSet that selects the node.
fn role<'a>(node: &'a Node, values: &'a Values) -> Option<&'a str> {
    if !is_selected(node, values) {
        return None;
    }
    let is_audit = values.is_audit();
    let has_gpus = values.simulated.enabled
        || GPU_LABELS.iter().any(|label| node.label(label) == Some("true"))
        || (is_audit && !values.node.driver_dir.is_empty() && node.label(GKE_GPU).is_some());
    let by_default = if is_audit { "audit" } else { &values.node.default_role };
    let role = node.label(ROLE).or(has_gpus.then_some(by_default))?;
    let roles: &[&str] = if is_audit { &["audit"] } else { &["device-plugin", "agent"] };
    roles.contains(&role).then_some(role)
}

fn is_selected(node: &Node, values: &Values) -> bool {
    let mut selector = values.node.node_selector.iter();
    selector.all(|(label, value)| node.label(label) == Some(value))
}

/// Names the nodes that `has_it` holds for. `None` if there are none.
fn named<'a>(
    nodes: impl IntoIterator<Item = &'a Node>,
    has_it: impl Fn(&Node) -> bool,
) -> Option<String> {
    let names: Vec<&str> = nodes.into_iter().filter(|it| has_it(it)).map(|it| &*it.name).collect();
    (!names.is_empty()).then(|| listed(names))
}

fn labelling_advice(values: &Values) -> String {
    let role = if values.is_audit() { "audit" } else { "device-plugin" };
    format!("kubectl label node NAME {ROLE}={role}")
}

fn no_gpu_nodes(cluster: &Cluster, values: &Values) -> Option<Problem> {
    if cluster.nodes.is_none() || !gpu_nodes(cluster, values).is_empty() {
        return None;
    }
    // An autoscaler may be yet to add one.
    let summary = "No node is labelled as a GPU node and matches node.nodeSelector.";
    let advice = format!("{}, or simulated.enabled=true for a trial", labelling_advice(values));
    Some(Problem::warning("no-gpu-nodes", summary).advise(advice))
}

fn unlabelled(cluster: &Cluster, values: &Values) -> Option<Problem> {
    let is_overlooked = |node: &Node| {
        let has_label = node.label(ROLE).is_some() || node.label(GKE_GPU).is_some();
        let is_wanted = is_selected(node, values) && values.node.default_role != "none";
        node.offers_gpus && is_wanted && !has_label && role(node, values).is_none()
    };
    let nodes = named(cluster.nodes.as_ref()?, is_overlooked)?;
    let summary = format!("Our pods leave out {nodes}: no label says that it has GPUs.");
    Some(Problem::warning("unlabelled-nodes", summary).advise(labelling_advice(values)))
}

fn taints(cluster: &Cluster, values: &Values) -> Option<Problem> {
    // Kubernetes' own taints pass, or a DaemonSet's pods tolerate them.
    let keeps_us_out = |taint: &&Taint| {
        taint.effect != "PreferNoSchedule"
            && !taint.key.starts_with("node.kubernetes.io/")
            && !values.node.tolerations.iter().any(|toleration| tolerates(toleration, taint))
    };
    let gpu_nodes = gpu_nodes(cluster, values);
    let key = &gpu_nodes.iter().flat_map(|node| &node.taints).find(keeps_us_out)?.key;
    let has_it = |node: &Node| node.taints.iter().any(|taint| &taint.key == key);
    let nodes = named(gpu_nodes.iter().copied(), has_it)?;
    let summary = format!("The taint {key} keeps our pods off {nodes}.");
    let advice = format!("add {{key: {key}, operator: Exists}} to node.tolerations");
    // With simulated GPUs every node counts, even one of the control plane.
    let problem = if values.simulated.enabled { Problem::warning } else { Problem::fault };
    Some(problem("taints", summary).advise(advice))
}

fn other_device_plugin(cluster: &Cluster, values: &Values) -> Option<Problem> {
    let is_ours = cluster.install.as_ref().is_some_and(Install::schedules);
    // Another rule names the Operator's plugin.
    let is_operators = cluster.operator.as_ref().is_some_and(|it| it.runs_device_plugin);
    if !values.runs_device_plugin() || is_ours || (is_operators && !values.simulated.enabled) {
        return None;
    }
    let nodes = named(gpu_nodes(cluster, values), |node| node.offers_gpus)?;
    let summary = format!(
        "Another device plugin offers {} on {nodes}, and ours does not start beside it.",
        values.resource
    );
    let advice = "uninstall that plugin; until then only mode=audit works";
    Some(Problem::fault("other-device-plugin", summary).advise(advice))
}

/// GKE's own device plugin mounts the driver's libraries, so its nodes have no NVIDIA runtime.
fn managed_by_gke(cluster: &Cluster, values: &Values) -> Option<Problem> {
    let is_managed = |node: &Node| {
        let has_plugin = node.label(GKE_WITHOUT_PLUGIN) != Some("true");
        let is_wanted = is_selected(node, values) && node.label(ROLE) != Some("none");
        node.label(GKE_GPU).is_some() && has_plugin && is_wanted
    };
    let nodes = named(cluster.nodes.as_ref()?, is_managed)?;
    if !values.is_audit() {
        let summary = format!("GKE's own device plugin has the GPUs of {nodes}.");
        let advice = format!(
            "use a node pool with the GPU Operator and the label {GKE_WITHOUT_PLUGIN}=true, or \
             label these {ROLE}=none"
        );
        return Some(Problem::fault("gke", summary).advise(advice));
    }
    let summary = format!("The audit gets no NVML on {nodes}, where GKE manages the driver.");
    let problem = Problem::fault("gke", summary).set(format!("node.driverDir={GKE_DRIVER_DIR}"));
    values.node.driver_dir.is_empty().then_some(problem)
}

fn bottlerocket(cluster: &Cluster, values: &Values) -> Option<Problem> {
    let is_bottlerocket = |node: &Node| node.os_image.starts_with("Bottlerocket");
    let nodes = named(gpu_nodes(cluster, values), is_bottlerocket)?;
    let summary = format!(
        "Containers get no GPUs on {nodes}: by default Bottlerocket ignores \
         NVIDIA_VISIBLE_DEVICES unless they are privileged."
    );
    let mut problem = Problem::fault("bottlerocket", summary);
    if !values.node.privileged && values.node.driver_dir.is_empty() {
        problem = problem.set("node.privileged=true");
    }
    if values.runs_device_plugin() && values.node.cdi.is_empty() {
        problem = problem.set("node.cdi=nvidia.com/gpu");
    }
    (!problem.set.is_empty()).then_some(problem)
}

fn imex(cluster: &Cluster, values: &Values) -> Option<Problem> {
    if !values.runs_device_plugin() || !values.node.imex_channels.is_empty() {
        return None;
    }
    let nodes = named(gpu_nodes(cluster, values), |node| node.label(NVLINK_CLIQUE).is_some())?;
    let summary =
        format!("NCCL fails on {nodes} if NVLink joins nodes: no pod has an IMEX channel.");
    let problem = Problem::warning("imex", summary).set("node.imexChannels={0}");
    Some(problem.advise("unless the pods have ComputeDomain claims"))
}
