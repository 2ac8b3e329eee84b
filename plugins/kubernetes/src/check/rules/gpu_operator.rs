//! Rules on how NVIDIA's GPU Operator and container runtime give pods their GPUs.

use super::Rule;
use crate::check::Problem;
use crate::check::cluster::{Cluster, Operator};
use crate::check::values::Values;

pub const RULES: &[Rule] = &[
    device_plugin,
    runtime_class,
    nri_namespace,
    cdi_specification,
    absent_operator,
    toolkit_dir,
    kubelet_dir,
];

fn device_plugin(cluster: &Cluster, values: &Values) -> Option<Problem> {
    if !cluster.operator.as_ref()?.runs_device_plugin || !values.runs_device_plugin() {
        return None;
    }
    let summary = "The GPU Operator runs its own device plugin, and ours does not start beside it.";
    let advice = "set devicePlugin.enabled=false in the Operator's chart";
    Some(Problem::fault("other-device-plugin", summary).advise(advice))
}

/// Our node pods get NVML from NVIDIA's runtime.
fn runtime_class(cluster: &Cluster, values: &Values) -> Option<Problem> {
    const NAME: &str = "runtime-class";
    let classes = cluster.runtime_classes.as_ref()?;
    let named = &values.node.runtime_class_name;
    let operator = cluster.operator.as_ref().filter(|operator| operator.runs_toolkit);
    let usual = operator.map_or("nvidia", |operator| &operator.runtime_class);
    let has_usual = classes.iter().any(|class| class == usual);
    let fix = format!("node.runtimeClassName={}", if has_usual { usual } else { "" });

    if !named.is_empty() {
        let summary = format!("The node pods are refused: there is no RuntimeClass {named}.");
        return (!classes.contains(named)).then(|| Problem::fault(NAME, summary).set(fix));
    }
    if !has_usual || !values.node.driver_dir.is_empty() {
        return None;
    }
    let problem = match operator {
        Some(operator) if operator.uses_nri || !operator.uses_cdi => return None,
        Some(_) => Problem::fault(
            NAME,
            "The node pods get no NVML: with CDI, the GPU Operator's runtime is not the default.",
        ),
        None => Problem::warning(
            NAME,
            "The node pods get no NVML unless NVIDIA's runtime is the nodes' default.",
        ),
    };
    Some(problem.set(fix))
}

fn nri_namespace(cluster: &Cluster, _: &Values) -> Option<Problem> {
    let operator = cluster.operator.as_ref()?;
    let namespace = &cluster.release.namespace;
    if !operator.uses_nri || operator.nri_namespaces.contains(namespace) {
        return None;
    }
    let summary = format!("The GPU Operator's NRI plugin gives no NVML to pods in {namespace}.");
    let advice =
        format!("add {namespace} to {} in the Operator's toolkit.env", Operator::NRI_NAMESPACES);
    Some(Problem::fault("nri-namespace", summary).advise(advice))
}

/// With CDI the Operator describes single GPUs only in its own device plugin.
fn cdi_specification(cluster: &Cluster, values: &Values) -> Option<Problem> {
    const NAME: &str = "cdi";
    let operator = cluster.operator.as_ref()?;
    if !values.runs_device_plugin() || !operator.runs_toolkit {
        return None;
    }
    let kind = &values.node.cdi;
    if !kind.is_empty() {
        let summary = format!(
            "The GPU Operator writes no CDI specification of {kind}, so GPU pods cannot start \
             unless the nodes have their own."
        );
        return Some(Problem::warning(NAME, summary).set("node.cdi="));
    }
    if !operator.uses_cdi || follows_operator(cluster, values) {
        return None;
    }
    let summary = "Pods are charged for GPUs and get none: the GPU Operator uses CDI, and our \
                   device plugin does not.";
    Some(Problem::fault(NAME, summary).set("node.gpuOperator=true"))
}

fn absent_operator(cluster: &Cluster, values: &Values) -> Option<Problem> {
    // An Operator that has been uninstalled leaves its kind behind.
    if cluster.operator.is_some() || cluster.has_operator_kind.is_none() {
        return None;
    }
    let summary = "The device plugin waits for the GPU Operator, and no ClusterPolicy was found.";
    let problem = Problem::fault("no-gpu-operator", summary).set("node.gpuOperator=false");
    follows_operator(cluster, values).then_some(problem)
}

fn toolkit_dir(cluster: &Cluster, values: &Values) -> Option<Problem> {
    let operator = cluster.operator.as_ref()?;
    let folder = &operator.toolkit_dir;
    let runs_nvidia_ctk =
        operator.runs_toolkit && operator.uses_cdi && follows_operator(cluster, values);
    if !runs_nvidia_ctk || is_same_folder(folder, &values.node.toolkit_dir) {
        return None;
    }
    let summary = format!("The device plugin does not find the Operator's toolkit in {folder}.");
    Some(Problem::fault("toolkit-dir", summary).set(format!("node.toolkitDir={folder}")))
}

fn kubelet_dir(cluster: &Cluster, values: &Values) -> Option<Problem> {
    let folder = cluster.operator.as_ref()?.kubelet_dir.as_ref()?;
    if folder.is_empty() || is_same_folder(folder, &values.node.kubelet_dir) {
        return None;
    }
    let summary = format!("The GPU Operator expects the kubelet in {folder}, and we do not.");
    Some(Problem::warning("kubelet-dir", summary).set(format!("node.kubeletDir={folder}")))
}

/// Whether the chart gives the device plugin the init container that waits for the Operator.
fn follows_operator(cluster: &Cluster, values: &Values) -> bool {
    let setting = &values.node.gpu_operator;
    let is_on = setting == true || (setting == "auto" && cluster.has_operator_kind == Some(true));
    is_on && values.runs_device_plugin() && values.node.cdi.is_empty()
}

fn is_same_folder(one: &str, other: &str) -> bool {
    one.trim_end_matches('/') == other.trim_end_matches('/')
}
