//! Checks against public data that is not part of this repository. `tests/public-data/run` runs them.

#[path = "public_data/other_files.rs"]
mod other_files;
#[path = "public_data/splits.rs"]
mod splits;
mod support;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tightknit_scheduler::simulation::peers;
use tightknit_scheduler::{GpuSet, Policy, Request, Solver};
use tightknit_topology::{Check, Domains, Reading, Severity, Topology, Weights};

fn data(path: &str) -> PathBuf {
    let root = std::env::var_os("TIGHTKNIT_PUBLIC_DATA").map(PathBuf::from);
    let path =
        root.unwrap_or_else(|| Path::new(env!("CARGO_MANIFEST_DIR")).join("../shared")).join(path);
    assert!(path.exists(), "{} is missing; set TIGHTKNIT_PUBLIC_DATA", path.display());
    path
}

fn read(path: &Path) -> Reading {
    tightknit_topology::parse(&fs::read(path).unwrap())
        .unwrap_or_else(|error| panic!("{}: {error}", path.display()))
}

#[test]
#[ignore = "needs the public data"]
fn posted_matrices_read_as_labelled() {
    let files = fs::read_dir(data("topologies/smi")).unwrap().map(|entry| entry.unwrap().path());
    let matrices: Vec<PathBuf> = files.filter(|path| path.extension().unwrap() == "txt").collect();
    assert!(matrices.len() >= 50);
    for path in matrices {
        let mut label: Value =
            serde_json::from_slice(&fs::read(path.with_extension("expect.json")).unwrap()).unwrap();
        let Reading { topology, warnings, .. } = read(&path);
        if path.ends_with("h100-4gpu-asymmetric.txt") {
            for other in [0, 1, 3] {
                label["links"][other][2] = json!("SYS");
            }
        }
        let ours = serde_json::to_value(&topology).unwrap();
        let column = |list: &str, field: &str| -> Value {
            ours[list].as_array().unwrap().iter().map(|entry| entry[field].clone()).collect()
        };
        assert_eq!(ours["links"], label["links"], "{path:?}");
        assert_eq!(column("nics", "name"), label["nics"], "{path:?}");
        assert_eq!(column("gpus", "cpu_affinity"), label["cpu_affinity"], "{path:?}");
        assert_eq!(column("gpus", "numa"), label["numa"], "{path:?}");
        assert!(warnings.is_empty() || label.get("note").is_some(), "{path:?}: {warnings:?}");
        for dump in [topology.to_table(), topology.to_json(), topology.to_yaml()] {
            assert_eq!(
                tightknit_topology::parse(dump.as_bytes()).unwrap().topology,
                topology,
                "{dump}"
            );
        }
    }
}

#[test]
#[ignore = "needs the public data"]
fn hadoop_weights_give_the_costs_of_hadoops_plugin() {
    let solver = Solver::new(
        &read(&data("measured/topology.txt")).topology.with_weights(&Weights::hadoop()),
    );
    for (policy, costs) in [
        (Policy::Pack, [80, 250, 510, 1190, 1960, 2820]),
        (Policy::Spread, [200, 490, 980, 1430, 2080, 2820]),
    ] {
        let cost = |gpus| {
            let mut request = Request::new(gpus, solver.gpus());
            request.policy = policy;
            solver.place(&request).unwrap().cost
        };
        assert_eq!([2, 3, 4, 5, 6, 7].map(cost), costs);
    }
}

/// The measured speed of every set of one size, under one workload.
type Speeds = HashMap<GpuSet, f64>;

/// Images a second on Hadoop's machine, for each model, batch size and number of GPUs.
fn hadoop_speeds() -> Vec<Speeds> {
    let mut workloads = BTreeMap::<_, Speeds>::new();
    let csv = fs::read_to_string(data("measured/tensorflow-bench-result-for-GPU.csv")).unwrap();
    for line in csv.lines().filter(|line| line.starts_with('"')) {
        let cells: Vec<&str> = line.split(',').map(|cell| cell.trim_matches('"')).collect();
        let gpus: GpuSet = cells[2].replace('_', ",").parse().unwrap();
        let workload = (cells[0], cells[1], gpus.len());
        workloads.entry(workload).or_default().insert(gpus, cells[3].parse().unwrap());
    }
    workloads.into_values().collect()
}

/// The GB/s of an allreduce on one of BandPilot's machines, for each number of GPUs from 2.
fn bandpilot_speeds(machine: &str) -> Vec<Speeds> {
    let mut by_size = BTreeMap::<_, Speeds>::new();
    let csv = fs::read_to_string(data(&format!("measured/bandpilot/{machine}.csv"))).unwrap();
    for line in csv.lines().skip(1) {
        let (gpus, speed) = line.split_once(',').unwrap();
        let gpus: GpuSet = gpus.replace(' ', ",").parse().unwrap();
        by_size.entry(gpus.len()).or_default().insert(gpus, speed.parse().unwrap());
    }
    by_size.into_values().collect()
}

fn bandpilot_node(machine: &str) -> Topology {
    read(&data(&format!("measured/bandpilot/{machine}-topology.txt"))).topology
}

/// The node with the speeds of its pairs as measurements.
fn with_measured_pairs(node: &Topology, pairs: &Speeds) -> Topology {
    let speed = |a, b| pairs.get(&GpuSet::from_indices([a, b]).unwrap()).unwrap_or(&0.0);
    let row = |a| Vec::from_iter((0..8).map(|b| (1000.0 * speed(a, b)) as u32));
    let mut document = serde_json::to_value(node).unwrap();
    document["weights"].take();
    document["megabytes_per_second"] = json!(Vec::from_iter((0..8).map(row)));
    serde_json::from_value(document).unwrap()
}

/// The mean percentage below the best measured set among the free GPUs.
#[derive(Debug, Clone, Copy)]
struct Loss {
    empty_machine: f64,
    /// Over every free set that leaves a choice.
    every_free_set: f64,
}

fn loss(workloads: &[Speeds], choose: impl Fn(GpuSet, usize) -> GpuSet) -> Loss {
    let mut on_empty = Vec::new();
    let mut on_any = Vec::new();
    for speeds in workloads {
        let gpus = speeds.keys().next().unwrap().len();
        let free_sets = (0..256)
            .map(|bits| GpuSet::from_indices((0..8).filter(|gpu| bits >> gpu & 1 == 1)).unwrap());
        for free in free_sets.filter(|free| free.len() > gpus) {
            let possible = speeds.iter().filter(|(set, _)| (**set - free).is_empty());
            let best = possible.map(|(_, speed)| *speed).fold(0.0, f64::max);
            let loss = 100.0 * (1.0 - speeds[&choose(free, gpus)] / best);
            on_any.push(loss);
            if free.len() == 8 {
                on_empty.push(loss);
            }
        }
    }
    let mean = |losses: Vec<f64>| losses.iter().sum::<f64>() / losses.len() as f64;
    Loss { empty_machine: mean(on_empty), every_free_set: mean(on_any) }
}

fn our_loss(workloads: &[Speeds], node: &Topology) -> Loss {
    let solver = Solver::new(node);
    loss(workloads, |free, gpus| solver.place(&Request::new(gpus, free)).unwrap().gpus)
}

/// Prints a row of the table in `docs/benchmarks.md`, and returns our loss and first fit's.
fn compare_rules(name: &str, workloads: &[Speeds], node: &Topology) -> (Loss, Loss) {
    let ours = our_loss(workloads, node);
    let first_fit =
        loss(workloads, |free, gpus| GpuSet::from_indices(free.iter().take(gpus)).unwrap());
    let hadoop = loss(workloads, |free, gpus| peers::hadoop(node, free, gpus));
    let nvidia = loss(workloads, |free, gpus| peers::nvidia(node, free, gpus));
    let cells = [ours, first_fit, hadoop, nvidia]
        .map(|loss| format!("{:.1} ({:.1})", loss.every_free_set, loss.empty_machine));
    println!("| {name} | {} |", cells.join(" | "));
    (ours, first_fit)
}

#[test]
#[ignore = "needs the public data"]
fn the_default_weights_lose_little_measured_throughput() {
    let node = read(&data("measured/topology.txt")).topology;
    let (ours, first_fit) = compare_rules("Hadoop's cube mesh", &hadoop_speeds(), &node);
    assert!(ours.empty_machine <= 3.5 && ours.every_free_set <= 2.1, "{ours:?}");
    assert!(ours.empty_machine < first_fit.empty_machine);
    assert!(ours.every_free_set < first_fit.every_free_set);
}

#[test]
#[ignore = "needs the public data"]
fn the_default_weights_lose_little_measured_bandwidth() {
    for (machine, model, most) in [
        ("v100", "V100", 2.65),
        ("a800", "A800", 2.25),
        ("h100", "H100", 0.45),
        ("4090", "RTX 4090", 5.0),
    ] {
        let node = bandpilot_node(machine).with_model(Some(model)).unwrap();
        let (ours, _) = compare_rules(model, &bandpilot_speeds(machine), &node);
        assert!(ours.every_free_set <= most, "{machine}: {ours:?}");
    }
}

#[test]
#[ignore = "needs the public data"]
fn a_bare_matrix_of_4090s_is_flagged_and_a_p2p_test_mends_it() {
    let speeds = bandpilot_speeds("4090");
    let bare = read(&data("measured/bandpilot/4090-topology.txt"));
    compare_rules("RTX 4090, as a bare matrix", &speeds, &bare.topology);
    assert_eq!(bare.diagnose(None)[0].check, Check::P2pUnknown);

    let all_ok = fs::read_to_string(data("topologies/p2p/topo-p2p-r-8gpu-all-ok.txt")).unwrap();
    let tested = bare.with_p2p_test(all_ok.replace("OK", "CNS").as_bytes()).unwrap();
    let ours = our_loss(&speeds, &tested.topology);
    assert!(ours.every_free_set <= 5.0, "{ours:?}");
}

#[test]
#[ignore = "needs the public data"]
fn measured_pairs_do_no_worse_than_the_labels() {
    let mut most_added_loss = 0.0;
    for machine in ["v100", "a800", "h100", "4090"] {
        let speeds = bandpilot_speeds(machine);
        let node = bandpilot_node(machine);
        let measured_node = with_measured_pairs(&node, &speeds[0]);
        // The pairs are the input, so only the larger sets are a fair test.
        for (sizes, workloads) in [("2 to 7", &speeds[..]), ("3 to 7", &speeds[1..])] {
            let labels = our_loss(workloads, &node).every_free_set;
            let measured = our_loss(workloads, &measured_node).every_free_set;
            println!(
                "{machine}, {sizes} GPUs: {labels:.2} by labels, {measured:.2} by measured pairs"
            );
            most_added_loss = f64::max(most_added_loss, measured - labels);
        }
    }
    assert!(most_added_loss <= 0.0, "{most_added_loss}");
}

#[test]
#[ignore = "needs the public data"]
fn every_other_public_file_loads() {
    let topo = |path: &str| {
        support::run(
            support::tightknit("topo --format json").arg(data("topologies").join(path)),
            "",
        )
        .json()
    };
    for folder in ["nccl-xml", "p2p", "slurm"] {
        for entry in fs::read_dir(data("topologies").join(folder)).unwrap() {
            let dump = topo(&format!("{folder}/{}", entry.unwrap().file_name().display()));
            assert!(
                dump[if folder == "slurm" { "domains" } else { "gpus" }].as_array().unwrap().len()
                    >= 4
            );
        }
    }
    assert_eq!(
        topo("nccl-xml/aws-p4d.xml")["links"][0],
        json!(["X", "PIX", "PHB", "PHB", "SYS", "SYS", "SYS", "SYS"])
    );
    assert_eq!(topo("nccl-xml/b200-8gpu-dump.xml")["links"][0][7], "NV18");
    assert_eq!(
        topo("slurm/two-level-tree.topology.conf")["domains"][4]["domains"],
        json!(["s0", "s1", "s2", "s3"])
    );

    let measured =
        fs::read(data("topologies/p2p/bandwidth-latency-p100-8gpu-cube-mesh.txt")).unwrap();
    let mesh = read(&data("topologies/smi/p100-8gpu-cube-mesh-glued-header-soc.txt"))
        .with_p2p_test(&measured)
        .unwrap();
    for (_, _, link) in mesh.topology.links() {
        assert_eq!(link.weight(), if link.kind().nvlinks() == 1 { 50_000 } else { 166_667 });
    }
    assert!(mesh.diagnose(None).iter().all(|finding| finding.severity == Severity::Advice));
}

#[test]
#[ignore = "needs the public data"]
fn a_gang_is_placed_on_the_racks_and_spines_of_ibnetdiscover() {
    let fabric = fs::read_to_string(data("topologies/other/ibnetdiscover.txt")).unwrap();
    let (domains, _) = Domains::parse(fabric.as_bytes()).unwrap();
    let mut service = support::Service::stopped();
    service.start("");
    service.cli("nodes domains -", &fabric).succeeded();

    // A host's name, such as `a05-p1-dgx-01-c03`, starts with the cabinet that it stands in.
    let mut rack_sizes = Vec::new();
    for rack in domains.iter() {
        let mut hosts = rack.nodes.clone();
        hosts.retain(|host| host.contains("dgx"));
        let Some(first) = hosts.first() else { continue };
        assert!(hosts.iter().all(|host| host[..3] == first[..3]), "{hosts:?}");
        rack_sizes.push(hosts.len());
        let add = format!("nodes add {} - --simulated", hosts.join(","));
        service.cli(&add, support::PAIRS).succeeded();
    }
    assert_eq!(rack_sizes, [10, 11, 18, 17, 18, 15, 16, 14]);

    for (level, cabinets) in [("rack", 1), ("rack", 1), ("spine", 2)] {
        let gang = service.cli("allocate --gpus 8 --containers 18 --format json", "").json();
        let granted = gang["containers"].as_array().unwrap().iter();
        let used = BTreeSet::from_iter(granted.map(|each| &each["node"].as_str().unwrap()[..3]));
        assert_eq!((&gang["level"], used.len()), (&json!(level), cabinets));
    }
}

#[test]
#[ignore = "needs the public data"]
fn doctor_finds_the_faults_of_posted_machines() {
    let findings = |name: &str| {
        let outcome = support::run(
            support::tightknit("doctor --format json").arg(data("topologies/smi").join(name)),
            "",
        );
        let report: Value = serde_json::from_str(&outcome.stdout).unwrap();
        let brief =
            |finding: &Value| json!([finding["severity"], finding["check"], finding["gpus"]]);
        (
            outcome.code.unwrap(),
            report["findings"].as_array().unwrap().iter().map(brief).collect::<Vec<_>>(),
        )
    };
    assert_eq!(
        findings("b200-8gpu-nvswitch.txt"),
        (0, vec![json!(["advice", "far_from_nics", [4, 5, 6, 7]])])
    );
    assert_eq!(
        findings("h100-8gpu-pairs-nv17-nv18.txt"),
        (1, vec![json!(["fault", "fewer_nvlinks", [2, 3]])])
    );
    let (code, asymmetric) = findings("h100-4gpu-asymmetric.txt");
    assert_eq!((code, &asymmetric[0]), (1, &json!(["fault", "asymmetric_matrix", [0, 1, 2, 3]])));
    assert!(asymmetric.contains(&json!(["fault", "fewer_nvlinks", [2]])));
}

#[test]
#[ignore = "needs the public data"]
fn the_demo_runs_on_posted_machines() {
    for name in ["v100-8gpu-cube-mesh-a.txt", "b200-8gpu-nvswitch.txt"] {
        let shown =
            support::run(support::tightknit("demo").arg(data("topologies/smi").join(name)), "")
                .succeeded();
        assert_eq!(shown.matches("all verified").count(), 4, "{shown}");
    }
}

#[test]
#[ignore = "needs the public data"]
fn alibabas_trace_is_read_whole_and_fills_the_cluster() {
    let simulate = |arguments: &str| {
        let mut command = support::tightknit(&format!(
            "simulate --topology G2=mesh {arguments} --format json --nodes"
        ));
        command.arg(data("traces/openb_node_list_all_node.csv"));
        command.arg("--jobs").arg(data("traces/openb_pod_list_default.csv"));
        support::run(&mut command, "").json()
    };
    let timed = simulate("--policies tightknit");
    assert_eq!([&timed["nodes"], &timed["gpus"], &timed["jobs"]], [1523 - 310, 6212, 8152]);
    let filled = simulate("--policies tightknit,best-fit --fill --demand 1.3 --seed 1");
    let share = |policy: usize, field: &str| filled["results"][policy][field].as_f64().unwrap();
    // FGD's published mean is 95.39 %, with a deviation of 0.08 between seeds.
    assert!(share(0, "utilisation") > 0.9519, "{filled}");
    assert!(share(0, "utilisation") > share(1, "utilisation"));
    assert!(share(0, "worse_than_ideal") <= share(1, "worse_than_ideal"));
}
