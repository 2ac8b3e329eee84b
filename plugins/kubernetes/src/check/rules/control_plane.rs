//! Rules on what the API server admits and reaches, and on what the service needs.

use super::Rule;
use crate::check::Problem;
use crate::check::cluster::{Cluster, Install};
use crate::check::values::{KUBELET_PORT, Values};

const OLDEST_MINOR_VERSION: u32 = 30;
const OLDEST_MINOR_VERSION_FOR_DRA: u32 = 34;
/// The ports of nodes and pods that the control plane of a private GKE cluster can reach.
const OPEN_PORTS: [u16; 2] = [443, KUBELET_PORT];

pub const FOR_EVERY_MODE: &[Rule] = &[version, image, ipv6, pod_security, priority_quota];
pub const FOR_SCHEDULING: &[Rule] =
    &[webhook_port, scheduler, storage, cert_manager, secrets, repeatable_render];

fn version(cluster: &Cluster, values: &Values) -> Option<Problem> {
    let oldest = if values.is_dra() { OLDEST_MINOR_VERSION_FOR_DRA } else { OLDEST_MINOR_VERSION };
    let minor: u32 = cluster.version.strip_prefix("v1.")?.split('.').next()?.parse().ok()?;
    let summary = format!("Kubernetes 1.{minor} is too old for the chart.");
    let advice = format!("upgrade it to 1.{oldest} or later");
    (minor < oldest).then(|| Problem::fault("version", summary).advise(advice))
}

fn image(cluster: &Cluster, values: &Values) -> Option<Problem> {
    if cluster.install.is_some() || values.image.repository != "tightknit" {
        return None;
    }
    let summary = "No registry has the image `tightknit`, so only a node that has it can start it.";
    let advice = "push a build of the Dockerfile, and name it in image.repository";
    Some(Problem::warning("image", summary).advise(advice))
}

fn ipv6(cluster: &Cluster, values: &Values) -> Option<Problem> {
    let summary = "The cluster uses IPv6, and our pods listen on IPv4 alone, so their probes fail.";
    (cluster.is_ipv6 && !values.ipv6).then(|| Problem::fault("ipv6", summary).set("ipv6=true"))
}

fn pod_security(cluster: &Cluster, _: &Values) -> Option<Problem> {
    let refusal = cluster.pod_security_refusal.as_ref()?;
    let summary = format!("The node pods mount the kubelet's folders, and are refused: {refusal}");
    let advice = format!(
        "kubectl label --overwrite namespace {} pod-security.kubernetes.io/enforce=privileged",
        cluster.release.namespace
    );
    Some(Problem::fault("pod-security", summary).advise(advice))
}

fn priority_quota(cluster: &Cluster, values: &Values) -> Option<Problem> {
    let classes = [
        &values.node.priority_class_name,
        &values.service.priority_class_name,
        &values.controller.priority_class_name,
    ];
    let needs_quota = cluster.is_gke()
        && cluster.release.namespace != "kube-system"
        && classes.iter().any(|class| class.starts_with("system-"));
    if !needs_quota || values.priority_quota {
        return None;
    }
    let summary = "GKE admits pods of the system-* priority classes only under a quota for them.";
    Some(Problem::warning("priority-quota", summary).set("priorityQuota=true"))
}

fn webhook_port(cluster: &Cluster, values: &Values) -> Option<Problem> {
    let port = values.webhook_port();
    if values.host_network && port == KUBELET_PORT {
        let summary =
            format!("The webhooks cannot have the node's port {port}: the kubelet has it.");
        return Some(Problem::fault("webhook-port", summary).set("controller.webhookPort=0"));
    }
    // After an install, the webhooks are called instead.
    if cluster.install.is_some() || !cluster.is_gke() || OPEN_PORTS.contains(&port) {
        return None;
    }
    let summary =
        format!("If the cluster is private, GKE's firewall closes the webhooks' port {port}.");
    Some(on_open_port(Problem::warning("webhook-port", summary), values))
}

/// Adds the values that move the webhooks to the port that firewalls leave open.
pub fn on_open_port(mut problem: Problem, values: &Values) -> Problem {
    if values.host_network {
        problem = problem.set("hostNetwork=false");
    }
    if values.controller.webhook_port != 0 {
        problem = problem.set("controller.webhookPort=0");
    }
    problem.advise(format!("or let the control plane reach port {}", values.webhook_port()))
}

fn scheduler(cluster: &Cluster, values: &Values) -> Option<Problem> {
    let mut nodes = cluster.nodes.iter().flatten();
    let is_managed = cluster.is_gke()
        || cluster.version.contains("-eks-")
        || nodes.any(|node| node.label("kubernetes.azure.com/cluster").is_some());
    if !is_managed || !values.runs_device_plugin() || values.scheduler.enabled {
        return None;
    }
    let summary = "A managed cluster's kube-scheduler cannot call the extender, so a pod outside \
                   gangs goes to any node with room, whatever its links.";
    Some(Problem::warning("scheduler", summary).set("scheduler.enabled=true"))
}

fn storage(cluster: &Cluster, values: &Values) -> Option<Problem> {
    let storage = cluster.storage.as_ref()?;
    let class = &values.service.volume.storage_class;
    let has_claim = cluster.install.as_ref().is_some_and(Install::schedules);
    let has_class =
        if class.is_empty() { storage.has_default_class } else { storage.classes.contains(class) };
    let has_volume = has_claim || has_class || storage.classes_of_free_volumes.contains(class);
    if has_volume || !values.service.etcd.url.is_empty() {
        return None;
    }
    let lacking = match class.as_str() {
        "" => "default StorageClass".into(),
        _ => format!("StorageClass {class}"),
    };
    let problem =
        Problem::fault("storage", format!("The service gets no volume: there is no {lacking}."));
    Some(match storage.classes.first() {
        Some(other) => problem
            .set(format!("service.volume.storageClass={other}"))
            .advise("or name another class, or an etcd in service.etcd.url"),
        None => problem.advise("add a StorageClass, or name an etcd in service.etcd.url"),
    })
}

fn cert_manager(cluster: &Cluster, values: &Values) -> Option<Problem> {
    if values.credentials.certificates != "cert-manager" || cluster.has_cert_manager? {
        return None;
    }
    let summary = "The certificates are to come from cert-manager, which the cluster lacks.";
    let problem = Problem::fault("cert-manager", summary).set("credentials.certificates=generated");
    Some(problem.advise("or install cert-manager"))
}

fn secrets(cluster: &Cluster, _: &Values) -> Option<Problem> {
    if cluster.missing_secrets.is_empty() {
        return None;
    }
    let names = cluster.missing_secrets.join(", ");
    let summary = format!("The values ask for Secrets that do not exist: {names}.");
    let advice = format!("create them in the namespace {}", cluster.release.namespace);
    Some(Problem::fault("secrets", summary).advise(advice))
}

/// Only Helm's own install can read generated credentials back from the cluster.
fn repeatable_render(cluster: &Cluster, values: &Values) -> Option<Problem> {
    const NAME: &str = "generated-credentials";
    const EFFECT: &str = "each render replaces the generated credentials, and restarts our pods";
    let mut problem = match &cluster.install {
        Some(install) if install.is_by_helm => return None,
        Some(_) => Problem::fault(NAME, format!("Helm only renders this release, so {EFFECT}.")),
        None if cluster.has_argo_cd? => {
            Problem::warning(NAME, format!("If Argo CD installs the chart, {EFFECT}."))
        }
        None => return None,
    };
    if values.credentials.tokens != "existing" {
        problem = problem.set("credentials.tokens=existing");
    }
    if !matches!(values.credentials.certificates.as_str(), "existing" | "cert-manager") {
        let source =
            if cluster.has_cert_manager == Some(true) { "cert-manager" } else { "existing" };
        problem = problem.set(format!("credentials.certificates={source}"));
    }
    let advice = "and provide the Secrets that the manual lists under \"Argo CD\"";
    (!problem.set.is_empty()).then(|| problem.advise(advice))
}
