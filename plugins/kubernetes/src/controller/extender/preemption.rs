//! Limits kube-scheduler's own preemption, which knows only priorities.
//!
//! On a full cluster kube-scheduler does not call `filter`. It would evict pods for one that the
//! filter then rejects, and would evict pods that their queue protects.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1 as core;
use serde::de::Error as _;
use serde::{Deserialize, Serialize};
use serde_json::Error;
use serde_json::value::RawValue;
use tightknit_topology::shared::SizeLimits;

use super::filter::Filter;
use super::messages::parse_pod;
use crate::controller::cache::{Cache, Pod};
use crate::controller::names;

/// kube-scheduler offers a tenth of its nodes, and may send each victim as a whole pod.
const LIMITS: SizeLimits = SizeLimits { values: 2_000_000, fields: &[] };

/// The pods that kube-scheduler would evict from each node, by the node's name.
pub type Candidates = BTreeMap<String, Victims<VictimUid>>;

/// The body of `preempt`. It has the victims' UIDs if the extender is configured as
/// `nodeCacheCapable`, and whole pods otherwise.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct PreemptionArgs<'a> {
    #[serde(borrow)]
    pod: &'a RawValue,
    node_name_to_victims: Option<BTreeMap<String, Victims<VictimPod>>>,
    node_name_to_meta_victims: Option<Candidates>,
}

#[derive(Deserialize, Serialize)]
pub struct Victims<P> {
    #[serde(rename = "Pods")]
    pods: Option<Vec<P>>,
    #[serde(rename = "NumPDBViolations", default)]
    budget_violations: i64,
}

#[derive(Deserialize, Serialize)]
pub struct VictimUid {
    #[serde(rename = "UID", alias = "uid")]
    uid: String,
}

#[derive(Deserialize)]
struct VictimPod {
    metadata: VictimUid,
}

/// Reads the body of `preempt`.
pub fn parse_args(body: &[u8]) -> serde_json::Result<(core::Pod, Candidates)> {
    LIMITS.check_json(body).map_err(Error::custom)?;
    let args: PreemptionArgs = serde_json::from_slice(body)?;
    let mut candidates = args.node_name_to_meta_victims.unwrap_or_default();
    for (node, victims) in args.node_name_to_victims.unwrap_or_default() {
        let uids = victims.pods.into_iter().flatten().map(|pod| pod.metadata).collect();
        let budget_violations = victims.budget_violations;
        candidates.insert(node, Victims { pods: Some(uids), budget_violations });
    }
    Ok((parse_pod(args.pod.get())?, candidates))
}

/// Drops the nodes that `pod` may not go to, and those where a victim has an allocation.
pub fn keep_allowed(
    candidates: &mut Candidates,
    cache: &Cache,
    pod: &Pod,
    queue_by_namespace: bool,
) {
    let mut filter = Filter::new(cache, pod, queue_by_namespace);
    candidates.retain(|node, victims| {
        let mut victims = victims.pods.iter().flatten();
        filter.allows_after_evictions(node) && !victims.any(|it| has_allocation(cache, &it.uid))
    });
}

fn has_allocation(cache: &Cache, uid: &str) -> bool {
    if cache.knows_grants {
        return cache.granted_nodes.contains_key(uid);
    }
    // A user can write the annotation too, so it counts only until the service has been read.
    cache.pods.get(uid).is_some_and(|pod| pod.annotation(names::ALLOCATION).is_some())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::controller::cache::tests::{cache, pod};

    #[test]
    fn both_forms_of_the_victims_are_read_as_uids() {
        let expected = json!({"a": {"Pods": [{"UID": "u"}], "NumPDBViolations": 1}});
        let whole = json!({"a": {"Pods": [{"metadata": {"uid": "u"}}], "NumPDBViolations": 1}});
        for body in [
            json!({"Pod": {}, "NodeNameToVictims": null, "NodeNameToMetaVictims": expected}),
            json!({"Pod": {}, "NodeNameToVictims": whole, "NodeNameToMetaVictims": null}),
        ] {
            let (_, candidates) = parse_args(body.to_string().as_bytes()).unwrap();
            assert_eq!(json!(candidates), expected);
        }
    }

    #[test]
    fn only_pods_outside_the_queues_are_evicted_and_only_for_one_that_can_follow() {
        let mut cache = cache(&[
            ("a", json!({"plain": [0]})),
            ("b", json!({"granted": [0]})),
            ("c", json!({"other": [0]})),
        ]);
        let grants = [("granted".into(), "b".into()), ("admitted".into(), "c".into())];
        cache.set_granted_nodes(grants.into_iter().collect());
        let queued = json!({"metadata": {"annotations": {names::QUEUE: "q"}}});
        let cases = [
            (pod("unqueued", 8, json!({})), vec!["a", "c"]),
            (pod("too-large", 9, json!({})), vec![]),
            (pod("waiting", 8, queued.clone()), vec![]),
            (pod("admitted", 8, queued), vec!["c"]),
        ];
        for (preemptor, expected) in cases {
            let victim = |uid| json!({"Pods": [{"UID": uid}]});
            let offered =
                json!({"a": victim("plain"), "b": victim("granted"), "c": victim("other")});
            let mut candidates: Candidates = serde_json::from_value(offered).unwrap();
            keep_allowed(&mut candidates, &cache, &preemptor, false);
            assert_eq!(candidates.keys().collect::<Vec<_>>(), expected, "{}", preemptor.name());
        }
    }
}
