//! What stored measurements do to placement.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tightknit_scheduler::cluster::{
    AllocationSpec, Command, Measurement, NodeName, SlowLinks, Speed, State,
};
use tightknit_topology::Topology;

use crate::support::driver::*;
use crate::support::*;

const RACKS: &str = "domains:
- {name: r0, level: rack, nodes: 'n[0-1]'}
- {name: r1, level: rack, nodes: 'n[2-3]'}
- {name: r2, level: rack, nodes: 'n[4-5]'}";

fn board() -> Topology {
    tree(4, &[(4, "NV18")])
}

fn name(node: &str) -> NodeName {
    NodeName::new(node).unwrap()
}

fn speed(is_slow: bool) -> Option<Speed> {
    Some(Speed { kilobytes_per_second: 10, median: Some(100), is_slow, measured_ms: 0 })
}

fn measure(driver: &mut Driver, node: &str, change: impl FnOnce(&mut Measurement)) {
    let mut measurement = Measurement::default();
    change(&mut measurement);
    driver.send(Command::SetMeasurement(name(node), Arc::new(measurement))).unwrap();
}

/// The nodes that a gang gets, and why. The gang is released again.
fn try_gang(driver: &mut Driver, containers: usize, gpus: usize) -> (String, String) {
    let id = format!("gang{}", driver.stored.len());
    let granted = driver.allocate(&id, gang(containers, gpus)).unwrap();
    let summary = driver.cluster.explain_placement(&granted).unwrap().summary;
    let mut nodes = Vec::from_iter(granted.containers.iter().map(|each| each.node.to_string()));
    nodes.sort();
    driver.release(&id);
    (nodes.join(" "), summary)
}

#[test]
fn a_gang_takes_a_slow_node_last_until_it_is_cleared() {
    let mut driver = Driver::with("n0 n1 n2", &board());
    assert_eq!(try_gang(&mut driver, 2, 4).0, "n0 n1");
    measure(&mut driver, "n0", |it| it.network = speed(true));

    // The mark outlasts a restart, and a new topology.
    driver.restart(1);
    driver.register("n0", with_gpu_field(&board(), "memory_mib", |_| 1000.into())).unwrap();
    let (nodes, why) = try_gang(&mut driver, 2, 4);
    assert_eq!(nodes, "n1 n2");
    assert!(why.contains("it keeps off n0 (measured slow to other nodes)"), "{why}");
    let (nodes, why) = try_gang(&mut driver, 3, 4);
    assert_eq!(nodes, "n0 n1 n2");
    assert!(why.contains("it has n0 (measured slow to other nodes), since nothing"), "{why}");
    assert_eq!(try_gang(&mut driver, 1, 4).0, "n0");

    measure(&mut driver, "n0", |it| it.network = speed(false));
    assert_eq!(try_gang(&mut driver, 2, 4).0, "n0 n1");
}

#[test]
fn a_gang_of_slices_takes_a_slow_node_last() {
    let mut driver = Driver::with("n0 n1 n2", &with_memory(&board(), 80_000));
    measure(&mut driver, "n0", |it| it.network = speed(true));
    let mut nodes_of = |containers: usize| {
        let id = format!("slices{containers}");
        let granted = driver.allocate(&id, AllocationSpec { containers, ..fraction(500) }).unwrap();
        driver.release(&id);
        let nodes = BTreeSet::from_iter(granted.containers.iter().map(|it| it.node.to_string()));
        Vec::from_iter(nodes).join(" ")
    };
    assert_eq!(nodes_of(8), "n0");
    assert_eq!(nodes_of(16), "n1 n2");
    assert_eq!(nodes_of(24), "n0 n1 n2");
}

#[test]
fn a_slow_uplink_matters_only_to_gangs_that_cross_it() {
    let mut driver = Driver::with("n0 n1 n2 n3 n4 n5", &board());
    driver.domains(RACKS).unwrap();
    for node in ["n0", "n1"] {
        measure(&mut driver, node, |it| it.uplink = speed(true));
    }
    assert_eq!(try_gang(&mut driver, 2, 4).0, "n0 n1");
    let (nodes, why) = try_gang(&mut driver, 4, 4);
    assert_eq!(nodes, "n2 n3 n4 n5");
    assert!(why.contains("behind a slow rack uplink"), "{why}");
}

#[test]
fn a_request_that_refuses_slow_nodes_waits_until_one_is_cleared() {
    let mut driver = Driver::with("n0 n1", &board());
    driver.allocate("other", spec(4, |it| it.node = Some(name("n1")))).unwrap();
    measure(&mut driver, "n0", |it| it.gpus = speed(true));
    let refusing = spec(1, |it| {
        it.wait = true;
        it.needs = conditions(|needs| needs.not_slow = SlowLinks::OF_NODE);
    });
    assert_eq!(driver.allocate("picky", refusing).unwrap().state, State::Queued);
    assert!(driver.reason("picky").contains("1 is measured slow"), "{}", driver.reason("picky"));
    measure(&mut driver, "n0", |it| it.gpus = speed(false));
    assert_eq!(driver.place("picky"), "n0:0");
}

#[test]
fn measured_pairs_set_the_weights_in_steps() {
    let mut driver = Driver::with("n0 n1 n2", &board());
    let all_pairs = |speed: &dyn Fn(usize, usize) -> u32| {
        Vec::from_iter(pairs(&[0, 1, 2, 3]).map(|(a, b)| (a, b, speed(a, b))))
    };
    let with_slow_pair = all_pairs(&|a, b| if (a, b) == (0, 1) { 90_000 } else { 380_000 });
    measure(&mut driver, "n0", |it| {
        it.pairs = with_slow_pair;
        it.gpus = speed(true);
    });
    let with_noise = all_pairs(&|a, b| 380_000 - 5000 * (a + b) as u32);
    measure(&mut driver, "n1", |it| it.pairs = with_noise);

    let solver = |node| driver.cluster.solver(&name(node)).unwrap();
    assert_eq!(solver("n0").weight(0, 1), 4 * solver("n0").weight(2, 3));
    assert!(std::ptr::eq(solver("n1"), solver("n2")), "noise must not make alike nodes differ");
    assert_eq!(driver.cluster.node(&name("n0")).unwrap().doctor_faults(), 1);

    // A pair that keeps off the slow link is not slowed down, and the whole node is.
    let pair = driver.allocate("pair", spec(2, |it| it.node = Some(name("n0")))).unwrap();
    assert_ne!(pair.containers[0].gpus, set("0,1"));
    assert_eq!(pair.placement.unwrap().slow_nodes, None);
    driver.release("pair");
    assert_ne!(try_gang(&mut driver, 1, 4).0, "n0");
}

#[test]
fn measured_pairs_last_only_as_long_as_their_gpus() {
    let with_uuids = |topology: &Topology, first: usize| {
        with_gpu_field(topology, "uuid", |gpu| format!("GPU-{}", first + gpu).into())
    };
    let original = with_uuids(&board(), 0);
    for (case, topology, pairs_left) in [
        ("the same GPUs", with_memory(&original, 1000), 1),
        ("other GPUs", with_uuids(&board(), 1), 0),
        ("fewer GPUs", with_uuids(&tree(2, &[(2, "NV18")]), 0), 0),
    ] {
        let mut driver = Driver::with("n0", &original);
        measure(&mut driver, "n0", |it| {
            it.pairs = vec![(0, 1, 90_000)];
            it.network = speed(true);
        });
        driver.register("n0", topology).unwrap();
        let node = driver.cluster.node(&name("n0")).unwrap();
        let stored = node.measurement().unwrap();
        assert_eq!((stored.pairs.len(), stored.network), (pairs_left, speed(true)), "{case}");
    }
}

#[test]
fn a_test_gets_exactly_the_nodes_that_it_names() {
    let mut driver = Driver::with("n0 n1 n2", &board());
    measure(&mut driver, "n2", |it| it.network = speed(true));
    let mut test = gang(2, 1);
    test.one_on_each = vec![name("n2"), name("n0")];
    driver.allocate("test", test.clone()).unwrap();
    assert_eq!(driver.place("test"), "n0:0 n2:0");
    test.gpus = 4;
    assert!(driver.allocate("second", test).is_err());
}

/// Which of the tests on n0 and n1 a request is refused for.
fn tests_in_the_way(driver: &mut Driver, request: AllocationSpec) -> String {
    assert!(driver.allocate("request", request.clone()).is_err());
    let tests = [driver.get("on-n0"), driver.get("on-n1")];
    let in_the_way = driver.cluster.tests_in_the_way(request, &tests, Duration::ZERO);
    Vec::from_iter(in_the_way.iter().map(|test| test.id.to_string())).join(" ")
}

fn with_two_tests() -> Driver {
    let mut driver = Driver::with("n0 n1 n2", &board());
    for node in ["n0", "n1"] {
        let test = spec(4, |it| it.one_on_each = vec![name(node)]);
        driver.allocate(&format!("on-{node}"), test).unwrap();
    }
    driver
}

#[test]
fn tests_make_way_only_for_a_request_that_would_then_fit() {
    let mut driver = with_two_tests();
    assert_eq!(tests_in_the_way(&mut driver, gang(3, 4)), "on-n0 on-n1");
    assert_eq!(tests_in_the_way(&mut driver, spec(1, |it| it.node = Some(name("n1")))), "on-n1");
    assert_eq!(tests_in_the_way(&mut driver, gang(4, 4)), "");

    driver.allocate("job", gang(1, 4)).unwrap();
    assert_eq!(tests_in_the_way(&mut driver, gang(3, 4)), "");
    assert_eq!(tests_in_the_way(&mut driver, gang(1, 4)), "on-n0 on-n1");
    assert_eq!(tests_in_the_way(&mut driver, fraction(500)), "on-n0 on-n1");
}

#[test]
fn tests_make_way_under_the_limit_of_their_own_queue() {
    let mut driver = with_two_tests();
    driver.queues("queues: [{name: default, maximum: 8}, {name: other, maximum: 2}]").unwrap();
    assert_eq!(tests_in_the_way(&mut driver, gang(1, 1)), "on-n0 on-n1");

    let in_other = spec(2, |it| it.queue = Some("other".into()));
    driver.allocate("job", in_other.clone()).unwrap();
    assert_eq!(tests_in_the_way(&mut driver, in_other), "");
}

#[test]
fn storing_a_result_costs_the_same_in_a_cluster_of_any_size() {
    let steps = |nodes: usize| {
        let mut driver = Driver { is_unchecked: true, ..Driver::default() };
        for node in 0..nodes {
            driver.register(&format!("n{node}"), board()).unwrap();
        }
        driver.allocate("first", gang(2, 4)).unwrap();
        let before = driver.cluster.steps();
        measure(&mut driver, "n3", |it| it.network = speed(false));
        measure(&mut driver, "n4", |it| it.network = speed(true));
        driver.cluster.steps() - before
    };
    assert_eq!(steps(1000), steps(10));
}
