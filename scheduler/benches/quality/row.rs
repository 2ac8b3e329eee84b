//! The runs of one rule over several traces.

use std::thread;

use tightknit_scheduler::simulation::{Outcome, Rule, Simulation};

const HOLD_OUT_SECONDS: u32 = 600;

/// The outcomes of one rule, one for each trace.
pub struct Row {
    rule: Rule,
    holds_out: bool,
    outcomes: Vec<Outcome>,
}

/// The rows of our rule, of our rule with every job holding out, and of some baselines.
pub fn run_rules(simulations: &[Simulation], baselines: &[Rule]) -> Vec<Row> {
    let ours = [(Rule::Tightknit, false), (Rule::Tightknit, true)];
    let others = baselines.iter().map(|&rule| (rule, false));
    thread::scope(|scope| {
        let start = |(rule, holds_out)| scope.spawn(move || Row::run(simulations, rule, holds_out));
        let threads: Vec<_> = ours.into_iter().chain(others).map(start).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// The baseline with the lowest mean of some figure.
pub fn best_baseline(rows: &[Row], figure: fn(&Outcome) -> f64) -> &Row {
    let baselines = rows.iter().filter(|row| row.rule != Rule::Tightknit);
    baselines.min_by(|one, other| one.mean(figure).total_cmp(&other.mean(figure))).unwrap()
}

impl Row {
    fn run(simulations: &[Simulation], rule: Rule, holds_out: bool) -> Self {
        let mut outcomes = Vec::new();
        for simulation in simulations {
            let mut simulation = simulation.clone();
            simulation.hold_out_seconds = holds_out.then_some(HOLD_OUT_SECONDS);
            let outcome = simulation.run(rule, |_| {});
            assert_eq!(outcome.first_refusal, None);
            assert_eq!(outcome.not_placed, 0);
            outcomes.push(outcome);
        }
        Self { rule, holds_out, outcomes }
    }

    pub fn name(&self) -> String {
        let suffix = if self.holds_out { ", holding out" } else { "" };
        format!("{}{suffix}", self.rule.name())
    }

    pub fn mean(&self, figure: fn(&Outcome) -> f64) -> f64 {
        self.outcomes.iter().map(figure).sum::<f64>() / self.outcomes.len() as f64
    }

    pub fn percent(&self, share: fn(&Outcome) -> f64) -> String {
        format!("{:.1} %", 100.0 * self.mean(share))
    }

    pub fn minutes(&self, seconds: fn(&Outcome) -> f64) -> String {
        format!("{:.1} min", self.mean(seconds) / 60.0)
    }

    /// This row's mean of a figure, as a multiple of another row's.
    pub fn beside(&self, other: &Self, figure: fn(&Outcome) -> f64) -> String {
        let ratio = self.mean(figure) / other.mean(figure);
        if ratio.is_finite() { format!("{ratio:.2}") } else { "-".into() }
    }
}
