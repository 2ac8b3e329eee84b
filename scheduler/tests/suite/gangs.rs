//! Where gangs land, and what requests can need and prefer.

use crate::support::driver::*;
use crate::support::*;
use serde_json::json;
use tightknit_scheduler::cluster::{Level, LostOn, State};
use tightknit_topology::Topology;

const TWO_SPINES: &str = "domains:
- {name: nvl, level: nvlink, nodes: 'n[0-1]'}
- {name: r0, level: rack, domains: nvl, nodes: n2}
- {name: r1, level: rack, nodes: 'n[3-4]'}
- {name: r2, level: rack, nodes: 'n[5-6]'}
- {name: s0, level: spine, domains: 'r[0-1]'}
- {name: s1, level: spine, domains: r2}";

fn board() -> Topology {
    tree(4, &[(4, "NV18")])
}

fn two_spines() -> Driver {
    let mut driver = Driver::with("n0 n1 n2 n3 n4 n5 n6", &board());
    driver.domains(TWO_SPINES).unwrap();
    driver
}

#[test]
fn a_gang_lands_at_the_tightest_level_that_holds_it() {
    // 2,778 for NV18; 200,000, 250,000 and 333,334 within a rack, a spine and the cluster.
    for (containers, gpus, level, place, cost) in [
        (2, 2, Level::Nvlink, Some("n5"), 6 * 2778),
        (2, 4, Level::Nvlink, Some("nvl"), 28 * 2778),
        (3, 4, Level::Rack, Some("r0"), 34 * 2778 + 32 * 200_000),
        (4, 4, Level::Spine, Some("s0"), 40 * 2778 + 32 * 200_000 + 48 * 250_000),
        (6, 4, Level::Anywhere, None, 52 * 2778 + 48 * 200_000 + 96 * 250_000 + 80 * 333_334),
    ] {
        let granted = two_spines().allocate("gang", gang(containers, gpus)).unwrap();
        let placement = granted.placement.unwrap();
        assert_eq!(
            (placement.level, placement.place.as_deref(), placement.cost.value),
            (level, place, cost)
        );
        assert!(placement.cost.optimal && placement.ideal_cost == cost);
    }
}

#[test]
fn a_gang_that_does_not_fit_takes_nothing_and_says_why() {
    let mut driver = two_spines();
    driver.ask("in-the-way", r#""node": "n0""#);
    for (fields, reason) in [
        (
            r#""containers": 7"#,
            "there is room for 6 of 7 containers of 4 GPUs; \
             6 of 7 nodes fit a container: 1 has under 4 free GPUs",
        ),
        (
            r#""containers": 3, "needs": {"level": "rack"}"#,
            "0 of 3 racks hold 3 containers of 4 GPUs: the roomiest, r0, holds 2",
        ),
        (
            r#""containers": 2, "needs": {"level": "node"}"#,
            "0 of 7 nodes hold 2 containers of 4 GPUs: the most is 1",
        ),
        (
            r#""containers": 4, "needs": {"level": "rack"}, "wait": true"#,
            "waiting would not help: even with every GPU free, \
             0 of 3 racks hold 4 containers of 4 GPUs: the roomiest, r0, holds 3",
        ),
    ] {
        assert_eq!(driver.refusal(&format!(r#""gpus": 4, {fields}"#)), reason);
    }
    assert_eq!(driver.cluster.live_from(0).count(), 1);
}

#[test]
fn among_equal_costs_whole_nodes_and_domains_stay_free() {
    let mut driver = two_spines();
    driver.ask("first", r#""node": "n6""#);
    driver.ask("small", r#""gpus": 3"#);
    driver.ask("whole", r#""gpus": 4"#);
    assert_eq!([driver.place("small"), driver.place("whole")], ["n6:1,2,3", "n5:0,1,2,3"]);
    assert_eq!(
        driver.get("whole").placement.as_ref().unwrap().runner_up.as_ref().unwrap().lost_on,
        LostOn::Fragmentation
    );
}

#[test]
fn a_single_gpu_fills_a_broken_pair_before_it_breaks_another() {
    let mut driver = Driver::with("a b", &pairs_on_two_sockets());
    driver.ask("six", r#""gpus": 6, "node": "a""#);
    driver.ask("five", r#""gpus": 5, "node": "b""#);
    driver.ask("one", "");
    assert!(driver.place("one").starts_with("b:"), "{}", driver.place("one"));
}

#[test]
fn a_gang_mixes_models_only_if_it_may() {
    let mut driver = Driver::with("a", &of_model(&board(), "NVIDIA A100-SXM4-80GB"));
    driver.register("b", of_model(&board(), "NVIDIA H100 80GB HBM3")).unwrap();
    driver.register("c", of_model(&board(), "NVIDIA H100 80GB HBM3").into_simulated()).unwrap();
    assert_eq!(
        driver.refusal(r#""gpus": 4, "containers": 2"#),
        "no one GPU model has room for 2 containers of 4 GPUs, the most is for 1; \
         `mix_models` would let it use several"
    );
    assert!(
        driver
            .refusal(r#""gpus": 4, "containers": 3, "mix_models": true"#)
            .contains("never real GPUs with simulated")
    );
    driver.ask("mixed", r#""gpus": 4, "containers": 2, "mix_models": true"#);
    assert_eq!(driver.place("mixed"), "a:0,1,2,3 b:0,1,2,3");
}

fn varied() -> Driver {
    let mut driver = Driver::with("fast", &of_model(&board(), "NVIDIA A100-SXM4-40GB"));
    let slow = tree(4, &[(4, "PIX")]);
    driver.register("a10", of_model(&slow, "NVIDIA A10")).unwrap();
    driver
        .register("large", with_gpu_field(&slow, "memory_mib", |gpu| json!(40_000 * (gpu / 2 + 1))))
        .unwrap();
    driver
        .register("nic", with_numa_and_nic(&slow, &[0; 4], &["SYS", "PIX", "PHB", "PXB"]))
        .unwrap();
    driver.register("pool", slow).unwrap();
    driver
        .configure("pool", |settings| drop(settings.labels.insert("team".into(), "vision".into())));
    driver
}

#[test]
fn what_is_needed_must_be_had_and_what_is_preferred_is_had_if_it_can_be() {
    for (condition, place, lack) in [
        (r#""model": "a10""#, "a10:0,1", "4 have under 2 GPUs of model a10"),
        (r#""memory_mib": 80000"#, "large:2,3", "4 have under 2 GPUs with 80000 MiB"),
        (r#""near_nic": true"#, "nic:1,3", "4 have under 2 GPUs near a NIC"),
        (r#""labels": {"team": "vision"}"#, "pool:0,1", "4 have no label team=vision"),
    ] {
        let [needs, prefers] =
            ["needs", "prefers"].map(|how| format!(r#""gpus": 2, "{how}": {{{condition}}}"#));
        for fields in [&needs, &prefers] {
            let mut driver = varied();
            driver.ask("job", fields);
            assert_eq!(driver.place("job"), place);
            driver.ask(
                "rest",
                &format!(r#""gpus": 2, "node": "{}""#, place.split(':').next().unwrap()),
            );
            assert_eq!(
                driver.refusal(&needs),
                format!("0 of 5 nodes fit: 1 has under 2 free GPUs, {lack}")
            );
            driver.ask("other", &prefers);
            assert_eq!(driver.place("other"), "fast:0,1");
            assert_eq!(
                driver.get("other").placement.as_ref().unwrap().unmet,
                [condition.split('"').nth(1).unwrap()]
            );
        }
    }
}

#[test]
fn containers_on_one_node_each_meet_the_requirement() {
    // The cheapest pair is in the middle of the chain, and taking it would strand both ends.
    let chain = machine(4, |a, b| {
        ["NV1", "NV4", "NV1"].get(a).filter(|_| b == a + 1).map_or("SYS", |link| link)
    });
    let mut driver = Driver::with("a", &chain);
    driver.ask("gang", r#""gpus": 2, "containers": 2, "require": "nvlink""#);
    assert_eq!(driver.place("gang"), "a:0,1 a:2,3");
}

#[test]
fn a_request_holds_out_for_an_ideal_set_and_then_takes_what_there_is() {
    let mut driver = Driver::with("a", &tree(4, &[(2, "NV4")]));
    for job in 0..4 {
        driver.ask(&job.to_string(), "");
    }
    let holder = |driver: &Driver, gpu| {
        (0..4)
            .map(|job| job.to_string())
            .find(|job| driver.place(job) == format!("a:{gpu}"))
            .unwrap()
    };
    let [first, second, third, _] = [0, 1, 2, 3].map(|gpu| holder(&driver, gpu));
    driver.release(&first);
    driver.release(&third);
    assert_eq!(
        driver.ask("picky", r#""gpus": 2, "wait": true, "hold_out_seconds": 60"#),
        State::Queued
    );
    assert!(
        driver
            .reason("picky")
            .contains("1 has no ideal set; it holds out for an ideal set for another 60 s")
    );
    let stored = driver.stored.len();
    driver.release(&second);
    assert_eq!(driver.place("picky"), "a:0,1");

    driver.stored.truncate(stored);
    driver.restart(59);
    assert_eq!(driver.state("picky"), State::Queued);
    driver.pass(1);
    assert_eq!(driver.place("picky"), "a:0,2");
}

#[test]
fn a_preferred_level_is_all_that_a_gang_holds_out_for() {
    let mut driver = two_spines();
    for node in ["n0", "n2", "n3", "n5"] {
        driver.ask(node, &format!(r#""node": "{node}""#));
    }
    driver.ask(
        "gang",
        r#""gpus": 4, "containers": 2, "wait": true, "hold_out_seconds": 60,
           "prefers": {"level": "rack"}"#,
    );
    assert_eq!(driver.state("gang"), State::Queued);
    driver.release("n3");
    assert_eq!(driver.place("gang"), "n3:0,1,2,3 n4:0,1,2,3");
}

#[test]
fn nodes_on_one_fabric_are_an_nvlink_domain() {
    let on = |clique: u32| {
        with_gpu_field(&board(), "fabric", |_| json!({"cluster_uuid": "ab", "clique_id": clique}))
    };
    let mut driver = Driver::with("a c", &on(1));
    driver.register("b", on(2)).unwrap();
    let placement = driver.allocate("gang", gang(2, 4)).unwrap().placement.unwrap();
    assert_eq!((placement.level, placement.place.as_deref()), (Level::Nvlink, Some("ab.1")));
    assert_eq!(driver.place("gang"), "a:0,1,2,3 c:0,1,2,3");
}

#[test]
fn fat_trees_and_racks_that_list_the_nodes_of_a_domain_nest_as_meant() {
    let mut driver = Driver::with("n0 n1 n2 n3", &board());
    let domains = "domains:
- {name: nvl, level: nvlink, nodes: 'n[0-1]'}
- {name: r0, level: rack, nodes: 'n[0-2]'}
- {name: r1, level: rack, nodes: n3}
- {name: small, level: spine, domains: r0}
- {name: s0, level: spine, domains: 'r[0-1]'}
- {name: s1, level: spine, domains: 'r[0-1]'}";
    driver.domains(domains).unwrap();
    let node = driver.cluster.nodes_from(None).next().unwrap();
    assert_eq!(node.domains.join(" "), "nvl r0 s0");
    let chain: String = (0..17)
        .map(|at| format!("- {{name: s{at}, level: spine, domains: s{}}}\n", at + 1))
        .collect();
    let refusal =
        driver.domains(&format!("domains:\n{chain}- {{name: s17, level: rack}}")).unwrap_err();
    assert!(refusal.to_string().contains("over 16 deep"));
}

#[test]
fn a_gang_too_large_to_search_says_how_good_it_is() {
    let mut rng = fastrand::Rng::with_seed(1);
    let names = Vec::from_iter((0..600).map(|node| format!("n{node:03}")));
    let mut driver = Driver::default();
    let domains = (0..30).map(|rack| {
        format!("SwitchName=r{rack} Nodes=n[{:03}-{:03}]\n", 20 * rack, 20 * rack + 19)
    });
    driver.domains(&domains.collect::<String>()).unwrap();
    for name in &names {
        driver.register(name, pairs_on_two_sockets()).unwrap();
    }
    let whole = driver.allocate("whole", gang(1280, 1)).unwrap().placement.unwrap();
    assert!(whole.cost.optimal, "eight whole racks meet the bound");
    driver.release("whole");
    for name in &names {
        driver.ask(name, &format!(r#""gpus": {}, "node": "{name}""#, rng.usize(1..6)));
    }
    let rough = driver.allocate("rough", gang(1280, 1)).unwrap().placement.unwrap();
    assert!(
        !rough.cost.optimal
            && whole.cost.value <= rough.cost.lower_bound
            && rough.cost.lower_bound < rough.cost.value
    );
    assert!(rough.cost.value - rough.cost.lower_bound < rough.cost.value / 100);
}
