//! Nodes that a kubelet or a NodeManager owns, and allocations for pods on them.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::support::driver::*;
use crate::support::*;
use fastrand::Rng;
use proptest::prelude::*;
use serde_json::json;
use tightknit_scheduler::cluster::{
    Allocation, AllocationSpec, Command, Event, ExternalGang, Member, NodeCapacity, NodeFilter,
    NodeName, Owner, Refusal, State,
};
use tightknit_scheduler::{GpuSet, NoFit, Require, Solver};
use tightknit_topology::shared::tolerant;

fn follow(
    driver: &mut Driver,
    node: &str,
    owner: Owner,
    tenants: &[(&str, &str)],
) -> Result<(), Refusal> {
    driver.report(node, |report| {
        report.owner = owner;
        report.tenants = tenants.iter().map(|&(name, gpus)| (name.into(), set(gpus))).collect();
    })
}

fn kubelets(names: &str) -> Driver {
    let mut driver = Driver::with(names, &pairs_on_two_sockets());
    for name in names.split(' ') {
        follow(&mut driver, name, Owner::Kubelet, &[]).unwrap();
    }
    driver
}

fn filter(capacities: &[(&str, u16, u16)]) -> Arc<NodeFilter> {
    Arc::new(
        capacities
            .iter()
            .map(|&(node, now, ever)| (NodeName::new(node).unwrap(), NodeCapacity::new(now, ever)))
            .collect(),
    )
}

/// Its pods are `name0`, `name1` and so on.
fn pods(name: &str, count: usize, gpus: usize, filter: Arc<NodeFilter>) -> AllocationSpec {
    let member = |index| Member { name: format!("{name}{index}"), uid: String::new() };
    let mut spec = gang(count, gpus);
    spec.set_external_gang(ExternalGang::new((0..count).map(member).collect(), filter));
    spec.wait = true;
    spec
}

#[test]
fn a_new_filter_keeps_a_gangs_reservation_and_victims_if_it_allows_their_nodes() {
    let every = || filter(&[("a", 0, 1), ("b", 0, 1), ("c", 0, 1)]);
    for queues in ["preemption: false\nqueues: [{name: default}]", "queues: [{name: default}]"] {
        let mut driver = kubelets("a b c");
        driver.queues(queues).unwrap();
        for node in ["a", "b", "c"] {
            driver.allocate(node, pods(node, 1, 8, filter(&[(node, 1, 1)]))).unwrap();
        }
        let urgent = AllocationSpec { priority: 1, ..pods("gang", 1, 8, filter(&[("b", 0, 1)])) };
        driver.allocate("gang", urgent).unwrap();
        driver.pass(5);
        let plan = |driver: &Driver| {
            let reason = driver.reason("gang");
            let reserved = reason.split_once("reservation on ").map(|(_, nodes)| nodes.to_owned());
            (reserved, driver.noticed(), driver.get("b").notice.clone())
        };
        let before = plan(&driver);
        assert!(before.0.as_deref() == Some("b") || before.1 == "b", "{before:?}");

        driver.send(Command::SetNodeFilter(id("gang"), every())).unwrap();
        assert_eq!(plan(&driver), before);
        driver.send(Command::SetNodeFilter(id("gang"), filter(&[("c", 0, 1)]))).unwrap();
        let after = plan(&driver);
        assert!(after.0.as_deref() == Some("c") || after.1 == "c", "{after:?}");
    }
}

#[test]
fn a_gang_takes_as_many_victims_as_its_filter_needs() {
    for (ever, victims) in [(2, 1), (1, 2)] {
        let mut driver = kubelets("a");
        driver.queues("queues: [{name: default}]").unwrap();
        for name in ["first", "second"] {
            driver.allocate(name, pods(name, 1, 4, filter(&[("a", 2, 2)]))).unwrap();
        }
        let urgent =
            AllocationSpec { priority: 1, ..pods("gang", 1, 4, filter(&[("a", 0, ever)])) };
        driver.allocate("gang", urgent).unwrap();
        assert_eq!(driver.noticed().split(' ').count(), victims);
    }
}

#[test]
fn waiting_gangs_share_equal_filters() {
    let mut driver = kubelets("a");
    let [one, other] = ["one", "other"].map(|name| {
        let queued = driver.allocate(name, pods(name, 1, 4, filter(&[("a", 0, 1)]))).unwrap();
        queued.spec.external_gang.unwrap().node_filter
    });
    assert!(Arc::ptr_eq(&one, &other));
}

#[test]
fn a_plain_request_lands_only_on_the_services_own_nodes() {
    let mut driver = Driver::with("a b c", &pairs_on_two_sockets());
    follow(&mut driver, "a", Owner::Kubelet, &[]).unwrap();
    follow(&mut driver, "b", Owner::NodeManager, &[]).unwrap();
    assert_eq!(driver.cluster.usable_gpus(), 16);
    driver.ask("own", r#""gpus": 8"#);
    assert_eq!(driver.place("own"), "c:0,1,2,3,4,5,6,7");
    driver.restart(100);
    assert_eq!(
        driver.refusal(r#""gpus": 1"#),
        "0 of 3 nodes fit: 1 has no free GPU, 1 is owned by a kubelet, 1 is owned by a NodeManager"
    );
}

#[test]
fn a_node_changes_hands_only_once_its_owner_is_gone_and_has_left_nothing() {
    let mut driver = kubelets("a");
    let forget = || Command::ForgetAgent(NodeName::new("a").unwrap());
    let takeover =
        |driver: &mut Driver| follow(driver, "a", Owner::Service, &[]).unwrap_err().to_string();
    follow(&mut driver, "a", Owner::Kubelet, &[("pod", "0")]).unwrap();
    assert!(takeover(&mut driver).contains("by its kubelet; stop what reports"));
    assert!(driver.send(forget()).is_err());
    driver.pass(30);
    assert!(takeover(&mut driver).contains("--forget-agent"));
    driver.send(forget()).unwrap();
    driver.ask("job", r#""gpus": 8"#);
    let back = follow(&mut driver, "a", Owner::Kubelet, &[]).unwrap_err();
    assert!(back.to_string().contains("release the allocations"));
}

#[test]
fn a_gang_keeps_to_its_node_filter_when_the_filter_changes() {
    let mut driver = kubelets("a b c");
    driver.allocate("first", pods("f", 3, 2, filter(&[("a", 1, 2), ("b", 0, 1)]))).unwrap();
    assert_eq!(
        driver.reason("first").split("; it holds").next().unwrap(),
        "there is room for 1 of 3 containers of 2 GPUs; 1 of 3 nodes fit a container: \
         1 has too little left of what else the pods request, \
         1 is ruled out by the pods' selectors or tolerations, or not ready"
    );
    driver.send(Command::SetNodeFilter(id("first"), filter(&[("a", 2, 2), ("c", 1, 1)]))).unwrap();
    assert_eq!(driver.place("first"), "a:0,1 a:2,3 c:0,1");
    let never = driver.allocate("never", pods("n", 2, 2, filter(&[("a", 1, 1)])));
    assert!(matches!(never, Err(Refusal::NeverFits(_))));
}

#[test]
fn bookings_follow_the_kubelet_and_ended_pods_keep_their_gpus_until_it_says_otherwise() {
    let mut driver = kubelets("a");
    let all = || filter(&[("a", 8, 8)]);
    driver.allocate("x", pods("x", 1, 2, all())).unwrap();
    driver.allocate("y", pods("y", 1, 2, all())).unwrap();
    assert_eq!([driver.place("x"), driver.place("y")], ["a:0,1", "a:2,3"]);
    follow(&mut driver, "a", Owner::Kubelet, &[("y0", "0,7"), ("stranger", "2")]).unwrap();
    assert_eq!([driver.place("x"), driver.place("y")], ["a:4,5", "a:0,7"]);
    let placement = driver.get("y").placement.clone().unwrap();
    assert_eq!(
        (placement.cost.value, placement.cost.optimal),
        (cost(&pairs_on_two_sockets(), &[0, 7]), false)
    );

    driver.allocate("z", pods("z", 1, 7, all())).unwrap();
    driver.release("x");
    driver.release("y");
    assert_eq!(driver.state("z"), State::Queued);
    follow(&mut driver, "a", Owner::Kubelet, &[("stranger", "2")]).unwrap();
    assert_eq!(driver.place("z"), "a:0,1,3,4,5,6,7");
}

#[test]
fn a_gang_preempts_only_gangs_and_only_its_controller_ends_the_victim() {
    let mut driver = kubelets("a");
    driver.queues("grace_seconds: 0\nqueues: [{name: default}]").unwrap();
    let urgent = |name, gpus| {
        let mut spec = pods(name, 1, gpus, filter(&[("a", 8, 8)]));
        spec.priority = 5;
        spec
    };
    driver.allocate("low", pods("low", 1, 4, filter(&[("a", 8, 8)]))).unwrap();
    follow(&mut driver, "a", Owner::Kubelet, &[("low0", "0-3"), ("stranger", "4-7")]).unwrap();
    driver.allocate("huge", urgent("huge", 8)).unwrap();
    driver.pass(2);
    assert_eq!(driver.noticed(), "");
    driver.release("huge");
    driver.allocate("high", urgent("high", 4)).unwrap();
    for _ in 0..2 {
        driver.pass(2);
    }
    follow(&mut driver, "a", Owner::Kubelet, &[("stranger", "4-7")]).unwrap();
    assert_eq!([driver.state("low"), driver.state("high")], [State::Preempted, State::Queued]);
    driver.release("low");
    assert_eq!(driver.place("high"), "a:0,1,2,3");
}

#[test]
fn an_external_gang_is_stored_under_the_released_names_and_reads_back() {
    let mut driver = kubelets("a");
    let granted = driver.allocate("x", pods("x", 2, 2, filter(&[("a", 8, 8)]))).unwrap();
    let mut stored = serde_json::to_value(&granted).unwrap();
    let gang = json!({"members": [["x0", ""], ["x1", ""]], "rooms": {}});
    assert_eq!(stored["demand"]["pods"], gang);
    assert_eq!(stored["grounds"]["cost"], json!(granted.cost().unwrap().value));
    assert_eq!(stored["containers"][0]["optimal"], json!(true));

    stored["grounds"]["from_a_newer_version"] = json!({"a": [1]});
    let read: Allocation = tolerant::from_json(stored.to_string().as_bytes()).unwrap();
    assert_eq!(read, granted);
}

#[test]
fn a_forecast_is_what_the_plugin_would_choose_and_a_requirement_only_refuses_it() {
    let solver = Solver::new(&pairs_on_two_sockets());
    assert_eq!(
        solver.forecast(&[1, 2], set("0-7"), Some(Require::Nvlink)).unwrap().gpus,
        set("0,2,3")
    );
    let unlinked = solver.forecast(&[2], set("0,2,4"), Some(Require::Nvlink));
    assert!(matches!(unlinked, Err(NoFit::NoNvlinkSet { free: 3, .. })));
    assert!(matches!(
        solver.forecast(&[usize::MAX, 1], set("0"), None),
        Err(NoFit::TooFewFree { .. })
    ));
}

/// Runs one history of external gangs and tenants, and checks each new grant.
fn check_history(seed: u64) -> Result<(), TestCaseError> {
    let mut rng = Rng::with_seed(seed);
    let nodes = ["a", "b", "c"];
    let mut driver = kubelets("a b c");
    let mut given = BTreeMap::new();
    driver.queues("grace_seconds: 1\nqueues: [{name: default}]").unwrap();
    let mut tenants = BTreeMap::<&str, BTreeMap<String, GpuSet>>::new();
    for step in 0..120 {
        let live = Vec::from_iter(driver.cluster.live_from(0).cloned());
        let target = rng.choice(&live);
        let node = rng.choice(nodes).unwrap();
        let seen = driver.stored.len();
        let some = nodes.map(|node| (node, rng.u16(..4), 3));
        let some = &some[rng.usize(..2)..];
        match (rng.u8(..12), target) {
            (0..3, _) => {
                let name = format!("g{step}-");
                let mut spec = pods(&name, rng.usize(1..5), rng.usize(1..5), filter(some));
                spec.priority = rng.i32(..2).max(0);
                given.insert(id(&name), some.to_vec());
                let _ = driver.allocate(&name, spec);
            }
            (3, Some(target)) => {
                given.insert(target.id.clone(), some.to_vec());
                driver.send(Command::SetNodeFilter(target.id.clone(), filter(some))).unwrap();
            }
            (4 | 5, Some(target)) => driver.release(&target.id.to_string()),
            (6, _) => driver.pass(1),
            (7, _) => driver.restart(5),
            _ => {
                let own = tenants.entry(node).or_default();
                own.retain(|_, _| rng.u8(..4) > 0);
                let mut free = shuffled(8, &mut rng);
                free.retain(|&gpu| own.values().all(|gpus| !gpus.contains(gpu)));
                free.truncate(rng.usize(..5));
                let name = target
                    .map_or("stranger".into(), |target| format!("{}{}", target.id, rng.u8(..3)));
                own.insert(name, GpuSet::from_indices(free).unwrap());
                driver
                    .report(node, |report| {
                        report.owner = Owner::Kubelet;
                        report.tenants = own.clone();
                    })
                    .unwrap();
            }
        }
        let is_new = |job: &&Allocation| {
            live.iter().all(|old| old.id != job.id || old.state == State::Queued)
        };
        let grants = driver.stored[seen..]
            .iter()
            .filter_map(|event| if let Event::Allocation(job) = event { Some(job) } else { None });
        for job in grants.filter(is_new) {
            for node in nodes {
                let here = Vec::from_iter(
                    job.containers.iter().filter(|each| each.node.to_string() == node),
                );
                let room =
                    given[&job.id].iter().find(|room| room.0 == node).map_or(0, |room| room.1);
                prop_assert!(here.len() <= room.into(), "{job:?}");
                let mut occupied = tenants.get(node).into_iter().flat_map(|own| own.values());
                prop_assert!(
                    occupied.all(|&gpus| here.iter().all(|each| (each.gpus & gpus).is_empty()))
                );
            }
        }
    }
    Ok(())
}

proptest! {
    #![proptest_config(seeded(150))]

    #[test]
    fn whatever_the_kubelets_do_no_gpu_is_booked_twice_and_no_grant_passes_its_capacity(seed: u64) {
        check_history(seed)?;
    }
}
