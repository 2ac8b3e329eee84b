//! The jobs that the sites run: a synthetic load, and Microsoft's Philly trace.

use std::sync::Arc;

use tightknit_scheduler::cluster::Conditions;
use tightknit_scheduler::simulation::{JobSize, Jobs, Synthetic};

use crate::public_data;
use crate::sites::Site;

const JOBS: usize = 20_000;
/// A job's GPUs, and the percentage of jobs that have so many.
const SIZES: [(usize, usize); 10] =
    [(1, 40), (2, 14), (4, 14), (8, 14), (12, 3), (16, 6), (24, 2), (32, 4), (64, 2), (128, 1)];
/// The share of jobs that name a model, where there are several.
const SHARE_NAMING_A_MODEL: f64 = 0.5;

/// A job that a node could hold is one container, and a larger one is a gang of one-GPU containers.
pub fn synthetic(site: &Site, load: f64, seed: u64) -> Jobs {
    let size = |(gpus, percent_of_jobs)| {
        if gpus <= site.largest_node_gpus() {
            JobSize { gpus_per_container: gpus, containers: 1, percent_of_jobs }
        } else {
            JobSize { gpus_per_container: 1, containers: gpus, percent_of_jobs }
        }
    };
    let mut synthetic = Synthetic::new(JOBS, seed);
    synthetic.load = load;
    synthetic.sizes = SIZES.map(size).to_vec();
    let mut jobs = synthetic.jobs(&site.fleet);
    name_models(&mut jobs, site, seed);
    jobs
}

/// The trace, if the public data is at hand.
pub fn read_philly() -> Option<Jobs> {
    public_data::read("traces/philly-chronus.csv").map(|bytes| Jobs::parse(&bytes).unwrap())
}

/// The trace gives only a job's total of GPUs, so every job is a gang of one-GPU containers.
pub fn philly(trace: &Jobs, site: &Site, load: f64, seed: u64) -> Jobs {
    let mut jobs = trace.clone();
    for spec in jobs.specs_mut() {
        spec.containers = spec.total_gpus();
        spec.gpus = 1;
    }
    jobs.stretch_to_load(&site.fleet, load);
    name_models(&mut jobs, site, seed);
    jobs
}

/// Has some jobs name the model of a random GPU, unless half of that pool could not hold them.
fn name_models(jobs: &mut Jobs, site: &Site, seed: u64) {
    if site.pools.len() == 1 {
        return;
    }
    let pool_of_each_gpu: Vec<_> =
        site.pools.iter().flat_map(|pool| std::iter::repeat_n(pool, pool.gpus())).collect();
    // A fork, so that a job's model does not follow the draws that made the job.
    let mut rng = fastrand::Rng::with_seed(seed).fork();
    for spec in jobs.specs_mut() {
        let pool = pool_of_each_gpu[rng.u32(..pool_of_each_gpu.len() as u32) as usize];
        let fits = spec.gpus <= pool.machine.gpus && spec.total_gpus() <= pool.gpus() / 2;
        if rng.f64() < SHARE_NAMING_A_MODEL && fits {
            let model = Some(pool.machine.model.into());
            spec.needs = Some(Arc::new(Conditions { model, ..Conditions::default() }));
        }
    }
}
