//! The result of a simulation, as JSON and as tables.

use std::collections::BTreeSet;

use serde::Serialize;
use tightknit_scheduler::simulation::{Fleet, Jobs, Outcome, Simulation};
use tightknit_topology::shared::aligned;

use crate::output::counted;

/// Below this utilisation, there is so much room that the rules can hardly differ.
const LIGHT_LOAD: f64 = 0.1;
const MAX_SIZE_COLUMNS: usize = 10;

/// Rows of cells, the headings first.
pub(super) type Rows = Vec<Vec<String>>;

#[derive(Serialize)]
pub(super) struct Report {
    simulated: bool,
    pub nodes: usize,
    pub gpus: usize,
    pub jobs: usize,
    /// Whether jobs end. If not, they fill the cluster, and none waits.
    pub timed: bool,
    pub notes: Vec<String>,
    pub results: Vec<Outcome>,
}

impl Report {
    pub fn new(fleet: &Fleet, jobs: &Jobs, simulation: &Simulation, results: Vec<Outcome>) -> Self {
        let timed = jobs.are_timed();
        let mut notes = [fleet.notes(), jobs.notes()].concat();
        let outside = simulation.domains.as_ref().map_or(0, |domains| fleet.nodes_outside(domains));
        notes.extend(
            (outside > 0)
                .then(|| format!("in none of the domains given: {}", counted(outside, "node"))),
        );
        notes.extend(simulation.hold_out_seconds.filter(|_| timed).map(|seconds| {
            format!("under tightknit, each job holds out {seconds} s for an ideal set")
        }));
        if timed
            && results
                .iter()
                .all(|outcome| outcome.utilisation < LIGHT_LOAD && outcome.not_placed == 0)
        {
            notes.push("the cluster is nearly idle; to load it, try --fill or fewer nodes".into());
        }
        notes.extend(results.iter().find_map(|outcome| {
            let reason = outcome.first_refusal.as_ref()?;
            Some(format!(
                "{} did not place {}; the first: {reason}",
                outcome.policy.name(),
                counted(outcome.not_placed, "job")
            ))
        }));
        Self {
            simulated: true,
            nodes: fleet.nodes(),
            gpus: fleet.gpus(),
            jobs: jobs.count(),
            timed,
            notes,
            results,
        }
    }

    pub fn title(&self) -> String {
        format!(
            "{} on {} with {}",
            counted(self.jobs, "job"),
            counted(self.nodes, "node"),
            counted(self.gpus, "simulated GPU")
        )
    }

    pub fn summary(&self) -> Rows {
        type Column = (&'static str, bool, fn(&Outcome) -> String);
        let any =
            |count: fn(&Outcome) -> usize| self.results.iter().any(|outcome| count(outcome) > 0);
        let columns: [Column; 11] = [
            ("Policy", true, |outcome| outcome.policy.name().into()),
            ("Worse set", true, |outcome| per_cent(outcome.worse_than_ideal)),
            ("Cost / ideal", true, |outcome| format!("{:.3}", outcome.cost_over_ideal)),
            ("Utilisation", true, |outcome| per_cent(outcome.utilisation)),
            ("Under load", self.timed, |outcome| per_cent(outcome.utilisation_under_load)),
            ("Fragmentation", true, |outcome| per_cent(outcome.fragmentation)),
            ("Mean wait", self.timed, |outcome| span(outcome.wait_seconds.mean)),
            ("p95", self.timed, |outcome| span(outcome.wait_seconds.p95)),
            ("Longest", self.timed, |outcome| span(outcome.wait_seconds.max)),
            ("Preempted", any(|outcome| outcome.preemptions), |outcome| {
                outcome.preemptions.to_string()
            }),
            ("Not placed", any(|outcome| outcome.not_placed), |outcome| {
                outcome.not_placed.to_string()
            }),
        ];
        let shown = || columns.iter().filter(|(_, is_shown, _)| *is_shown);
        let rows =
            self.results.iter().map(|outcome| shown().map(|(.., cell)| cell(outcome)).collect());
        [shown().map(|&(heading, ..)| heading.into()).collect()].into_iter().chain(rows).collect()
    }

    /// `None` if no job waited, or if there are too many sizes for a table.
    pub fn waits_by_size(&self) -> Option<Rows> {
        let sizes = BTreeSet::from_iter(
            self.results.iter().flat_map(|outcome| outcome.wait_seconds_by_gpus.keys()),
        );
        let row = |outcome: &Outcome| {
            let wait = |gpus: &&usize| {
                outcome.wait_seconds_by_gpus.get(gpus).map_or("-".into(), |waits| span(waits.mean))
            };
            [outcome.policy.name().into()].into_iter().chain(sizes.iter().map(wait)).collect()
        };
        let headings = ["Mean wait".into()]
            .into_iter()
            .chain(sizes.iter().map(|&&gpus| counted(gpus, "GPU")))
            .collect();
        (sizes.len() <= MAX_SIZE_COLUMNS
            && self.results.iter().any(|outcome| outcome.wait_seconds.max > 0.0))
        .then(|| [headings].into_iter().chain(self.results.iter().map(row)).collect())
    }

    /// What the columns mean.
    pub fn legend(&self) -> Vec<&'static str> {
        let (utilisation, fragmentation) = match self.timed {
            true => (
                "Utilisation: GPU time in use, to the last end. Under load: to the last submission.",
                "Fragmentation: free GPU time that lies on partly used nodes.",
            ),
            false => (
                "Utilisation: GPUs in use at the end.",
                "Fragmentation: free GPUs that lie on partly used nodes.",
            ),
        };
        vec![
            "Worse set: multi-GPU jobs that got a costlier set than their node offers when empty.",
            utilisation,
            fragmentation,
        ]
    }

    pub fn text(&self) -> String {
        let waits = self.waits_by_size().map(|rows| aligned(&rows) + "\n").unwrap_or_default();
        let notes = String::from_iter(self.notes.iter().map(|note| format!("Note: {note}\n")));
        format!(
            "{}\n\n{}\n{waits}{}\n{notes}",
            self.title(),
            aligned(&self.summary()),
            self.legend().join("\n")
        )
    }
}

fn per_cent(share: f64) -> String {
    format!("{:.1} %", 100.0 * share)
}

fn span(seconds: f64) -> String {
    match seconds {
        ..120.0 => format!("{seconds:.0} s"),
        ..7200.0 => format!("{:.1} min", seconds / 60.0),
        _ => format!("{:.1} h", seconds / 3600.0),
    }
}
