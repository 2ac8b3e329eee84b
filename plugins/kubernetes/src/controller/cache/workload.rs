//! What a pod's labels, annotations and owner say of the workload that created it.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;

const JOB_INDEX: &str = "batch.kubernetes.io/job-completion-index";
const STATEFUL_SET_INDEX: &str = "apps.kubernetes.io/pod-index";
const LWS_GROUP: &str = "leaderworkerset.sigs.k8s.io/group-key";
const LWS_GROUP_SIZE: &str = "leaderworkerset.sigs.k8s.io/size";
const LWS_WORKER_INDEX: &str = "leaderworkerset.sigs.k8s.io/worker-index";
const LWS_EXCLUSIVE: &str = "leaderworkerset.sigs.k8s.io/exclusive-topology";
const JOB_SET_NAME: &str = "jobset.sigs.k8s.io/jobset-name";
const JOB_SET_JOB_INDEX: &str = "jobset.sigs.k8s.io/job-global-index";
const JOB_SET_EXCLUSIVE: &str = "alpha.jobset.sigs.k8s.io/exclusive-topology";
const JOB_SET_BY_NODE_SELECTOR: &str = "alpha.jobset.sigs.k8s.io/node-selector";
const KUBEFLOW_JOB_NAME: &str = "training.kubeflow.org/job-name";

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Workload {
    pub kind: WorkloadKind,
    /// The Job that owns the pod, which may itself be part of a JobSet.
    pub job: Option<JobReference>,
    /// The index of the pod's Job in its JobSet.
    pub job_index: Option<usize>,
    /// The pod's index in its LeaderWorkerSet's group, its Job or its StatefulSet.
    pub pod_index: Option<usize>,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub enum WorkloadKind {
    LeaderWorkerSet {
        group: String,
        group_size: Option<usize>,
        is_exclusive: bool,
    },
    JobSet {
        name: String,
        /// Whether a Job's other pods are refused until its first is bound.
        waits_for_first_pod: bool,
    },
    /// A PyTorchJob, or another job of Kubeflow's operators.
    Kubeflow {
        name: String,
    },
    StatefulSet,
    #[default]
    Other,
}

#[derive(Debug, Clone, PartialEq)]
pub struct JobReference {
    pub name: String,
    pub uid: String,
}

impl Workload {
    pub fn of(
        owners: &[OwnerReference],
        labels: &BTreeMap<String, String>,
        annotations: &BTreeMap<String, String>,
    ) -> Self {
        let text = |name: &str| labels.get(name).or(annotations.get(name)).cloned();
        let number = |name: &str| -> Option<usize> { text(name)?.parse().ok() };
        let owner = |api_version: &str, kind: &str| {
            owners.iter().find(|owner| owner.api_version == api_version && owner.kind == kind)
        };

        let kind = if let Some(group) = text(LWS_GROUP) {
            let group_size = number(LWS_GROUP_SIZE);
            let is_exclusive = text(LWS_EXCLUSIVE).is_some();
            WorkloadKind::LeaderWorkerSet { group, group_size, is_exclusive }
        } else if let Some(name) = text(JOB_SET_NAME) {
            let waits_for_first_pod =
                text(JOB_SET_EXCLUSIVE).is_some() && text(JOB_SET_BY_NODE_SELECTOR).is_none();
            WorkloadKind::JobSet { name, waits_for_first_pod }
        } else if let Some(name) = text(KUBEFLOW_JOB_NAME) {
            WorkloadKind::Kubeflow { name }
        } else if owner("apps/v1", "StatefulSet").is_some() {
            WorkloadKind::StatefulSet
        } else {
            WorkloadKind::Other
        };
        let job = owner("batch/v1", "Job")
            .map(|job| JobReference { name: job.name.clone(), uid: job.uid.clone() });
        // The worker index goes first, since a leader's index in its StatefulSet is its group's.
        let pod_index =
            [LWS_WORKER_INDEX, JOB_INDEX, STATEFUL_SET_INDEX].into_iter().find_map(number);
        Self { kind, job, job_index: number(JOB_SET_JOB_INDEX), pod_index }
    }
}
