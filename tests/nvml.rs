//! Live discovery and health, against the fake NVML.

mod support;

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::symlink;
use std::process::{Child, Stdio};
use std::sync::mpsc;

use serde_json::{Value, json};
use support::fakes::{Fakes, IMEX_CHANNEL, NVML, OLD_NVML};
use support::*;
use tightknit_topology::Topology;

fn topo(fakes: &Fakes, machine: &str) -> Value {
    run(&mut fakes.tightknit("topo --format json", machine), "").json()
}

fn findings(fakes: &Fakes, machine: &str) -> Value {
    let report: Value = serde_json::from_str(
        &run(&mut fakes.tightknit("doctor --format json", machine), "").stdout,
    )
    .unwrap();
    let brief = |finding: &Value| json!([finding["severity"], finding["check"], finding["gpus"]]);
    report["findings"].as_array().unwrap().iter().map(brief).collect()
}

#[test]
fn a_cube_mesh_is_read_with_every_fact() {
    let fakes = Fakes::build(&[NVML]);
    let mesh = topo(&fakes, "mesh");
    assert_eq!(mesh["links"], serde_json::to_value(Topology::simulated_mesh()).unwrap()["links"]);
    let gpu = json!({
        "index": 5, "uuid": "GPU-fake-5", "model": "Simulated GPU", "cpu_affinity": "16-31,80-95", "numa": "1",
        "memory_mib": 81_920, "pci_address": "0000:15:00.0", "minor": 2,
        "pcie_generation": 4, "pcie_width": 16, "pcie_max_width": 16,
    });
    assert_eq!(mesh["gpus"][5], gpu);
    assert_eq!(run(&mut tightknit("topo - --format json"), &mesh.to_string()).json(), mesh);
    assert_eq!(findings(&fakes, "mesh"), json!([]));
    let gres = run(&mut fakes.tightknit("topo --format gres", "mesh"), "").succeeded();
    assert!(gres.starts_with("Name=gpu File=/dev/nvidia7 Links=-1,1,1,2,2,0,0,0\n"), "{gres}");
    run(&mut fakes.tightknit("topo", "none"), "").failed(2, "the driver counts 0 GPUs");
}

#[test]
fn nvswitch_counts_active_links_and_only_a_wider_fabric_has_an_id() {
    let fakes = Fakes::build(&[NVML]);
    let board = topo(&fakes, "switch");
    assert_eq!(
        (&board["links"][0], &board["gpus"][0]["fabric"]),
        (&json!(["X", "NV18", "NV18", "NV17"]), &Value::Null)
    );
    assert_eq!(findings(&fakes, "switch"), json!([["fault", "fewer_nvlinks", [3]]]));
    let fabric = json!({"cluster_uuid": "abababab-abab-abab-abab-abababababab", "clique_id": 7});
    assert_eq!(topo(&fakes, "fabric")["gpus"][2]["fabric"], fabric);
}

#[test]
fn a_pcie_box_shows_its_paths_its_broken_pair_and_its_narrow_link() {
    let fakes = Fakes::build(&[NVML]);
    let node = topo(&fakes, "pcie");
    assert_eq!(node["links"][0], json!(["X", "PIX", "PXB", "PHB", "NODE", "SYS", "SYS", "SYS"]));
    assert_eq!([&node["weights"][0][1], &node["weights"][2][3]], [250_000, 83_333]);
    assert_eq!(
        findings(&fakes, "pcie"),
        json!([["fault", "p2p_off", [0, 1]], ["fault", "narrow_pcie", [6]]])
    );
}

#[test]
fn a_gpu_in_mig_mode_is_shown_but_never_granted_whole() {
    let fakes = Fakes::build(&[NVML]);
    let node = topo(&fakes, "mig");
    assert_eq!(node["gpus"][0]["withheld"], "mig");
    assert_eq!(findings(&fakes, "mig"), json!([]));
    run(&mut fakes.tightknit("place --gpus 4", "mig"), "")
        .failed(1, "GPU0 is withheld: it is in MIG mode");

    let mut service = Service::stopped();
    service.start("");
    service.call("PUT", "/v1/nodes/a", &node.to_string());
    assert_eq!(service.allocate(3).containers[0].gpus, [1, 2, 3]);
    let refusal = service.call("POST", "/v1/allocations", r#"{"gpus": 1}"#).body;
    assert_eq!(
        refusal["detail"],
        "0 of 1 nodes fit: 1 has too many GPUs withheld (in MIG mode, time-sliced or lost)"
    );

    for instance in ["gone-100", "gone-102", "gone-103"] {
        fakes.stage(instance, "");
    }
    assert_eq!(findings(&fakes, "mig"), json!([["advice", "withheld", [0]]]));
}

#[test]
fn an_old_driver_costs_only_the_facts_that_it_lacks() {
    let node = topo(&Fakes::build(&[OLD_NVML]), "fabric");
    assert_eq!(
        (&node["links"][0][1], &node["gpus"][0]["memory_mib"]),
        (&json!("NV18"), &json!(16_384))
    );
    assert!(node["gpus"][0]["fabric"].is_null() && node["p2p"].is_null());
}

#[test]
fn a_gpu_that_vanishes_costs_only_itself() {
    let fakes = Fakes::build(&[NVML]);
    fs::write(fakes.path("lost-1"), "").unwrap();
    let node = topo(&fakes, "fabric");
    assert_eq!(
        (&node["gpus"][1]["withheld"], &node["links"][0]),
        (&json!("lost"), &json!(["X", "SYS", "NV18", "NV18"]))
    );
    assert_eq!(findings(&fakes, "fabric"), json!([["fault", "withheld", [1]]]));
    assert_eq!(
        run(&mut fakes.tightknit("place --gpus 3 --format json", "fabric"), "").json()["gpus"],
        json!([0, 2, 3])
    );
}

#[test]
fn nics_and_their_nearness_come_from_sysfs() {
    let fakes = Fakes::build(&[NVML]);
    let switch = "pci0000:00/0000:00:01.0/0000:01:00.0";
    for (link, device, numa) in [
        ("bus/pci/devices/0000:10:00.0", format!("{switch}/0000:02:00.0/0000:10:00.0"), 0),
        (
            "bus/pci/devices/0000:11:00.0",
            format!("{switch}/0000:02:01.0/0000:03:00.0/0000:04:00.0/0000:11:00.0"),
            0,
        ),
        ("bus/pci/devices/0000:12:00.0", "pci0000:00/0000:00:02.0/0000:12:00.0".into(), 0),
        ("bus/pci/devices/0000:13:00.0", "pci0000:40/0000:40:01.0/0000:13:00.0".into(), 0),
        ("class/infiniband/mlx5_2/device", format!("{switch}/0000:02:02.0/0000:20:00.0"), 0),
        ("class/infiniband/mlx5_10/device", "pci0000:80/0000:80:01.0/0000:81:00.0".into(), 1),
    ] {
        let (link, device) = (fakes.path("sys").join(link), fakes.path("sys/devices").join(device));
        fs::create_dir_all(&device)
            .and_then(|()| fs::create_dir_all(link.parent().unwrap()))
            .unwrap();
        fs::write(device.join("numa_node"), format!("{numa}\n"))
            .and_then(|()| symlink(device, link))
            .unwrap();
    }
    let node = topo(&fakes, "fabric");
    assert_eq!(
        node["nics"],
        json!([{"name": "NIC0", "device": "mlx5_2"}, {"name": "NIC1", "device": "mlx5_10"}])
    );
    assert_eq!(
        node["nic_links"],
        json!([["PIX", "PXB", "PHB", "NODE"], ["SYS", "SYS", "SYS", "SYS"]])
    );
}

struct Health(Child, mpsc::Receiver<Value>);

impl Health {
    fn start(fakes: &Fakes, options: &str) -> Self {
        let mut command = fakes.tightknit(&format!("health --probe-seconds 1 {options}"), "fabric");
        let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
        let (lines, (sender, changes)) =
            (BufReader::new(child.stdout.take().unwrap()).lines(), mpsc::channel());
        std::thread::spawn(move || {
            lines
                .map_while(Result::ok)
                .try_for_each(|line| sender.send(serde_json::from_str(&line).unwrap()))
        });
        Self(child, changes)
    }

    #[track_caller]
    fn expect(&self, gpu: usize, state: &str, reason: &str) {
        let change = self.1.recv_timeout(DEADLINE).unwrap();
        assert!(
            change["gpu"] == gpu
                && change["state"] == state
                && change["reason"].as_str().unwrap().contains(reason),
            "{change}"
        );
    }
}

impl Drop for Health {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

#[test]
fn each_kind_of_fault_changes_only_its_own_gpu() {
    let fakes = Fakes::build(&[NVML]);
    let health = Health::start(&fakes, "--hardware 63");
    let raise = |gpu: usize, xid: u32| {
        let file = fakes.path(&format!("xid-{gpu}"));
        fs::write(&file, xid.to_string()).unwrap();
        eventually(|| !file.exists());
    };
    (0..4).for_each(|gpu| health.expect(gpu, "healthy", "answered a probe"));
    raise(0, 31);
    raise(1, 79);
    health.expect(1, "faulty", "Xid 79");
    raise(2, 94);
    health.expect(2, "suspect", "Xid 94");
    health.expect(2, "healthy", "answered a probe");

    fs::write(fakes.path("lost-3"), "").unwrap();
    health.expect(3, "suspect", "fell off the bus");
    fs::remove_file(fakes.path("lost-3")).unwrap();
    health.expect(3, "healthy", "answered a probe");
    raise(3, 63);
    health.expect(3, "faulty", "Xid 63");
}

#[test]
fn without_events_health_says_that_it_only_probes() {
    let fakes = Fakes::build(&[OLD_NVML]);
    fs::write(fakes.path("lost-1"), "").unwrap();
    let health = Health::start(&fakes, "");
    health.expect(0, "healthy", "only probes are used");
    health.expect(1, "suspect", "fell off the bus");
}

/// The file that stages each fault on GPU 1, its content, the doctor's check, and the reason.
const DRIVER_FAULTS: [(&str, &str, &str, &str); 10] = [
    ("fabric-1", "not-started", "fabric", "fabric registration has not started"),
    ("fabric-1", "in-progress", "fabric", "fabric registration is still in progress"),
    ("fabric-1", "failed", "fabric", "fabric registration failed with NVML error 10"),
    ("fabric-1", "unhealthy", "fabric", "fabric is unhealthy"),
    ("fabric-1", "bad-route", "fabric", "fabric is unhealthy"),
    ("remap-1", "pending", "remapped_rows", "row remap is pending"),
    ("remap-1", "failed", "remapped_rows", "row remap has failed"),
    ("retire-1", "", "remapped_rows", "page retirement is pending"),
    ("recovery-1", "1", "recovery_action", "recovery action is a GPU reset"),
    ("recovery-1", "42", "recovery_action", "recovery action is number 42"),
];

#[test]
fn a_gpu_that_cannot_run_cuda_or_needs_a_reset_is_named_and_never_used() {
    let fakes = Fakes::build(&[NVML]).with_own_uuids();
    for (file, content, check, reason) in DRIVER_FAULTS {
        fakes.stage(file, content);
        assert_eq!(findings(&fakes, "fabric"), json!([["fault", check, [1]]]), "{reason}");
        let doctor = run(&mut fakes.tightknit("doctor", "fabric"), "").failed(1, "1 fault").stdout;
        assert!(doctor.contains(reason) && !doctor.contains("Best set of 4"), "{doctor}");

        let placed = run(&mut fakes.tightknit("place --gpus 3 --format json", "fabric"), "");
        assert_eq!(placed.json()["gpus"], json!([0, 2, 3]));
        run(&mut fakes.tightknit("run --gpus 4 -- true", "fabric"), "")
            .failed(1, "the driver reports a fault on GPU 1")
            .failed(1, reason);
        fakes.unstage(file);
    }
}

#[test]
fn a_new_watcher_finds_the_drivers_faults_and_sees_them_mended() {
    let fakes = Fakes::build(&[NVML]);
    fakes.stage("remap-1", "pending");
    let health = Health::start(&fakes, "");
    health.expect(0, "healthy", "answered a probe");
    health.expect(1, "faulty", "row remap is pending");
    health.expect(2, "healthy", "answered a probe");
    health.expect(3, "healthy", "answered a probe");

    fakes.stage("remap-1", "failed");
    health.expect(1, "faulty", "row remap has failed");
    fakes.unstage("remap-1");
    health.expect(1, "healthy", "answered a probe");
    fakes.stage("fabric-2", "in-progress");
    health.expect(2, "faulty", "still in progress");
}

#[test]
fn the_drivers_recovery_action_decides_the_xids_that_do_not_tell() {
    let fakes = Fakes::build(&[NVML]);
    fakes.stage("recovery-3", "unknown");
    let health = Health::start(&fakes, "");
    for gpu in 0..4 {
        health.expect(gpu, "healthy", "answered a probe");
    }
    for harmless in ["145", "109"] {
        fakes.stage("xid-0", harmless);
        health.expect(0, "suspect", &format!("Xid {harmless}"));
        health.expect(0, "healthy", "answered a probe");
    }

    fakes.stage("recovery-1", "1");
    health.expect(1, "faulty", "recovery action is a GPU reset");
    fakes.stage("xid-1", "154");
    eventually(|| !fakes.path("xid-1").exists());
    // GPU 1 is probed again meanwhile, and must stay out.
    fakes.stage("xid-2", "94");
    health.expect(2, "suspect", "Xid 94");
    health.expect(2, "healthy", "answered a probe");

    fakes.stage("xid-3", "154");
    health.expect(3, "faulty", "Xid 154");
}

#[test]
fn an_xid_counts_against_the_gpu_that_its_event_names() {
    let fakes = Fakes::build(&[NVML]);
    let health = Health::start(&fakes, "");
    for gpu in 0..4 {
        health.expect(gpu, "healthy", "answered a probe");
    }
    fakes.stage("stray-xid-2", "79");
    health.expect(2, "faulty", "Xid 79");
}

#[test]
fn a_fabric_that_spans_nodes_needs_an_imex_channel() {
    let fakes = Fakes::build(&[NVML]);
    assert_eq!(findings(&fakes, "fabric"), json!([]));
    fakes.unstage(IMEX_CHANNEL);
    assert_eq!(findings(&fakes, "fabric"), json!([["advice", "no_imex_channel", [0, 1, 2, 3]]]));
    assert_eq!(findings(&fakes, "hgx"), json!([]));
}

#[test]
fn nvlinks_that_sleep_still_count() {
    let fakes = Fakes::build(&[NVML]);
    fakes.stage("asleep-1", "");
    assert_eq!(topo(&fakes, "fabric")["links"][1], json!(["NV18", "X", "NV18", "NV18"]));
}

#[test]
fn a_grace_gpus_narrow_pcie_link_is_no_fault() {
    let fakes = Fakes::build(&[NVML]);
    assert_eq!(topo(&fakes, "grace")["gpus"][0]["pcie_width"], 1);
    assert_eq!(findings(&fakes, "grace"), json!([]));
}

#[test]
fn a_board_built_with_narrow_slots_and_no_p2p_gets_only_advice() {
    let fakes = Fakes::build(&[NVML]);
    assert_eq!(
        findings(&fakes, "desktop"),
        json!([["advice", "p2p_off", [0, 1]], ["advice", "narrow_pcie", [0, 1]]])
    );
    run(&mut fakes.tightknit("doctor", "desktop"), "").succeeded();

    // Among wider twins, only sysfs can show that GPU 6 sits in an x8 slot.
    let port = fakes.path("sys/devices/pci0000:00/0000:00:01.0");
    fs::create_dir_all(port.join("0000:16:00.0")).unwrap();
    fs::create_dir_all(fakes.path("sys/bus/pci/devices")).unwrap();
    symlink(port.join("0000:16:00.0"), fakes.path("sys/bus/pci/devices/0000:16:00.0")).unwrap();
    for (slot_lanes, severity) in [("16\n", "fault"), ("8\n", "advice")] {
        fs::write(port.join("max_link_width"), slot_lanes).unwrap();
        assert_eq!(findings(&fakes, "pcie")[1], json!([severity, "narrow_pcie", [6]]));
    }
}

#[test]
fn a_gpu_whose_processes_are_unknown_is_never_idle_in_silence() {
    const NOT_SUPPORTED: &str = "3";
    const NO_PERMISSION: &str = "4";
    let run_one = |fakes: &Fakes| run(&mut fakes.tightknit("run --gpus 1 -- true", "single"), "");

    let old_driver = Fakes::build(&[OLD_NVML]).with_own_uuids();
    old_driver.stage("busy-0", "");
    run_one(&old_driver).failed(1, "other processes use GPU 0");

    let fakes = Fakes::build(&[NVML]).with_own_uuids();
    fakes.stage("processes-0", NO_PERMISSION);
    run_one(&fakes).failed(1, "the driver does not list the processes of GPU 0");

    let mut service = Service::stopped();
    service.start("");
    let arguments = format!("agent --node a --service http://{}", service.address);
    let agent = Process::start(&mut fakes.tightknit(&arguments, "single"), "");
    eventually(|| agent.log().contains("the processes of GPU0 cannot be listed"));
    fakes.stage("processes-0", NOT_SUPPORTED);
    eventually(|| agent.log().contains("does not list the processes of GPU0"));

    let warned = run_one(&fakes);
    assert!(warned.stderr.contains("does not list the processes of GPU0"), "{warned:#?}");
    warned.succeeded();
    assert_eq!(findings(&fakes, "single"), json!([["advice", "processes_unlisted", [0]]]));
}
