//! Jobs that never end, and so show how full a rule can pack a cluster.

use std::ops::Range;
use std::time::Duration;

use super::job_list::MAX_JOBS;
use super::{Fleet, Job, Jobs, TraceError};
use crate::resources::MILLI;

impl Jobs {
    /// The same jobs without their times: each is offered once, in order, and none ends.
    #[must_use]
    pub fn into_filling(mut self) -> Self {
        let note = "no job ends or waits: each is offered once, in order, to fill the cluster";
        if !self.notes.iter().any(|known| known == note) {
            self.notes.push(note.into());
        }
        for (position, job) in self.jobs.iter_mut().enumerate() {
            job.submit = Duration::from_secs(position as u64);
            job.run = None;
            job.spec.max_run_seconds = None;
        }
        self
    }

    /// Like [`Self::into_filling`], but shuffled, and with jobs repeated or dropped at random until
    /// they ask for `demand` times the fleet's GPUs.
    ///
    /// This is the method of Weng et al., "Beware of Fragmentation", USENIX ATC 2023.
    pub fn into_filling_to(
        mut self,
        fleet: &Fleet,
        demand: f64,
        seed: u64,
    ) -> Result<Self, TraceError> {
        let capacity = fleet.gpus() * MILLI;
        let target = (demand * capacity as f64).round() as usize;
        let mut rng = fastrand::Rng::with_seed(seed);
        rng.shuffle(&mut self.jobs);
        let asked = self.jobs.iter().map(Job::milligpus).fold(0, usize::saturating_add);
        if asked > target {
            drop_some(&mut self.jobs, asked - target, &mut rng);
        } else {
            repeat_some(&mut self.jobs, target - asked, &mut rng)?;
        }
        if self.jobs.is_empty() {
            return Err(TraceError::whole("no job is left at this demand; ask for more"));
        }

        let percent = (100.0 * demand).round();
        self.measured = arrivals_at(&self.jobs, capacity, percent);
        self.notes.push(format!(
            "the jobs are shuffled with seed {seed}, and repeated or dropped to ask for \
             {percent} % of the GPUs; the utilisation is the mean once they do"
        ));
        Ok(self.into_filling())
    }
}

/// Drops random jobs until they have asked for `excess` thousandths of a GPU.
fn drop_some(jobs: &mut Vec<Job>, mut excess: usize, rng: &mut fastrand::Rng) {
    // The order is random, and stays so.
    while excess > 0 && !jobs.is_empty() {
        let dropped = jobs.swap_remove(rng.u32(..jobs.len() as u32) as usize);
        excess = excess.saturating_sub(dropped.milligpus());
    }
}

/// Appends copies of random jobs, up to the first whose first GPU would pass what is `lacking`.
fn repeat_some(
    jobs: &mut Vec<Job>,
    mut lacking: usize,
    rng: &mut fastrand::Rng,
) -> Result<(), TraceError> {
    let originals = jobs.len();
    let asked: usize = jobs.iter().map(Job::milligpus).sum();
    if asked == 0 {
        return Err(TraceError::whole("no job asks for a GPU, so no demand can be reached"));
    }
    let copies_of_each = lacking as f64 / asked as f64;
    if (1.0 + copies_of_each) * originals as f64 > MAX_JOBS as f64 {
        return Err(TraceError::whole(format!(
            "this demand takes over {MAX_JOBS} jobs, which is the limit; ask for less"
        )));
    }
    while lacking > 0 {
        let job = jobs[rng.u32(..originals as u32) as usize].clone();
        if job.milligpus_of_each_gpu() > lacking {
            break;
        }
        lacking = lacking.saturating_sub(job.milligpus());
        jobs.push(job);
    }
    Ok(())
}

/// The positions of the jobs after which the demand so far rounds to `percent` of `capacity`.
fn arrivals_at(jobs: &[Job], capacity: usize, percent: f64) -> Range<usize> {
    let mut asked = 0;
    let mut percents = Vec::new();
    for job in jobs {
        asked += job.milligpus();
        percents.push((100.0 * asked as f64 / capacity as f64).round());
    }
    let first = percents.partition_point(|&so_far| so_far < percent);
    first..percents.partition_point(|&so_far| so_far <= percent)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::simulation::Machines;

    #[test]
    fn jobs_are_repeated_or_dropped_to_the_demand_and_measured_there() {
        let fleet = Fleet::uniform("mesh", 100, &Machines::default()).unwrap();
        let rows = "1,250,1\n1,1000,1\n0,0,4\n2,1000,1\n";
        for copies in [1, 1000] {
            let list = format!("num_gpu,gpu_milli,cpus\n{}", rows.repeat(copies));
            let jobs = Jobs::parse(list.as_bytes()).unwrap();
            let jobs = jobs.into_filling_to(&fleet, 1.3, 7).unwrap();
            let asked_by = |count| jobs.jobs[..count].iter().map(Job::milligpus).sum::<usize>();
            assert!(asked_by(jobs.count()).abs_diff(1_040_000) <= 2000);
            assert!(asked_by(jobs.measured.start) < 1_036_000);
            assert!(asked_by(jobs.measured.start + 1) >= 1_036_000);
            assert_eq!(jobs.measured.end, jobs.count());
        }
    }

    #[test]
    fn no_demand_is_reached_by_jobs_without_a_gpu() {
        let fleet = Fleet::uniform("mesh", 1, &Machines::default()).unwrap();
        let jobs = Jobs::parse(b"gpus,cpus\n0,4\n").unwrap();
        let error = jobs.into_filling_to(&fleet, 1.3, 7).unwrap_err();
        assert!(error.problem.starts_with("no job asks for a GPU"), "{error}");
    }
}
