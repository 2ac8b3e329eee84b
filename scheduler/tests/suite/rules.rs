//! The placement rules, one example each.

use crate::support::*;
use proptest::prelude::*;
use tightknit_scheduler::{Criterion, GpuSet, Policy, Request, Require, Solver};
use tightknit_topology::{Topology, Weights};

#[test]
fn jobs_of_1_2_and_1_gpus_leave_a_socket_whole_however_gpus_are_numbered() {
    let rng = &mut fastrand::Rng::with_seed(1);
    for weights in [Weights::default(), Weights::hadoop()] {
        for _ in 0..200 {
            let order = shuffled(8, rng);
            let solver =
                Solver::new(&renumbered(&pairs_on_two_sockets(), &order).with_weights(&weights));
            let mut free = solver.gpus();
            for gpus in [1, 2, 1] {
                free -= solver.place(&Request::new(gpus, free)).unwrap().gpus;
            }
            assert!(free.iter().all(|gpu| order[gpu] / 4 != order[0] / 4), "{order:?} left {free}");
        }
    }
}

#[test]
fn each_tie_break_decides_in_its_turn() {
    let flat = tree(4, &[(4, "NV18")]);
    // Hadoop's weights cannot tell NV12 from NV18.
    let uneven =
        machine(4, |a, _| if a == 2 { "NV18" } else { "NV12" }).with_weights(&Weights::hadoop());
    let wide_pairs = tree(16, &[(2, "NV4"), (8, "NODE")]);
    let cases = [
        ("cost", pairs_on_two_sockets(), 2, "1-4", "2,3", Criterion::Cost),
        ("widest cut", uneven, 2, "0-3", "2,3", Criterion::NvlinkCut),
        (
            "keeps the whole socket",
            pairs_on_two_sockets(),
            2,
            "0-3,6,7",
            "6,7",
            Criterion::LookAhead,
        ),
        ("breaks no pair", wide_pairs, 1, "2,3,8-14", "14", Criterion::LookAhead),
        (
            "one NUMA node",
            with_numa_and_nic(&flat, &[0, 1, 1, 2], &["PIX"; 4]),
            2,
            "0-3",
            "1,2",
            Criterion::Nearness,
        ),
        (
            "near a NIC",
            with_numa_and_nic(&flat, &[0; 4], &["SYS", "NODE", "PIX", "PXB"]),
            1,
            "0-3",
            "2",
            Criterion::Nearness,
        ),
        ("lowest indices", flat, 2, "1-3", "1,2", Criterion::Index),
    ];
    for (name, topology, gpus, free, chosen, criterion) in cases {
        let why = Solver::new(&topology).explain(&Request::new(gpus, set(free))).unwrap();
        assert_eq!((why.placement.gpus, why.decided_by), (set(chosen), Some(criterion)), "{name}");
    }
}

#[test]
fn hadoop_weights_give_the_costs_of_hadoops_plugin_on_four_gpus() {
    let solver = Solver::new(&tree(4, &[(2, "PHB")]).with_weights(&Weights::hadoop()));
    for (free, gpus, policy, cost) in [
        ("0-3", 2, Policy::Pack, 200),
        ("0-3", 3, Policy::Pack, 800),
        ("1-3", 2, Policy::Pack, 200),
        ("0-3", 2, Policy::Spread, 300),
        ("0-3", 3, Policy::Spread, 800),
        ("1-3", 2, Policy::Spread, 300),
    ] {
        let mut request = Request::new(gpus, set(free));
        request.policy = policy;
        assert_eq!(solver.place(&request).unwrap().cost, cost, "{request:?}");
    }
}

#[test]
fn a_refusal_names_its_cause() {
    let solver = Solver::new(&pairs_on_two_sockets());
    for (gpus, free, include, require, message) in [
        (0, "0-7", "", None, "the request is for 0 GPUs"),
        (1, "0-8", "", None, "GPU 8 does not exist; this node has GPUs 0 to 7"),
        (1, "0-7", "9", None, "GPU 9 does not exist"),
        (1, "0-3", "5", None, "GPU 5 must be included but is not free"),
        (1, "0-7", "1,2", None, "2 GPUs must be included in a set of 1"),
        (usize::MAX, "0-2", "", None, "wanted, 3 free"),
        (3, "0-7", "", Some(Require::Nvlink), "no 3 of the 8 free GPUs are connected over NVLink"),
        (
            2,
            "0-7",
            "3,4",
            Some(Require::Socket),
            "with the 2 that must be included, avoid a link across",
        ),
    ] {
        let mut request = Request::new(gpus, set(free));
        request.include = set(include);
        request.require = require;
        let error = solver.place(&request).unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
}

#[test]
fn withheld_gpus_and_nvlinks_without_p2p_are_not_used() {
    let node = "gpus: [{withheld: mig}, {}, {}, {}]
links: [[X, NV4, SYS, SYS], [NV4, X, PIX, SYS], [SYS, PIX, X, NV4], [SYS, SYS, NV4, X]]
p2p: [[U, U, U, U], [U, U, U, U], [U, U, U, NS], [U, U, OK, U]]";
    let solver = Solver::new(&tightknit_topology::parse(node.as_bytes()).unwrap().topology);
    let mut request = Request::new(2, solver.gpus());
    let why = solver.explain(&request).unwrap();
    assert_eq!((why.placement.gpus, why.first_fit.gpus), (set("1,2"), set("1,2")));
    request.require = Some(Require::Nvlink);
    assert!(solver.place(&request).unwrap_err().to_string().contains("connected over NVLink"));
    let whole = solver.place(&Request::new(4, solver.gpus())).unwrap_err();
    assert!(whole.to_string().contains("GPUs 0, which are withheld"), "{whole}");
}

#[test]
fn first_fit_takes_the_included_gpus_and_the_lowest_indices() {
    let solver = Solver::new(&Topology::simulated_mesh());
    let mut request = Request::new(3, set("1-7"));
    request.include = set("6");
    let first_fit = solver.explain(&request).unwrap().first_fit;
    assert_eq!((first_fit.gpus, first_fit.cost), (set("1,2,6"), 25_000 + 25_000 + 166_667));
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn a_set_reads_back_from_its_text_and_its_json(
        indices in prop::collection::vec(0usize..128, 0..20),
    ) {
        let gpus = GpuSet::from_indices(indices).unwrap();
        let json = serde_json::to_string(&gpus).unwrap();
        prop_assert_eq!(set(&gpus.to_string()), gpus);
        prop_assert_eq!(set(&json), gpus);
        prop_assert_eq!(serde_json::from_str::<GpuSet>(&json).unwrap(), gpus);
    }

    #[test]
    fn a_list_with_an_impossible_item_is_refused(
        item in "-[0-9]|[2-9][0-9]{2,30}|[5-9]-[0-4]|[a-z]+|1\\.5",
    ) {
        let error = format!("0,{item}").parse::<GpuSet>().unwrap_err();
        prop_assert!(error.to_string().contains("is not a GPU index"));
    }
}
