//! Gangs on several nodes: the fewest nodes, the most NICs on the worst one, and the same rails.

use std::collections::BTreeMap;

use tightknit_scheduler::cluster::{Allocation, Cluster, LostOn};
use tightknit_topology::{Topology, Weights};

use crate::support::driver::*;
use crate::support::*;

/// An NVSwitch node on which this many GPUs share each NIC.
fn nvswitch(gpus_per_nic: usize) -> Topology {
    with_nics(&tree(8, &[(8, "NV18")]), 8 / gpus_per_nic, |nic, gpu| gpu / gpus_per_nic == nic)
}

fn gpus_by_node(allocation: &Allocation) -> BTreeMap<String, Vec<usize>> {
    let mut by_node = BTreeMap::<String, Vec<usize>>::new();
    for container in &allocation.containers {
        by_node.entry(container.node.to_string()).or_default().extend(container.gpus.iter());
    }
    by_node
}

/// The GPUs on each node, most first.
fn split(allocation: &Allocation) -> Vec<usize> {
    let mut counts = Vec::from_iter(gpus_by_node(allocation).values().map(Vec::len));
    counts.sort_by(|one, other| other.cmp(one));
    counts
}

/// Fills a node with one-GPU jobs, and ends those on the GPUs that are to be `free`.
fn leave_free(driver: &mut Driver, node: &str, free: &str) {
    for job in 0..8 {
        driver.ask(&format!("{node}-{job}"), &format!(r#""node": "{node}""#));
    }
    for job in (0..8).map(|job| format!("{node}-{job}")) {
        if driver.get(&job).containers[0].gpus.iter().all(|gpu| set(free).contains(gpu)) {
            driver.release(&job);
        }
    }
}

#[test]
fn a_split_is_even_only_where_that_reaches_more_nics() {
    let one_rack = "SwitchName=r Nodes=a,b,c";
    let nvlink_domain = "domains: [{name: v, level: nvlink, nodes: 'a,b,c'}]";
    for (name, node, domains, weights, expected, nics) in [
        ("a NIC for each GPU", nvswitch(1), one_rack, None, [5, 5], Some(5)),
        ("unknown NICs", tree(8, &[(8, "NV18")]), one_rack, None, [5, 5], Some(5)),
        ("a NIC for two GPUs", nvswitch(2), one_rack, None, [6, 4], Some(4)),
        ("one NIC", nvswitch(8), one_rack, None, [8, 2], Some(1)),
        ("an NVLink domain", nvswitch(1), nvlink_domain, None, [8, 2], None),
        ("Hadoop's weights", nvswitch(1), one_rack, Some(Weights::hadoop()), [8, 2], Some(2)),
    ] {
        let mut driver = Driver { cluster: Cluster::new(weights), ..Driver::default() };
        driver.domains(domains).unwrap();
        for node_name in ["a", "b", "c"] {
            driver.register(node_name, node.clone()).unwrap();
        }
        let granted = driver.allocate("gang", gang(10, 1)).unwrap();
        assert_eq!(split(&granted), expected, "{name}");
        let placement = granted.placement.unwrap();
        assert_eq!(placement.bottleneck.as_ref().map(|worst| worst.nics), nics, "{name}");
        assert_eq!((placement.ideal_nics, placement.cost.optimal), (nics, true), "{name}");
    }
}

#[test]
fn a_node_gives_gpus_on_different_nics_even_at_a_cost_and_names_them() {
    let pairs = with_nics(&pairs_on_two_sockets(), 4, |nic, gpu| gpu / 2 == nic);
    let mut driver = Driver::with("a b", &pairs);
    leave_free(&mut driver, "a", "0-2");
    leave_free(&mut driver, "b", "4-6");
    let granted = driver.allocate("gang", gang(2, 2)).unwrap();
    let nics = Vec::from_iter(granted.containers.iter().map(|container| container.nics.join(" ")));
    assert_eq!(nics, ["mlx5_0 mlx5_1", "mlx5_2 mlx5_3"]);
}

#[test]
fn nodes_give_the_same_rails_where_that_costs_nothing() {
    let mut driver = Driver::with("a b", &nvswitch(1));
    leave_free(&mut driver, "a", "0,1,4-7");
    leave_free(&mut driver, "b", "2-7");
    let granted = driver.allocate("gang", gang(2, 4)).unwrap();
    assert_eq!(driver.place("gang"), "a:4,5,6,7 b:4,5,6,7", "{granted:?}");
}

#[test]
fn the_rack_with_the_wider_bottleneck_wins_though_it_costs_more() {
    let mut driver = Driver::with("a b c d", &nvswitch(1));
    driver.domains("SwitchName=r0 Nodes=a,b\nSwitchName=r1 Nodes=c,d").unwrap();
    leave_free(&mut driver, "b", "0,1");
    let granted = driver.allocate("gang", gang(10, 1)).unwrap();
    let placement = granted.placement.unwrap();
    let runner_up = placement.runner_up.as_ref().unwrap();
    assert_eq!((placement.place.as_deref(), runner_up.lost_on), (Some("r1"), LostOn::Nics));
    assert!(runner_up.cost < placement.cost.value);
}

#[test]
fn a_gang_that_holds_out_refuses_a_narrower_split_though_it_costs_less() {
    let mut driver = Driver::with("a b", &nvswitch(1));
    driver.ask("other", r#""gpus": 6"#);
    driver.ask("gang", r#""containers": 10, "wait": true, "hold_out_seconds": 60"#);
    assert_eq!(driver.place("gang"), "");
    driver.pass(60);
    assert_eq!(split(driver.get("gang")), [8, 2]);
}

#[test]
fn a_gang_too_large_for_an_exact_search_keeps_the_order() {
    let mut driver = Driver { is_unchecked: true, ..Driver::default() };
    for number in 0..300 {
        driver.register(&format!("n{number}"), nvswitch(1)).unwrap();
        // A hundred nodes stay whole, and the others keep six or three GPUs.
        if number % 3 > 0 {
            let fields = format!(r#""node": "n{number}", "gpus": {}"#, 3 * (number % 3) - 1);
            driver.ask(&format!("job{number}"), &fields);
        }
    }
    for (containers, nodes, nics) in
        [(796, 100, 7), (800, 100, 8), (1022, 137, 6), (1021, 137, 6), (1401, 201, 3)]
    {
        let name = containers.to_string();
        let split = split(&driver.allocate(&name, gang(containers, 1)).unwrap());
        assert_eq!((split.len(), split[split.len() - 1]), (nodes, nics), "{containers}");
        driver.release(&name);
    }
}
