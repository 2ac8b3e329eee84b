//! Holds the solver to an enumeration that is written straight from the rules.

use std::cmp::Reverse;

use crate::support::*;
use fastrand::Rng;
use proptest::prelude::*;
use tightknit_scheduler::{GpuSet, PlaceError, Policy, Request, Require, Solver};
use tightknit_topology::{LinkType, Topology, Weights};

const LABELS: [&str; 9] = ["NV1", "NV2", "NV12", "NV18", "PIX", "PXB", "PHB", "NODE", "SYS"];

/// Groups within groups, some linked alike and some not, with like groups repeated.
fn nested_links(count: usize, rng: &mut Rng) -> Vec<Vec<&'static str>> {
    if count == 1 {
        return vec![vec!["X"]];
    }
    let mut parts: Vec<Vec<Vec<&str>>> = Vec::new();
    let mut left = count;
    while left > 0 {
        let twin = parts.last().filter(|part| part.len() <= left && rng.bool()).cloned();
        let part = twin.unwrap_or_else(|| nested_links(rng.usize(1..=left.min(count / 2)), rng));
        left -= part.len();
        parts.push(part);
    }
    let alike = (rng.u8(..4) > 0).then(|| rng.choice(LABELS).unwrap());
    let between: Vec<&str> = (0..parts.len().pow(2))
        .map(|_| alike.unwrap_or_else(|| rng.choice(LABELS).unwrap()))
        .collect();
    let seats: Vec<(usize, usize)> = parts
        .iter()
        .enumerate()
        .flat_map(|(p, part)| (0..part.len()).map(move |i| (p, i)))
        .collect();
    let link = |&(p, i): &(usize, usize), &(q, j): &(usize, usize)| match p == q {
        true => parts[p][i][j],
        false => between[p.min(q) * parts.len() + p.max(q)],
    };
    seats.iter().map(|a| seats.iter().map(|b| link(a, b)).collect()).collect()
}

fn any_machine(count: usize, rng: &mut Rng) -> Topology {
    let mut topology = if rng.bool() {
        let links = nested_links(count, rng);
        let order = shuffled(count, rng);
        machine(count, |a, b| links[order[a]][order[b]])
    } else {
        let labels = rng.clone().choose_multiple(LABELS, rng.usize(2..=4));
        random_links(count, &labels, rng)
    };
    if rng.bool() {
        let numa: Vec<_> = (0..count).map(|_| rng.usize(..2)).collect();
        let to_nic: Vec<_> = (0..count).map(|_| rng.choice(["PIX", "SYS"]).unwrap()).collect();
        topology = with_numa_and_nic(&topology, &numa, &to_nic);
    }
    match rng.u8(..8) {
        0 => with_random_weights(&topology, 2, rng),
        1 => with_random_weights(&topology, 1_000_000_000, rng),
        2 | 3 => topology.with_weights(&Weights::hadoop()),
        4 => topology.assuming_no_p2p(),
        _ => topology,
    }
}

fn any_request(count: usize, rng: &mut Rng) -> Request {
    let busy_tenths = rng.choice([0, 0, 2, 4]).unwrap();
    let free: Vec<usize> = (0..count).filter(|_| rng.u8(..10) >= busy_tenths).collect();
    let mut request =
        Request::new(rng.usize(1..=free.len().max(1)), GpuSet::from_indices(free.clone()).unwrap());
    let included = rng.choice([0, 0, 0, 1, 2]).unwrap().min(request.gpus);
    request.include = GpuSet::from_indices(rng.choose_multiple(free, included)).unwrap();
    request.policy = rng.choice([Policy::Pack, Policy::Pack, Policy::Spread]).unwrap();
    request.require =
        rng.choice([None, None, Some(Require::Nvlink), Some(Require::Socket)]).unwrap();
    request
}

/// Every set that the request allows, each after its cost, signed so that less is better.
fn allowed_sets(topology: &Topology, request: &Request) -> Vec<(i64, Vec<usize>)> {
    let free: Vec<usize> = request.free.iter().collect();
    let allowed = |gpus: &Vec<usize>| {
        request.include.iter().all(|gpu| gpus.contains(&gpu))
            && match request.require {
                Some(Require::Nvlink) => nvlink_connects(topology, gpus),
                Some(_) => pairs(gpus)
                    .all(|(a, b)| topology.link(a, b).unwrap().path() != LinkType::CrossSocket),
                None => true,
            }
    };
    let sign = if request.policy == Policy::Pack { 1 } else { -1 };
    let sets = subsets(&free, request.gpus).into_iter().filter(allowed);
    sets.map(|gpus| (sign * cost(topology, &gpus) as i64, gpus)).collect()
}

fn narrowest_cut(topology: &Topology, gpus: &[usize]) -> u32 {
    let cut = |side: Vec<usize>| {
        let crossing = pairs(gpus).filter(|(a, b)| side.contains(a) != side.contains(b));
        crossing.map(|(a, b)| u32::from(topology.link(a, b).unwrap().path().nvlinks())).sum()
    };
    (1..=gpus.len() / 2).flat_map(|size| subsets(gpus, size)).map(cut).min().unwrap_or(0)
}

fn tie_break_key(
    topology: &Topology,
    ideal: [Option<u64>; 3],
    free: GpuSet,
    gpus: &[usize],
) -> impl Ord + use<> {
    let rest: Vec<usize> = free.iter().filter(|gpu| !gpus.contains(gpu)).collect();
    let later = [2, 4, 8]
        .map(|size| subsets(&rest, size).iter().map(|set| cost(topology, set)).collect::<Vec<_>>());
    let ideal_sets =
        [2, 1, 0].map(|at| later[at].iter().filter(|&&cost| Some(cost) == ideal[at]).count());
    let numa = |gpu| &topology.gpu(gpu).unwrap().numa;
    let far_from_nic =
        |gpu: &&usize| topology.nics().iter().any(|nic| nic.links[**gpu] == LinkType::CrossSocket);
    (
        Reverse(narrowest_cut(topology, gpus)),
        (Reverse(ideal_sets), later.map(|costs| costs.into_iter().min()), cost(topology, &rest)),
        (
            pairs(gpus).filter(|&(a, b)| numa(a) != numa(b)).count(),
            gpus.iter().filter(far_from_nic).count(),
        ),
        gpus.to_vec(),
    )
}

/// The best two sets under the whole of the rules.
fn podium(topology: &Topology, request: &Request) -> Vec<GpuSet> {
    let all: Vec<usize> = (0..topology.gpu_count()).collect();
    let ideal =
        [2, 4, 8].map(|size| subsets(&all, size).iter().map(|set| cost(topology, set)).min());
    let mut sets = allowed_sets(topology, request);
    sets.sort();
    let second_cost = sets.get(1).or(sets.first()).map_or(0, |(cost, _)| *cost);
    sets.retain(|(cost, _)| *cost <= second_cost);
    sets.sort_by_cached_key(|(cost, gpus)| {
        (*cost, tie_break_key(topology, ideal, request.free, gpus))
    });
    sets.into_iter().take(2).map(|(_, gpus)| GpuSet::from_indices(gpus).unwrap()).collect()
}

fn assert_best_cost(topology: &Topology, request: &Request) {
    let sets = allowed_sets(topology, request);
    match (Solver::new(topology).place(request), sets.iter().map(|(cost, _)| *cost).min()) {
        (Ok(placement), Some(best)) => {
            assert!(placement.optimal, "{request:?}");
            assert_eq!(placement.cost, best.unsigned_abs(), "{request:?}");
            assert!(sets.contains(&(best, placement.gpus.iter().collect())), "{request:?}");
        }
        (Err(PlaceError::NoFit(_)), None) => {}
        (answer, best) => panic!("{request:?}: got {answer:?}, but the best cost is {best:?}"),
    }
}

/// Compares the best two sets for some requests on a random machine with brute force.
fn check_podium(count: usize, seed: u64) -> Result<(), TestCaseError> {
    let rng = &mut Rng::with_seed(seed);
    let topology = any_machine(count, rng);
    let solver = Solver::new(&topology);
    for _ in 0..3 {
        let request = any_request(count, rng);
        let ours = match solver.explain(&request) {
            Ok(why) => {
                let gpus: Vec<usize> = why.placement.gpus.iter().collect();
                prop_assert!(why.placement.optimal);
                prop_assert_eq!(why.placement.cost, cost(&topology, &gpus));
                prop_assert_eq!(why.narrowest_nvlink_cut, narrowest_cut(&topology, &gpus));
                prop_assert_eq!(why.decided_by.is_some(), why.runner_up.is_some());
                prop_assert_eq!(solver.place(&request), Ok(why.placement));
                [why.placement.gpus]
                    .into_iter()
                    .chain(why.runner_up.map(|other| other.gpus))
                    .collect()
            }
            Err(error) => {
                prop_assert!(matches!(error, PlaceError::NoFit(_)));
                Vec::new()
            }
        };
        prop_assert_eq!(ours, podium(&topology, &request), "{:?}\n{}", request, topology.to_yaml());
    }
    Ok(())
}

proptest! {
    #![proptest_config(seeded(3000))]

    #[test]
    fn the_set_and_the_runner_up_follow_every_rule(
        count in prop_oneof![1 => 1usize..=6, 5 => 7usize..=11],
        seed: u64,
    ) {
        check_podium(count, seed)?;
    }
}

proptest! {
    #![proptest_config(seeded(150))]

    #[test]
    fn the_cost_is_the_optimum_up_to_20_gpus(count in 12usize..=20, seed: u64) {
        let rng = &mut Rng::with_seed(seed);
        assert_best_cost(&any_machine(count, rng), &any_request(count, rng));
    }
}

#[test]
fn half_of_20_gpus_is_proven_where_bounds_are_weakest() {
    let rng = &mut Rng::with_seed(1);
    let two_kinds = random_links(20, &["NV1", "SYS"], rng);
    let all_tied =
        random_links(20, &["NV10", "NV12", "NV18"], rng).with_weights(&Weights::hadoop());
    for topology in [with_random_weights(&two_kinds, 1000, rng), two_kinds, all_tied] {
        for (policy, require) in [(Policy::Pack, None), (Policy::Spread, Some(Require::Nvlink))] {
            let mut request = Request::new(10, GpuSet::first(20));
            request.policy = policy;
            request.require = require;
            assert_best_cost(&topology, &request);
        }
    }
}
