//! How full each rule packs Alibaba's cluster, by the method of FGD's paper. `docs/benchmarks.md`
//! describes it.
//!
//! Seeds 0 to 99 are for tuning, and those used here are not. Pass `tuning` to use seeds from 0.

#[path = "quality/public_data.rs"]
mod public_data;

use std::thread;

use tightknit_scheduler::simulation::{Fleet, Jobs, Machines, Outcome, Rule, Simulation};

const FIRST_PUBLISHED_SEED: u64 = 1001;
const SEEDS: u64 = 10;
const DEMAND: f64 = 1.3;
/// Each list of pods, and the percentage of GPUs that FGD's authors published for their rule.
const LISTS: [(&str, f64); 3] = [("default", 95.39), ("multigpu50", 97.18), ("gpuspec33", 94.55)];

fn main() {
    let is_tuning = std::env::args().any(|argument| argument == "tuning");
    let first_seed = if is_tuning { 0 } else { FIRST_PUBLISHED_SEED };
    let Some(nodes) = public_data::read("traces/openb_node_list_gpu_node.csv") else { return };
    let mut machines = Machines::default();
    machines.set_built_in("G2", "mesh");
    let fleet = Fleet::parse(&nodes, &machines).unwrap();

    let mut lists = Vec::new();
    for (name, published) in LISTS {
        let pods = public_data::read(&format!("traces/openb_pod_list_{name}.csv"));
        lists.extend(pods.map(|pods| List { name, published, pods: Jobs::parse(&pods).unwrap() }));
    }

    println!("| List | Rule | GPUs allocated | Deviation | Points over FGD | Worse set |");
    println!("|---|---|---|---|---|---|");
    thread::scope(|scope| {
        let fleet = &fleet;
        let mut rows = Vec::new();
        for list in &lists {
            for rule in [Rule::Tightknit, Rule::BestFit] {
                rows.push(scope.spawn(move || row(fleet, list, rule, first_seed)));
            }
        }
        for row in rows {
            println!("{}", row.join().unwrap());
        }
    });
}

struct List {
    name: &'static str,
    published: f64,
    pods: Jobs,
}

fn row(fleet: &Fleet, list: &List, rule: Rule, first_seed: u64) -> String {
    let run = |seed| {
        let jobs = list.pods.clone().into_filling_to(fleet, DEMAND, seed).unwrap();
        Simulation::new(fleet, &jobs).run(rule, |_| {})
    };
    let outcomes: Vec<Outcome> = (first_seed..first_seed + SEEDS).map(run).collect();
    let (allocated, deviation) = percent(&outcomes, |outcome| outcome.utilisation);
    let (worse, _) = percent(&outcomes, |outcome| outcome.worse_than_ideal);
    format!(
        "| {} | {} | {allocated:.2} % | {deviation:.2} | {:+.2} | {worse:.1} % |",
        list.name,
        rule.name(),
        allocated - list.published
    )
}

/// The mean of a share and its standard deviation, in percent.
fn percent(outcomes: &[Outcome], share: fn(&Outcome) -> f64) -> (f64, f64) {
    let count = outcomes.len() as f64;
    let mean = outcomes.iter().map(share).sum::<f64>() / count;
    let squares: f64 = outcomes.iter().map(|outcome| (share(outcome) - mean).powi(2)).sum();
    (100.0 * mean, 100.0 * (squares / (count - 1.0)).sqrt())
}
