//! The view against any order of news, and makers of pods and nodes for other tests.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, from_value, json};
use tightknit_topology::Topology;

use super::*;

pub const GPU: &str = "nvidia.com/gpu";

/// `more` is merged into its metadata, spec and status.
pub fn pod(name: &str, gpus: usize, more: Value) -> Pod {
    let limits = json!({GPU: gpus.to_string(), "cpu": "2"});
    let mut pod = json!({"metadata": {"name": name, "namespace": "team", "uid": name}, "status": {},
                         "spec": {"containers": [{"name": "main", "resources": {"limits": limits}}]}});
    for (part, fields) in more.as_object().unwrap() {
        pod[part].as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    }
    Pod::read(from_value(pod).unwrap(), GPU)
}

/// Nodes of 8 CPUs and the simulated mesh, each with the tenants in its JSON.
pub fn cluster(nodes: &[(&str, Value)]) -> Cluster {
    let (mut cluster, solver) =
        (Cluster::default(), Arc::new(Solver::new(&Topology::simulated_mesh())));
    for (name, tenants) in nodes {
        let host = json!({"metadata": {"name": name}, "status": {"allocatable": {GPU: "8", "cpu": "8", "pods": "110"}}});
        cluster.set_host(name, Some(Host::read(from_value(host).unwrap())));
        let mut node = wire::Node::default();
        node.gpu_count = 8;
        (node.state, node.agent) = (wire::NodeState::Open, Some("reporting".into()));
        for (pod_name, gpus) in tenants.as_object().unwrap() {
            let mut tenant = wire::Tenant::default();
            (tenant.name, tenant.gpus) =
                (format!("team/{pod_name}"), from_value(gpus.clone()).unwrap());
            cluster.set_pod(pod(pod_name, tenant.gpus.len(), json!({"spec": {"nodeName": name}})));
            node.tenants.push(tenant);
        }
        cluster.set_entry(name, Some(Entry { node, solver: Arc::clone(&solver) }));
    }
    cluster
}

#[test]
fn a_deleted_pod_frees_its_gpus_before_the_ledger_knows() {
    let mut cluster = cluster(&[("a", json!({"one": [0, 7], "two": [1]}))]);
    assert_eq!(cluster.machines["a"].free.to_string(), "2,3,4,5,6");
    cluster.remove_pod("one");
    assert_eq!(cluster.machines["a"].free.to_string(), "0,2,3,4,5,6,7");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), failure_persistence: None, cases: 128, ..ProptestConfig::default() })]

    #[test]
    fn a_pod_counts_on_one_node_and_no_promise_stays(steps in prop::collection::vec((0..6u8, 0..4usize, 0..2usize), 0..40)) {
        let (mut cluster, nodes, now) = (cluster(&[("a", json!({})), ("b", json!({}))]), ["a", "b"], Instant::now());
        let mut bound = FxHashMap::default();
        for (step, name, node) in steps {
            let (name, node) = (format!("p{name}"), nodes[node]);
            match step {
                0 => cluster.promise(&Arc::new(pod(&name, 2, json!({}))), node, now),
                1 => cluster.withdraw(&name),
                2 if !bound.contains_key(&name) => cluster.set_pod(pod(&name, 2, json!({}))),
                3 | 4 => {
                    let phase = if step == 3 { "Running" } else { "Succeeded" };
                    let (node, runs) = bound.entry(name.clone()).or_insert((node, true));
                    *runs = step == 3;
                    cluster.set_pod(pod(&name, 2, json!({"spec": {"nodeName": node}, "status": {"phase": phase}})));
                }
                _ => {
                    bound.remove(&name);
                    cluster.remove_pod(&name);
                }
            }
            let places = cluster.machines.values().flat_map(|machine| &machine.pods).filter(|pod| pod.uid == name);
            prop_assert!(places.count() <= 1);
        }
        cluster.expire_promises(now + 2 * PROMISE_TIME);
        for node in nodes {
            let running = bound.values().filter(|&&place| place == (node, true)).count();
            prop_assert_eq!(cluster.machines[node].free.len(), 8 - 2 * running);
        }
    }
}
