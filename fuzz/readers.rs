//! Feeds one of the readers, and every dump of what it accepts. `FUZZ_READER` names a folder of
//! `seeds`; the seeds steer the fuzzer to that format.
#![no_main]

use std::sync::LazyLock;

use tightknit_topology::{Domains, Severity, Topology, Weights, parse};

static READER: LazyLock<String> =
    LazyLock::new(|| std::env::var("FUZZ_READER").expect("fuzz/run sets it"));

libfuzzer_sys::fuzz_target!(|input: &[u8]| match READER.as_str() {
    "weights" => weights(input),
    "slurm" | "slurm-yaml" | "ibnetdiscover" | "domains" => domains(input),
    _ => node(input),
});

fn node(input: &[u8]) {
    let Ok(reading) = parse(input) else { return };
    let node = &reading.topology;
    for dump in [node.to_json(), node.to_yaml()] {
        assert_eq!(&parse(dump.as_bytes()).unwrap().topology, node);
    }
    // Compared with itself, a node has no fault.
    let findings = reading.diagnose(Some(&reading));
    assert!(findings.iter().all(|finding| finding.severity == Severity::Advice));
    std::hint::black_box([
        node.to_coloured_table(),
        node.to_svg(&[0]),
        node.to_dot(&[0]),
        node.to_gres_conf(),
    ]);
}

fn domains(input: &[u8]) {
    let Ok((domains, _)) = Domains::parse(input) else { return };
    // Large ranges are slow but hide nothing new.
    if domains.iter().map(|domain| domain.nodes.len()).sum::<usize>() < 10_000 {
        for dump in [domains.to_json(), domains.to_yaml()] {
            assert_eq!(Domains::parse(dump.as_bytes()).unwrap().0, domains);
        }
        std::hint::black_box([domains.to_table(), domains.to_dot()]);
    }
}

fn weights(input: &[u8]) {
    if let Ok((weights, _)) = Weights::parse(input) {
        let mesh = Topology::simulated_mesh().with_weights(&weights);
        assert!(mesh.links().all(|(_, _, link)| link.weight() <= 1_000_000_000));
    }
}
