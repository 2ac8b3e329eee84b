//! A seeded load: Poisson arrivals, and run times that are log-normal about an hour.

use std::time::Duration;

use super::trace::{Job, Latitude};
use super::{Fleet, Jobs};
use crate::cluster::AllocationSpec;

const MEDIAN_RUN_SECONDS: f64 = 3600.0;
/// The standard deviation of the run time's logarithm.
const RUN_TIME_SIGMA: f64 = 1.0;

/// One size of job, and how common it is.
#[derive(Debug, Clone, Copy)]
#[allow(missing_docs, reason = "the names say it")]
pub struct JobSize {
    pub gpus_per_container: usize,
    pub containers: usize,
    pub percent_of_jobs: usize,
}

const JOB_SIZES: [JobSize; 7] = [
    JobSize { gpus_per_container: 1, containers: 1, percent_of_jobs: 45 },
    JobSize { gpus_per_container: 2, containers: 1, percent_of_jobs: 24 },
    JobSize { gpus_per_container: 3, containers: 1, percent_of_jobs: 3 },
    JobSize { gpus_per_container: 4, containers: 1, percent_of_jobs: 17 },
    JobSize { gpus_per_container: 8, containers: 1, percent_of_jobs: 8 },
    JobSize { gpus_per_container: 8, containers: 2, percent_of_jobs: 2 },
    JobSize { gpus_per_container: 8, containers: 4, percent_of_jobs: 1 },
];

/// The settings of a synthetic load.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Synthetic {
    /// How many jobs.
    pub jobs: usize,
    /// The same seed gives the same jobs.
    pub seed: u64,
    /// The GPU time asked for, as a share of what the cluster has.
    pub load: f64,
    /// The sizes of the jobs.
    pub sizes: Vec<JobSize>,
}

impl Synthetic {
    /// A load of 0.8.
    pub fn new(jobs: usize, seed: u64) -> Self {
        Self { jobs, seed, load: 0.8, sizes: JOB_SIZES.to_vec() }
    }

    /// The jobs. Sizes that the fleet's largest node, or half of its nodes, could not hold are
    /// left out; if that is all of them, there are no jobs.
    pub fn jobs(&self, fleet: &Fleet) -> Jobs {
        let sizes = weighted_sizes(&self.sizes, fleet);
        let total_gpus: usize =
            sizes.iter().map(|size| size.gpus_per_container * size.containers).sum();
        let mean_gpus = total_gpus as f64 / sizes.len() as f64;
        let mean_run_seconds = MEDIAN_RUN_SECONDS * (RUN_TIME_SIGMA * RUN_TIME_SIGMA / 2.0).exp();
        let mean_gap_seconds = mean_gpus * mean_run_seconds / (self.load * fleet.gpus() as f64);

        let mut rng = fastrand::Rng::with_seed(self.seed);
        let mut submit_seconds = 0.0;
        let mut jobs = Vec::with_capacity(self.jobs);
        while jobs.len() < self.jobs && !sizes.is_empty() {
            submit_seconds += mean_gap_seconds * exponential(&mut rng);
            let run_seconds = MEDIAN_RUN_SECONDS * (RUN_TIME_SIGMA * normal(&mut rng)).exp();
            let size = sizes[rng.u32(..sizes.len() as u32) as usize];
            jobs.push(Job {
                submit: whole_milliseconds(submit_seconds),
                run: Some(whole_milliseconds(run_seconds)),
                spec: AllocationSpec {
                    containers: size.containers,
                    ..AllocationSpec::new(size.gpus_per_container)
                },
            });
        }
        let note = format!(
            "the load is synthetic: seed {}, {:.0} % of the cluster's GPU time",
            self.seed,
            100.0 * self.load
        );
        Jobs {
            jobs,
            notes: vec![note],
            garbled_name: None,
            latitude: Latitude::default(),
            measured: 0..0,
        }
    }
}

/// The sizes that suit the fleet, each repeated once for each per cent of jobs that have it.
fn weighted_sizes(all_sizes: &[JobSize], fleet: &Fleet) -> Vec<JobSize> {
    let gpu_counts = fleet.nodes.iter().map(|node| node.topology.gpu_count());
    let most_gpus = gpu_counts.max().unwrap_or(1);
    let most_nodes = fleet.nodes.len().div_ceil(2);
    let mut sizes = Vec::new();
    for &size in all_sizes {
        let on_one_node = most_gpus.checked_div(size.gpus_per_container).unwrap_or(0);
        if size.containers <= on_one_node * most_nodes {
            sizes.extend(std::iter::repeat_n(size, size.percent_of_jobs));
        }
    }
    sizes
}

/// Draws from the exponential distribution of mean 1.
fn exponential(rng: &mut fastrand::Rng) -> f64 {
    -(1.0 - rng.f64()).ln()
}

/// Draws from the standard normal distribution, by Box and Muller's transform.
fn normal(rng: &mut fastrand::Rng) -> f64 {
    let radius = (2.0 * exponential(rng)).sqrt();
    let angle = std::f64::consts::TAU * rng.f64();
    radius * angle.cos()
}

fn whole_milliseconds(seconds: f64) -> Duration {
    Duration::from_millis((1000.0 * seconds.clamp(0.0, 1e12)) as u64)
}
