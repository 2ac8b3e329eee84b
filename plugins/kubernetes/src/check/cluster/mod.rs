//! What the check knows of a cluster. A list or a flag that is `None` could not be read.

mod install;
mod operator;

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Container, HostPathVolumeSource, Pod, PodSpec, Taint, Volume};
use kube::ResourceExt;
use kube::api::{DynamicObject, ListParams};
use serde::Deserialize;
use serde_json::Value;

use super::reader::{Kind, Lookup, Reader, one_line};
use super::values::Values;
use crate::error::Error;
pub use install::{Install, Workload};
pub use operator::Operator;

const NODES: Kind = Kind("v1", "nodes");
const NAMESPACES: Kind = Kind("v1", "namespaces");
const SECRETS: Kind = Kind("v1", "secrets");
const SERVICES: Kind = Kind("v1", "services");
const VOLUMES: Kind = Kind("v1", "persistentvolumes");
const STORAGE_CLASSES: Kind = Kind("storage.k8s.io/v1", "storageclasses");
const RUNTIME_CLASSES: Kind = Kind("node.k8s.io/v1", "runtimeclasses");
const CLUSTER_POLICIES: Kind = Kind("nvidia.com/v1", "clusterpolicies");
const CERTIFICATES: Kind = Kind("cert-manager.io/v1", "certificates");
const ARGO_APPLICATIONS: Kind = Kind("argoproj.io/v1alpha1", "applications");
const DEFAULT_CLASS: &str = "storageclass.kubernetes.io/is-default-class";
/// The chart cuts the names of its objects to this length, before their suffixes.
const MAX_NAME_CHARS: usize = 40;

#[derive(Debug, Default)]
pub struct Cluster {
    pub release: Release,
    /// As in `v1.32.4-gke.1415000`.
    pub version: String,
    pub nodes: Option<Vec<Node>>,
    /// Whether pods and Services have an IPv6 address first.
    pub is_ipv6: bool,
    pub runtime_classes: Option<Vec<String>>,
    pub storage: Option<Storage>,
    /// The GPU Operator, if the cluster is known to have it.
    pub operator: Option<Operator>,
    /// Whether the cluster has the GPU Operator's kind of object.
    pub has_operator_kind: Option<bool>,
    pub has_cert_manager: Option<bool>,
    pub has_argo_cd: Option<bool>,
    /// The Secrets that the values name and the namespace lacks.
    pub missing_secrets: Vec<String>,
    /// Pod Security's refusal of a pod that mounts a folder of its node.
    pub pod_security_refusal: Option<String>,
    /// The release, if it is installed.
    pub install: Option<Install>,
}

#[derive(Debug, Default)]
pub struct Release {
    pub namespace: String,
    pub name: String,
}

#[derive(Debug, Default)]
pub struct Node {
    pub name: String,
    pub labels: BTreeMap<String, String>,
    pub taints: Vec<Taint>,
    /// As in `Bottlerocket OS 1.42.0 (aws-k8s-1.33-nvidia)`.
    pub os_image: String,
    /// Whether a device plugin offers GPUs here.
    pub offers_gpus: bool,
}

#[derive(Debug, Default)]
pub struct Storage {
    pub classes: Vec<String>,
    pub has_default_class: bool,
    /// The classes of the volumes that no claim has. A volume without a class has the empty one.
    pub classes_of_free_volumes: Vec<String>,
}

impl Cluster {
    /// Reads the cluster, and the values to judge: the installed ones under `overrides`.
    pub async fn read(
        reader: &mut Reader,
        release: Release,
        overrides: &[Value],
    ) -> Result<(Self, Values), Error> {
        let version = reader.version().await?;
        let install = Install::read(reader, &release).await?;
        let installed_values = install.as_ref().and_then(|install| install.values.as_ref());
        let values = Values::merged(installed_values.into_iter().chain(overrides))?;

        let nodes = reader.list(NODES, None, ListParams::default()).await;
        let runtime_classes = reader.list(RUNTIME_CLASSES, None, ListParams::default()).await;
        let mut has_operator_kind = reader.serves(CLUSTER_POLICIES).await;
        let mut operator = None;
        if has_operator_kind == Some(true) {
            match reader.list(CLUSTER_POLICIES, None, ListParams::default()).await {
                Some(policies) => operator = Operator::of_cluster(&policies),
                None => has_operator_kind = None,
            }
        }
        let cluster = Self {
            version,
            nodes: nodes.map(|all| all.into_iter().map(|it| Node::new(it, &values)).collect()),
            is_ipv6: is_ipv6(reader).await,
            runtime_classes: runtime_classes.as_deref().map(names),
            storage: Storage::read(reader).await,
            operator,
            has_operator_kind,
            has_cert_manager: reader.serves(CERTIFICATES).await,
            has_argo_cd: reader.serves(ARGO_APPLICATIONS).await,
            missing_secrets: missing_secrets(reader, &release, &values).await,
            pod_security_refusal: pod_security_refusal(reader, &release.namespace).await,
            install,
            release,
        };
        Ok((cluster, values))
    }

    pub fn is_gke(&self) -> bool {
        self.version.contains("-gke.")
    }
}

impl Release {
    /// What the names of the release's objects start with.
    pub fn prefix(&self) -> String {
        let suffix = if self.name.contains("tightknit") { "" } else { "-tightknit" };
        let prefix: String = self.name.chars().chain(suffix.chars()).take(MAX_NAME_CHARS).collect();
        prefix.strip_suffix('-').unwrap_or(&prefix).into()
    }
}

impl Node {
    fn new(node: DynamicObject, values: &Values) -> Self {
        let status = &node.data["status"];
        let gpus = text(&status["allocatable"][&values.resource]);
        Self {
            name: node.name_any(),
            taints: Vec::deserialize(&node.data["spec"]["taints"]).unwrap_or_default(),
            os_image: text(&status["nodeInfo"]["osImage"]).into(),
            offers_gpus: !matches!(gpus, "" | "0"),
            labels: node.metadata.labels.unwrap_or_default(),
        }
    }

    pub fn label(&self, name: &str) -> Option<&str> {
        self.labels.get(name).map(String::as_str)
    }
}

impl Storage {
    async fn read(reader: &mut Reader) -> Option<Self> {
        let classes = reader.list(STORAGE_CLASSES, None, ListParams::default()).await?;
        let mut volumes = reader.list(VOLUMES, None, ListParams::default()).await?;
        volumes.retain(|volume| volume.data["status"]["phase"] == "Available");
        let class_of =
            |volume: &DynamicObject| text(&volume.data["spec"]["storageClassName"]).into();
        let is_default = |class: &DynamicObject| {
            class.annotations().get(DEFAULT_CLASS).is_some_and(|value| value == "true")
        };
        Some(Self {
            classes: names(&classes),
            has_default_class: classes.iter().any(is_default),
            classes_of_free_volumes: volumes.iter().map(class_of).collect(),
        })
    }
}

/// The API server's own Service has an address of the cluster's first family.
async fn is_ipv6(reader: &mut Reader) -> bool {
    match reader.get(SERVICES, Some("default"), "kubernetes").await {
        Lookup::Found(service) => service.data["spec"]["ipFamilies"][0] == "IPv6",
        Lookup::Missing | Lookup::Unknown => false,
    }
}

async fn missing_secrets(reader: &mut Reader, release: &Release, values: &Values) -> Vec<String> {
    let mut suffixes = Vec::new();
    if values.credentials.certificates == "existing" {
        suffixes.extend(["tls", "extender-client"]);
    }
    if values.credentials.tokens == "existing" {
        suffixes.extend(["tokens", "token-monitor"]);
    }
    let prefix = release.prefix();
    let mut wanted: Vec<String> = suffixes.iter().map(|it| format!("{prefix}-{it}")).collect();
    wanted.push(values.service.etcd.tls_secret.clone());
    wanted.push(values.service.etcd.password_secret.clone());
    wanted.retain(|name| !name.is_empty());

    let mut missing = Vec::new();
    for name in wanted {
        if let Lookup::Missing = reader.get(SECRETS, Some(&release.namespace), &name).await {
            missing.push(name);
        }
    }
    missing
}

/// A dry run also shows a level that is the cluster's default, and so in no label.
async fn pod_security_refusal(reader: &mut Reader, namespace: &str) -> Option<String> {
    let Lookup::Found(_) = reader.get(NAMESPACES, None, namespace).await else { return None };
    let mut pod = trial_pod();
    let host_path = HostPathVolumeSource { path: "/var/lib/kubelet".into(), type_: None };
    let volume = Volume { name: "kubelet".into(), host_path: Some(host_path), ..Volume::default() };
    pod.spec.get_or_insert_default().volumes = Some(vec![volume]);
    let refusal = reader.refusal_of(namespace, &pod, "violates PodSecurity").await?;
    Some(one_line(&refusal))
}

fn trial_pod() -> Pod {
    let image = Some("tightknit".into());
    let container = Container { name: "check".into(), image, ..Container::default() };
    let mut pod = Pod::default();
    pod.metadata.generate_name = Some("tightknit-check-".into());
    pod.spec = Some(PodSpec { containers: vec![container], ..PodSpec::default() });
    pod
}

fn names(objects: &[DynamicObject]) -> Vec<String> {
    objects.iter().map(ResourceExt::name_any).collect()
}

/// A field's text, which is empty if the object lacks the field.
fn text(field: &Value) -> &str {
    field.as_str().unwrap_or_default()
}
