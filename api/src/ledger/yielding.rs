//! Stops the tests of a measurement for a request that does not wait, which they would otherwise
//! get refused. The measurement itself watches for allocations that wait.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tightknit_scheduler::cluster::{Allocation, AllocationSpec, Refusal, State};
use tightknit_scheduler::jobs::{JobCommand, JobId, JobStatus};

use super::Ledger;

/// How long the GPUs of an ended test count as the test's, if they are still held back.
const AFTERMATH: Duration = Duration::from_secs(10);
/// For how long no test starts once one has had to make way, so that the request comes first.
const PAUSE: Duration = Duration::from_secs(2);
/// How many tests one call of the writer stops. The request's next try stops more.
const STOPS_PER_CALL: usize = 32;

/// The tests that run or have just ended.
#[derive(Default)]
pub(super) struct Tests {
    jobs: BTreeSet<JobId>,
    paused_until: Duration,
}

impl Tests {
    pub fn recover(numbers: impl Iterator<Item = u64>) -> Self {
        Self { jobs: numbers.map(JobId::whole).collect(), paused_until: Duration::ZERO }
    }
}

impl Ledger {
    /// Notes that a job is a test.
    pub fn add_test(&mut self, job: JobId) {
        self.forget_old_tests();
        self.tests.jobs.insert(job);
    }

    /// Whether no test may start now.
    pub fn are_tests_paused(&self) -> bool {
        self.now < self.tests.paused_until
    }

    /// Stops up to `limit` of the tests, which no measurement follows any more, and drops all
    /// results. Returns how many it has stopped.
    pub fn abandon_tests(&mut self, limit: usize) -> usize {
        self.outbox.measuring.drop_results();
        let jobs = Vec::from_iter(self.tests.jobs.iter().copied());
        self.stop_tests(jobs, limit)
    }

    /// Stops up to `limit` of those `jobs` that still run, and returns how many.
    fn stop_tests(&mut self, mut jobs: Vec<JobId>, limit: usize) -> usize {
        jobs.retain(|&job| self.is_unstopped(job));
        jobs.truncate(limit);
        for &job in &jobs {
            // Only a job that is no longer kept is refused.
            drop(self.handle(JobCommand::Cancel(job)));
        }
        jobs.len()
    }

    pub(super) fn is_unstopped(&self, test: JobId) -> bool {
        self.job(test).is_ok_and(|status| status.ended_ms.is_none() && !is_cancelled(&status))
    }

    /// A copy of a request to keep for [`Self::make_way`], if tests may get it refused.
    pub(super) fn exposed_to_tests(&mut self, spec: &AllocationSpec) -> Option<AllocationSpec> {
        self.forget_old_tests();
        let is_test = !spec.one_on_each.is_empty();
        (!self.tests.jobs.is_empty() && !spec.wait && !is_test).then(|| spec.clone())
    }

    /// Stops the tests that a refusal may be due to, and returns whether there are any.
    pub(super) fn make_way(&mut self, request: Option<AllocationSpec>, refusal: &Refusal) -> bool {
        let (Some(request), Refusal::NoFit(_) | Refusal::OverLimit(_)) = (request, refusal) else {
            return false;
        };
        let mut holders = Vec::new();
        let mut job_of = BTreeMap::new();
        for &job in &self.tests.jobs {
            if let Some(holder) = self.holder_of(job) {
                holders.push(holder);
                job_of.insert(&holder.id, job);
            }
        }
        let in_the_way = self.cluster.tests_in_the_way(request, &holders, self.now);
        if in_the_way.is_empty() {
            return false;
        }

        let jobs = in_the_way.iter().map(|test| job_of[&test.id]).collect();
        self.stop_tests(jobs, STOPS_PER_CALL);
        self.tests.paused_until = self.now + PAUSE;
        true
    }

    /// The allocation of a test, while it holds GPUs or those are held back.
    fn holder_of(&self, test: JobId) -> Option<&Allocation> {
        let job = self.job(test).ok()?.job?;
        let id = job.allocation().or(job.attempts.last().map(|attempt| &attempt.allocation))?;
        let allocation = self.cluster.allocation(id)?;
        if allocation.state != State::Released {
            return Some(allocation);
        }
        let nodes = &allocation.spec.one_on_each;
        let mut healths = nodes.iter().filter_map(|node| self.cluster.health(node));
        let is_held_back = healths.any(|health| !health.held_back.is_empty());
        (is_held_back && !self.is_old(test)).then_some(allocation)
    }

    fn is_old(&self, test: JobId) -> bool {
        let Ok(status) = self.job(test) else { return true };
        status.ended_ms.is_some_and(|ms| Duration::from_millis(ms) + AFTERMATH < self.now)
    }

    fn forget_old_tests(&mut self) {
        while self.tests.jobs.first().is_some_and(|&oldest| self.is_old(oldest)) {
            self.tests.jobs.pop_first();
        }
    }
}

fn is_cancelled(status: &JobStatus) -> bool {
    status.submission.cancellation.is_some() || status.job.is_some_and(|job| job.is_cancelled)
}
