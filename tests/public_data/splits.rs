//! The core's split of a gang, beside the bandwidth that BandPilot measured on four H100 nodes.

use std::collections::HashMap;
use std::fs;
use std::sync::Arc;
use std::time::Duration;

use tightknit_scheduler::cluster::{AllocationId, AllocationSpec, Cluster, Command, NodeName};
use tightknit_scheduler::simulation::Rule;
use tightknit_topology::{Topology, Weights};

use super::{bandpilot_node, data};

const NODES: [&str; 4] = ["a", "b", "c", "d"];
const NODE_GPUS: usize = 8;
const CASES: usize = 2000;

/// A number of GPUs on each node.
type Counts = [usize; NODES.len()];

/// A gang of one-GPU containers on partly used nodes.
struct Case {
    free: Counts,
    gpus: usize,
}

/// The GB/s of an allreduce for each split, whose counts are in ascending order.
struct Bandwidths(HashMap<Counts, f64>);

impl Bandwidths {
    fn read() -> Self {
        let csv = fs::read_to_string(data("measured/bandpilot/h100-4-nodes-16mib.csv")).unwrap();
        let mut bandwidths = HashMap::new();
        for line in csv.lines().skip(1) {
            let mapping = line.split('"').nth(3).unwrap();
            let gpus_by_node: [Vec<u8>; NODES.len()] = serde_json::from_str(mapping).unwrap();
            let split = ascending(gpus_by_node.map(|gpus| gpus.len()));
            bandwidths.insert(split, line.rsplit(',').next().unwrap().parse().unwrap());
        }
        assert_eq!(bandwidths.len(), 493);
        Self(bandwidths)
    }

    /// The percentage by which a split is below the best one that the free GPUs allow.
    fn loss(&self, case: &Case, split: Counts) -> f64 {
        let free = ascending(case.free);
        let is_possible = |split: &Counts| {
            let fits = split.iter().zip(free).all(|(&gpus, free)| gpus <= free);
            fits && split.iter().sum::<usize>() == case.gpus
        };
        let possible = self.0.iter().filter(|(split, _)| is_possible(split));
        let best = possible.map(|(_, &bandwidth)| bandwidth).fold(0.0, f64::max);
        100.0 * (1.0 - self.0[&ascending(split)] / best)
    }
}

fn ascending(mut counts: Counts) -> Counts {
    counts.sort_unstable();
    counts
}

impl Case {
    /// Each node has 0 to 8 GPUs free, and the gang asks for anything from 2 to all of them.
    fn random(rng: &mut fastrand::Rng) -> Option<Self> {
        let free = NODES.map(|_| rng.u8(..=NODE_GPUS as u8).into());
        let total = free.iter().sum::<usize>() as u8;
        (total >= 2).then(|| Self { free, gpus: rng.u8(2..=total).into() })
    }

    fn needs_several_nodes(&self) -> bool {
        self.free.iter().all(|&free| free < self.gpus)
    }

    /// The gang's split by the core, under some rule and weights.
    fn split(&self, node: &Arc<Topology>, rule: Rule, weights: Option<Weights>) -> Counts {
        let mut cluster = Cluster::new(weights);
        let names = NODES.map(|name| NodeName::new(name).unwrap());
        for (name, free) in names.iter().zip(self.free) {
            send(&mut cluster, Command::Register(name.clone(), Arc::clone(node)));
            if free < NODE_GPUS {
                let mut earlier_job = AllocationSpec::new(NODE_GPUS - free);
                earlier_job.node = Some(name.clone());
                send(&mut cluster, Command::Allocate(name.to_string().into(), earlier_job));
            }
        }

        rule.install(&mut cluster);
        let id = AllocationId::from("gang".to_owned());
        let mut gang = AllocationSpec::new(1);
        gang.containers = self.gpus;
        send(&mut cluster, Command::Allocate(id.clone(), gang));
        let containers = &cluster.allocation(&id).unwrap().containers;
        names.map(|name| containers.iter().filter(|container| container.node == name).count())
    }
}

fn send(cluster: &mut Cluster, command: Command) {
    cluster.handle(command, Duration::ZERO, |_, _| {}).unwrap();
}

fn mean(losses: &[f64]) -> f64 {
    losses.iter().sum::<f64>() / losses.len() as f64
}

#[test]
#[ignore = "needs the public data"]
fn a_split_over_partly_used_nodes_loses_little_measured_bandwidth() {
    let bandwidths = Bandwidths::read();
    let node = Arc::new(bandpilot_node("h100"));
    let mut rng = fastrand::Rng::with_seed(1001);
    let random_cases = std::iter::repeat_with(|| Case::random(&mut rng));
    let cases: Vec<Case> = random_cases.flatten().take(CASES).collect();

    // Prints a row of the table in `docs/benchmarks.md`, and returns the mean loss.
    let measure = |name: &str, rule: Rule, weights: Option<Weights>| {
        let mut of_all = Vec::new();
        let mut on_several_nodes = Vec::new();
        for case in &cases {
            let loss = bandwidths.loss(case, case.split(&node, rule, weights.clone()));
            of_all.push(loss);
            if case.needs_several_nodes() {
                on_several_nodes.push(loss);
            }
        }
        let worst = of_all.iter().copied().fold(0.0, f64::max);
        println!("| {name} | {:.1} | {:.1} | {worst:.0} |", mean(&of_all), mean(&on_several_nodes));
        mean(&of_all)
    };

    let ours = measure("tightknit", Rule::Tightknit, None);
    let by_cost = measure("tightknit, `hadoop` weights", Rule::Tightknit, Some(Weights::hadoop()));
    for &rule in &Rule::ALL[1..] {
        measure(rule.name(), rule, None);
    }
    assert!(ours <= 3.0, "{ours}");
    assert!(ours < by_cost, "{ours} against {by_cost}");
}
