//! An installed release: its values, its workloads, and whether its webhooks can be called.

use kube::ResourceExt;
use kube::api::{DynamicObject, ListParams};
use serde_json::Value;

use super::{Release, text, trial_pod};
use crate::check::reader::{Kind, Lookup, Reader, one_line};
use crate::error::Error;

const CONFIG_MAPS: Kind = Kind("v1", "configmaps");
const PODS: Kind = Kind("v1", "pods");
const EVENTS: Kind = Kind("v1", "events");
const WORKLOADS: [Kind; 3] = [
    Kind("apps/v1", "statefulsets"),
    Kind("apps/v1", "deployments"),
    Kind("apps/v1", "daemonsets"),
];
const NAME: &str = "app.kubernetes.io/name";
const INSTANCE: &str = "app.kubernetes.io/instance";
const COMPONENT: &str = "app.kubernetes.io/component";
/// Helm puts this annotation on what it installs, and not on what it only renders.
const HELM_RELEASE: &str = "meta.helm.sh/release-name";

#[derive(Debug, Default)]
pub struct Install {
    /// The values that the chart has recorded. That of release 0.1.0 records none.
    pub values: Option<Value>,
    /// Whether Helm installed it, and not a program that applies what Helm renders.
    pub is_by_helm: bool,
    pub workloads: Vec<Workload>,
    /// Why the API server could not call our webhooks.
    pub webhook_failure: Option<String>,
}

#[derive(Debug, Default)]
pub struct Workload {
    pub name: String,
    /// Such as `controller` or `device-plugin`.
    pub component: String,
    pub ready: u64,
    pub wanted: u64,
    /// What Kubernetes says of a pod that is not ready, or that it could not create.
    pub cause: Option<String>,
}

impl Install {
    /// `None` if the release is not installed.
    pub async fn read(reader: &mut Reader, release: &Release) -> Result<Option<Self>, Error> {
        let namespace = &release.namespace;
        let settings = match reader.get(CONFIG_MAPS, Some(namespace), &release.prefix()).await {
            Lookup::Found(settings) => settings,
            Lookup::Missing => return Ok(None),
            // Without the values, every other finding would be a guess.
            Lookup::Unknown => {
                return Err(Error::Failed(format!(
                    "cannot see whether the release is installed; the check needs to read the \
                     ConfigMaps of the namespace {namespace}"
                )));
            }
        };
        let workloads = read_workloads(reader, release).await;
        let mut webhook_failure = None;
        if workloads.iter().any(|it| it.component == "controller" && it.ready > 0) {
            webhook_failure = call_webhooks(reader, release).await;
        }
        Ok(Some(Self {
            values: serde_json::from_str(text(&settings.data["data"]["values.json"])).ok(),
            is_by_helm: settings.annotations().contains_key(HELM_RELEASE),
            workloads,
            webhook_failure,
        }))
    }

    /// Whether it has the service and hands out GPUs, as every mode does but the audit.
    pub fn schedules(&self) -> bool {
        self.workloads.iter().all(|workload| workload.component != "audit")
    }
}

/// The chart sends a pod with the labels of its test to webhooks that do not fail silently.
async fn call_webhooks(reader: &mut Reader, release: &Release) -> Option<String> {
    let mut pod = trial_pod();
    for (label, value) in [(NAME, "tightknit"), (INSTANCE, &release.name), (COMPONENT, "test")] {
        pod.labels_mut().insert(label.into(), value.into());
    }
    let refusal = reader.refusal_of(&release.namespace, &pod, "failed calling webhook").await?;
    Some(one_line(&refusal))
}

async fn read_workloads(reader: &mut Reader, release: &Release) -> Vec<Workload> {
    let namespace = Some(release.namespace.as_str());
    let ours =
        ListParams::default().labels(&format!("{NAME}=tightknit,{INSTANCE}={}", release.name));
    let pods = reader.list(PODS, namespace, ours.clone()).await.unwrap_or_default();
    let only_warnings = ListParams::default().fields("type=Warning");
    let warnings = reader.list(EVENTS, namespace, only_warnings).await.unwrap_or_default();

    let mut workloads = Vec::new();
    for kind in WORKLOADS {
        for object in reader.list(kind, namespace, ours.clone()).await.unwrap_or_default() {
            workloads.push(Workload::new(&object, &pods, &warnings));
        }
    }
    workloads
}

impl Workload {
    fn new(object: &DynamicObject, pods: &[DynamicObject], warnings: &[DynamicObject]) -> Self {
        let name = object.name_any();
        let component = object.labels().get(COMPONENT);
        let status = &object.data["status"];
        // A DaemonSet has the second field of each pair.
        let ready = status["readyReplicas"].as_u64().or(status["numberReady"].as_u64());
        let replicas = object.data["spec"]["replicas"].as_u64();
        let wanted = replicas.or(status["desiredNumberScheduled"].as_u64());

        let mut own_pods = pods.iter().filter(|pod| pod.labels().get(COMPONENT) == component);
        let cause = match own_pods.find(|pod| !is_ready(pod)) {
            Some(pod) => cause_of_unready(pod, warnings),
            None => last_message(warnings, |about| creates_pods_of(about, &name)),
        };
        Self {
            component: component.cloned().unwrap_or_default(),
            ready: ready.unwrap_or(0),
            wanted: wanted.unwrap_or(0),
            cause,
            name,
        }
    }
}

fn entries(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn is_ready(pod: &DynamicObject) -> bool {
    let mut conditions = entries(&pod.data["status"]["conditions"]);
    conditions.any(|condition| condition["type"] == "Ready" && condition["status"] == "True")
}

/// A container's last words, or why it cannot start, or else the pod's last warning.
fn cause_of_unready(pod: &DynamicObject, warnings: &[DynamicObject]) -> Option<String> {
    let status = &pod.data["status"];
    let containers =
        entries(&status["initContainerStatuses"]).chain(entries(&status["containerStatuses"]));
    for container in containers.filter(|container| container["ready"] != true) {
        let state = &container["state"];
        for detail in [&state["terminated"], &container["lastState"]["terminated"]] {
            if let Some(log) = detail["message"].as_str() {
                return Some(one_line(log));
            }
        }
        if let Some(message) = state["waiting"]["message"].as_str() {
            return Some(format!("{}: {}", text(&state["waiting"]["reason"]), one_line(message)));
        }
    }
    last_message(warnings, |about| about["uid"].as_str() == pod.metadata.uid.as_deref())
}

/// Whether an event's object is the workload, or a ReplicaSet of it.
fn creates_pods_of(about: &Value, workload: &str) -> bool {
    let name = text(&about["name"]);
    match text(&about["kind"]) {
        "DaemonSet" | "StatefulSet" => name == workload,
        "ReplicaSet" => name.rsplit_once('-').is_some_and(|(owner, _hash)| owner == workload),
        _ => false,
    }
}

fn last_message(events: &[DynamicObject], concerns: impl Fn(&Value) -> bool) -> Option<String> {
    let relevant = events.iter().filter(|event| concerns(&event.data["involvedObject"]));
    let last = relevant.max_by_key(|&event| text(&event.data["lastTimestamp"]))?;
    Some(one_line(text(&last.data["message"])))
}
