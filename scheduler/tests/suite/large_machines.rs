//! Machines far beyond enumeration.

use std::collections::HashSet;

use crate::support::*;
use fastrand::Rng;
use tightknit_scheduler::{GpuSet, NoFit, PlaceError, Policy, Request, Require, Solver};
use tightknit_topology::{Topology, Weights};

/// Each has blocks of 8 that see each other over one kind of link.
fn machines_of_blocks() -> Vec<(&'static str, Topology)> {
    let crossed_bridges = |a: usize, b: usize| match (a / 8 == b / 8, a / 4 == b / 4) {
        (false, _) => "SYS",
        _ if a ^ b == 7 => "NV4",
        (_, true) => "PIX",
        _ => "NODE",
    };
    vec![
        ("an NVLink domain", tree(72, &[(72, "NV18")])),
        ("NVSwitch boards", tree(128, &[(8, "NV18")])),
        ("pairs", tree(128, &[(2, "NV4"), (128, "NODE")])),
        ("a PCIe tree", tree(128, &[(2, "PIX"), (4, "PXB"), (8, "NODE")])),
        ("cube meshes", meshes(16)),
        ("bridges across switches", machine(128, crossed_bridges)),
    ]
}

/// The best cost of every size: each block by enumeration, then the blocks combined.
fn best_costs(topology: &Topology, free: GpuSet, sign: i64) -> Vec<i64> {
    let between = sign * i64::from(topology.link(0, 8).unwrap().weight());
    let mut best = vec![0];
    for block in 0..topology.gpu_count() / 8 {
        let members: Vec<usize> = free.iter().filter(|gpu| gpu / 8 == block).collect();
        let mut next = vec![i64::MAX; best.len() + members.len()];
        for inside in 0..=members.len() {
            let own = subsets(&members, inside)
                .iter()
                .map(|set| sign * cost(topology, set) as i64)
                .min()
                .unwrap();
            for (before, so_far) in best.iter().enumerate() {
                let total = so_far + own + between * (before * inside) as i64;
                next[before + inside] = total.min(next[before + inside]);
            }
        }
        best = next;
    }
    best
}

#[test]
fn real_shapes_are_proven_however_they_are_numbered() {
    let rng = &mut Rng::with_seed(2);
    for (name, plain) in machines_of_blocks() {
        let count = plain.gpu_count();
        let order = shuffled(count, rng);
        for (weights, policy, busy_tenths) in [
            (Weights::default(), Policy::Pack, 0),
            (Weights::default(), Policy::Pack, 3),
            (Weights::default(), Policy::Spread, 1),
            (Weights::hadoop(), Policy::Pack, 2),
        ] {
            let solver = Solver::new(&renumbered(&plain, &order).with_weights(&weights));
            let free =
                GpuSet::from_indices((0..count).filter(|_| rng.u8(..10) >= busy_tenths)).unwrap();
            let plain_free = GpuSet::from_indices(free.iter().map(|gpu| order[gpu])).unwrap();
            let sign = if policy == Policy::Pack { 1 } else { -1 };
            let best = best_costs(&plain.clone().with_weights(&weights), plain_free, sign);
            for size in [1, 2, 7, 16, free.len() / 2, free.len() - 3] {
                let mut request = Request::new(size, free);
                request.policy = policy;
                let placement = solver.place(&request).unwrap();
                assert!(placement.optimal, "{name}: {request:?}");
                assert_eq!(placement.cost, best[size].unsigned_abs(), "{name}: {request:?}");
                assert_eq!((placement.gpus & free).len(), size, "{name}: {request:?}");
            }
        }
    }
}

#[test]
fn a_tree_without_p2p_is_proven_and_spreads_a_job_over_its_switches() {
    let rng = &mut Rng::with_seed(7);
    let plain = tree(128, &[(2, "PIX"), (4, "PXB"), (8, "NODE")]);
    let order = shuffled(128, rng);
    let solver = Solver::new(&renumbered(&plain, &order).assuming_no_p2p());
    let plain = plain.assuming_no_p2p();
    for busy_tenths in [0, 3] {
        let free = GpuSet::from_indices((0..128).filter(|_| rng.u8(..10) >= busy_tenths)).unwrap();
        let plain_free = GpuSet::from_indices(free.iter().map(|gpu| order[gpu])).unwrap();
        let best = best_costs(&plain, plain_free, 1);
        for size in [2, 7, 16, free.len() / 2, free.len() - 3] {
            let placement = solver.place(&Request::new(size, free)).unwrap();
            assert!(placement.optimal, "{size} of {free}");
            assert_eq!(placement.cost, best[size].unsigned_abs(), "{size} of {free}");
        }
    }
    let gpus = solver.place(&Request::new(16, solver.gpus())).unwrap().gpus;
    let switches: HashSet<usize> = gpus.iter().map(|gpu| order[gpu] / 4).collect();
    assert_eq!(switches.len(), 16, "{gpus}");
}

#[test]
fn a_deep_tree_gives_a_whole_subtree() {
    let plain = tree(128, &[(2, "NV4"), (4, "PIX"), (16, "PXB"), (32, "PHB"), (64, "NODE")]);
    let order = shuffled(128, &mut Rng::with_seed(3));
    let solver = Solver::new(&renumbered(&plain, &order));
    for size in [2, 4, 16, 32, 64] {
        let why = solver.explain(&Request::new(size, solver.gpus())).unwrap();
        assert!(why.placement.optimal);
        assert!(
            why.placement.gpus.iter().all(|gpu| order[gpu] / size == order[0] / size),
            "{why:?}"
        );
        assert_eq!(why.runner_up.unwrap().cost, why.placement.cost);
    }
}

#[test]
fn an_nvlink_domain_keeps_a_job_on_few_numa_nodes() {
    let numa: Vec<usize> = shuffled(72, &mut Rng::with_seed(4)).iter().map(|gpu| gpu / 4).collect();
    let solver = Solver::new(&with_numa_and_nic(&tree(72, &[(72, "NV18")]), &numa, &["PIX"; 72]));
    let gpus = solver.place(&Request::new(8, solver.gpus())).unwrap().gpus;
    let nodes: HashSet<usize> = gpus.iter().map(|gpu| numa[gpu]).collect();
    assert_eq!(nodes.len(), 2, "{gpus}");
}

#[test]
fn requirements_are_decided_exactly_on_real_shapes() {
    let solver = Solver::new(&renumbered(&meshes(16), &shuffled(128, &mut Rng::with_seed(5))));
    let place = |gpus, require| {
        let mut request = Request::new(gpus, solver.gpus());
        request.require = Some(require);
        solver.place(&request)
    };
    assert!(place(8, Require::Nvlink).unwrap().optimal);
    assert!(place(4, Require::Socket).unwrap().optimal);
    assert!(matches!(place(9, Require::Nvlink), Err(PlaceError::NoFit(NoFit::NoNvlinkSet { .. }))));
    assert!(matches!(place(5, Require::Socket), Err(PlaceError::NoFit(NoFit::NoSocketSet { .. }))));
}

#[test]
fn past_the_budget_the_answer_says_so_and_bounds_the_optimum() {
    // Hide one set that no other can match among random links, so that the optimum is known.
    let rng = &mut Rng::with_seed(6);
    let noise = random_links(100, &["NV2", "PIX", "NODE", "SYS"], rng);
    let link =
        |a, b| if b < 30 { "NV2".parse().unwrap() } else { noise.link(a, b).unwrap().kind() };
    let planted = Topology::from_links(100, link).unwrap();
    let optimum = cost(&planted, &(0..30).collect::<Vec<_>>());
    let placement = Solver::new(&planted).place(&Request::new(30, GpuSet::first(100))).unwrap();
    assert_eq!((placement.cost, placement.lower_bound), (optimum, optimum));

    for policy in [Policy::Pack, Policy::Spread] {
        let mut request = Request::new(40, GpuSet::first(100));
        request.policy = policy;
        request.include = set("98,99");
        let why = Solver::new(&noise).explain(&request).unwrap();
        let placement = why.placement;
        assert!(!placement.optimal && placement.lower_bound < placement.upper_bound);
        assert_eq!((placement.gpus.len(), placement.gpus & request.include), (40, request.include));
        match policy {
            Policy::Pack => assert!(
                placement.cost == placement.upper_bound && placement.cost < why.first_fit.cost
            ),
            _ => assert!(
                placement.cost == placement.lower_bound && placement.cost > why.first_fit.cost
            ),
        }
        assert_eq!(
            Solver::new(&noise).place(&request),
            Ok(placement),
            "steps, not time, end the search"
        );
    }
}

#[test]
fn past_the_budget_a_set_still_meets_its_requirement() {
    let grid =
        machine(121, |a, b| if b - a == 11 || (b - a == 1 && b % 11 != 0) { "NV2" } else { "SYS" });
    let mut request = Request::new(40, GpuSet::first(121));
    request.require = Some(Require::Nvlink);
    request.include = set("0,120");
    let placement = Solver::new(&grid).place(&request).unwrap();
    let gpus: Vec<usize> = placement.gpus.iter().collect();
    assert!(!placement.optimal && nvlink_connects(&grid, &gpus));
    assert_eq!((gpus.len(), gpus[0], gpus[39]), (40, 0, 120));
}
