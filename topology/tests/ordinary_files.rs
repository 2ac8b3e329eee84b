//! What people really pass: other tools' output, odd but healthy machines, and files that hide a
//! part of the machine.

use tightknit_topology::shared::parse_host;
use tightknit_topology::{Check, Error, Reading, Severity, parse};

const PAIR: &str = "\tGPU0\tGPU1\nGPU0\t X \tPIX\nGPU1\tPIX\t X \n";
const LINKED_PAIR: &str = "\tGPU0\tGPU1\nGPU0\t X \tNV4\nGPU1\tNV4\t X \n";
const PIX_LEGEND: &str = "  PIX  = Connection traversing at most a single PCIe bridge\n";
const NVLINK_LEGEND: &str = "  NV#  = Connection traversing a bonded set of # NVLinks\n";
const TO_SWITCH: &str = r#"<nvlink target="fffffff:ff:ff.0" count="18" tclass="0x068000"/>"#;
const C2C: &str = r#"<c2c bw="44712" count="5"/>"#;

fn read(text: &str) -> Reading {
    parse(text.as_bytes()).unwrap_or_else(|error| panic!("{error}\n{text}"))
}

fn refusal(text: &str) -> String {
    parse(text.as_bytes()).unwrap_err().to_string()
}

fn warnings(reading: &Reading) -> String {
    reading.warnings.iter().map(|warning| format!("{warning}\n")).collect()
}

fn findings(reading: &Reading) -> Vec<(Severity, Check)> {
    reading.diagnose(None).iter().map(|finding| (finding.severity, finding.check)).collect()
}

fn first_link(reading: &Reading) -> String {
    reading.topology.link(0, 1).unwrap().to_string()
}

/// The card of GPU `index`, with `inside` in its `gpu` element.
fn card(index: usize, inside: &str) -> String {
    format!(
        r#"<pci busid="0000:1{index}:00.0" class="0x030200" vendor="0x10de" device="0x20b5"
                link_width="16"><gpu dev="{index}">{inside}</gpu></pci>"#
    )
}

fn nvlink_to(index: usize, count: u8) -> String {
    format!(r#"<nvlink target="0000:1{index}:00.0" count="{count}" tclass="0x030200"/>"#)
}

fn system(cpus: &[String]) -> String {
    let cpus: String = cpus.iter().map(|inside| format!("<cpu>{inside}</cpu>")).collect();
    format!("<system>{cpus}</system>")
}

fn speeds(title: &str, gigabytes: f64) -> String {
    format!(
        "Unidirectional {title} Matrix (GB/s)\nD\\D 0 1\n0 800 {gigabytes}\n1 {gigabytes} 800\n"
    )
}

#[test]
fn a_matrix_that_hides_nvlinks_gets_a_warning() {
    for hiding in [
        format!("$ nvidia-smi topo -mp\n{PAIR}"),
        format!("node-a# nvidia-smi topo --matrix_pci\n{PAIR}"),
        format!("{PAIR}Legend:\n{PIX_LEGEND}"),
    ] {
        assert!(warnings(&read(&hiding)).contains("hides any NVLinks"), "{hiding}");
    }
    for whole in [
        PAIR.to_owned(),
        format!("$ nvidia-smi topo -m\n{PAIR}{PIX_LEGEND}"),
        format!("{PAIR}{PIX_LEGEND}{NVLINK_LEGEND}"),
        format!("{LINKED_PAIR}{PIX_LEGEND}"),
    ] {
        assert_eq!(warnings(&read(&whole)), "", "{whole}");
    }
}

#[test]
fn of_both_matrices_the_one_with_nvlinks_is_read() {
    let pci_only = format!("$ nvidia-smi topo -mp\n{PAIR}");
    let whole = format!("$ nvidia-smi topo -m\n{LINKED_PAIR}");
    for paste in [format!("{pci_only}{whole}"), format!("{whole}{pci_only}")] {
        assert_eq!(read(&paste), read(LINKED_PAIR));
    }
}

#[test]
fn amd_gpus_are_refused_as_such() {
    let amd_card = |attributes: &str, inside: &str| {
        system(&[format!(r#"<pci busid="0000:41:00.0" {attributes}>{inside}</pci>"#)])
    };
    for text in [
        amd_card(r#"class="0x038000""#, r#"<gpu dev="0"/>"#),
        amd_card(r#"class="0x120000" vendor="0x1002""#, ""),
        amd_card(r#"class="0x030000" vendor="0x1002""#, ""),
        amd_card(r#"class="0x030000""#, r#"<gpu dev="0" gcn="gfx942"/>"#),
        amd_card(r#"class="0x030000""#, r#"<gpu dev="0"><xgmi target="0:42:0.0"/></gpu>"#),
        "== Link Type between two GPUs ==\n GPU0 GPU1\nGPU0 0 PCIE\nGPU1 PCIE 0\n".into(),
        "LINK TYPE TABLE:\n 0000:0c:00.0\n0000:0c:00.0 SELF\n".into(),
        r#"[{"gpu": 0, "links": [{"gpu": 1, "link_type": "XGMI"}]}]"#.into(),
    ] {
        assert_eq!(parse(text.as_bytes()), Err(Error::AmdGpus), "{text}");
    }
    let display = r#"<pci busid="0000:41:00.0" class="0x030000" vendor="0x1002"/>"#;
    assert_eq!(read(&system(&[card(0, "") + display])).topology.gpu_count(), 1);
}

#[test]
fn failures_and_other_tools_are_named() {
    let lost = "Unable to determine the device handle for GPU";
    for (text, message) in [
        (format!("{lost}3: 0000:c1:00.0: Unknown Error\n"), "cannot reach GPU3 (0000:c1:00.0"),
        (format!("{lost}0000:08:00.0: Unknown Error\n"), "cannot reach GPU 0000:08:00.0 (Unk"),
        (format!("{lost} 0000:08:00.0: GPU is lost.\n"), "cannot reach GPU 0000:08:00.0 (GPU"),
        ("GPU0 GPU1 GPU2\nFailed to run topology matrix\n".into(), "nvidia-smi itself failed"),
        ("Failed to initialize NVML: Driver/library version mismatch".into(), "reboot"),
        ("Failed to initialize NVML: Unknown Error".into(), "NVML did not start"),
        ("NVIDIA-SMI has failed because it couldn't communicate".into(), "cannot reach the driver"),
        ("bash: nvidia-smi: command not found".into(), "it is not installed"),
        ("# size count time algbw busbw\n8 2 30.1 0.00 0.00\n".into(), "nccl-tests"),
        ("node-a:7:7 [0] NCCL INFO Init COMPLETE".into(), "NCCL_TOPO_DUMP_FILE"),
        (r#"<graphs version="1"><graph id="0"/></graphs>"#.into(), "NCCL's graph file"),
        ("GPU 0: Simulated (UUID: GPU-5f1c)\n".into(), "another report of nvidia-smi"),
        ("3b:00.0 3D controller: NVIDIA Corporation\n".into(), "lspci"),
        ("JobID|AllocTRES\n1|gres/gpu=1\n".into(), "simulate --jobs"),
        ("a shopping list".into(), "no GPU matrix found"),
        (format!("NCCL INFO\n{}", &PAIR[..PAIR.len() - 12]), "cut off"),
    ] {
        assert!(refusal(&text).contains(message), "{text}: {}", refusal(&text));
    }
    let as_p2p_test = read(PAIR).with_p2p_test(b"# Avg bus bandwidth : 68.4\n").unwrap_err();
    assert!(as_p2p_test.to_string().contains("nccl-tests"));
    let beside_a_matrix = read(&format!("{lost}2: Unknown Error\n{PAIR}"));
    assert!(warnings(&beside_a_matrix).contains("cannot reach GPU2"));
}

#[test]
fn no_link_of_the_xml_is_dropped_in_silence() {
    let loose = "NVLinks of GPU0 have no usable target";
    for (inside, warning) in [
        (nvlink_to(0, 12), loose),
        (nvlink_to(7, 12), loose),
        (r#"<nvlink count="12"/>"#.into(), loose),
        (nvlink_to(1, 4), "GPU0 and GPU1 disagree on their link (NV4 and PHB)"),
        (r#"<mtlink target="0000:11:00.0"/>"#.into(), "the element `mtlink` is not read"),
    ] {
        let reading = read(&system(&[card(0, &inside) + &card(1, "")]));
        assert!(warnings(&reading).contains(warning), "{inside}: {}", warnings(&reading));
        assert_eq!(first_link(&reading), "PHB");
    }
    let to_power9 = r#"<nvlink target="0000:ff:00.0" count="3" tclass="0x068001"/>"#;
    let healthy = card(0, &(nvlink_to(1, 3) + to_power9)) + &card(1, &nvlink_to(0, 3));
    let healthy = read(&system(&[healthy]));
    assert_eq!(warnings(&healthy), "");
    assert_eq!(first_link(&healthy), "NV3");
}

#[test]
fn virtual_interfaces_are_not_nics() {
    let devices = |reading: &Reading| -> Vec<String> {
        reading.topology.nics().iter().filter_map(|nic| nic.device.clone()).collect()
    };
    let real =
        r#"<pci busid="0000:20:00.0" class="0x020700"><nic><net name="mlx5_3"/></nic></pci>"#;
    let virtual_ones = r#"<nic><net name="veth9a"/><net name="cali7f"/><net name="br-1c"/></nic>"#;
    let reading = read(&system(&[card(0, "") + virtual_ones, card(1, "") + real]));
    assert_eq!(devices(&reading), ["mlx5_3"]);
    assert!(warnings(&reading).contains("`veth9a` do not count as NICs; the file has 3"));
    let advice = &reading.diagnose(None)[0];
    assert_eq!(advice.check, Check::FarFromNics);
    assert_eq!(advice.gpus, [0]);

    let without_cards = r#"<nic><net name="eth0"/><net name="mlx5_0+mlx5_1"/></nic>"#;
    assert_eq!(
        devices(&read(&system(&[card(0, "") + without_cards]))),
        ["eth0", "mlx5_0", "mlx5_1"]
    );
}

#[test]
fn a_narrow_uplink_is_no_fault_where_c2c_joins_the_cpu() {
    let under_x1 = |inside: &str| {
        let bridge = r#"<pci busid="0000:01:00.0" class="0x060400" link_width="1">"#;
        read(&system(&[format!("{bridge}{}</pci>", card(0, inside))]))
    };
    assert_eq!(findings(&under_x1("")), [(Severity::Fault, Check::NarrowPcie)]);
    let grace = under_x1(C2C);
    assert_eq!(findings(&grace), []);
    assert_eq!(warnings(&grace), "");
    assert_eq!(findings(&read(&grace.topology.to_json())), []);
}

#[test]
fn unlike_cards_of_the_xml_are_not_compared() {
    let narrow = card(1, "").replace(r#"width="16""#, r#"width="8""#);
    let alike = read(&system(&[card(0, "") + &narrow]));
    assert_eq!(findings(&alike), [(Severity::Fault, Check::NarrowPcie)]);
    let unlike = read(&system(&[card(0, "") + &narrow.replace("0x20b5", "0x1eb8")]));
    assert_eq!(findings(&unlike), []);
    assert_eq!(unlike.topology.gpu(1).unwrap().model.as_deref(), Some("PCI device 0x1eb8"));
}

#[test]
fn one_host_is_read_from_a_dump_of_several() {
    let tray = |hash: &str, gpus: usize| {
        let cards: String = (0..gpus).map(|index| card(index, TO_SWITCH)).collect();
        format!(r#"<cpu host_hash="{hash}">{cards}</cpu>"#)
    };
    let rack = format!("<system>{}{}</system>", tray("0xa1", 2), tray("0xb2", 3));
    assert!(refusal(&rack).contains("it holds 2 hosts (0xa1, 0xb2); read one with"));
    let gpus_of = |host| parse_host(rack.as_bytes(), host).unwrap().topology.gpu_count();
    assert_eq!(["0xa1", "0xb2", "B2"].map(gpus_of), [2, 3, 3]);

    let one_tray = system(&[card(0, "")]);
    for (text, message) in [
        (rack.as_str(), "no host 0xc3; its hosts are 0xa1, 0xb2"),
        (&one_tray, "it has no `host_hash`"),
        (PAIR, "only NCCL's XML"),
    ] {
        let error = parse_host(text.as_bytes(), "0xc3").unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
}

#[test]
fn a_card_that_does_not_support_p2p_is_no_fault() {
    let with_status = |matrix: &str, status: &str| {
        read(&format!("{matrix}\nGPU0 GPU1\nGPU0 X {status}\nGPU1 {status} X\n"))
    };
    let advice = &with_status(PAIR, "GNS").diagnose(None)[0];
    assert_eq!(advice.severity, Severity::Advice);
    assert!(advice.fix.contains("GNS means that the card has no P2P"));
    let fault = [(Severity::Fault, Check::P2pOff)];
    assert_eq!(findings(&with_status(PAIR, "NS")), fault);
    assert_eq!(findings(&with_status(LINKED_PAIR, "GNS")), fault);
}

#[test]
fn p2p_that_is_slower_than_none_is_a_fault() {
    let tested = |with_p2p| {
        let test = speeds("P2P=Disabled Bandwidth", 12.0)
            + &speeds("P2P=Enabled Bandwidth (P2P Writes)", with_p2p);
        read(PAIR).with_p2p_test(test.as_bytes()).unwrap()
    };
    assert_eq!(findings(&tested(10.0)), []);
    assert_eq!(findings(&tested(0.6)), [(Severity::Fault, Check::P2pSlowerThanOff)]);
    assert!(tested(0.6).diagnose(None)[0].evidence.contains("20 times slower with P2P on"));
}

#[test]
fn of_writes_and_reads_the_writes_are_read() {
    let writes = speeds("P2P=Enabled Bandwidth (P2P Writes)", 26.0);
    let reads = speeds("P2P=Enabled Bandwidth (P2P Reads)", 21.0);
    let speed = |text: &str| read(text).topology.link(0, 1).unwrap().megabytes_per_second();
    assert_eq!(speed(&format!("{writes}{reads}")), Some(26_000));
    assert_eq!(speed(&format!("{reads}{writes}")), Some(26_000));
    assert_eq!(speed(&reads), Some(21_000));
    assert!(refusal(&format!("{writes}{reads}{writes}")).contains("a second run"));
}
