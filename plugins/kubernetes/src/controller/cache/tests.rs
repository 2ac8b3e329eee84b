//! Tests the cache against any order of updates, and makes pods and nodes for other tests.

use proptest::prelude::*;
use serde_json::{Value, from_value, json};
use tightknit_client as wire;
use tightknit_scheduler::Solver;
use tightknit_topology::Topology;

use super::*;

pub const GPU: &str = "nvidia.com/gpu";

/// A pod with 2 CPUs, whose UID is its name. `more` is merged into its metadata, spec and status.
pub fn pod(name: &str, gpus: usize, more: Value) -> Pod {
    let limits = json!({GPU: gpus.to_string(), "cpu": "2"});
    let mut pod = json!({
        "metadata": {"name": name, "namespace": "team", "uid": name},
        "spec": {"containers": [{"name": "main", "resources": {"limits": limits}}]},
        "status": {},
    });
    for (part, fields) in more.as_object().unwrap() {
        pod[part].as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    }
    Pod::from_api(from_value(pod).unwrap(), GPU)
}

/// Nodes with 8 CPUs and the simulated mesh. Each comes with its pods' GPUs, as in `{"p": [0, 1]}`.
pub fn cache(nodes: &[(&str, Value)]) -> Cache {
    let mut cache = Cache::default();
    let solver = Arc::new(Solver::new(&Topology::simulated_mesh()));
    for (name, tenants) in nodes {
        let allocatable = json!({GPU: "8", "cpu": "8", "pods": "110"});
        let kube = json!({"metadata": {"name": name}, "status": {"allocatable": allocatable}});
        cache.set_kube_node(name, Some(KubeNode::from_api(from_value(kube).unwrap())));

        let mut view = wire::Node::default();
        view.gpu_count = 8;
        view.state = wire::NodeState::Open;
        view.agent = Some("reporting".into());
        for (pod_name, gpus) in tenants.as_object().unwrap() {
            let mut tenant = wire::Tenant::default();
            tenant.name = format!("team/{pod_name}");
            tenant.gpus = from_value(gpus.clone()).unwrap();
            cache.set_pod(pod(pod_name, tenant.gpus.len(), json!({"spec": {"nodeName": name}})));
            view.tenants.push(tenant);
        }
        cache.set_service_node(name, Some(ServiceNode { view, solver: Arc::clone(&solver) }));
    }
    cache
}

#[test]
fn a_deleted_pod_frees_its_gpus_before_the_ledger_knows() {
    let mut cache = cache(&[("a", json!({"one": [0, 7], "two": [1]}))]);
    assert_eq!(cache.nodes["a"].free_gpus.to_string(), "2,3,4,5,6");
    cache.remove_pod("one");
    assert_eq!(cache.nodes["a"].free_gpus.to_string(), "0,2,3,4,5,6,7");
}

#[test]
fn only_the_labels_of_domains_follow_kubernetes() {
    let mut cache = Cache::new("rack=tor,spine=row,zone=hall".parse().unwrap());
    let labels = from_value(json!({"tor": "t1", "hall": "h", "os": "linux"})).unwrap();
    cache.set_kube_node("a", Some(KubeNode { labels, ..KubeNode::default() }));
    assert_eq!(json!(cache.label_drift.changes), json!({}));

    let at_service = json!({"row": "old", "hall": "h", "pool": "p"});
    cache.set_service_labels("a", Some(from_value(at_service).unwrap()));
    assert_eq!(json!(cache.label_drift.changes), json!({"a": {"tor": "t1", "row": null}}));

    cache.set_kube_node("a", None);
    assert_eq!(json!(cache.label_drift.changes), json!({}));
}

proptest! {
    #![proptest_config(crate::seeded(128))]

    #[test]
    fn a_pod_counts_on_one_node_and_none_stays_assumed(
        steps in prop::collection::vec((0..6u8, 0..4usize, 0..2usize), 0..40),
    ) {
        let mut cache = cache(&[("a", json!({})), ("b", json!({}))]);
        let nodes = ["a", "b"];
        let now = Instant::now();
        // For each bound pod: its node, and whether it runs.
        let mut bound = FxHashMap::default();
        for (step, pod_number, node_number) in steps {
            let name = format!("p{pod_number}");
            let node = nodes[node_number];
            match step {
                0 => cache.assume_pod(&Arc::new(pod(&name, 2, json!({}))), node, now),
                1 => cache.forget_assumed_pod(&name),
                2 if !bound.contains_key(&name) => cache.set_pod(pod(&name, 2, json!({}))),
                3 | 4 => {
                    let phase = if step == 3 { "Running" } else { "Succeeded" };
                    let (node, runs) = bound.entry(name.clone()).or_insert((node, true));
                    *runs = step == 3;
                    let more = json!({"spec": {"nodeName": node}, "status": {"phase": phase}});
                    cache.set_pod(pod(&name, 2, more));
                }
                _ => {
                    bound.remove(&name);
                    cache.remove_pod(&name);
                }
            }
            let on_nodes = cache.nodes.values().flat_map(|node| &node.pods);
            prop_assert!(on_nodes.filter(|pod| pod.uid == name).count() <= 1);
        }
        cache.expire_assumed_pods(now + 2 * ASSUME_TTL);
        for node in nodes {
            let running = bound.values().filter(|&&place| place == (node, true)).count();
            prop_assert_eq!(cache.nodes[node].free_gpus.len(), 8 - 2 * running);
        }
    }
}
