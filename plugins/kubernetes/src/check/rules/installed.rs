//! Rules on how an installed release is doing.

use super::control_plane::on_open_port;
use crate::check::Problem;
use crate::check::cluster::{Cluster, Workload};
use crate::check::values::{KUBELET_PORT, Values};

/// The components that have a pod on each node of their role, of which there may be none.
const NODE_COMPONENTS: [&str; 4] = ["device-plugin", "dra", "agent", "audit"];

pub fn problems(cluster: &Cluster, values: &Values) -> Vec<Problem> {
    let Some(install) = &cluster.install else { return Vec::new() };
    let mut problems = Vec::new();
    for workload in &install.workloads {
        problems.extend(unready(workload, &cluster.release.namespace));
    }
    if let Some(failure) = &install.webhook_failure {
        problems.push(unreachable_webhooks(failure, values));
    }
    if install.values.is_none() {
        let summary = "The installed chart records no values, so the check takes the defaults.";
        let advice = "give it the output of `helm get values -o yaml` with --values";
        problems.push(Problem::warning("unknown-values", summary).advise(advice));
    }
    problems
}

fn unready(workload: &Workload, namespace: &str) -> Option<Problem> {
    let Workload { name, component, ready, wanted, cause } = workload;
    let least = if NODE_COMPONENTS.contains(&component.as_str()) { 0 } else { 1 };
    let wanted = least.max(*wanted);
    if *ready >= wanted {
        return None;
    }
    let cause = cause.as_deref().unwrap_or_default();
    let summary = format!("{name} has {ready} of {wanted} pods ready. {cause}");
    let problem = Problem::fault("not-ready", summary.trim_end());

    // Kubernetes gives these causes only as text.
    Some(if cause.contains("quota to match these scopes") {
        problem.set("priorityQuota=true")
    } else if cause.contains("ErrImage") || cause.contains("ImagePullBackOff") {
        let value = if component == "scheduler" { "scheduler.image" } else { "image.repository" };
        problem.advise(format!("check {value} and imagePullSecrets"))
    } else if cause.contains("NVML") || cause.contains("libnvidia-ml") {
        problem.advise("check node.runtimeClassName, node.privileged and node.driverDir")
    } else if cause.contains("PersistentVolumeClaim") {
        problem.advise("check service.volume.storageClass, or name an etcd in service.etcd.url")
    } else if cause.contains("hostPath type check failed") {
        problem.advise("check node.kubeletDir and node.driverDir")
    } else {
        let selector = format!("app.kubernetes.io/component={component}");
        problem.advise(format!("kubectl -n {namespace} describe pods -l {selector}"))
    })
}

fn unreachable_webhooks(failure: &str, values: &Values) -> Problem {
    let summary = format!(
        "The control plane cannot call the webhooks, so no gang can be created, and other pods \
         pass their queues: {failure}"
    );
    let problem = Problem::fault("webhooks", summary);
    if failure.contains("x509") {
        problem.advise("check credentials.caBundle, or cert-manager's CA injector")
    } else if values.webhook_port() == KUBELET_PORT {
        problem.set("hostNetwork=true").advise("if the control plane has no route to pods")
    } else {
        on_open_port(problem, values)
    }
}
