//! Groups pending pods into gangs, and translates each gang into a request for the service.

use std::collections::BTreeMap;
use std::sync::Arc;

use tightknit_client::{AllocationRequest, Level};

use super::jobs::Jobs;
use super::replica::{self, Replica};
use crate::controller::cache::Pod;
use crate::controller::cache::dra::Verdict;
use crate::controller::events::Reason;
use crate::controller::names;

const MAX_GANG_SIZE: usize = 4096;

/// Pods that ask for one allocation together, or that cannot ask yet.
pub struct Group {
    /// Never empty. With a request, the pods are in the order of their ranks.
    pub pods: Vec<Arc<Pod>>,
    pub request: Result<AllocationRequest, Blocked>,
}

/// Why pods cannot ask for an allocation, as the event to show them.
pub struct Blocked {
    pub reason: Reason,
    pub message: String,
}

impl Blocked {
    fn waiting(message: String) -> Self {
        Self { reason: Reason::Waiting, message }
    }

    fn refused(message: String) -> Self {
        Self { reason: Reason::Refused, message }
    }
}

/// What the pods of one gang have in common.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct GangKey {
    namespace: String,
    name: String,
    size: usize,
    replica: Replica,
}

/// Checks that a pod can be in a gang. Returns the gang's size.
pub fn validate_member(pod: &Pod) -> Result<usize, String> {
    let size = match pod.parse_annotation(names::GANG_SIZE, parse_gang_size)? {
        Some(size) if pod.is_in_gang() => size,
        _ => {
            return Err(format!(
                "a gang's pods need the labels {} and {}",
                names::GANG,
                names::GANG_SIZE
            ));
        }
    };
    if pod.node.is_some() {
        return Err("a gang's pod cannot have a nodeName; use a nodeSelector".into());
    }
    if !pod.has_gpus() && !pod.has_uncounted_claims() {
        return Err(format!(
            "the pod asks for no GPU; take the label {} from pods such as a launcher",
            names::GANG
        ));
    }
    if pod.gpus_per_container.len() > 1 {
        return Err("a gang's pod must have all its GPUs in one container".into());
    }
    // Making the request checks the pod's other annotations.
    pod_request(pod, false)?;
    Ok(size)
}

fn parse_gang_size(text: &str) -> Result<usize, String> {
    match text.parse() {
        Ok(size @ 1..=MAX_GANG_SIZE) => Ok(size),
        _ => Err(format!("is {text:?}; give a number of pods from 1 to {MAX_GANG_SIZE}")),
    }
}

/// Groups pods that have no allocation, oldest first. A pod without a gang's gate asks alone.
pub fn group_pods(mut pods: Vec<Arc<Pod>>, jobs: &Jobs, queue_by_namespace: bool) -> Vec<Group> {
    pods.sort_by(|a, b| (&a.created, &a.key).cmp(&(&b.created, &b.key)));
    let mut groups = Vec::new();
    let mut incomplete: BTreeMap<GangKey, Vec<Arc<Pod>>> = BTreeMap::new();
    for pod in pods {
        if let Some(gate) = pod.foreign_gate() {
            let message = format!("the pod asks for its GPUs once its gate {gate} is removed");
            groups.push(Group { pods: vec![pod], request: Err(Blocked::waiting(message)) });
            continue;
        }
        if !pod.is_gated() {
            let request = pod_request(&pod, queue_by_namespace).map_err(Blocked::refused);
            groups.push(Group { pods: vec![pod], request });
            continue;
        }
        let key = match gang_key(&pod, jobs) {
            Ok(key) => key,
            Err(blocked) => {
                groups.push(Group { pods: vec![pod], request: Err(blocked) });
                continue;
            }
        };
        let size = key.replica.expected_pods(key.size);
        let members = incomplete.entry(key).or_default();
        members.push(pod);
        if members.len() == size {
            // Any further pods with the same labels make another gang.
            groups.push(complete_gang(std::mem::take(members), queue_by_namespace));
        }
    }
    for (GangKey { name, size, replica, .. }, members) in incomplete {
        if !members.is_empty() {
            let expected = replica.expected_pods(size);
            let mut message = format!("gang {name} has {} of its {expected} pods", members.len());
            if let Some(advice) = replica::advice(&members, size, jobs) {
                message = format!("{message}; {advice}");
            }
            groups.push(Group { pods: members, request: Err(Blocked::waiting(message)) });
        }
    }
    groups
}

/// The gang that a gated pod joins, or why it cannot join one.
fn gang_key(pod: &Pod, jobs: &Jobs) -> Result<GangKey, Blocked> {
    let size = validate_member(pod).map_err(Blocked::refused)?;
    if jobs.is_unread(pod) {
        return Err(Blocked::waiting("the pod joins its gang once its Job can be read".into()));
    }
    Ok(GangKey {
        size,
        replica: Replica::of(pod, size, jobs),
        namespace: pod.namespace().into(),
        name: pod.annotation(names::GANG).unwrap_or_default().into(),
    })
}

fn complete_gang(mut pods: Vec<Arc<Pod>>, queue_by_namespace: bool) -> Group {
    // Ranks follow the workload's indexes, and else the name. Shorter names come first, which puts
    // `w-9` before `w-10`, and a PyTorchJob's `master-0` before its `worker-0`.
    pods.sort_by_key(|pod| {
        let index = pod.workload().map(|workload| (workload.job_index, workload.pod_index));
        (index, pod.key.len(), pod.key.clone())
    });
    let request = common_request(&pods, queue_by_namespace).map_err(Blocked::refused);
    Group { pods, request }
}

/// The request that all of a gang's pods make. It fails if they differ.
fn common_request(
    pods: &[Arc<Pod>],
    queue_by_namespace: bool,
) -> Result<AllocationRequest, String> {
    let first = &pods[0];
    let request = pod_request(first, queue_by_namespace)?;
    for pod in pods {
        if pod_request(pod, queue_by_namespace).as_ref() != Ok(&request) {
            return Err(format!(
                "pods {} and {} differ in their GPUs, priority or tightknit annotations; \
                 make them the same",
                first.name(),
                pod.name()
            ));
        }
    }
    Ok(request)
}

/// The request for one pod, from its GPUs, priority and annotations.
fn pod_request(pod: &Pod, queue_by_namespace: bool) -> Result<AllocationRequest, String> {
    if let Some(Verdict::Uncountable(reason)) = pod.verdict.as_deref() {
        return Err(format!(
            "the pod's GPUs cannot be counted for its gang or queue, because {reason}; ask for an \
             exact count"
        ));
    }
    let mut request = AllocationRequest::new(pod.gpu_count());
    request.queue = queue(pod, queue_by_namespace)?;
    request.require = pod.conditions(names::REQUIRE)?;
    // NVIDIA's driver starts IMEX wherever the pods land, and IMEX joins only one NVLink domain.
    if pod.has_compute_domain() && pod.is_in_gang() {
        request.require.get_or_insert_default().level = Some(Level::Nvlink);
    }
    request.prefer = pod.conditions(names::PREFER)?;
    request.max_run_seconds = pod.parse_annotation(names::MAX_RUN_SECONDS, |text| {
        text.parse().map_err(|_| format!("is {text:?}; give whole seconds"))
    })?;
    request.span_zones = pod.parse_annotation(names::SPAN_ZONES, |text| {
        text.parse().map_err(|_| format!("is {text:?}; give true or false"))
    })?;
    request.user = Some(pod.namespace().into());
    request.wait = Some(true);
    request.priority = pod.pending.as_ref().map(|pending| pending.priority);
    Ok(request)
}

fn queue(pod: &Pod, queue_by_namespace: bool) -> Result<Option<String>, String> {
    let named = pod.parse_annotation(names::QUEUE, |name| Ok(name.to_owned()))?;
    if !queue_by_namespace {
        return Ok(named);
    }
    if named.is_some_and(|queue| queue != pod.namespace()) {
        return Err(format!(
            "a pod's queue is its namespace in this cluster; remove {}",
            names::QUEUE
        ));
    }
    Ok(Some(pod.namespace().into()))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::controller::cache::tests::pod;
    use crate::controller::gang::jobs::Job;

    fn member(name: &str, gpus: usize, size: &str) -> Arc<Pod> {
        let more = json!({
            "metadata": {"labels": {names::GANG: "g", names::GANG_SIZE: size}},
            "spec": {"schedulingGates": [{"name": names::GATE}]},
        });
        Arc::new(pod(name, gpus, more))
    }

    fn outcome(pods: Vec<Arc<Pod>>) -> Vec<String> {
        outcome_with(pods, &Jobs::default())
    }

    fn outcome_with(pods: Vec<Arc<Pod>>, jobs: &Jobs) -> Vec<String> {
        group_pods(pods, jobs, false).into_iter().map(describe).collect()
    }

    /// A gang's pod with further labels, and with the Job of this name and UID as its owner.
    fn replica(name: &str, size: usize, mut labels: Value, job: Option<&str>) -> Arc<Pod> {
        labels[names::GANG] = json!("g");
        labels[names::GANG_SIZE] = json!(size.to_string());
        let owner =
            job.map(|it| json!([{"apiVersion": "batch/v1", "kind": "Job", "name": it, "uid": it}]));
        let more = json!({
            "metadata": {"labels": labels, "ownerReferences": owner},
            "spec": {"schedulingGates": [{"name": names::GATE}]},
        });
        Arc::new(pod(name, 1, more))
    }

    /// The pods of a JobSet. Each name is that of a Job, `a` or `b`, and then the pod's index.
    fn job_set(names: &[&str], size: usize) -> Vec<Arc<Pod>> {
        let member = |name: &&str| {
            let (job, index) = name.split_at(1);
            let labels = json!({
                "jobset.sigs.k8s.io/jobset-name": "set",
                "jobset.sigs.k8s.io/job-global-index": if job == "a" { "0" } else { "1" },
                "batch.kubernetes.io/job-completion-index": index,
            });
            replica(name, size, labels, Some(job))
        };
        names.iter().map(member).collect()
    }

    fn indexed_jobs(width: usize, completed: &str) -> Jobs {
        let spec = json!({
            "completionMode": "Indexed", "completions": width, "parallelism": width, "template": {},
        });
        let job = json!({"spec": spec, "status": {"completedIndexes": completed}});
        let mut jobs = Jobs::default();
        for uid in ["a", "b"] {
            jobs.insert(uid, Some(Job::from_api(serde_json::from_value(job.clone()).unwrap())));
        }
        jobs
    }

    #[test]
    fn a_job_set_has_a_gang_for_each_job_unless_the_gang_is_larger() {
        let jobs = indexed_jobs(2, "");
        assert_eq!(
            outcome_with(job_set(&["a0", "b0", "b1"], 2), &jobs),
            ["b0 b1: 1 each", "a0: gang g has 1 of its 2 pods"]
        );
        let whole = job_set(&["a0", "a1", "b0", "b1"], 4);
        assert_eq!(outcome_with(whole, &jobs), ["a0 a1 b0 b1: 1 each"]);
        assert!(outcome_with(job_set(&["a0", "a1"], 4), &jobs)[0].contains("without dependsOn"));
        assert!(outcome(job_set(&["a0", "a1"], 2))[0].contains("once its Job can be read"));
    }

    #[test]
    fn an_indexed_job_has_a_gang_for_each_run_of_its_unfinished_indexes() {
        assert_eq!(
            outcome_with(job_set(&["a1", "a2", "a3", "a4", "a6"], 3), &indexed_jobs(7, "0")),
            ["a1 a2: 1 each", "a6: 1 each", "a3 a4: gang g has 2 of its 3 pods"]
        );
    }

    #[test]
    fn each_pytorch_job_is_a_gang_with_its_master_first() {
        let member = |name: &str| {
            replica(name, 2, json!({"training.kubeflow.org/job-name": &name[..1]}), None)
        };
        assert_eq!(
            outcome(["a-master-0", "b-worker-0", "b-master-0"].map(member).into()),
            ["b-master-0 b-worker-0: 1 each", "a-master-0: gang g has 1 of its 2 pods"]
        );
    }

    #[test]
    fn exclusive_placement_is_named_as_the_cause_of_an_incomplete_gang() {
        for (label, exclusive) in [
            ("jobset.sigs.k8s.io/jobset-name", "alpha.jobset.sigs.k8s.io/exclusive-topology"),
            (
                "leaderworkerset.sigs.k8s.io/group-key",
                "leaderworkerset.sigs.k8s.io/exclusive-topology",
            ),
        ] {
            let first = replica("first", 2, json!({label: "x", exclusive: "rack"}), None);
            assert!(outcome(vec![first])[0].contains("with exclusive-topology"));
        }
    }

    fn describe(group: Group) -> String {
        let names: Vec<&str> = group.pods.iter().map(|pod| pod.name()).collect();
        let request = match group.request {
            Ok(request) => format!("{} each", request.gpus),
            Err(blocked) => blocked.message,
        };
        format!("{}: {request}", names.join(" "))
    }

    #[test]
    fn only_a_whole_gang_asks() {
        let pods = ["w-10", "w-9", "x"].map(|name| member(name, 2, "2"));
        assert_eq!(outcome(pods.into()), ["w-9 w-10: 2 each", "x: gang g has 1 of its 2 pods"]);
    }

    #[test]
    fn a_gang_that_can_never_ask_says_why() {
        assert!(
            outcome(vec![member("a", 1, "2"), member("b", 2, "2")])[0]
                .contains("pods a and b differ")
        );
        assert!(outcome(vec![member("a", 0, "1")])[0].contains("no GPU"));
        for size in ["0", "two", "4097"] {
            assert!(outcome(vec![member("a", 1, size)])[0].contains("from 1 to 4096"));
        }
    }

    #[test]
    fn an_annotation_lets_a_gang_span_zones() {
        let request = |text: &str| {
            let more = json!({"metadata": {"annotations": {names::SPAN_ZONES: text}}});
            pod_request(&pod("a", 1, more), false)
        };
        assert_eq!(request("true").unwrap().span_zones, Some(true));
        assert!(request("yes").unwrap_err().contains("give true or false"));
    }

    #[test]
    fn a_namespace_cannot_take_the_queue_of_another() {
        let annotated =
            |queue: &str| pod("a", 1, json!({"metadata": {"annotations": {names::QUEUE: queue}}}));
        assert_eq!(pod_request(&annotated(""), true).unwrap().queue.as_deref(), Some("team"));
        assert!(pod_request(&annotated("other"), true).is_err());
    }
}
