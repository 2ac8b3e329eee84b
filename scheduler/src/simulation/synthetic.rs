//! A seeded load: Poisson arrivals, and run times that are log-normal about an hour.

use std::time::Duration;

use super::trace::Job;
use super::{Fleet, Jobs};
use crate::cluster::Demand;

const MEDIAN_SECONDS: f64 = 3600.0;
/// The standard deviation of the run time's logarithm.
const SPREAD: f64 = 1.0;
/// GPUs in a container, containers, and the per cent of jobs.
const SIZES: [(usize, usize, usize); 7] =
    [(1, 1, 45), (2, 1, 24), (3, 1, 3), (4, 1, 17), (8, 1, 8), (8, 2, 2), (8, 4, 1)];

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
}

impl Synthetic {
    /// A load of 0.8.
    pub fn new(jobs: usize, seed: u64) -> Self {
        Self { jobs, seed, load: 0.8 }
    }

    /// The jobs. Sizes that the fleet's largest node, or half of its nodes, could not hold are left out.
    pub fn jobs(&self, fleet: &Fleet) -> Jobs {
        let largest =
            fleet.nodes.iter().map(|(_, topology)| topology.gpu_count()).max().unwrap_or(1);
        let sizes = SIZES.into_iter().filter(|&(gpus, containers, _)| {
            gpus <= largest && containers <= fleet.nodes.len().div_ceil(2)
        });
        let sizes =
            Vec::from_iter(sizes.flat_map(|(gpus, containers, share)| {
                std::iter::repeat_n((gpus, containers), share)
            }));
        let mean_gpus = sizes.iter().map(|(gpus, containers)| gpus * containers).sum::<usize>()
            as f64
            / sizes.len() as f64;
        let mean_seconds = MEDIAN_SECONDS * (SPREAD * SPREAD / 2.0).exp();
        let mean_gap = mean_gpus * mean_seconds / (self.load * fleet.gpus() as f64);
        let (mut rng, mut clock) = (fastrand::Rng::with_seed(self.seed), 0.0);
        let seconds =
            |seconds: f64| Duration::from_millis((1000.0 * seconds.clamp(0.0, 1e12)) as u64);
        let job = |_| {
            clock -= mean_gap * (1.0 - rng.f64()).ln();
            // Box and Muller's transform.
            let normal =
                (-2.0 * (1.0 - rng.f64()).ln()).sqrt() * (std::f64::consts::TAU * rng.f64()).cos();
            let (gpus, containers) = sizes[rng.u32(..sizes.len() as u32) as usize];
            let run = seconds(MEDIAN_SECONDS * (SPREAD * normal).exp());
            Job {
                submit: seconds(clock),
                run: Some(run),
                demand: Demand { containers, ..Demand::new(gpus) },
            }
        };
        let note = format!(
            "the load is synthetic: seed {}, {:.0} % of the cluster's GPU time",
            self.seed,
            100.0 * self.load
        );
        Jobs { jobs: (0..self.jobs).map(job).collect(), notes: vec![note], garbled_name: None }
    }
}
