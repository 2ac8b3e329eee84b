//! Our placement rule beside the baselines in simulation. `docs/benchmarks.md` has the method.
//!
//! Seeds 0 to 99 are for tuning, and the ten used here are not. Pass `tuning` to use seeds 0 to 9.

use tightknit_scheduler::simulation::{
    Fleet, Jobs, Machines, Outcome, Rule, Simulation, Synthetic,
};

const NODES: usize = 32;
const JOBS: usize = 20_000;
const SEEDS: u64 = 10;
const HOLD_OUT_SECONDS: u32 = 600;

/// The outcomes of one rule, one for each seed.
struct Row {
    rule: Rule,
    hold_out_seconds: Option<u32>,
    outcomes: Vec<Outcome>,
}

fn main() {
    let first_seed = if std::env::args().any(|argument| argument == "tuning") { 0 } else { 1001 };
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

            let mut rows = Vec::new();
            for &rule in Rule::ALL {
                rows.push(Row::run(&fleet, &traces, rule, None));
            }
            rows.push(Row::run(&fleet, &traces, Rule::Tightknit, Some(HOLD_OUT_SECONDS)));

            let baselines = rows.iter().filter(|row| row.rule != Rule::Tightknit);
            let best_baseline = baselines.map(Row::worse_percent).fold(f64::MAX, f64::min);
            for row in &rows {
                println!("| {machine} | {load} | {} |", row.cells(best_baseline).join(" | "));
            }
        }
    }
}

fn trace(fleet: &Fleet, load: f64, seed: u64) -> Jobs {
    let mut synthetic = Synthetic::new(JOBS, seed);
    synthetic.load = load;
    synthetic.jobs(fleet)
}

impl Row {
    fn run(fleet: &Fleet, traces: &[Jobs], rule: Rule, hold_out_seconds: Option<u32>) -> Self {
        let mut outcomes = Vec::new();
        for jobs in traces {
            let mut simulation = Simulation::new(fleet, jobs);
            simulation.hold_out_seconds = hold_out_seconds;
            outcomes.push(simulation.run(rule, |_| {}));
        }
        Self { rule, hold_out_seconds, outcomes }
    }

    fn mean(&self, value: impl Fn(&Outcome) -> f64) -> f64 {
        self.outcomes.iter().map(value).sum::<f64>() / self.outcomes.len() as f64
    }

    /// The share of multi-GPU jobs with a set worse than ideal.
    fn worse_percent(&self) -> f64 {
        self.mean(|outcome| 100.0 * outcome.worse_than_ideal)
    }

    /// The row's cells from the rule on. `best_baseline` is the baselines' lowest `worse_percent`.
    fn cells(&self, best_baseline: f64) -> [String; 7] {
        let holds_out = if self.hold_out_seconds.is_some() { ", holding out" } else { "" };
        let minutes = |seconds: fn(&Outcome) -> f64| {
            format!("{:.1} min", self.mean(|outcome| seconds(outcome) / 60.0))
        };
        [
            format!("{}{holds_out}", self.rule.name()),
            format!("{:.1} %", self.worse_percent()),
            format!("{:.2}", self.worse_percent() / best_baseline),
            format!("{:.1} %", self.mean(|outcome| 100.0 * outcome.utilisation_under_load)),
            minutes(|outcome| outcome.wait_seconds.mean),
            minutes(|outcome| outcome.wait_seconds.p95),
            minutes(|outcome| outcome.wait_seconds_by_gpus[&8].mean),
        ]
    }
}
