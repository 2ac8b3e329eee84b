//! The domains that nodes bring with their labels, and the rule that a gang stays in one zone.

use tightknit_scheduler::cluster::{Command, Level, NodeName, State};

use crate::support::driver::*;
use crate::support::*;

/// Gives a node a rack, a spine and a zone, as in `r0 s0 west`. `-` is none.
fn locate(driver: &mut Driver, node: &str, domains: &str) {
    let keys = [
        "fabric.topograph.run/tier-0",
        "fabric.topograph.run/tier-1",
        "topology.kubernetes.io/zone",
    ];
    let labels = keys.into_iter().zip(domains.split(' ')).filter(|&(_, name)| name != "-");
    driver.configure(node, |settings| {
        settings.labels = labels.map(|(key, name)| (key.into(), name.into())).collect();
    });
}

/// Nodes `a`, `b` and so on, each in these domains.
fn cluster(nodes: &[&str]) -> Driver {
    let mut driver = Driver::default();
    for (domains, name) in nodes.iter().zip('a'..) {
        driver.register(&name.to_string(), pairs_on_two_sockets()).unwrap();
        locate(&mut driver, &name.to_string(), domains);
    }
    driver
}

fn domains_of(driver: &Driver, node: &str) -> String {
    driver.cluster.node(&NodeName::new(node).unwrap()).unwrap().domains.join(" ")
}

const TWO_ZONES: [&str; 6] =
    ["r0 s0 west", "r1 s0 west", "r1 s0 west", "r2 s1 west", "r1 s0 east", "r3 s0 east"];

#[test]
fn a_gang_takes_the_tightest_labelled_domain_and_several_zones_only_as_a_last_resort() {
    let within_node = 4 * 12_500 + 8 * 125_000 + 16 * 166_667;
    for (nodes, level, place, between_nodes) in [
        (2, Level::Rack, Some("r1"), 200_000),
        (3, Level::Spine, Some("s0"), 200_000 + 2 * 250_000),
        (4, Level::Anywhere, Some("west"), 200_000 + 2 * 250_000 + 3 * 333_334),
        (5, Level::Anywhere, None, 200_000 + 2 * 250_000 + 3 * 333_334 + 4 * 500_001),
    ] {
        let mut spec = gang(nodes, 8);
        spec.span_zones = true;
        let placement = cluster(&TWO_ZONES).allocate("gang", spec).unwrap().placement.unwrap();
        assert_eq!((placement.level, placement.place.as_deref()), (level, place));
        assert_eq!(placement.cost.value, nodes as u64 * within_node + 64 * between_nodes);
    }
}

#[test]
fn a_gang_that_no_zone_holds_is_refused_with_the_way_out() {
    for (nodes, roomiest) in [
        (["- - west", "- - west", "- - east"], "west"),
        (["- - -", "- - -", "- - east"], "the nodes without a zone"),
    ] {
        let refusal = cluster(&nodes).refusal(r#""gpus": 8, "containers": 3, "wait": true"#);
        let expected = format!(
            "0 of 2 zones hold 3 containers of 8 GPUs: the roomiest, {roomiest}, holds 2; \
             `span_zones` would let it use several"
        );
        assert!(refusal.contains(&expected), "{refusal}");
    }
}

#[test]
fn a_waiting_gang_gets_a_node_that_moves_into_its_zone() {
    let mut driver = cluster(&["- - west", "- - west", "- - east"]);
    driver.ask("blocker", r#""node": "a""#);
    assert_eq!(driver.ask("gang", r#""gpus": 8, "containers": 2, "wait": true"#), State::Queued);
    locate(&mut driver, "c", "- - west");
    assert_eq!(driver.place("gang"), "b:0,1,2,3,4,5,6,7 c:0,1,2,3,4,5,6,7");
}

#[test]
fn a_gang_preempts_in_one_zone() {
    let mut driver = cluster(&["- - east", "- - west", "- - west"]);
    driver.queues("queues: [{name: default}]").unwrap();
    for node in ["b", "c", "a"] {
        driver.ask(node, &format!(r#""gpus": 8, "node": "{node}""#));
    }
    driver.ask("gang", r#""gpus": 8, "containers": 2, "wait": true, "priority": 1"#);
    assert_eq!(driver.noticed(), "b c");
}

#[test]
fn a_file_overrides_the_labelled_racks_but_not_the_zones() {
    let mut driver = cluster(&["r0 s0 west", "r0 s0 east", "r0 s0 west"]);
    driver.domains("SwitchName=listed Nodes=a,b").unwrap();
    driver.configure("a", |settings| {
        settings.labels.insert("nvidia.com/gpu.clique".into(), "9a.7".into());
    });
    let expected = ["9a.7 listed west", "listed east", "r0 s0 west"];
    assert_eq!(["a", "b", "c"].map(|node| domains_of(&driver, node)), expected);

    let refusal = driver.refusal(r#""gpus": 8, "containers": 2, "needs": {"level": "rack"}"#);
    assert!(refusal.contains("0 of 3 racks hold"), "{refusal}");
}

#[test]
fn a_domain_outlasts_a_restart_and_a_new_topology_but_not_its_last_node() {
    let mut driver = cluster(&["r0 s0 west", "r1 s0 west", "r2 s0 west"]);
    driver.restart(0);
    driver.register("a", meshes(1)).unwrap();
    assert_eq!(domains_of(&driver, "a"), "r0 s0 west");

    driver.send(Command::Remove(NodeName::new("c").unwrap())).unwrap();
    let refusal = driver.refusal(r#""gpus": 8, "containers": 2, "needs": {"level": "rack"}"#);
    assert!(refusal.contains("0 of 2 racks hold"), "{refusal}");
}
