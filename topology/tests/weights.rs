//! Link types and what they weigh.

mod support;

use proptest::prelude::*;
use tightknit_topology::{LinkType, Weights};

fn weights_of<const N: usize>(weights: &Weights, names: [&str; N]) -> [u32; N] {
    names.map(|name| weights.weight(name.parse().unwrap()))
}

#[test]
fn listed_types_parse_from_their_labels_best_first() {
    let all: Vec<LinkType> = LinkType::all().collect();
    assert!(all.is_sorted() && all.len() == 23);
    assert!(all.iter().all(|kind| kind.to_string().to_lowercase().parse() == Ok(*kind)));
    for name in ["", "X", "NV", "NV0", "NV+1", "NV201", "P2PLinkNVLink", "NIC0"] {
        assert!(name.parse::<LinkType>().is_err(), "{name}");
    }
}

#[test]
fn hadoops_names_and_weights() {
    let names = [
        "P2PLinkNVLink1",
        "P2PLinkNVLink9",
        "P2PLinkSameCPUSocket",
        "P2PLinkCrossCPUSocket",
        "P2PLinkSingleSwitch",
        "P2PLinkMultiSwitch",
    ];
    assert_eq!(weights_of(&Weights::hadoop(), names), [90, 10, 200, 300, 600, 1200]);
    assert_eq!(
        weights_of(&Weights::hadoop(), ["NV2", "NV18", "PHB", "NODE", "SOC"]),
        [80, 10, 200, 200, 300]
    );
}

#[test]
fn default_weights_rise_strictly_from_the_widest_nvlink_to_the_socket_link() {
    let kinds = (19..=200).rev().filter_map(LinkType::nvlink).chain(LinkType::all());
    let weights: Vec<u32> = kinds.map(|kind| Weights::default().weight(kind)).collect();
    assert!(weights.is_sorted_by(|a, b| a < b), "{weights:?}");
}

#[test]
fn a_sites_file_overrides_its_base() {
    let (weights, warnings) =
        Weights::parse(b"base: hadoop\r\npix: 150\r\nNV2: 7.0 # measured\r\n").unwrap();
    assert_eq!(
        (weights_of(&weights, ["PIX", "NV2", "NV3", "SYS"]), warnings.len()),
        ([150, 7, 70, 300], 0)
    );
}

#[test]
fn without_a_base_gaps_are_filled_aloud() {
    let (weights, warnings) =
        Weights::parse(b"NV1: 9\nNV4: 3\nP2PLinkSameCPUSocket: 20\nPIX: 10\nSYS: 30\n").unwrap();
    assert_eq!(weights_of(&weights, ["NV2", "NV18", "PHB", "NODE", "PXB"]), [9, 3, 20, 20, 90_909]);
    assert!(warnings[0].to_string().contains("leave out PXB, so"), "{warnings:?}");
}

#[test]
fn a_bad_file_is_refused() {
    for (file, message) in [
        ("NV1: -1", "is negative"),
        ("NV1: 1.5", "is not a whole number"),
        ("NV1: 1e10", "is too large"),
        ("NVL: 1", "unknown link label `NVL`"),
        ("SYS: 1\nSOC: 2", "is given both"),
        ("SYS: 1\nSYS: 2", "duplicate"),
        ("base: slurm", "is not `default` or `hadoop`"),
        ("# nothing", "the file is empty"),
        ("- 1", "bad YAML"),
    ] {
        let error = Weights::parse(file.as_bytes()).unwrap_err().to_string();
        assert!(error.contains(message), "{file}: {error}");
    }
}

proptest! {
    #![proptest_config(support::seeded(128))]

    #[test]
    fn listed_weights_are_the_ones_in_force(
        listed in prop::collection::btree_map(
            prop::sample::select(Vec::from_iter(LinkType::all())),
            0u32..=1_000_000_000,
            1..23,
        ),
    ) {
        let file: String =
            listed.iter().map(|(kind, weight)| format!("{kind}: {weight}\n")).collect();
        let (weights, _) = Weights::parse(file.as_bytes()).unwrap();
        prop_assert!(listed.iter().all(|(&kind, &weight)| weights.weight(kind) == weight));
    }
}
