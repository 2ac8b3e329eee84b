//! Decides what users ask: to submit, to cancel, and to change a priority.

use std::sync::Arc;
use std::time::Duration;

use super::command::{JobEvent, JobRefusal};
use super::id::JobId;
use super::model::{Cancellation, Job, JobSpec, Phase, Submission};
use super::state::Jobs;
use crate::cluster::{AllocationId, Cluster, Command, Refusal, check_text, millis};

const MAX_UNFINISHED_SUBMISSIONS: usize = 50_000;
const MAX_UNFINISHED_JOBS: usize = 1_000_000;
const MAX_DEPENDENCIES: usize = 1000;
const MAX_RETRIES: u32 = 100;
const MAX_GRACE_SECONDS: u32 = 24 * 3600;

impl Jobs {
    pub(super) fn submit(
        &self,
        mut spec: JobSpec,
        cluster: &Cluster,
        now: Duration,
    ) -> Result<JobEvent, JobRefusal> {
        check(&spec)?;
        self.check_dependencies(&spec)?;
        self.check_room_for(&spec)?;

        let needs = Arc::make_mut(spec.allocation.needs.get_or_insert_default());
        needs.launcher = true;
        needs.runs_jobs = true;
        spec.allocation.seniority = Some(cluster.next_sequence());

        // A request that the cluster would refuse is refused now, while its user is there.
        let no_id = AllocationId::from(String::new());
        cluster.decide(Command::Allocate(no_id, spec.allocation.clone()), now)?;
        spec.allocation.wait = true;

        let number = self.next_number();
        let submission = Submission { number, spec, submitted_ms: millis(now), cancellation: None };
        Ok(JobEvent::Submission(Box::new(submission)))
    }

    fn check_dependencies(&self, spec: &JobSpec) -> Result<(), Refusal> {
        let Some(unknown) = spec.after.iter().find(|after| self.status(after.job).is_none()) else {
            return Ok(());
        };
        let id = unknown.job;
        if id.number < self.next_number() {
            let problem = format!("there is no job {id} to wait for, or it is no longer kept");
            return Err(Refusal::Invalid(problem));
        }
        Err(Refusal::Invalid(format!(
            "there is no job {id} yet; a job can wait only for earlier ones, since anything else \
             could close a cycle of dependencies"
        )))
    }

    fn check_room_for(&self, spec: &JobSpec) -> Result<(), JobRefusal> {
        if self.entries.len() - self.ended.len() >= MAX_UNFINISHED_SUBMISSIONS {
            let noun = "jobs and arrays";
            return Err(JobRefusal::TooMany { limit: MAX_UNFINISHED_SUBMISSIONS, noun });
        }
        if self.queued_jobs() + self.running_jobs() + spec.size() > MAX_UNFINISHED_JOBS {
            let noun = "jobs, counting those of arrays and of this request,";
            return Err(JobRefusal::TooMany { limit: MAX_UNFINISHED_JOBS, noun });
        }
        Ok(())
    }

    /// `None` if the job has ended or is cancelled already.
    pub(super) fn cancel(&self, id: JobId, now: Duration) -> Result<Option<JobEvent>, JobRefusal> {
        let status = self.status(id).ok_or(JobRefusal::UnknownJob(id))?;
        if status.ended_ms.is_some() || status.submission.cancellation.is_some() {
            return Ok(None);
        }
        if id.index.is_none() {
            let cancellation = Cancellation { at_ms: millis(now), failed_dependency: None };
            return Ok(Some(cancelled(status.submission, cancellation)));
        }
        let mut job = status.job.cloned().unwrap_or_else(|| Job::due(id));
        if job.is_cancelled || matches!(job.phase, Phase::Ended(_)) {
            return Ok(None);
        }
        job.is_cancelled = true;
        Ok(Some(JobEvent::Job(job)))
    }

    pub(super) fn set_priority(
        &self,
        number: u64,
        priority: i32,
        cluster: &Cluster,
    ) -> Result<JobEvent, JobRefusal> {
        let unknown = JobRefusal::UnknownJob(JobId::whole(number));
        let mut submission = self.submission(number).ok_or(unknown)?.clone();
        submission.spec.allocation.priority = priority;
        cluster.check_priority(&submission.spec.allocation)?;
        Ok(JobEvent::Submission(Box::new(submission)))
    }
}

/// The event that cancels a whole submission.
pub(super) fn cancelled(submission: &Submission, cancellation: Cancellation) -> JobEvent {
    let cancellation = Some(cancellation);
    JobEvent::Submission(Box::new(Submission { cancellation, ..submission.clone() }))
}

fn check(spec: &JobSpec) -> Result<(), Refusal> {
    check_text("`name`", &spec.name)?;
    let problem = if spec.retries > MAX_RETRIES {
        format!("`retries` is {}, and the limit is {MAX_RETRIES}", spec.retries)
    } else if spec.after.len() > MAX_DEPENDENCIES {
        format!("a job may wait for {MAX_DEPENDENCIES} others; make those an array")
    } else if spec.grace_seconds.is_some_and(|seconds| seconds > MAX_GRACE_SECONDS) {
        format!("`grace_seconds` must be at most {MAX_GRACE_SECONDS}")
    } else if !spec.allocation.wait && (spec.array.is_some() || !spec.after.is_empty()) {
        "an array, or a job that waits for others, cannot be `immediate`".into()
    } else {
        return Ok(());
    };
    Err(Refusal::Invalid(problem))
}
