//! The table of the sets within nodes whose links are uneven.

use tightknit_scheduler::simulation::{
    Fleet, Jobs, Machines, Outcome, Rule, Simulation, Synthetic,
};

use crate::row::{Row, best_baseline, run_rules};

const NODES: usize = 32;
const JOBS: usize = 20_000;
const SEEDS: u64 = 10;
/// There are no domains here, so Slurm's and Kueue's rules would repeat NVIDIA's.
const BASELINES: [Rule; 4] = [Rule::Nvidia, Rule::Hadoop, Rule::BestFit, Rule::FirstFit];

pub fn print_table(first_seed: u64) {
    println!(
        "| Nodes | Load | Rule | Worse set | Beside the best baseline | Utilisation \
         | Mean wait | p95 wait | Mean wait, 8 GPUs |"
    );
    println!("|---|---|---|---|---|---|---|---|---|");
    for machine in ["pairs", "mesh"] {
        let fleet = Fleet::uniform(machine, NODES, &Machines::default()).unwrap();
        for load in [0.6, 0.8, 0.95] {
            let seeds = first_seed..first_seed + SEEDS;
            let traces: Vec<Jobs> = seeds.map(|seed| trace(&fleet, load, seed)).collect();
            let simulations: Vec<Simulation> =
                traces.iter().map(|jobs| Simulation::new(&fleet, jobs)).collect();
            let rows = run_rules(&simulations, &BASELINES);
            let best = best_baseline(&rows, worse_sets);
            for row in &rows {
                println!("| {machine} | {load} | {} |", cells(row, best).join(" | "));
            }
        }
    }
}

fn trace(fleet: &Fleet, load: f64, seed: u64) -> Jobs {
    let mut synthetic = Synthetic::new(JOBS, seed);
    synthetic.load = load;
    synthetic.jobs(fleet)
}

fn worse_sets(outcome: &Outcome) -> f64 {
    outcome.worse_than_ideal
}

/// A row's cells from the rule on.
fn cells(row: &Row, best_baseline: &Row) -> [String; 7] {
    [
        row.name(),
        row.percent(worse_sets),
        row.beside(best_baseline, worse_sets),
        row.percent(|outcome| outcome.utilisation_under_load),
        row.minutes(|outcome| outcome.wait_seconds.mean),
        row.minutes(|outcome| outcome.wait_seconds.p95),
        row.minutes(|outcome| outcome.wait_seconds_by_gpus[&8].mean),
    ]
}
