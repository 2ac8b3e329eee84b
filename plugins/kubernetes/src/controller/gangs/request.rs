//! From waiting pods to requests for the service.

use std::collections::BTreeMap;
use std::sync::Arc;

use tightknit_client::AllocationRequest;

use crate::controller::cluster::Pod;
use crate::controller::events::Reason;
use crate::controller::names;

const MAX_PODS: usize = 4096;

/// Pods that ask together, in the order of their ranks; or pods that cannot ask yet, with the reason.
pub type Group = (Vec<Arc<Pod>>, Result<AllocationRequest, (Reason, String)>);

/// Whether a pod can be in a gang. Gives the gang's size.
pub fn check(pod: &Pod) -> Result<usize, String> {
    let size = pod.setting(names::GANG_SIZE, |text| {
        let size = text.parse().ok().filter(|size| (1..=MAX_PODS).contains(size));
        size.ok_or(format!("is {text:?}; give a number of pods from 1 to {MAX_PODS}"))
    })?;
    let missing =
        || format!("a gang's pods need the labels {} and {}", names::GANG, names::GANG_SIZE);
    let size = size.filter(|_| pod.note(names::GANG).is_some()).ok_or_else(missing)?;
    match pod.sizes.len() {
        _ if pod.node.is_some() => {
            Err("a gang's pod cannot have a nodeName; use a nodeSelector".into())
        }
        0 => Err(format!(
            "the pod asks for no GPU; take the label {} from pods such as a launcher",
            names::GANG
        )),
        1 => request(pod, false).map(|_| size),
        _ => Err("a gang's pod must have all its GPUs in one container".into()),
    }
}

fn request(pod: &Pod, queue_by_namespace: bool) -> Result<AllocationRequest, String> {
    let mut request = AllocationRequest::new(pod.gpus());
    request.queue = pod.setting(names::QUEUE, |name| Ok(name.into()))?;
    if queue_by_namespace
        && request.queue.replace(pod.namespace().into()).is_some_and(|own| own != pod.namespace())
    {
        return Err(format!(
            "a pod's queue is its namespace in this cluster; remove {}",
            names::QUEUE
        ));
    }
    (request.require, request.prefer) =
        (pod.conditions(names::REQUIRE)?, pod.conditions(names::PREFER)?);
    request.max_run_seconds = pod.setting(names::MAX_RUN_SECONDS, |text| {
        text.parse().map_err(|_| format!("is {text:?}; give whole seconds"))
    })?;
    (request.user, request.wait) = (Some(pod.namespace().into()), Some(true));
    request.priority = pod.waiting.as_ref().map(|waiting| waiting.priority);
    Ok(request)
}

/// Sorts pods that have no allocation into gangs, oldest first. A pod with no gate asks alone.
pub fn groups(mut pods: Vec<Arc<Pod>>, queue_by_namespace: bool) -> Vec<Group> {
    pods.sort_by(|a, b| (&a.created, &a.key).cmp(&(&b.created, &b.key)));
    let (mut groups, mut forming) = (Vec::new(), BTreeMap::<_, Vec<Arc<Pod>>>::new());
    let refused = |problem| (Reason::Refused, problem);
    for pod in pods {
        let other_gate =
            pod.waiting.iter().flat_map(|waiting| &waiting.gates).find(|gate| *gate != names::GATE);
        let size = match other_gate {
            _ if !pod.is_gated() => {
                groups.push((
                    vec![Arc::clone(&pod)],
                    request(&pod, queue_by_namespace).map_err(refused),
                ));
                continue;
            }
            Some(gate) => Err((
                Reason::Waiting,
                format!("the pod joins its gang once its gate {gate} is removed"),
            )),
            None => check(&pod).map_err(refused),
        };
        let size = match size {
            Ok(size) => size,
            Err(problem) => {
                groups.push((vec![pod], Err(problem)));
                continue;
            }
        };
        let key = (
            pod.namespace().to_owned(),
            pod.note(names::GANG).unwrap_or_default().to_owned(),
            size,
        );
        let members = forming.entry(key).or_default();
        members.push(pod);
        if members.len() == size {
            let mut members = std::mem::take(members);
            members.sort_by_key(|pod| {
                (
                    pod.waiting.as_ref().and_then(|waiting| waiting.index),
                    pod.key.len(),
                    pod.key.clone(),
                )
            });
            let request = common_request(&members, queue_by_namespace).map_err(refused);
            groups.push((members, request));
        }
    }
    groups.extend(forming.into_iter().filter(|(_, members)| !members.is_empty()).map(
        |((_, gang, size), members)| {
            let reason = format!("gang {gang} has {} of its {size} pods", members.len());
            (members, Err((Reason::Waiting, reason)))
        },
    ));
    groups
}

fn common_request(
    members: &[Arc<Pod>],
    queue_by_namespace: bool,
) -> Result<AllocationRequest, String> {
    let first = request(&members[0], queue_by_namespace)?;
    match members.iter().find(|pod| request(pod, queue_by_namespace).as_ref() != Ok(&first)) {
        None => Ok(first),
        Some(odd) => Err(format!(
            "pods {} and {} differ in their GPUs, priority or tightknit annotations; make them the same",
            members[0].name(),
            odd.name()
        )),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::controller::cluster::tests::pod;

    fn member(name: &str, gpus: usize, size: &str) -> Arc<Pod> {
        let labels = json!({names::GANG: "g", names::GANG_SIZE: size});
        pod(name, gpus, json!({"metadata": {"labels": labels}, "spec": {"schedulingGates": [{"name": names::GATE}]}})).into()
    }

    fn outcome(pods: Vec<Arc<Pod>>) -> Vec<String> {
        let told = |(pods, request): Group| {
            let names = Vec::from_iter(pods.iter().map(|pod| pod.name())).join(" ");
            format!(
                "{names}: {}",
                request.map_or_else(|(_, why)| why, |request| format!("{} each", request.gpus))
            )
        };
        groups(pods, false).into_iter().map(told).collect()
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
    fn a_namespace_cannot_take_the_queue_of_another() {
        let annotated =
            |queue: &str| pod("a", 1, json!({"metadata": {"annotations": {names::QUEUE: queue}}}));
        assert_eq!(request(&annotated(""), true).unwrap().queue.as_deref(), Some("team"));
        assert!(request(&annotated("other"), true).is_err());
    }
}
