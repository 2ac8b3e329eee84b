//! What the cache keeps of a pod.

use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::api::core::v1 as core;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use tightknit_client::{self as wire, Conditions, Level};
use tightknit_scheduler::Require;

use super::constraints::NodeConstraints;
use super::dra::{GpuNeed, PodClaim, Verdict, attempt_of_copy};
use super::resources::{Resources, is_sidecar};
use super::workload::Workload;
use crate::controller::names;

/// The longest value of a label or annotation of ours that is parsed.
const MAX_ANNOTATION_BYTES: usize = 1024;

type StringMap = BTreeMap<String, String>;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Phase {
    /// Pending or running, and not being deleted.
    #[default]
    Active,
    Terminating,
    Succeeded,
    Failed,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Pod {
    pub uid: String,
    /// `namespace/pod`.
    pub key: String,
    pub created: Option<Time>,
    pub phase: Phase,
    /// The node that the pod is bound to.
    pub node: Option<String>,
    pub requests: Resources,
    pub host_ports: Vec<i32>,
    /// The GPU count of each container that has GPUs. Those of claims count as one container's.
    pub gpus_per_container: Vec<usize>,
    pub claims: Vec<PodClaim>,
    /// What the claims ask for, once the controller has read them.
    pub verdict: Option<Arc<Verdict>>,
    /// Is kept only for a pod with claims, so that other pods' updates seldom change the cache.
    pub resource_version: String,
    /// Our annotations and our labels. Users mix the two up, so a label does for an annotation.
    annotations: StringMap,
    /// Whether the gang's name is only an annotation. The webhook selects by label, so it has not
    /// seen such a pod.
    pub gang_is_annotation: bool,
    /// Is set only while the pod waits for a node, and only if it has GPUs, claims or our gate.
    pub pending: Option<Box<PendingPod>>,
}

/// What is needed of a pod only until it is bound.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct PendingPod {
    pub gates: Vec<String>,
    pub constraints: NodeConstraints,
    pub priority: i32,
    pub host_network: bool,
    pub workload: Workload,
    /// Whether no node was found for the pod: by kube-scheduler, or by us if the pod is gated.
    pub is_unschedulable: bool,
}

impl Pod {
    /// `gpu_resource` is the name under which pods ask for GPUs.
    pub fn from_api(pod: core::Pod, gpu_resource: &str) -> Self {
        let phase = phase(&pod);
        let metadata = pod.metadata;
        let spec = pod.spec.unwrap_or_default();
        let status = pod.status.unwrap_or_default();
        let labels = metadata.labels.unwrap_or_default();
        let annotations = metadata.annotations.unwrap_or_default();

        let requests = Resources::of_pod(&spec);
        let gpus_per_container = gpus_per_container(&spec, &requests, gpu_resource);
        let node = spec.node_name.clone().filter(|name| !name.is_empty());

        let has_our_gate = spec.scheduling_gates.iter().flatten().any(|it| is_our_gate(&it.name));
        let claims = PodClaim::all_of(&spec, &status);
        let resource_version = metadata.resource_version.filter(|_| spec.resource_claims.is_some());
        let is_ours = has_our_gate || !gpus_per_container.is_empty() || !claims.is_empty();
        let pending = if is_ours && node.is_none() && phase == Phase::Active {
            let owners = metadata.owner_references.unwrap_or_default();
            let workload = Workload::of(&owners, &labels, &annotations);
            Some(Box::new(PendingPod::new(&spec, &status, &labels, workload)))
        } else {
            None
        };

        let namespace = metadata.namespace.unwrap_or_default();
        let name = metadata.name.unwrap_or_default();
        Self {
            uid: metadata.uid.unwrap_or_default(),
            key: format!("{namespace}/{name}"),
            created: metadata.creation_timestamp,
            phase,
            node,
            requests,
            host_ports: host_ports(&spec),
            gpus_per_container,
            claims,
            verdict: None,
            resource_version: resource_version.unwrap_or_default(),
            gang_is_annotation: annotations.contains_key(names::GANG)
                && !labels.contains_key(names::GANG),
            annotations: our_annotations(annotations, labels),
            pending,
        }
    }

    pub fn namespace(&self) -> &str {
        self.key.split_once('/').map_or("", |(namespace, _)| namespace)
    }

    pub fn name(&self) -> &str {
        self.key.split_once('/').map_or("", |(_, name)| name)
    }

    /// The trimmed value of one of our annotations or labels. A blank one counts as missing.
    pub fn annotation(&self, name: &str) -> Option<&str> {
        let value = self.annotations.get(name)?.trim();
        if value.is_empty() { None } else { Some(value) }
    }

    /// Parses an annotation that a user wrote. An error of `parse` goes on from the name, as in
    /// "is not a number".
    pub fn parse_annotation<T>(
        &self,
        name: &str,
        parse: impl Fn(&str) -> Result<T, String>,
    ) -> Result<Option<T>, String> {
        let Some(text) = self.annotation(name) else {
            return Ok(None);
        };
        if text.len() > MAX_ANNOTATION_BYTES {
            return Err(format!("{name} is longer than {MAX_ANNOTATION_BYTES} bytes; shorten it"));
        }
        match parse(text) {
            Ok(value) => Ok(Some(value)),
            Err(problem) => Err(format!("{name} {problem}")),
        }
    }

    /// Parses an annotation with conditions, which are separated by commas or newlines.
    pub fn conditions(&self, name: &str) -> Result<Option<Conditions>, String> {
        self.parse_annotation(name, |text| {
            let words = text.split([',', '\n']).filter(|word| !word.trim().is_empty());
            tightknit_client::shared::conditions(words)
        })
    }

    /// The links that `tightknit/require` asks of the pod's own GPUs, if it can be parsed.
    pub fn required_links(&self) -> Option<Require> {
        let conditions = self.conditions(names::REQUIRE).ok()??;
        match (conditions.links, conditions.level) {
            (Some(wire::Require::Nvlink), _) | (_, Some(Level::Nvlink)) => Some(Require::Nvlink),
            (Some(wire::Require::Socket), _) => Some(Require::Socket),
            _ => None,
        }
    }

    /// Is known only while the pod is pending.
    pub fn workload(&self) -> Option<&Workload> {
        self.pending.as_ref().map(|pending| &pending.workload)
    }

    pub fn has_gpus(&self) -> bool {
        !self.gpus_per_container.is_empty()
    }

    pub fn gpu_count(&self) -> usize {
        saturating_sum(&self.gpus_per_container)
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.phase, Phase::Succeeded | Phase::Failed)
    }

    /// Whether the pod waits behind the scheduling gate of gangs.
    pub fn is_gated(&self) -> bool {
        self.gates().any(|gate| gate == names::GATE)
    }

    /// Whether the pod waits behind the scheduling gate of single pods in a queue.
    pub fn has_queue_gate(&self) -> bool {
        self.gates().any(|gate| gate == names::QUEUE_GATE)
    }

    /// Whether the pod waits for a grant, behind either of those gates.
    pub fn has_our_gate(&self) -> bool {
        self.is_gated() || self.has_queue_gate()
    }

    /// The first of the pod's scheduling gates that another controller must remove.
    pub fn foreign_gate(&self) -> Option<&str> {
        self.gates().find(|gate| !is_our_gate(gate))
    }

    fn gates(&self) -> impl Iterator<Item = &str> {
        self.pending.iter().flat_map(|pending| &pending.gates).map(String::as_str)
    }

    pub fn is_unschedulable(&self) -> bool {
        self.pending.as_ref().is_some_and(|pending| pending.is_unschedulable)
    }

    pub fn is_in_gang(&self) -> bool {
        self.annotation(names::GANG).is_some()
    }

    /// Whether this is a gang's pod that we have tied to its granted node by node affinity.
    pub fn is_pinned(&self) -> bool {
        self.is_in_gang() && self.annotation(names::ALLOCATION).is_some()
    }

    /// Whether this is a pod outside any gang that needs an allocation from a queue.
    pub fn is_queued_alone(&self, queue_by_namespace: bool) -> bool {
        let has_queue = queue_by_namespace || self.annotation(names::QUEUE).is_some();
        (self.has_gpus() || self.has_uncounted_claims()) && !self.is_in_gang() && has_queue
    }
}

/// Claims.
impl Pod {
    pub(super) fn set_verdict(&mut self, verdict: Arc<Verdict>) {
        if let Verdict::Gpus(need) = &*verdict {
            self.gpus_per_container = vec![need.count];
        }
        self.verdict = Some(verdict);
    }

    pub fn gpu_need(&self) -> Option<&GpuNeed> {
        match self.verdict.as_deref()? {
            Verdict::Gpus(need) => Some(need),
            _ => None,
        }
    }

    pub fn has_compute_domain(&self) -> bool {
        self.gpu_need().is_some_and(|need| need.has_compute_domain)
    }

    /// Whether the pod waits behind the scheduling gate of pods with claims.
    pub fn has_claim_gate(&self) -> bool {
        self.gates().any(|gate| gate == names::CLAIM_GATE)
    }

    /// Whether the pod is gated for claims that we have yet to read.
    pub fn awaits_verdict(&self) -> bool {
        self.verdict.is_none() && !self.claims.is_empty() && self.has_claim_gate()
    }

    /// Whether the pod's claims may take GPUs, in a number that we do not know.
    pub fn has_uncounted_claims(&self) -> bool {
        self.awaits_verdict() || matches!(self.verdict.as_deref(), Some(Verdict::Uncountable(_)))
    }

    /// The name of the copy of ours that the pod's status names, if any.
    pub fn current_copy(&self) -> Option<&str> {
        let mut names = self.claims.iter().filter_map(|entry| entry.claim.as_deref());
        names.find(|name| attempt_of_copy(name, &self.uid).is_some())
    }

    /// Whether the pod waits for a node, and has not been left to kube-scheduler's first fit.
    pub fn is_ours_to_pin(&self) -> bool {
        self.pending.is_some() && (self.has_claim_gate() || self.current_copy().is_some())
    }
}

impl PendingPod {
    fn new(
        spec: &core::PodSpec,
        status: &core::PodStatus,
        labels: &StringMap,
        workload: Workload,
    ) -> Self {
        let mut conditions = status.conditions.iter().flatten();
        Self {
            gates: spec.scheduling_gates.iter().flatten().map(|gate| gate.name.clone()).collect(),
            constraints: NodeConstraints::of(spec, labels),
            priority: spec.priority.unwrap_or(0),
            host_network: spec.host_network.unwrap_or(false),
            workload,
            is_unschedulable: conditions.any(|it| it.reason.as_deref() == Some("Unschedulable")),
        }
    }
}

fn is_our_gate(name: &str) -> bool {
    [names::GATE, names::QUEUE_GATE, names::CLAIM_GATE].contains(&name)
}

fn phase(pod: &core::Pod) -> Phase {
    match pod.status.as_ref().and_then(|status| status.phase.as_deref()) {
        Some("Succeeded") => Phase::Succeeded,
        Some("Failed") => Phase::Failed,
        _ if pod.metadata.deletion_timestamp.is_some() => Phase::Terminating,
        _ => Phase::Active,
    }
}

/// The containers that run for the pod's whole life: the sidecars, and the ordinary containers.
fn long_running_containers(spec: &core::PodSpec) -> impl Iterator<Item = &core::Container> {
    let sidecars = spec.init_containers.iter().flatten().filter(|init| is_sidecar(init));
    sidecars.chain(&spec.containers)
}

fn gpus_per_container(spec: &core::PodSpec, requests: &Resources, resource: &str) -> Vec<usize> {
    let mut counts: Vec<usize> = long_running_containers(spec)
        .map(|container| Resources::of_container(container).count(resource))
        .filter(|&count| count > 0)
        .collect();
    // If an init container had more GPUs, the kubelet keeps those for the pod. They count as one
    // more container.
    let surplus = requests.count(resource).saturating_sub(saturating_sum(&counts));
    if surplus > 0 {
        counts.push(surplus);
    }
    counts
}

fn host_ports(spec: &core::PodSpec) -> Vec<i32> {
    long_running_containers(spec)
        .flat_map(|container| container.ports.iter().flatten())
        .filter_map(|port| port.host_port)
        .filter(|&port| port > 0)
        .collect()
}

/// Merges our annotations and labels. A label overrides an annotation, and only a label can name
/// a gang.
fn our_annotations(mut annotations: StringMap, labels: StringMap) -> StringMap {
    annotations.remove(names::GANG);
    annotations
        .into_iter()
        .chain(labels)
        .filter(|(name, _)| name.starts_with(names::PREFIX))
        .collect()
}

fn saturating_sum(counts: &[usize]) -> usize {
    counts.iter().copied().fold(0, usize::saturating_add)
}
