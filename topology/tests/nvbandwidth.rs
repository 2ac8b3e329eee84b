//! Laying nvbandwidth's output over a node. The samples follow its source, with made-up speeds.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use tightknit_topology::{Error, Topology, parse};

const NODE: &str = "      GPU0 GPU1 GPU2\nGPU0 X NV4 NV4\nGPU1 NV4 X NV4\nGPU2 NV4 NV4 X\n";

/// CUDA's device 0 is the last by address, and has no result with device 2.
const TEXT: &str = "nvbandwidth Version: v0.8
Built from Git version: v0.8

Device 0: NVIDIA A100 (00000000:9b:00)
Device 1: NVIDIA A100 (00000000:34:00)
Device 2: NVIDIA A100 (00000000:35:00)

Running host_to_device_memcpy_ce.
memcpy CE CPU(row) -> GPU(column) bandwidth (GB/s)
           0         1         2
 0     25.50     24.26     23.90

SUM host_to_device_memcpy_ce 73.66

Running device_to_device_memcpy_read_ce.
memcpy CE GPU(row) -> GPU(column) bandwidth (GB/s)
           0         1         2
 0       N/A     23.00       N/A
 1     24.00       N/A     93.50
 2       N/A     93.25       N/A

SUM device_to_device_memcpy_read_ce 233.75
";

const JSON: &str = r#"{
  "nvbandwidth" : {
    "GPU Device list" : ["0: NVIDIA A100 (00000000:9b:00): (node-a)",
      "1: NVIDIA A100 (00000000:34:00): (node-a)", "2: NVIDIA A100 (00000000:35:00): (node-a)"],
    "testcases" : [
      {"name": "device_to_device_memcpy_write_ce", "status": "Waived"},
      {"name": "device_to_device_memcpy_read_ce", "status": "Passed", "sum": 233.75,
       "bandwidth_matrix": [["N/A", "23", "N/A"], ["24", "N/A", "93.5"], ["N/A", "93.25", "N/A"]]}
    ]
  }
}"#;

fn laid_over(test: &str) -> Result<Topology, Error> {
    Ok(parse(NODE.as_bytes())?.with_p2p_test(test.as_bytes())?.topology)
}

#[test]
fn text_and_json_give_each_pair_its_slower_direction() {
    for test in [TEXT, JSON, &TEXT.replace('\n', "\r\n")] {
        let node = laid_over(test).unwrap();
        let speeds = Vec::from_iter(node.links().map(|(.., link)| link.megabytes_per_second()));
        assert_eq!(speeds, [Some(93_250), Some(23_000), None]);
        assert_eq!(node.link(0, 2).unwrap().weight(), 4 * node.link(0, 1).unwrap().weight());
    }
    let together = parse(format!("{NODE}\n{TEXT}").as_bytes()).unwrap();
    assert_eq!(together.topology, laid_over(TEXT).unwrap());
}

#[test]
fn a_matrix_pasted_alone_is_read_as_measured_bandwidth() {
    let matrix = "memcpy SM GPU(row) <- GPU(column) bandwidth (GB/s)
        0      1
 0    N/A  47.25
 1  48.00    N/A
";
    let node = parse(matrix.as_bytes()).unwrap().topology;
    assert_eq!(node.link(0, 1).unwrap().megabytes_per_second(), Some(47_250));

    // Copies both ways at once, and copies between nodes, are other figures.
    assert!(parse(matrix.replace("<-", "<->").as_bytes()).is_err());
    let between_nodes = format!("Running multinode_device_to_device_memcpy_write_sm.\n{matrix}");
    assert!(parse(between_nodes.as_bytes()).is_err());
}

#[test]
fn copies_to_the_host_are_no_links_between_gpus() {
    let one_gpu = "nvbandwidth Version: v0.6
Device 0: NVIDIA L4 (00000000:31:00)

Running device_to_host_memcpy_ce.
memcpy CE CPU(row) <- GPU(column) bandwidth (GB/s)
        0
 0  13.10

Waived:
";
    let error = parse(one_gpu.as_bytes()).unwrap_err().to_string();
    assert!(error.contains("no result of a test between GPUs"), "{error}");
    let beside_a_node = parse(format!("{NODE}\n{one_gpu}").as_bytes()).unwrap();
    assert_eq!(beside_a_node.topology, parse(NODE.as_bytes()).unwrap().topology);
}

#[test]
fn output_without_a_whole_matrix_is_refused_with_the_fix() {
    let until = |mark: &str| &TEXT[..TEXT.find(mark).unwrap()];
    for (test, fix) in [
        (until("Running device_to"), "run `nvbandwidth -t"),
        (until(" 2       N/A"), "cut off"),
        (&TEXT.replace("93.50", "fast"), "`fast` is not a speed"),
        (&JSON.replace("\"23\", ", ""), "must be square"),
        (&JSON.replace("read_ce", "").replace("device_to", ""), "run `nvbandwidth -t"),
    ] {
        let error = laid_over(test).unwrap_err().to_string();
        assert!(error.contains(fix), "{error}");
    }
}

proptest! {
    #![proptest_config(Config {
        rng_seed: RngSeed::Fixed(20),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn damaged_output_is_read_or_refused_in_words(
        is_json in any::<bool>(),
        start in 0..500usize,
        length in 0..60usize,
        filling in "[ 0-9.\n-]{0,6}",
    ) {
        let mut test = if is_json { JSON } else { TEXT }.to_owned();
        let start = test.len().saturating_sub(start);
        test.replace_range(start..test.len().min(start + length), &filling);
        match laid_over(&test) {
            Ok(node) => prop_assert!(node.links().all(|(.., link)| link.weight() > 0)),
            Err(error) => prop_assert!(!error.to_string().is_empty()),
        }
    }
}
