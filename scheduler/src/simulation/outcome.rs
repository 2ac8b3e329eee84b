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
    /// The jobs that never were.
    pub not_placed: usize,
    /// Why the first job that was not placed was refused.
    pub first_refusal: Option<String>,
    /// How often a job was preempted, and started over.
    pub preemptions: usize,
    /// The share of GPU time in use, from the first submission to the last end. Where jobs never
    /// end, the share of GPUs in use at the last, or at the demand that was set.
    pub utilisation: f64,
    /// The utilisation up to the last submission, without the time in which the cluster drains.
    pub utilisation_under_load: f64,
    /// The share of free GPU time that lies on partly used nodes.
    pub fragmentation: f64,
    /// The grants of more than one GPU.
    pub multi_gpu_jobs: usize,
    /// The share of multi-GPU grants that got, on some node, a costlier set than that node offers
    /// when empty.
    pub worse_than_ideal: f64,
    /// The share of multi-GPU grants whose worst node reaches fewer NICs than in an empty cluster.
    pub narrower_than_ideal: f64,
    /// The share of multi-GPU grants at a wider level than in an empty cluster.
    pub wider_than_ideal: f64,
    /// The share of multi-GPU grants that are narrower, wider or both.
    pub narrower_or_wider: f64,
    /// The mean cost of multi-GPU grants, each divided by its cost in an empty cluster.
    pub cost_over_ideal: f64,
    /// The waits of all jobs.
    pub wait_seconds: Waits,
    /// The waits by the number of GPUs asked for.
    pub wait_seconds_by_gpus: BTreeMap<usize, Waits>,
    /// From the first submission to the last end.
    pub makespan_seconds: f64,
    /// Means over equal stretches of the makespan, or of the jobs where they never end.
    #[serde(skip)]
    pub timeline: Vec<Sample>,
}

/// The times from submission to grant.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the names say it")]
pub struct Waits {
    #[serde(skip)]
    pub jobs: usize,
    pub mean: f64,
    pub median: f64,
    pub p95: f64,
    pub max: f64,
}

impl Waits {
    pub(super) fn of(mut waits: Vec<f64>) -> Self {
        waits.sort_by(f64::total_cmp);
        Self {
            jobs: waits.len(),
            mean: ratio(waits.iter().sum(), waits.len() as f64),
            median: quantile(&waits, 0.5),
            p95: quantile(&waits, 0.95),
            max: quantile(&waits, 1.0),
        }
    }
}

/// The nearest-rank quantile of sorted values; 0 if there are none.
fn quantile(sorted: &[f64], share: f64) -> f64 {
    let rank = (share * sorted.len() as f64).ceil() as usize;
    sorted.get(rank.saturating_sub(1)).copied().unwrap_or(0.0)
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
    /// Jobs in the pending queue.
    pub waiting_jobs: f64,
}

impl Sample {
    pub(super) fn mean_of(samples: &[Self]) -> Self {
        let mean = |figure: fn(&Self) -> f64| {
            ratio(samples.iter().map(figure).sum(), samples.len() as f64)
        };
        Self {
            seconds: mean(|sample| sample.seconds),
            busy_gpus: mean(|sample| sample.busy_gpus),
            stranded_gpus: mean(|sample| sample.stranded_gpus),
            waiting_jobs: mean(|sample| sample.waiting_jobs),
        }
    }
}

/// The cluster's states in order of time. Each sample holds until the next.
#[derive(Default)]
pub(super) struct History(pub Vec<Sample>);

impl History {
    /// The time of the last sample.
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
        for [sample, next] in self.0[first..].array_windows() {
            if sample.seconds >= to {
                break;
            }
            let overlap = next.seconds.min(to) - sample.seconds.max(from);
            let share = overlap / (to - from);
            mean.busy_gpus += share * sample.busy_gpus;
            mean.stranded_gpus += share * sample.stranded_gpus;
            mean.waiting_jobs += share * sample.waiting_jobs;
        }
        mean
    }

    /// The means over equal stretches of the whole history.
    pub fn timeline(&self) -> Vec<Sample> {
        let time = |index: usize| self.end() * index as f64 / SAMPLES as f64;
        (0..SAMPLES).map(|index| self.mean(time(index), time(index + 1))).collect()
    }
}

/// `part / whole`, or 0 if there is no whole.
pub(super) fn ratio(part: f64, whole: f64) -> f64 {
    // Adding 0 turns -0, which is the sum of no numbers, into 0.
    if whole > 0.0 { part / whole + 0.0 } else { 0.0 }
}
