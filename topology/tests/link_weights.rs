//! What a link weighs when it has no P2P, and when it was measured.

mod support;

use proptest::prelude::*;
use serde_json::{Value, json};
use support::*;
use tightknit_topology::{Check, Reading, Topology, Weights, parse};

fn matrix<T>(count: usize, cell: impl Fn(usize, usize) -> T) -> Vec<Vec<T>> {
    (0..count).map(|a| (0..count).map(|b| cell(a.min(b), a.max(b))).collect()).collect()
}

fn read(document: &Value) -> Reading {
    let reading = parse(document.to_string().as_bytes()).unwrap();
    assert_eq!(reading.warnings, []);
    assert_eq!(parse(reading.topology.to_json().as_bytes()).unwrap(), reading);
    reading
}

fn weights(node: &Topology) -> Vec<u32> {
    node.links().map(|(_, _, link)| link.weight()).collect()
}

fn weight(node: &Topology, a: usize, b: usize) -> u32 {
    node.link(a, b).unwrap().weight()
}

fn profile(text: &str) -> Weights {
    Weights::parse(text.as_bytes()).unwrap().0
}

/// Eight GPUs on two sockets, in pairs that are joined by `pair`.
fn links(pair: &'static str) -> Vec<Vec<&'static str>> {
    matrix(8, |a, b| match a ^ b {
        0 => "X",
        1 => pair,
        2 | 3 => "NODE",
        _ => "SYS",
    })
}

/// NVLink pairs. `speed` gets each pair with its healthy bandwidth.
fn measured(speed: impl Fn(usize, usize, u32) -> u32) -> Topology {
    let speeds = matrix(8, |a, b| match a ^ b {
        0 => 0,
        1 => speed(a, b, 80_000),
        2 | 3 => speed(a, b, 8000),
        _ => speed(a, b, 6000),
    });
    read(&json!({"links": links("NV4"), "megabytes_per_second": speeds})).topology
}

#[test]
fn a_slow_link_weighs_more_in_the_unit_of_each_profile() {
    for (pair, percent, default, hadoop) in [
        ((0, 1), 80, 12_500, 60),
        ((0, 1), 60, 25_000, 120),
        ((0, 1), 50, 25_000, 120),
        ((0, 1), 25, 50_000, 240),
        // No faster than the paths within a socket, and then far slower than those across.
        ((0, 1), 10, 125_000, 480),
        ((0, 1), 1, 1_600_000, 7680),
        ((0, 2), 50, 333_334, 600),
        ((0, 4), 25, 666_668, 1200),
    ] {
        let node =
            measured(|a, b, speed| if (a, b) == pair { speed * percent / 100 } else { speed });
        let healthy = measured(|_, _, speed| speed);
        for (profile, expected) in [(Weights::default(), default), (Weights::hadoop(), hadoop)] {
            let node = node.clone().with_weights(&profile);
            for (a, b, link) in healthy.clone().with_weights(&profile).links() {
                let expected = if (a, b) == pair { expected } else { link.weight() };
                assert_eq!(weight(&node, a, b), expected, "{pair:?} at {percent} %: {a}-{b}");
            }
        }
    }
}

#[test]
fn nvlinks_that_are_no_faster_than_pcie_weigh_as_much() {
    let node = measured(|a, b, speed| if a ^ b == 1 { 8100 } else { speed });
    assert_eq!([weight(&node, 0, 1), weight(&node, 0, 2)], [125_000, 125_000]);
}

#[test]
fn a_slow_pair_that_a_ring_can_avoid_keeps_its_weight() {
    let mut document = serde_json::to_value(Topology::simulated_mesh()).unwrap();
    document["weights"].take();
    document["megabytes_per_second"] = json!(matrix(8, |a, b| match (a, b) {
        (0, 5) => 4000,
        (0, 6) => 8000,
        _ => 0,
    }));
    let mesh = read(&document).topology;
    assert_eq!([weight(&mesh, 0, 5), weight(&mesh, 0, 6)], [166_667, 166_667]);
}

#[test]
fn a_measurement_is_kept_and_shown_as_given() {
    let node = measured(|a, _, speed| speed + a as u32);
    assert_eq!(node.link(6, 7).unwrap().megabytes_per_second(), Some(80_006));
    assert!(node.to_table().contains("4 NVLinks, measured at 80 to 80.006 GB/s"));
}

#[test]
fn without_p2p_a_shared_switch_is_the_costliest_path() {
    let off = matrix(8, |_, _| "NS");
    let node = read(&json!({"links": links("PIX"), "p2p": off})).topology;
    for (profile, expected) in [
        (Weights::default(), [250_000, 125_000, 166_667]),
        (Weights::hadoop(), [600, 200, 300]),
        (profile("{NV1: 1, PIX: 2, PXB: 3, PHB: 4, NODE: 5, SYS: 6}"), [10, 5, 6]),
    ] {
        let node = node.clone().with_weights(&profile);
        assert_eq!([1, 2, 4].map(|other| weight(&node, 0, other)), expected);
    }
}

#[test]
fn a_model_says_that_there_is_no_p2p_unless_a_test_finds_it() {
    let bare = read(&json!({"links": links("PIX")})).topology;
    for (model, expected) in [
        ("NVIDIA GeForce RTX 4090", 250_000),
        ("NVIDIA-GeForce-RTX-3080-Ti", 250_000),
        ("rtx5090d", 250_000),
        ("GeForce GTX 1080 Ti", 83_333),
        ("NVIDIA RTX 4000 Ada Generation", 83_333),
        ("NVIDIA RTX 5880 Ada Generation", 83_333),
        ("NVIDIA RTX A6000", 83_333),
    ] {
        let gpus = vec![json!({"model": model}); 8];
        let node = read(&json!({"gpus": gpus, "links": links("PIX")})).topology;
        assert_eq!(weight(&node, 0, 1), expected, "{model}");
        assert_eq!(bare.clone().with_model(Some(model)).unwrap(), node);
        assert_eq!(node.with_model(None).unwrap(), bare);

        let works = matrix(8, |_, _| "OK");
        let tested = read(&json!({"gpus": gpus, "links": links("PIX"), "p2p": works}));
        assert_eq!(weights(&tested.topology), weights(&bare), "{model}");
        let bridged = read(&json!({"gpus": gpus, "links": links("NV4")})).topology;
        assert_eq!(weight(&bridged, 0, 1), 12_500, "{model}");
    }
}

#[test]
fn a_fact_that_comes_later_keeps_the_unit_of_the_listed_weights() {
    let bare = read(&json!({"links": links("PIX")})).topology;
    for (profile, expected) in [
        (Weights::hadoop(), [600, 200]),
        (profile("{NV1: 1, PIX: 10, PXB: 11, PHB: 12, NODE: 15, SYS: 20}"), [30, 15]),
    ] {
        let node = bare.clone().with_weights(&profile).with_model(Some("RTX 4090")).unwrap();
        assert_eq!([weight(&node, 0, 1), weight(&node, 0, 2)], expected);
    }
}

#[test]
fn the_doctor_says_when_unknown_p2p_matters() {
    let of_model = |model: &str| vec![json!({"model": model}); 8];
    let one_switch = matrix(4, |a, b| if a == b { "X" } else { "PIX" });
    for (document, expected) in [
        (json!({"links": links("PIX")}), vec![Check::P2pUnknown]),
        (json!({"links": links("PIX"), "p2p": matrix(8, |_, _| "OK")}), vec![]),
        (json!({"links": links("PIX"), "gpus": of_model("L40S")}), vec![]),
        (json!({"links": links("PIX"), "gpus": of_model("RTX 4090")}), vec![Check::P2pOff]),
        (json!({"links": links("PHB")}), vec![]),
        (json!({"links": links("NV4")}), vec![]),
        (json!({"links": one_switch}), vec![]),
    ] {
        let findings = read(&document).diagnose(None);
        let checks: Vec<Check> = findings.iter().map(|finding| finding.check).collect();
        assert_eq!(checks, expected, "{document}");
    }
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn noise_changes_no_weight_at_any_nominal_bandwidth(
        nominal_percent in 5u32..2000,
        slow_divisor in prop::sample::select(vec![1, 2, 4]),
        noise_permille in prop::collection::vec(990u32..=1010, 64),
    ) {
        let healthy_or_slow = |a, b, speed| if a + b == 1 { speed / slow_divisor } else { speed };
        let exact = measured(healthy_or_slow);
        let noisy = measured(|a, b, speed| {
            healthy_or_slow(a, b, speed) * nominal_percent / 100 * noise_permille[8 * a + b] / 1000
        });
        prop_assert_eq!(weights(&noisy), weights(&exact));
        if slow_divisor == 1 {
            let unmeasured = read(&json!({"links": links("NV4")})).topology;
            prop_assert_eq!(weights(&noisy), weights(&unmeasured));
        }
    }

    #[test]
    fn any_speeds_give_weights_that_read_back_and_never_beat_the_labels(
        exponents in prop::collection::vec(0u32..=8, 64),
    ) {
        let node = measured(|a, b, _| 10u32.pow(exponents[8 * a + b]));
        for (a, b, link) in node.links() {
            prop_assert!(link.weight() >= Weights::default().weight(link.kind()), "{a}-{b}");
        }
    }
}
