//! Clusters of nodes whose links were measured, each with its own noise.

use fastrand::Rng;
use serde_json::json;
use tightknit_scheduler::cluster::{AllocationSpec, Cluster, State};
use tightknit_scheduler::{Policy, Require};
use tightknit_topology::{LinkType, Topology, Weights};

use crate::support::driver::*;
use crate::support::*;

const NODES: usize = 20;

/// NVLink pairs on two sockets, each bandwidth up to 1 % off. The pair 0-1 runs at `first_pair`.
fn measured_node(nvlink: f64, first_pair: f64, rng: &mut Rng) -> Topology {
    let node = pairs_on_two_sockets();
    let mut speeds = vec![vec![0.0; 8]; 8];
    for (a, b, link) in node.links() {
        let nominal = match link.kind() {
            LinkType::NvLink(_) if a == 0 => first_pair,
            LinkType::NvLink(_) => nvlink,
            LinkType::SameSocket => 0.1 * nvlink,
            _ => 0.075 * nvlink,
        };
        speeds[a][b] = nominal * (0.99 + 0.02 * rng.f64());
        speeds[b][a] = nominal * (0.99 + 0.02 * rng.f64());
    }
    let whole = |row: &Vec<f64>| Vec::from_iter(row.iter().map(|&speed| speed as u32));
    let mut document = serde_json::to_value(node).unwrap();
    document["weights"].take();
    document["megabytes_per_second"] = json!(Vec::from_iter(speeds.iter().map(whole)));
    serde_json::from_value(document).unwrap()
}

fn cluster_of(weights: Option<Weights>, mut node: impl FnMut(usize) -> Topology) -> Driver {
    let mut driver = Driver { cluster: Cluster::new(weights), ..Driver::default() };
    for index in 0..NODES {
        driver.register(&format!("n{index:02}"), node(index)).unwrap();
    }
    driver
}

/// Grants pairs that hold out, and then small jobs up to half load. Gives each job's place.
fn places_up_to_half_load(driver: &mut Driver) -> Vec<String> {
    for job in 0..NODES / 2 {
        let picky = r#""gpus": 2, "wait": true, "hold_out_seconds": 600"#;
        assert_eq!(driver.ask(&format!("picky{job}"), picky), State::Granted);
    }
    let mut sizes = Rng::with_seed(3);
    let mut used = NODES;
    let mut places = Vec::new();
    while used < 4 * NODES {
        let gpus = sizes.choice([1, 1, 2, 2, 4]).unwrap();
        let job = used.to_string();
        let placement =
            driver.allocate(&job, AllocationSpec::new(gpus)).unwrap().placement.unwrap();
        assert_eq!(placement.cost.value, placement.ideal_cost);
        places.push(driver.place(&job));
        used += gpus;
    }
    places
}

#[test]
fn noisy_nodes_share_a_solver_and_fill_like_unmeasured_ones() {
    let rng = &mut Rng::with_seed(1);
    for weights in [None, Some(Weights::hadoop())] {
        let unmeasured = &mut cluster_of(weights.clone(), |_| pairs_on_two_sockets());
        let expected = places_up_to_half_load(unmeasured);
        // These steps are narrower than the noise and span a doubling, so some nominal bandwidth
        // straddles a step of any fixed scale.
        for step in 0..48 {
            let nvlink = 50_000.0 * 1.015_f64.powi(step);
            let mut driver = cluster_of(weights.clone(), |_| measured_node(nvlink, nvlink, rng));
            assert_eq!(places_up_to_half_load(&mut driver), expected, "{nvlink} MB/s");

            let nodes = Vec::from_iter(driver.cluster.nodes_from(None));
            assert!(nodes.iter().all(|node| std::ptr::eq(node.solver, nodes[0].solver)));
            let whole_nodes = nodes.iter().filter(|node| node.free.len() == 8).count();
            assert!(whole_nodes >= NODES / 2 - 1, "{whole_nodes}");
        }
    }
}

/// Keeps the cluster 80 % full of jobs of many kinds. Gives each one's place, if it got one.
fn places_under_churn(driver: &mut Driver) -> Vec<Option<String>> {
    let rng = &mut Rng::with_seed(5);
    let mut live: Vec<(String, usize)> = Vec::new();
    let mut places = Vec::new();
    for job in (0..1000).map(|job| job.to_string()) {
        let gpus = rng.choice([1, 1, 1, 2, 2, 4, 4, 8]).unwrap();
        while live.iter().map(|(_, gpus)| gpus).sum::<usize>() + gpus > NODES * 8 * 4 / 5 {
            let (ended, _) = live.swap_remove(rng.usize(..live.len()));
            driver.release(&ended);
        }
        let mut spec = AllocationSpec::new(gpus);
        spec.policy = rng.choice([Policy::Pack, Policy::Pack, Policy::Spread]).unwrap();
        spec.require = (gpus < 8 && rng.bool()).then_some(Require::Socket);
        let is_granted = driver.allocate(&job, spec).is_ok();
        places.push(is_granted.then(|| driver.place(&job)));
        live.extend(is_granted.then_some((job, gpus)));
    }
    places
}

#[test]
fn noise_changes_no_grant_and_no_refusal_in_a_busy_cluster() {
    let rng = &mut Rng::with_seed(4);
    let measured = &mut cluster_of(None, |_| measured_node(8e4, 8e4, rng));
    let unmeasured = &mut cluster_of(None, |_| pairs_on_two_sockets());
    assert_eq!(places_under_churn(measured), places_under_churn(unmeasured));
}

#[test]
fn a_slow_pair_is_the_last_to_be_granted() {
    let rng = &mut Rng::with_seed(2);
    for weights in [None, Some(Weights::hadoop())] {
        let first_pair = |index| if index == 0 { 40_000.0 } else { 80_000.0 };
        let mut driver =
            cluster_of(weights, |index| measured_node(80_000.0, first_pair(index), rng));
        for job in 1..4 * NODES {
            driver.ask(&job.to_string(), r#""gpus": 2"#);
        }
        let last = driver.allocate("last", AllocationSpec::new(2)).unwrap().placement.unwrap();
        assert_eq!(driver.place("last"), "n00:0,1");
        assert_eq!(last.cost.value, 2 * last.ideal_cost);
    }
}

#[test]
fn a_gang_on_measured_nodes_costs_what_it_does_unmeasured_under_any_profile() {
    let rng = &mut Rng::with_seed(3);
    let site = Weights::parse(b"{NV1: 1, PIX: 2, PXB: 3, PHB: 4, NODE: 5, SYS: 6}").unwrap().0;
    for weights in [Weights::default(), Weights::hadoop(), site] {
        let measured = cluster_of(Some(weights.clone()), |_| measured_node(7e4, 7e4, rng));
        let unmeasured = cluster_of(Some(weights), |_| pairs_on_two_sockets());
        let [measured, unmeasured] = [measured, unmeasured].map(|mut driver| {
            let placement = driver.allocate("gang", gang(6, 2)).unwrap().placement.unwrap();
            (driver.place("gang"), placement.cost)
        });
        assert_eq!(measured, unmeasured);
    }
}
