//! Our placement rule beside the baselines in simulation. `docs/benchmarks.md` has the method.
//!
//! Seeds 0 to 99 are for tuning, and these ten are not: pass `tuning` to use the first ten of those.

use tightknit_scheduler::simulation::{Fleet, Machines, Outcome, Rule, Simulation, Synthetic};

const NODES: usize = 32;
const JOBS: usize = 20_000;
const HOLD_OUT_SECONDS: u32 = 600;

fn main() {
    let first_seed = if std::env::args().any(|argument| argument == "tuning") { 0 } else { 1001 };
    println!(
        "| Nodes | Load | Rule | Worse set | Beside the best baseline | Utilisation | Mean wait | p95 wait | Mean wait, 8 GPUs |"
    );
    println!("|---|---|---|---|---|---|---|---|---|");
    for shape in ["pairs", "mesh"] {
        let fleet = Fleet::uniform(shape, NODES, &Machines::default()).unwrap();
        for load in [0.6, 0.8, 0.95] {
            let traces = Vec::from_iter((first_seed..first_seed + 10).map(|seed| {
                let mut synthetic = Synthetic::new(JOBS, seed);
                synthetic.load = load;
                synthetic.jobs(&fleet)
            }));
            let rules = Rule::ALL
                .iter()
                .map(|&rule| (rule, None))
                .chain([(Rule::Tightknit, Some(HOLD_OUT_SECONDS))]);
            let run = |(rule, hold_out_seconds): (Rule, Option<u32>)| {
                let run = |jobs| {
                    let mut simulation = Simulation::new(&fleet, jobs);
                    simulation.hold_out_seconds = hold_out_seconds;
                    simulation.run(rule, |_| {})
                };
                (rule, hold_out_seconds, Vec::from_iter(traces.iter().map(run)))
            };
            let results = Vec::from_iter(rules.map(run));
            let worse =
                |outcomes: &[Outcome]| mean(outcomes, |outcome| 100.0 * outcome.worse_than_ideal);
            let baselines = results.iter().filter(|(rule, ..)| *rule != Rule::Tightknit);
            let best_baseline =
                baselines.map(|(.., outcomes)| worse(outcomes)).fold(f64::MAX, f64::min);
            for (rule, hold_out_seconds, outcomes) in &results {
                let holds_out = if hold_out_seconds.is_some() { ", holding out" } else { "" };
                println!(
                    "| {shape} | {load} | {}{holds_out} | {:.1} % | {:.2} | {:.1} % | {:.1} min | {:.1} min | {:.1} min |",
                    rule.name(),
                    worse(outcomes),
                    worse(outcomes) / best_baseline,
                    mean(outcomes, |outcome| 100.0 * outcome.utilisation_under_load),
                    mean(outcomes, |outcome| outcome.wait_seconds.mean / 60.0),
                    mean(outcomes, |outcome| outcome.wait_seconds.p95 / 60.0),
                    mean(outcomes, |outcome| outcome.wait_seconds_by_gpus[&8].mean / 60.0),
                );
            }
        }
    }
}

fn mean(outcomes: &[Outcome], value: impl Fn(&Outcome) -> f64) -> f64 {
    outcomes.iter().map(value).sum::<f64>() / outcomes.len() as f64
}
