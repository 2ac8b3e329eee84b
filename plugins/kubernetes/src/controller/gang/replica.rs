//! Tells apart the gangs of one workload. Its pods come from one template, so all its replicas have
//! the same gang labels.

use std::sync::Arc;

use super::jobs::{Job, Jobs, job_uid};
use crate::controller::cache::{Pod, WorkloadKind};

/// The part of a workload whose pods may be in one gang.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub enum Replica {
    /// A Job that fills gangs by itself. With indexes, each gang is a run of them.
    Job { uid: String, first_index: usize, unfinished_pods: usize },
    /// A LeaderWorkerSet's group, a whole JobSet, or a job of Kubeflow.
    Named(String),
    /// Any pods with the same labels.
    Any,
}

impl Replica {
    pub fn of(pod: &Pod, gang_size: usize, jobs: &Jobs) -> Self {
        let Some(workload) = pod.workload() else { return Self::Any };
        if let (Some(uid), Some(job)) = (job_uid(pod), jobs.owner_of(pod))
            && job.width() >= gang_size
        {
            let index = if job.is_indexed { workload.pod_index.unwrap_or(0) } else { 0 };
            let first_index = index - index % gang_size;
            let indexes = first_index..first_index.saturating_add(gang_size);
            let unfinished_pods = job.unfinished_among(indexes);
            return Self::Job { uid: uid.into(), first_index, unfinished_pods };
        }
        match &workload.kind {
            // A gang that is larger than a group is meant to span groups.
            WorkloadKind::LeaderWorkerSet { group, group_size, .. }
                if group_size.is_none_or(|size| size >= gang_size) =>
            {
                Self::Named(group.clone())
            }
            WorkloadKind::JobSet { name, .. } | WorkloadKind::Kubeflow { name } => {
                Self::Named(name.clone())
            }
            _ => Self::Any,
        }
    }

    /// How many pods make the gang whole. A Job does not create a pod again that has succeeded.
    pub fn expected_pods(&self, gang_size: usize) -> usize {
        match *self {
            Self::Job { unfinished_pods: unfinished @ 1.., .. } => unfinished,
            _ => gang_size,
        }
    }
}

/// Why the controller of an incomplete gang may never create the rest of it, and what to change.
pub fn advice(members: &[Arc<Pod>], gang_size: usize, jobs: &Jobs) -> Option<String> {
    let pod = members.first()?;
    let workload = pod.workload()?;
    let is_alone = members.len() == 1;
    let text = match &workload.kind {
        WorkloadKind::LeaderWorkerSet { is_exclusive: true, .. } if is_alone => {
            "with exclusive-topology, a LeaderWorkerSet creates no worker for a gated leader; \
             use tightknit/require instead"
        }
        WorkloadKind::LeaderWorkerSet { .. } if is_alone && workload.pod_index == Some(0) => {
            "a LeaderWorkerSet creates the workers of a gated leader only with \
             startupPolicy: LeaderCreated"
        }
        WorkloadKind::JobSet { waits_for_first_pod: true, .. } => {
            "with exclusive-topology, a JobSet creates no more pods while a Job's first is gated; \
             use tightknit/require instead"
        }
        WorkloadKind::StatefulSet if is_alone => {
            "a StatefulSet creates more pods beside a gated one only with \
             podManagementPolicy: Parallel"
        }
        kind => return advice_on_narrow_job(kind, jobs.owner_of(pod)?, gang_size),
    };
    Some(text.into())
}

fn advice_on_narrow_job(kind: &WorkloadKind, job: &Job, gang_size: usize) -> Option<String> {
    let width = job.width();
    if width >= gang_size {
        return None;
    }
    let fix = if matches!(kind, WorkloadKind::JobSet { .. }) {
        "the JobSet's other Jobs must start with it, without dependsOn or an InOrder startupPolicy"
    } else {
        "raise its parallelism and completions, unless other Jobs bring the rest"
    };
    Some(format!("its Job runs {width} at a time, so {fix}"))
}
