//! NCCL's XML and the P2P tests.

mod support;

use proptest::prelude::*;
use serde_json::{Value, json};
use support::*;
use tightknit_topology::{Reading, Weights, parse};

const THREE: &str = "GPU0 GPU1 GPU2\nGPU0 X NV2 NV2\nGPU1 NV2 X PIX\nGPU2 NV2 PIX X\n";

const NODE_SAMPLES: [&str; 7] = [
    "matrix/tabs.txt",
    "matrix/markdown.txt",
    "document/node.yaml",
    "document/node.json",
    "nccl-xml/dump.xml",
    "p2p/status.txt",
    "p2p/bandwidth.txt",
];

fn dump(reading: Reading) -> Value {
    serde_json::to_value(reading.topology).unwrap()
}

fn over_three(test: &str) -> Reading {
    parse(THREE.as_bytes()).unwrap().with_p2p_test(test.as_bytes()).unwrap()
}

#[test]
fn nccl_xml_gives_gpus_in_pci_order_with_their_paths() {
    let node = dump(parse(sample("nccl-xml/dump.xml").as_bytes()).unwrap());
    let first = json!({
        "index": 0,
        "cpu_affinity": "0-3,32",
        "numa": "0",
        "pci_address": "0000:11:00.0",
        "pcie_generation": 4,
        "pcie_width": 8,
    });
    assert_eq!(node["gpus"][0], first);
    assert_eq!(
        [&node["links"][0], &node["links"][3]],
        [&json!(["X", "NV4", "PXB", "PHB", "SYS"]), &json!(["PHB", "PHB", "PHB", "X", "NV12"])]
    );
    assert_eq!(
        [0, 1, 2].map(|nic| node["nics"][nic]["device"].as_str()),
        [Some("mlx5_0"), Some("mlx5_1"), None]
    );
    assert_eq!(node["nic_links"][1], json!(["PXB", "PXB", "PIX", "PHB", "SYS"]));
}

#[test]
fn nccl_xml_says_what_it_cannot_vouch_for() {
    let xml = sample("nccl-xml/dump.xml");
    let said = |text: &str| {
        parse(text.as_bytes()).unwrap().warnings.iter().map(ToString::to_string).collect::<String>()
    };
    assert_eq!(said(&format!("<!-- GPU0 and GPU1 share a switch -->\n{xml}")), "");
    assert!(said(&xml.replace("dev=\"4\"", "dev=\"7\"")).contains("dev 7 is GPU4 here"));
    assert!(said(&xml.replace("<gpu dev=\"2\"/>", "")).contains("did not use GPU2"));

    let narrow_uplink =
        xml.replacen("class=\"0x060400\"", "class=\"0x060400\" link_width=\"4\"", 1);
    let gpu = &dump(parse(narrow_uplink.as_bytes()).unwrap())["gpus"][1];
    assert_eq!([&gpu["pcie_width"], &gpu["pcie_max_width"]], [4, 16]);
}

#[test]
fn a_matrix_of_another_capability_is_not_taken_for_p2p_status() {
    let reading =
        parse(format!("{THREE}$ nvidia-smi topo -p2p n\n{}", sample("p2p/status.txt")).as_bytes())
            .unwrap();
    assert!(reading.warnings[0].to_string().contains("skipped `-p2p n`"));
    assert_eq!(reading.topology, parse(THREE.as_bytes()).unwrap().topology);
}

#[test]
fn a_pair_without_p2p_costs_a_trip_through_the_host_under_any_weights() {
    let status = sample("p2p/status.txt");
    let laid_over = over_three(&status);
    assert_eq!(dump(laid_over.clone())["weights"][0], json!([0, 166_667, 25_000]));
    assert_eq!(parse(format!("{THREE}\n{status}").as_bytes()).unwrap(), laid_over);
    assert_eq!(
        laid_over.topology.with_weights(&Weights::hadoop()).link(0, 1).unwrap().weight(),
        300
    );
}

#[test]
fn measured_bandwidth_is_read_in_pci_order_and_in_its_slower_direction() {
    let test = sample("p2p/bandwidth.txt");
    let node = dump(over_three(&test));
    assert_eq!(
        node["megabytes_per_second"],
        json!([[0, 40_100, 39_900], [40_100, 0, 5000], [39_900, 5000, 0]])
    );
    assert_eq!((&node["p2p"][1][2], &node["links"][1][2]), (&json!("NS"), &json!("PIX")));
    let prefixed: String = test.lines().map(|line| format!("0: {line}\r\n")).collect();
    for variant in [prefixed, test.to_lowercase(), test.replace('.', ",")] {
        assert_eq!(dump(over_three(&variant)), node, "{variant}");
    }
    let alone = parse(test.as_bytes()).unwrap();
    assert!(alone.warnings[0].to_string().contains("all are taken as SYS"));
    assert_eq!(dump(alone)["weights"][1], json!([166_667, 0, 1_333_336]));
}

#[test]
fn broken_sources_are_refused_with_their_place_and_cause() {
    let xml = sample("nccl-xml/dump.xml");
    let status = sample("p2p/status.txt");
    let test = sample("p2p/bandwidth.txt");
    let gpus: String =
        (0..129).map(|bus| format!(r#"<pci busid="0:{bus:x}:0.0" class="0x030200"/>"#)).collect();
    for (input, message) in [
        (xml.replace("</system>", ""), "cut off before `</system>`"),
        (xml.repeat(2), "a second `<system>`"),
        (format!("{THREE}{xml}"), "both XML and a matrix"),
        (format!("{xml}{status}"), "covers 3 GPUs but the node has 5"),
        (format!("links: [[X]]\n{status}"), "bad YAML"),
        (xml.replacen("</pci>", "", 1), "bad XML: line 16"),
        (xml.replacen("count=\"4\"", "count=\"-4\"", 1), "line 5: `count` is `-4`"),
        (xml.replace("0000:14:00.0", "0000:12:00.0"), "two GPUs have the address"),
        (format!("<system><cpu>{gpus}"), "at most 128 GPUs"),
        (format!("<system><cpu>{}", "<pci>".repeat(1 << 20)), "nested over 32 deep"),
        (status.replacen("U\n", "MAYBE\n", 1), "line 3, column 19: `MAYBE` is no P2P status"),
        (status[..status.len() - 3].into(), "cut off"),
        (test.replace("39.90", "-1"), "line 13, column 23: `-1` is not a speed"),
        (test.replace("  39.90", ""), "line 13"),
        (test[..test.find("Unidirectional").unwrap()].into(), "cut off before"),
        (test.repeat(2), "a second run"),
    ] {
        let error = parse(input.as_bytes()).unwrap_err().to_string();
        assert!(error.contains(message), "wanted {message:?}, got {error:?}");
    }
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn a_damaged_source_is_refused_or_gives_a_node_that_dumps_and_reads_back(edits in edits()) {
        for name in NODE_SAMPLES {
            prop_assert!(parse(sample(name).as_bytes()).is_ok(), "{name}");
            damage(&sample(name), &edits, |input| {
                let Ok(Reading { topology, .. }) = parse(input) else { return false };
                assert_eq!(parse(topology.to_json().as_bytes()).unwrap().topology, topology);
                true
            });
        }
    }

    #[test]
    fn a_faster_pair_of_one_type_never_weighs_more(speeds in prop::array::uniform3(1u32..90_000)) {
        let [a, b, c] = speeds.map(|speed| f64::from(speed) / 100.0);
        let test = format!(
            "Unidirectional P2P=Enabled Bandwidth\nD\\D 0 1 2\n\
             0 1 {a} {b}\n1 {a} 1 {c}\n2 {b} {c} 1\n"
        );
        let topology = parse(test.as_bytes()).unwrap().topology;
        let fastest = f64::from(speeds.into_iter().max().unwrap());
        let weights: Vec<u32> = topology.links().map(|(_, _, link)| link.weight()).collect();
        for (first, second) in [(0, 1), (1, 2), (2, 0)] {
            prop_assert!(speeds[first] < speeds[second] || weights[first] <= weights[second]);
            let exact = (166_667.0 * fastest / f64::from(speeds[first])).min(1e9);
            prop_assert!((0.7..1.42).contains(&(f64::from(weights[first]) / exact)));
        }
    }
}
