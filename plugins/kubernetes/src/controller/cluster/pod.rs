//! The little that we keep of a pod.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1 as core;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use tightknit_client::Conditions;

use super::resources::{Resources, is_sidecar};
use super::selection::Selection;
use crate::controller::names;

/// For one label or annotation of ours.
const MAX_NOTE_BYTES: usize = 1024;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Life {
    #[default]
    Live,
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
    pub life: Life,
    pub node: Option<String>,
    pub requests: Resources,
    pub host_ports: Vec<i32>,
    /// The GPUs of each container that has some.
    pub sizes: Vec<usize>,
    /// Our annotations and labels.
    pub notes: BTreeMap<String, String>,
    pub gang_is_annotation: bool,
    /// Only for a pod that waits for a node, and has GPUs or our gate.
    pub waiting: Option<Box<Waiting>>,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Waiting {
    pub gates: Vec<String>,
    pub selection: Selection,
    pub priority: i32,
    pub host_network: bool,
    /// Its index in a Job or StatefulSet.
    pub index: Option<usize>,
    /// Whether kube-scheduler has tried it, and found no node.
    pub is_unschedulable: bool,
}

impl Pod {
    pub fn read(pod: core::Pod, resource: &str) -> Self {
        let (meta, spec, status) =
            (pod.metadata, pod.spec.unwrap_or_default(), pod.status.unwrap_or_default());
        let (labels, annotations) =
            (meta.labels.unwrap_or_default(), meta.annotations.unwrap_or_default());
        let life = match status.phase.as_deref() {
            Some("Succeeded") => Life::Succeeded,
            Some("Failed") => Life::Failed,
            _ if meta.deletion_timestamp.is_some() => Life::Terminating,
            _ => Life::Live,
        };
        let requests = Resources::of_pod(&spec);
        let lasting = || {
            spec.init_containers
                .iter()
                .flatten()
                .filter(|init| is_sidecar(init))
                .chain(&spec.containers)
        };
        let sizes = lasting().map(|container| Resources::of_container(container).count(resource));
        let mut sizes = Vec::from_iter(sizes.filter(|&size| size > 0));
        // The kubelet keeps for the pod what a larger init container had.
        let extra = requests
            .count(resource)
            .saturating_sub(sizes.iter().copied().fold(0, usize::saturating_add));
        sizes.extend((extra > 0).then_some(extra));

        let gates =
            Vec::from_iter(spec.scheduling_gates.iter().flatten().map(|gate| gate.name.clone()));
        let node = spec.node_name.clone().filter(|name| !name.is_empty());
        let is_ours = !sizes.is_empty() || gates.iter().any(|gate| gate == names::GATE);
        let index = annotations
            .get("batch.kubernetes.io/job-completion-index")
            .or(labels.get("apps.kubernetes.io/pod-index"));
        let waiting = (is_ours && node.is_none() && life == Life::Live).then(|| Waiting {
            gates,
            selection: Selection::of(&spec, &labels),
            priority: spec.priority.unwrap_or(0),
            host_network: spec.host_network.unwrap_or(false),
            index: index.and_then(|index| index.parse().ok()),
            is_unschedulable: status
                .conditions
                .iter()
                .flatten()
                .any(|it| it.reason.as_deref() == Some("Unschedulable")),
        });
        let gang_is_annotation =
            annotations.contains_key(names::GANG) && !labels.contains_key(names::GANG);
        // The two are easily mixed up, so a label does for an annotation. The webhook sees only labels.
        let annotations = annotations.into_iter().filter(|(name, _)| name != names::GANG);
        let notes = annotations.chain(labels).filter(|(name, _)| name.starts_with("tightknit/"));
        Self {
            uid: meta.uid.unwrap_or_default(),
            key: format!(
                "{}/{}",
                meta.namespace.unwrap_or_default(),
                meta.name.unwrap_or_default()
            ),
            created: meta.creation_timestamp,
            host_ports: lasting()
                .flat_map(|it| it.ports.iter().flatten())
                .filter_map(|port| port.host_port)
                .filter(|&port| port > 0)
                .collect(),
            notes: notes.collect(),
            gang_is_annotation,
            waiting: waiting.map(Box::new),
            life,
            node,
            requests,
            sizes,
        }
    }

    pub fn namespace(&self) -> &str {
        self.key.split_once('/').unwrap_or_default().0
    }

    pub fn name(&self) -> &str {
        self.key.split_once('/').unwrap_or_default().1
    }

    pub fn note(&self, name: &str) -> Option<&str> {
        self.notes.get(name).map(|text| text.trim()).filter(|text| !text.is_empty())
    }

    /// A note that its user wrote, as `parse` reads it.
    pub fn setting<T>(
        &self,
        name: &str,
        parse: impl Fn(&str) -> Result<T, String>,
    ) -> Result<Option<T>, String> {
        let checked = |text: &str| match text.len() {
            ..=MAX_NOTE_BYTES => parse(text),
            _ => Err(format!("is longer than {MAX_NOTE_BYTES} bytes; shorten it")),
        };
        self.note(name).map(checked).transpose().map_err(|problem| format!("{name} {problem}"))
    }

    pub fn conditions(&self, name: &str) -> Result<Option<Conditions>, String> {
        self.setting(name, |text| {
            tightknit_client::shared::conditions(
                text.split([',', '\n']).filter(|word| !word.trim().is_empty()),
            )
        })
    }

    pub fn is_gated(&self) -> bool {
        self.waiting
            .as_ref()
            .is_some_and(|waiting| waiting.gates.iter().any(|gate| gate == names::GATE))
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.life, Life::Succeeded | Life::Failed)
    }

    pub fn gpus(&self) -> usize {
        self.sizes.iter().copied().fold(0, usize::saturating_add)
    }
}
