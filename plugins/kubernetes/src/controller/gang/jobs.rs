//! Reads the Jobs that own gated pods. Only a Job says how many more pods it will create.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};
use k8s_openapi::api::batch::v1 as batch;
use kube::Api;
use rustc_hash::FxHashMap;

use crate::api_server::{self, CallError};
use crate::controller::cache::Pod;

/// How long what was read of a Job is used. Old figures only keep a gang waiting for longer.
const REREAD_INTERVAL: Duration = Duration::from_secs(5);
const MAX_CONCURRENT_CALLS: usize = 16;

/// What a Job says of its pods.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Job {
    pub is_indexed: bool,
    parallelism: usize,
    /// `None` if the Job ends with its first success.
    completions: Option<usize>,
    succeeded: usize,
    /// The indexes that have succeeded, or have failed for good.
    finished_indexes: Vec<Range<usize>>,
}

impl Job {
    pub fn from_api(job: batch::Job) -> Self {
        let spec = job.spec.unwrap_or_default();
        let status = job.status.unwrap_or_default();
        let count = |number: i32| usize::try_from(number).unwrap_or(0);
        let index_lists = status.completed_indexes.iter().chain(&status.failed_indexes);
        let intervals = index_lists.flat_map(|list| list.split(','));
        Self {
            is_indexed: spec.completion_mode.as_deref() == Some("Indexed"),
            parallelism: spec.parallelism.map_or(1, count),
            completions: spec.completions.map(count),
            succeeded: status.succeeded.map_or(0, count),
            finished_indexes: intervals.filter_map(parse_interval).collect(),
        }
    }

    /// The most pods that the Job has at one time.
    pub fn width(&self) -> usize {
        self.parallelism.min(self.completions.unwrap_or(usize::MAX))
    }

    /// How many of the pods with these indexes are still to succeed. A Job without indexes counts
    /// any of its pods.
    pub fn unfinished_among(&self, indexes: Range<usize>) -> usize {
        let Some(completions) = self.completions else { return indexes.len() };
        if !self.is_indexed {
            return indexes.len().min(completions.saturating_sub(self.succeeded));
        }
        let wanted = indexes.start..indexes.end.min(completions);
        let overlap =
            |it: &Range<usize>| (it.start.max(wanted.start)..it.end.min(wanted.end)).len();
        wanted.len().saturating_sub(self.finished_indexes.iter().map(overlap).sum())
    }
}

/// Parses one part of a list such as `1,3-5`.
fn parse_interval(text: &str) -> Option<Range<usize>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let last: usize = last.parse().ok()?;
    Some(first.parse().ok()?..last.checked_add(1)?)
}

/// The Jobs of the pods that have no allocation yet.
#[derive(Default)]
pub struct Jobs {
    /// By the Job's UID.
    readings: FxHashMap<String, Reading>,
}

struct Reading {
    /// `None` if the Job is gone, or we may not read it.
    job: Option<Job>,
    read_at: Instant,
}

impl Jobs {
    /// Reads the Jobs of these pods, unless that was done lately, and forgets all others.
    pub async fn refresh(&mut self, kube: &kube::Client, pods: &[Arc<Pod>]) {
        let mut pod_by_job = FxHashMap::default();
        for pod in pods {
            if let Some(uid) = job_uid(pod) {
                pod_by_job.insert(uid, pod);
            }
        }
        self.readings.retain(|uid, _| pod_by_job.contains_key(uid.as_str()));

        let mut calls = Vec::new();
        for (uid, pod) in pod_by_job {
            if self.readings.get(uid).is_none_or(|it| it.read_at.elapsed() > REREAD_INTERVAL) {
                calls.push(async move { (uid, read_owner(kube, pod).await) });
            }
        }
        let mut replies = stream::iter(calls).buffer_unordered(MAX_CONCURRENT_CALLS);
        while let Some((uid, reply)) = replies.next().await {
            match reply {
                Ok(job) => self.insert(uid, job),
                Err(error) => tracing::warn!("cannot read a Job: {error}; trying again"),
            }
        }
    }

    pub fn insert(&mut self, uid: &str, job: Option<Job>) {
        self.readings.insert(uid.into(), Reading { job, read_at: Instant::now() });
    }

    /// Whether the pod's gang cannot be told yet, because its Job could not be read.
    pub fn is_unread(&self, pod: &Pod) -> bool {
        job_uid(pod).is_some_and(|uid| !self.readings.contains_key(uid))
    }

    pub fn owner_of(&self, pod: &Pod) -> Option<&Job> {
        self.readings.get(job_uid(pod)?)?.job.as_ref()
    }
}

/// The UID of the Job that owns a gang's gated pod.
pub fn job_uid(pod: &Pod) -> Option<&str> {
    let job = pod.workload()?.job.as_ref()?;
    pod.is_gated().then_some(job.uid.as_str())
}

async fn read_owner(kube: &kube::Client, pod: &Pod) -> Result<Option<Job>, CallError> {
    let Some(owner) = pod.workload().and_then(|it| it.job.as_ref()) else { return Ok(None) };
    // A user can write any owner into a pod, and the name becomes part of a URL.
    if !api_server::is_object_name(&owner.name) {
        return Ok(None);
    }
    let api = Api::<batch::Job>::namespaced(kube.clone(), pod.namespace());
    match api_server::call(api.get(&owner.name)).await {
        Ok(job) if job.metadata.uid.as_ref() == Some(&owner.uid) => Ok(Some(Job::from_api(job))),
        Ok(_) => Ok(None),
        Err(CallError::Refused(status)) if status.code == 404 => Ok(None),
        Err(CallError::Refused(status)) if status.code == 403 => {
            tracing::warn!("a Job's pods are grouped by their labels alone: {}", status.message);
            Ok(None)
        }
        Err(error) => Err(error),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{from_value, json};

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn unfinished_indexes_are_counted_as_one_by_one(
            is_finished in prop::collection::vec(any::<bool>(), 1..20),
            start in 0..24usize,
            length in 1..8usize,
        ) {
            let mut intervals = Vec::new();
            let mut first = 0;
            for run in is_finished.chunk_by(|a, b| a == b) {
                match run {
                    [true] => intervals.push(first.to_string()),
                    [true, ..] => intervals.push(format!("{first}-{}", first + run.len() - 1)),
                    _ => {}
                }
                first += run.len();
            }
            let count = is_finished.len();
            let spec = json!({"completionMode": "Indexed", "completions": count, "template": {}});
            let status = json!({"completedIndexes": intervals.join(",")});
            let job = Job::from_api(from_value(json!({"spec": spec, "status": status})).unwrap());
            let expected = is_finished.iter().skip(start).take(length).filter(|it| !**it).count();
            prop_assert_eq!(job.unfinished_among(start..start + length), expected);
        }
    }
}
