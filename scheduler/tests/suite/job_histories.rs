//! Random histories of jobs, with faults and restarts: every job ends once, and holds nothing then.

use proptest::prelude::*;
use tightknit_scheduler::cluster::{NodeAdmission, State};
use tightknit_scheduler::jobs::{Dependency, Job, JobCommand, JobId, JobSpec, TaskExit};

use crate::support::job_driver::*;
use crate::support::seeded;

const NODES: [&str; 3] = ["a", "b", "c"];
const ARRAY_CAP: usize = 2;

fn random_spec(rng: &mut fastrand::Rng, earlier: u64) -> JobSpec {
    job_spec(1 << rng.usize(..4), |spec| {
        spec.allocation.containers = rng.usize(1..3);
        spec.allocation.priority = rng.i32(0..2);
        spec.allocation.max_run_seconds = rng.bool().then(|| rng.u32(1..60));
        spec.retries = rng.u32(..3);
        spec.requeue = rng.u8(..4) > 0;
        if rng.u8(..4) == 0 {
            spec.array = format!("0-4%{ARRAY_CAP}").parse().ok();
        }
        if earlier > 0 && rng.u8(..3) == 0 {
            let job = JobId::whole(rng.u64(1..=earlier));
            spec.after.push(Dependency { job, must_succeed: rng.bool() });
        }
    })
}

/// The tasks on the nodes that are not silent, and whether each has been told to stop.
fn tasks(driver: &JobDriver) -> Vec<(JobId, String, bool)> {
    let mut tasks = Vec::new();
    for job in driver.store.jobs.values() {
        let Some(run) = job.run() else { continue };
        for name in run.instances.keys().filter(|name| driver.reports.contains_key(name)) {
            tasks.push((job.id, name.to_string(), run.stop.is_some()));
        }
    }
    tasks
}

fn take_random_step(driver: &mut JobDriver, rng: &mut fastrand::Rng) {
    let name = NODES[rng.usize(..NODES.len())];
    let earlier = driver.jobs.next_number() - 1;
    match rng.u8(..16) {
        0..4 => {
            driver.submit(random_spec(rng, earlier));
        }
        4..9 => {
            if let Some((id, name, is_stopping)) = rng.choice(tasks(driver)) {
                let exit = if is_stopping { stopped(143) } else { exited(rng.u8(..2)) };
                driver.exit(id, &name, TaskExit { are_gpus_idle: rng.bool(), ..exit });
            }
        }
        9 if earlier > 0 => {
            let id =
                JobId { number: rng.u64(1..=earlier), index: rng.bool().then(|| rng.u32(..5)) };
            let is_known = driver.jobs.status(id).is_some();
            assert_eq!(driver.send(JobCommand::Cancel(id)).is_ok(), is_known);
        }
        10 if earlier > 0 => {
            driver.send(JobCommand::SetPriority(rng.u64(1..=earlier), rng.i32(0..3))).unwrap();
        }
        11 if rng.bool() => driver.admit(name, NodeAdmission::Draining(rng.u32(..20))),
        11 => driver.admit(name, NodeAdmission::Open),
        12 if rng.bool() => drop(driver.reports.remove(&node(name))),
        12 => driver.start_agent(name, &rng.u8(..2).to_string()),
        13 => {
            if let Some(report) = driver.reports.get_mut(&node(name)) {
                report.faults = [(rng.usize(..8), "a fault".into())].into();
            }
        }
        14 => driver.restart(),
        _ => driver.pass(rng.u64(..35)),
    }
}

fn check(driver: &JobDriver) {
    driver.cluster.check_indexes(driver.now).unwrap();
    // Each live allocation is that of one job, and the other way round.
    let jobs = || driver.store.jobs.values();
    let mut of_jobs = Vec::from_iter(jobs().filter_map(Job::allocation));
    let mut live = Vec::from_iter(driver.cluster.live_from(0).map(|allocation| &allocation.id));
    of_jobs.sort();
    live.sort();
    assert_eq!(of_jobs, live);

    for job in jobs() {
        let spec = &driver.jobs.submission(job.id.number).unwrap().spec;
        let failures = job.attempts.iter().filter(|attempt| attempt.is_own_failure()).count();
        assert!(failures <= spec.retries as usize + usize::from(job.allocation().is_none()));
        let Some(allocation) = job.allocation() else { continue };
        let state = driver.cluster.allocation(allocation).unwrap().state;
        assert_eq!(state == State::Queued, job.run().is_none());
        let siblings = jobs().filter(|other| other.id.number == job.id.number);
        assert!(siblings.filter(|other| other.allocation().is_some()).count() <= ARRAY_CAP);
        for dependency in &spec.after {
            assert!(driver.jobs.status(dependency.job).unwrap().ended_ms.is_some());
        }
    }
    assert_eq!(driver.jobs.running_jobs(), jobs().filter_map(Job::run).count());
}

proptest! {
    #![proptest_config(seeded(48))]

    #[test]
    fn every_job_ends_once_and_leaves_nothing_held(seed: u64) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut driver = JobDriver::with(&NODES.join(" "));
        for _ in 0..120 {
            take_random_step(&mut driver, &mut rng);
            check(&driver);
        }

        // Once the cluster is mended and tasks succeed, nothing may be left waiting.
        for name in NODES {
            driver.start_agent(name, "last");
            driver.admit(name, NodeAdmission::Open);
        }
        for _ in 0..1000 {
            if driver.jobs.queued_jobs() + driver.jobs.running_jobs() == 0 {
                break;
            }
            driver.pass(1);
            for (id, name, _) in tasks(&driver) {
                if driver.jobs.job(id).and_then(Job::run).is_some() {
                    driver.exit(id, &name, exited(0));
                }
            }
            check(&driver);
        }
        prop_assert_eq!(driver.jobs.queued_jobs() + driver.jobs.running_jobs(), 0);
        prop_assert_eq!(driver.cluster.live_from(0).count(), 0);
    }
}
