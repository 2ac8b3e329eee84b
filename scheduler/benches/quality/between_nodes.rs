//! The table of the splits between nodes: their bottlenecks and their levels.

use std::sync::Arc;

use tightknit_scheduler::simulation::{Jobs, Outcome, Rule, Simulation};

use crate::loads;
use crate::row::{Row, best_baseline, run_rules};
use crate::sites::Site;

const SEEDS: u64 = 5;
const PHILLY_LOAD: f64 = 0.8;
/// The fewest GPUs of a large job.
const LARGE_JOB_GPUS: usize = 8;
/// Best fit and Hadoop's rule choose the same nodes as NVIDIA's.
const BASELINES: [Rule; 5] =
    [Rule::Slurm, Rule::Kueue, Rule::KueueBalanced, Rule::Nvidia, Rule::FirstFit];

pub fn print_table(first_seed: u64, philly: Option<&Jobs>) {
    println!(
        "| Cluster | Jobs | Rule | Narrower or wider | Beside the best baseline | Narrower | Wider \
         | Utilisation | Mean wait, large jobs | Beside that baseline's |"
    );
    println!("|---|---|---|---|---|---|---|---|---|---|");
    for site in Site::all() {
        for load in [0.8, 0.95] {
            let seeds = first_seed..first_seed + SEEDS;
            let traces: Vec<Jobs> = seeds.map(|seed| loads::synthetic(&site, load, seed)).collect();
            print_rows(&site, &format!("synthetic, {load}"), &traces);
        }
        if let Some(philly) = philly {
            let jobs = loads::philly(philly, &site, PHILLY_LOAD, first_seed);
            print_rows(&site, &format!("Philly, {PHILLY_LOAD}"), &[jobs]);
        }
    }
}

fn print_rows(site: &Site, load_name: &str, traces: &[Jobs]) {
    let mut simulations = Vec::new();
    for jobs in traces {
        let mut simulation = Simulation::new(&site.fleet, jobs);
        simulation.domains = Some(Arc::clone(&site.domains));
        simulations.push(simulation);
    }
    let rows = run_rules(&simulations, &BASELINES);
    let best = best_baseline(&rows, narrower_or_wider);
    for row in &rows {
        println!("| {} | {load_name} | {} |", site.name, cells(row, best).join(" | "));
    }
}

fn narrower_or_wider(outcome: &Outcome) -> f64 {
    outcome.narrower_or_wider
}

fn mean_wait_of_large_jobs(outcome: &Outcome) -> f64 {
    let mut jobs = 0.0;
    let mut seconds = 0.0;
    for (_, waits) in outcome.wait_seconds_by_gpus.range(LARGE_JOB_GPUS..) {
        jobs += waits.jobs as f64;
        seconds += waits.jobs as f64 * waits.mean;
    }
    seconds / jobs
}

/// A row's cells from the rule on.
fn cells(row: &Row, best_baseline: &Row) -> [String; 8] {
    [
        row.name(),
        row.percent(narrower_or_wider),
        row.beside(best_baseline, narrower_or_wider),
        row.percent(|outcome| outcome.narrower_than_ideal),
        row.percent(|outcome| outcome.wider_than_ideal),
        row.percent(|outcome| outcome.utilisation_under_load),
        row.minutes(mean_wait_of_large_jobs),
        row.beside(best_baseline, mean_wait_of_large_jobs),
    ]
}
