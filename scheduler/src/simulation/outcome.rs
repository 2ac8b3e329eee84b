//! What a run is judged by.

use std::collections::BTreeMap;

use serde::Serialize;

use super::Rule;

/// How many stretches of time the plots have.
const SAMPLES: usize = 200;

/// What came of one rule. Shares run from 0 to 1.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Outcome {
    /// The rule.
    pub policy: Rule,
    /// The jobs that were granted GPUs.
    pub placed: usize,
    /// Those that never were.
    pub not_placed: usize,
    /// Why the first of them was not.
    pub first_refusal: Option<String>,
    /// How often a job was preempted, and started over.
    pub preemptions: usize,
    /// The share of GPU time in use, from the first submission to the last end. Where jobs never
    /// end, the share of GPUs in use at the last.
    pub utilisation: f64,
    /// The same up to the last submission, which leaves out the time in which the cluster runs empty.
    pub utilisation_under_load: f64,
    /// The share of free GPU time that lies on partly used nodes.
    pub fragmentation: f64,
    /// The grants of more than one GPU.
    pub multi_gpu_jobs: usize,
    /// The share of them that got, on some node, a costlier set than that node offers when empty.
    pub worse_than_ideal: f64,
    /// The mean of their costs, each divided by its cost in an empty cluster.
    pub cost_over_ideal: f64,
    /// The waits of all jobs.
    pub wait_seconds: Waits,
    /// The same by the number of GPUs asked for.
    pub wait_seconds_by_gpus: BTreeMap<usize, Waits>,
    /// From the first submission to the last end.
    pub makespan_seconds: f64,
    /// Means over equal stretches of that time, or of the jobs where they never end.
    #[serde(skip)]
    pub timeline: Vec<Sample>,
}

/// The times from submission to grant.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the names say it")]
pub struct Waits {
    pub mean: f64,
    pub median: f64,
    pub p95: f64,
    pub max: f64,
}

impl Waits {
    pub(super) fn of(mut waits: Vec<f64>) -> Self {
        waits.sort_by(f64::total_cmp);
        let rank = |share: f64| {
            waits
                .get(((share * waits.len() as f64).ceil() as usize).saturating_sub(1))
                .copied()
                .unwrap_or(0.0)
        };
        Self {
            mean: ratio(waits.iter().sum(), waits.len() as f64),
            median: rank(0.5),
            p95: rank(0.95),
            max: rank(1.0),
        }
    }
}

/// The state of the cluster from some time on.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
#[non_exhaustive]
pub struct Sample {
    /// Seconds since the first submission.
    pub seconds: f64,
    /// GPUs in use.
    pub busy_gpus: f64,
    /// Free GPUs on partly used nodes.
    pub stranded_gpus: f64,
    /// Jobs in line.
    pub waiting_jobs: f64,
}

/// Each sample holds until the next.
#[derive(Default)]
pub(super) struct History(pub Vec<Sample>);

impl History {
    pub fn end(&self) -> f64 {
        self.0.last().map_or(0.0, |last| last.seconds)
    }

    /// The means over a stretch of time, or the last state if it has no length.
    pub fn mean(&self, from: f64, to: f64) -> Sample {
        if to <= from {
            return self.0.last().copied().unwrap_or_default();
        }
        let first = self.0.partition_point(|sample| sample.seconds <= from).saturating_sub(1);
        let mut mean = Sample { seconds: from, ..Sample::default() };
        for pair in self.0[first..].windows(2).take_while(|pair| pair[0].seconds < to) {
            let share = (pair[1].seconds.min(to) - pair[0].seconds.max(from)) / (to - from);
            mean.busy_gpus += share * pair[0].busy_gpus;
            mean.stranded_gpus += share * pair[0].stranded_gpus;
            mean.waiting_jobs += share * pair[0].waiting_jobs;
        }
        mean
    }

    pub fn timeline(&self) -> Vec<Sample> {
        let time = |at: usize| self.end() * at as f64 / SAMPLES as f64;
        (0..SAMPLES).map(|at| self.mean(time(at), time(at + 1))).collect()
    }
}

pub(super) fn ratio(part: f64, whole: f64) -> f64 {
    if whole > 0.0 { part / whole + 0.0 } else { 0.0 }
}
