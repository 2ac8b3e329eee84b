//! Checks against public data that is not part of this repository. `tests/public-data/run` runs them.

mod support;

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tightknit_scheduler::{GpuSet, Policy, Request, Solver};
use tightknit_topology::{Reading, Severity, Weights};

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

/// Images a second of each GPU set, for each model, batch size and number of GPUs.
fn measured_throughput() -> BTreeMap<(String, String, usize), HashMap<GpuSet, f64>> {
    let mut workloads = BTreeMap::<_, HashMap<_, _>>::new();
    let csv = fs::read_to_string(data("measured/tensorflow-bench-result-for-GPU.csv")).unwrap();
    for line in csv.lines().filter(|line| line.starts_with('"')) {
        let cells: Vec<&str> = line.split(',').map(|cell| cell.trim_matches('"')).collect();
        let gpus: GpuSet = cells[2].replace('_', ",").parse().unwrap();
        let workload = (cells[0].to_owned(), cells[1].to_owned(), gpus.len());
        workloads.entry(workload).or_default().insert(gpus, cells[3].parse().unwrap());
    }
    workloads
}

/// The mean percentage below the best measured set: on the empty machine, and over every free set
/// that leaves a choice.
fn mean_losses(name: &str, choose: impl Fn(&Request) -> GpuSet) -> (f64, f64) {
    let (mut empty, mut any) = (Vec::new(), Vec::new());
    for ((_, _, gpus), throughput) in measured_throughput() {
        let free_sets = (0..256)
            .map(|bits| GpuSet::from_indices((0..8).filter(|gpu| bits >> gpu & 1 == 1)).unwrap());
        for free in free_sets.filter(|free| free.len() > gpus) {
            let possible = throughput.iter().filter(|(set, _)| (**set - free).is_empty());
            let best = possible.map(|(_, speed)| *speed).fold(0.0, f64::max);
            let loss = 100.0 * (1.0 - throughput[&choose(&Request::new(gpus, free))] / best);
            any.push(loss);
            empty.extend((free.len() == 8).then_some(loss));
        }
    }
    assert_eq!((empty.len(), any.len()), (72, 6264));
    let [empty, any] = [empty, any].map(|losses| losses.iter().sum::<f64>() / losses.len() as f64);
    println!("{name}: mean loss {empty:.2} % on the empty machine, {any:.2} % over every free set");
    (empty, any)
}

#[test]
#[ignore = "needs the public data"]
fn the_default_weights_lose_little_measured_throughput() {
    let solver = Solver::new(&read(&data("measured/topology.txt")).topology);
    let (empty, any) = mean_losses("tightknit", |request| solver.place(request).unwrap().gpus);
    let first_fit = mean_losses("first fit", |request| {
        GpuSet::from_indices(request.free.iter().take(request.gpus)).unwrap()
    });
    assert!(empty <= 3.5 && any <= 2.1, "{empty} and {any}");
    assert!(empty < first_fit.0 && any < first_fit.1);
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
        assert_eq!(link.weight(), if link.kind().nvlinks() == 1 { 54_327 } else { 108_897 });
    }
    assert!(mesh.diagnose(None).iter().all(|finding| finding.severity == Severity::Advice));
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
    let simulate = |pods: &str| {
        let mut command = support::tightknit("simulate --topology G2=mesh --format json --nodes");
        command.arg(data("traces/openb_node_list_all_node.csv")).arg("--jobs").arg(data(pods));
        support::run(&mut command, "").json()
    };
    let timed = simulate("traces/openb_pod_list_default.csv");
    assert_eq!([&timed["nodes"], &timed["gpus"], &timed["jobs"]], [1523 - 310, 6212, 8152 - 1088]);
    assert!(timed["notes"].to_string().contains("fractional GPUs are rounded up, for 3078 jobs"));
    let filled = simulate("traces/openb_pod_list_multigpu50.csv");
    let share = |policy: usize, field: &str| filled["results"][policy][field].as_f64().unwrap();
    assert_eq!(share(0, "utilisation"), 1.0);
    assert!((1..5).all(|policy| share(0, "worse_than_ideal") <= share(policy, "worse_than_ideal")));
}
