//! The result of a simulation, as JSON and as tables.

use std::collections::BTreeSet;

use serde::Serialize;
use tightknit_scheduler::simulation::{Fleet, Jobs, Outcome, Simulation};

use crate::layout;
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
    /// An outcome for each rule.
    pub results: Vec<Outcome>,
}

/// A column of the summary.
struct Column {
    heading: &'static str,
    cell: fn(&Outcome) -> String,
}

impl Column {
    fn new(heading: &'static str, cell: fn(&Outcome) -> String) -> Self {
        Self { heading, cell }
    }
}

impl Report {
    pub fn new(fleet: &Fleet, jobs: &Jobs, simulation: &Simulation, results: Vec<Outcome>) -> Self {
        let timed = jobs.are_timed();
        let mut notes = [fleet.notes(), jobs.notes()].concat();
        notes.extend(notes_on_settings(fleet, simulation, timed));
        notes.extend(notes_on_results(&results, timed));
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

    /// The main table, with a row for each rule.
    pub fn summary(&self) -> Rows {
        let columns = self.summary_columns();
        let mut rows = vec![columns.iter().map(|column| column.heading.to_owned()).collect()];
        for outcome in &self.results {
            rows.push(columns.iter().map(|column| (column.cell)(outcome)).collect());
        }
        rows
    }

    fn summary_columns(&self) -> Vec<Column> {
        let mut columns = vec![
            Column::new("Policy", |outcome| outcome.policy.name().into()),
            Column::new("Worse set", |outcome| percent(outcome.worse_than_ideal)),
            Column::new("Narrower or wider", |outcome| percent(outcome.narrower_or_wider)),
            Column::new("Cost / ideal", |outcome| format!("{:.3}", outcome.cost_over_ideal)),
            Column::new("Utilisation", |outcome| percent(outcome.utilisation)),
        ];
        if self.timed {
            columns
                .push(Column::new("Under load", |outcome| percent(outcome.utilisation_under_load)));
        }
        columns.push(Column::new("Fragmentation", |outcome| percent(outcome.fragmentation)));
        if self.timed {
            columns.push(Column::new("Mean wait", |outcome| duration(outcome.wait_seconds.mean)));
            columns.push(Column::new("p95", |outcome| duration(outcome.wait_seconds.p95)));
            columns.push(Column::new("Longest", |outcome| duration(outcome.wait_seconds.max)));
        }
        if self.results.iter().any(|outcome| outcome.preemptions > 0) {
            columns.push(Column::new("Preempted", |outcome| outcome.preemptions.to_string()));
        }
        if self.results.iter().any(|outcome| outcome.not_placed > 0) {
            columns.push(Column::new("Not placed", |outcome| outcome.not_placed.to_string()));
        }
        columns
    }

    /// The mean wait for each rule and size of job. `None` if no job waited, or if there are too
    /// many sizes for a table.
    pub fn waits_by_size(&self) -> Option<Rows> {
        let mut sizes: BTreeSet<usize> = BTreeSet::new();
        for outcome in &self.results {
            sizes.extend(outcome.wait_seconds_by_gpus.keys());
        }
        let has_waits = self.results.iter().any(|outcome| outcome.wait_seconds.max > 0.0);
        if !has_waits || sizes.len() > MAX_SIZE_COLUMNS {
            return None;
        }

        let mut headings = vec!["Mean wait".to_owned()];
        headings.extend(sizes.iter().map(|&gpus| counted(gpus, "GPU")));
        let mut rows = vec![headings];
        for outcome in &self.results {
            let mut row = vec![outcome.policy.name().to_owned()];
            for gpus in &sizes {
                row.push(match outcome.wait_seconds_by_gpus.get(gpus) {
                    Some(waits) => duration(waits.mean),
                    None => "-".into(),
                });
            }
            rows.push(row);
        }
        Some(rows)
    }

    /// What the summary's columns mean.
    pub fn legend(&self) -> [&'static str; 4] {
        let worse_set =
            "Worse set: multi-GPU jobs that got a costlier set than their node offers when empty.";
        let narrower_or_wider = "Narrower or wider: those with fewer NICs on their worst node, \
                                 or a wider level, than in an empty cluster.";
        if self.timed {
            [
                worse_set,
                narrower_or_wider,
                "Utilisation: GPU time in use, to the last end. \
                 Under load: to the last submission.",
                "Fragmentation: free GPU time that lies on partly used nodes.",
            ]
        } else {
            [
                worse_set,
                narrower_or_wider,
                "Utilisation: GPUs in use at the end.",
                "Fragmentation: free GPUs that lie on partly used nodes.",
            ]
        }
    }

    /// The whole report, for a terminal.
    pub fn text(&self) -> String {
        let width = layout::output_width();
        let summary = layout::comparison(&self.summary(), width);
        let mut text = format!("{}\n\n{summary}\n", self.title());
        if let Some(waits) = self.waits_by_size() {
            text += &format!("{}\n", layout::comparison(&waits, width));
        }
        for line in self.legend() {
            text += &format!("{}\n", layout::sentence(line, width));
        }
        for note in &self.notes {
            text += &format!("{}\n", layout::sentence(&format!("Note: {note}"), width));
        }
        text
    }
}

fn notes_on_settings(fleet: &Fleet, simulation: &Simulation, timed: bool) -> Vec<String> {
    let mut notes = Vec::new();
    let outside = simulation.domains.as_ref().map_or(0, |domains| fleet.nodes_outside(domains));
    if outside > 0 {
        notes.push(format!("in none of the domains given: {}", counted(outside, "node")));
    }
    if timed && let Some(seconds) = simulation.hold_out_seconds {
        notes.push(format!("under tightknit, each job holds out {seconds} s for an ideal set"));
    }
    notes
}

fn notes_on_results(results: &[Outcome], timed: bool) -> Vec<String> {
    let mut notes = Vec::new();
    let is_nearly_idle =
        results.iter().all(|outcome| outcome.utilisation < LIGHT_LOAD && outcome.not_placed == 0);
    if timed && is_nearly_idle {
        notes.push("the cluster is nearly idle; to load it, try --fill or fewer nodes".into());
    }
    // One refusal is shown as an example.
    for outcome in results {
        if let Some(reason) = &outcome.first_refusal {
            let rule = outcome.policy.name();
            let jobs = counted(outcome.not_placed, "job");
            notes.push(format!("{rule} did not place {jobs}; the first: {reason}"));
            break;
        }
    }
    notes
}

fn percent(share: f64) -> String {
    format!("{:.1} %", 100.0 * share)
}

fn duration(seconds: f64) -> String {
    match seconds {
        ..120.0 => format!("{seconds:.0} s"),
        ..7200.0 => format!("{:.1} min", seconds / 60.0),
        _ => format!("{:.1} h", seconds / 3600.0),
    }
}
