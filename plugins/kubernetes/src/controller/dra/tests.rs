//! Tests the judge, the planner and the steps together, on a cache that stands in for the watches.

use std::sync::Arc;

use jiff::Timestamp;
use proptest::prelude::*;
use serde_json::{Value, from_value, json};
use tightknit_scheduler::GpuSet;
use tightknit_topology::Topology;

use super::claim_api::pinned_copy;
use super::judge::Judge;
use super::next_step::{Step, next_step};
use super::planner::{Choice, Planner};
use super::pod_claims::PodClaims;
use crate::controller::cache::dra::tests::{allocated_claim, device, mig_device, slice};
use crate::controller::cache::dra::{Claim, GpuId, Pin, Verdict};
use crate::controller::cache::{self, Cache, Pod};
use crate::controller::gang::PodNeeds;
use crate::controller::names;
use crate::resource_api::GPU_DRIVER;

const CHANNEL: &str = "compute-domain-default-channel.nvidia.com";
const IS_A100: &str = "device.attributes['gpu.nvidia.com'].productName.endsWith('A100')";

/// Nodes with the simulated mesh and 8 CPUs. Each also publishes a MIG device.
fn cluster(names: &[&str]) -> Cache {
    let nodes: Vec<_> = names.iter().map(|&name| (name, json!({}))).collect();
    let mut cache = cache::tests::cache(&nodes);
    for name in names {
        let devices = (0..8).map(device).chain([mig_device(0)]).collect();
        cache.dra.set_slice(name, slice(name, 1, 1, devices));
        cache.dra.set_gpu_ids(name, Some(GpuId::all_of(&Topology::simulated_mesh())));
    }
    let of_type = |kind| format!("device.attributes['gpu.nvidia.com'].type == '{kind}'");
    cache.dra.classes = [
        (GPU_DRIVER.into(), vec![of_type("gpu")]),
        ("mig.nvidia.com".into(), vec![of_type("mig")]),
        ("a100".into(), vec![of_type("gpu"), IS_A100.into()]),
        ("anything".into(), vec![]),
        (CHANNEL.into(), vec!["device.driver == 'compute-domain.nvidia.com'".into()]),
    ]
    .into();
    cache
}

fn request(class: &str, mut fields: Value) -> Value {
    fields["deviceClassName"] = json!(class);
    json!({"name": class, "exactly": fields})
}

fn gpus(count: usize) -> Value {
    request(GPU_DRIVER, json!({"count": count}))
}

/// A pod whose status names `claim`.
fn pod(name: &str, claim: &str, is_gated: bool, mut more: Value) -> Pod {
    more["spec"]["resourceClaims"] = json!([{"name": "gpus", "resourceClaimTemplateName": "t"}]);
    if is_gated {
        more["spec"]["schedulingGates"] = json!([{"name": names::CLAIM_GATE}]);
    }
    more["status"]["resourceClaimStatuses"] = json!([{"name": "gpus", "resourceClaimName": claim}]);
    cache::tests::pod(name, 0, more)
}

/// Adds a gated pod and its original claim, which has the pod's name, and judges it.
fn add_pod(cache: &mut Cache, name: &str, devices: Value, more: Value) -> Arc<Pod> {
    let original = Claim {
        name: name.into(),
        owner: Some(name.into()),
        annotations: [(names::POD_CLAIM_NAME.into(), "gpus".into())].into(),
        spec: json!({"devices": devices}),
        ..Claim::default()
    };
    cache.dra.set_claim(&format!("team/{name}"), Some(original));
    cache.set_pod(pod(name, name, true, more));
    let mut judge = Judge::default();
    let (batch, _) = judge.next_batch(cache);
    for (pod, verdict) in judge.judge(batch) {
        if let Ok(verdict) = verdict {
            cache.set_verdict(&pod.uid, verdict);
        }
    }
    Arc::clone(&cache.pods[name])
}

fn choose(planner: &mut Planner, cache: &Cache, pod: &Arc<Pod>) -> Choice {
    planner.choose(&PodClaims::of(cache, pod), pod.gpu_need().unwrap(), &[])
}

fn chosen(node: &str, minors: &[usize]) -> Choice {
    let uuids = minors.iter().map(|minor| format!("GPU-{minor}")).collect();
    Choice::Gpus { node: node.into(), uuids }
}

#[test]
fn each_kind_of_claim_has_its_verdict() {
    let selecting = |expression| json!({"selectors": [{"cel": {"expression": expression}}]});
    let cases = [
        (json!([gpus(2)]), "2 pinned"),
        (json!([request(CHANNEL, json!({})), request("a100", json!({}))]), "1 pinned"),
        (json!([request("mig.nvidia.com", json!({}))]), "none"),
        (json!([request(GPU_DRIVER, json!({"adminAccess": true}))]), "none"),
        (json!([request("missing", json!({}))]), "unjudged"),
        (json!([gpus(2), gpus(1)]), "3 the pod has several"),
        (json!([gpus(2), request("a100", json!({}))]), "its requests ask for different"),
        (json!([request("anything", json!({}))]), "1 the request also admits"),
        (json!([request(GPU_DRIVER, selecting("isURL('x')"))]), "1 we cannot evaluate"),
        (json!([request(GPU_DRIVER, json!({"tolerations": []}))]), "1 the request has tolerations"),
        (json!([request(GPU_DRIVER, json!({"allocationMode": "All"}))]), "a request's mode"),
        (json!([{"firstAvailable": [{"deviceClassName": "a100"}]}]), "a request has first"),
    ];
    let constrained = |on: Value| json!({"requests": [gpus(2)], "constraints": [{"requests": on}]});
    let with_constraints = [
        (constrained(json!(null)), "2 the claim has a constraint"),
        (constrained(json!(["nics"])), "2 pinned"),
    ];
    let cases = cases.map(|(requests, expected)| (json!({"requests": requests}), expected));
    for (devices, expected) in cases.into_iter().chain(with_constraints) {
        let pod = add_pod(&mut cluster(&["a"]), "p", devices, json!({}));
        let found = match pod.verdict.as_deref() {
            None => "unjudged".into(),
            Some(Verdict::NoGpus) => "none".into(),
            Some(Verdict::Uncountable(reason)) => reason.clone(),
            Some(Verdict::Gpus(need)) => {
                format!("{} {}", need.count, need.target.as_ref().err().map_or("pinned", |it| it))
            }
        };
        assert!(found.starts_with(expected), "{found:?} is not {expected:?}");
    }
}

#[test]
fn a_pod_gets_the_best_set_that_its_selectors_allow_or_a_reason() {
    let mut cache = cluster(&["a", "b"]);
    cache.dra.set_claim("x/rival", allocated_claim("a", &["gpu-5"], false));
    let four_a100 = json!({"requests": [request("a100", json!({"count": 4}))]});
    let pods = ["p", "q"].map(|name| add_pod(&mut cache, name, four_a100.clone(), json!({})));
    let mut planner = Planner::new(&cache, Timestamp::MAX);
    assert_eq!(choose(&mut planner, &cache, &pods[0]), chosen("b", &[4, 5, 6, 7]));
    let reason = "0 of 2 nodes fit a claim for 4: 2 with too few free GPUs";
    assert_eq!(choose(&mut planner, &cache, &pods[1]), Choice::NoFit(reason.into()));

    // A node that has not reported is waited for at first. The slices date from the epoch.
    cache.remove_service_node("b");
    let reason = "0 of 2 nodes fit a claim for 4: 1 with too few free GPUs, 1 with unknown links";
    let mut at_once = Planner::new(&cache, Timestamp::UNIX_EPOCH);
    assert_eq!(choose(&mut at_once, &cache, &pods[1]), Choice::NoFit(reason.into()));
    let mut later = Planner::new(&cache, Timestamp::MAX);
    assert_eq!(choose(&mut later, &cache, &pods[1]), chosen("b", &[4, 5, 6, 7]));
}

#[test]
fn a_grant_gets_its_booking_unless_a_rival_has_a_part_of_it() {
    let mut cache = cluster(&["a", "b"]);
    let pod = add_pod(&mut cache, "p", json!({"requests": [gpus(2)]}), json!({}));
    cache.set_granted_nodes([("p".into(), "b".into())].into_iter().collect());
    cache.dra.booked_gpus.insert("p".into(), "0,7".parse().unwrap());
    let choice = |cache: &Cache| {
        let mut planner = Planner::new(cache, Timestamp::MAX);
        planner.add_booking("b", "0,7".parse().unwrap());
        planner.add_booking("b", "1,2,3,4,5".parse().unwrap());
        choose(&mut planner, cache, &pod)
    };
    assert_eq!(choice(&cache), chosen("b", &[0, 7]));
    cache.dra.set_claim("x/rival", allocated_claim("b", &["gpu-0"], false));
    assert_eq!(choice(&cache), chosen("b", &[6, 7]));
}

#[test]
fn selectors_and_the_one_imex_channel_limit_a_gangs_room() {
    let mut cache = cluster(&["a"]);
    let mut room = |requests: Value| {
        let devices = json!({"requests": requests});
        let pods = ["p", "q", "r"].map(|it| add_pod(&mut cache, it, devices.clone(), json!({})));
        let room = PodNeeds::of(&pods, "").node_capacity(&cache.snapshot())["a"];
        pods.iter().for_each(|pod| cache.remove_pod(&pod.uid));
        room.ever
    };
    assert_eq!(room(json!([gpus(2)])), 3);
    assert_eq!(room(json!([request("a100", json!({"count": 2}))])), 2);
    assert_eq!(room(json!([gpus(2), request(CHANNEL, json!({}))])), 1);
}

/// Stores a copy for the pod `p`, as the watch would.
fn add_copy(cache: &mut Cache, attempt: u32, is_allocated: bool) -> Arc<Claim> {
    let pin = Pin { attempt, node: "a".into(), uuids: vec!["GPU-2".into(), "GPU-3".into()] };
    let mut copy = pinned_copy(&cache.pods["p"], &cache.dra.claims["team/p"], 0, &pin);
    if is_allocated {
        copy.status = json!({"allocation": {}});
    }
    let copy = Claim::from_api(from_value(json!(copy)).unwrap());
    assert_eq!(copy.pin, Some(pin));
    let key = format!("team/{}", copy.name);
    cache.dra.set_claim(&key, Some(copy));
    Arc::clone(&cache.dra.claims[&key])
}

#[test]
fn a_pod_that_is_chosen_for_again_does_not_count_against_itself() {
    let mut cache = cluster(&["a"]);
    let six_cpus = json!({"name": "main", "resources": {"requests": {"cpu": "6"}}});
    let more = json!({"spec": {"containers": [six_cpus]}});
    let pod = add_pod(&mut cache, "p", json!({"requests": [gpus(2)]}), more);
    add_copy(&mut cache, 0, false);
    cache.assume_pod(&pod, "a", std::time::Instant::now());
    let mut planner = Planner::new(&cache, Timestamp::MAX);
    assert!(matches!(choose(&mut planner, &cache, &pod), Choice::Gpus { .. }));
}

#[test]
fn a_pod_goes_from_its_gate_to_one_allocated_claim() {
    let step = |cache: &Cache| {
        let state = PodClaims::of(cache, &cache.pods["p"]);
        let gpus = state.newest_pin().and_then(|pin| state.gpus_if_available(cache, pin));
        next_step(&state, gpus.is_some(), false)
    };
    let mut cache = cluster(&["a"]);
    add_pod(&mut cache, "p", json!({"requests": [gpus(2)]}), json!({}));
    assert_eq!(step(&cache), Step::Choose);
    let first = add_copy(&mut cache, 0, false);
    assert_eq!(step(&cache), Step::Point(Arc::clone(&first)));
    cache.set_pod(pod("p", &first.name, true, json!({})));
    assert_eq!(step(&cache), Step::Ungate);
    cache.set_pod(pod("p", &first.name, false, json!({})));
    assert_eq!(step(&cache), Step::Wait);

    cache.dra.set_claim("x/rival", allocated_claim("a", &["gpu-3"], false));
    assert_eq!(step(&cache), Step::Choose);
    cache.dra.set_claim("x/rival", None);
    let second = add_copy(&mut cache, 1, false);
    cache.set_pod(pod("p", &second.name, false, json!({})));
    assert_eq!(step(&cache), Step::Delete(first));

    // kube-scheduler was already binding the pod with the first copy.
    let first = add_copy(&mut cache, 0, true);
    let bound = json!({"spec": {"nodeName": "a"}});
    cache.set_pod(pod("p", &second.name, false, bound.clone()));
    assert_eq!(step(&cache), Step::Point(Arc::clone(&first)));
    cache.set_pod(pod("p", &first.name, false, bound));
    for spare in ["team/p".into(), format!("team/{}", second.name)] {
        assert_eq!(step(&cache), Step::Delete(Arc::clone(&cache.dra.claims[&spare])));
        cache.dra.set_claim(&spare, None);
    }
    assert_eq!(step(&cache), Step::Wait);
}

proptest! {
    #![proptest_config(crate::seeded(32))]

    #[test]
    fn a_round_gives_no_gpu_twice_and_refuses_only_what_does_not_fit(
        rivals in prop::collection::btree_set(0..8usize, 0..4),
        counts in prop::collection::vec(1..6usize, 1..5),
    ) {
        let mut cache = cluster(&["a"]);
        for minor in &rivals {
            let claim = allocated_claim("a", &[&format!("gpu-{minor}")], false);
            cache.dra.set_claim(&format!("x/{minor}"), claim);
        }
        let mut free = GpuSet::first(8) - GpuSet::from_indices(rivals).unwrap();
        let mut planner = Planner::new(&cache, Timestamp::MAX);
        for (index, &count) in counts.iter().enumerate() {
            let devices = json!({"requests": [gpus(count)]});
            let pod = add_pod(&mut cache, &format!("p{index}"), devices, json!({}));
            let Choice::Gpus { uuids, .. } = choose(&mut planner, &cache, &pod) else {
                prop_assert!(free.len() < count);
                continue;
            };
            let gpus = cache.dra.nodes["a"].devices.untainted_gpus(&uuids);
            prop_assert_eq!((gpus & free).len(), count);
            free -= gpus;
        }
    }
}
