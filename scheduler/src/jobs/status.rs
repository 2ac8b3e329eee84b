//! A job or a whole array as callers see it.

use super::entry::{Entry, JobCounts};
use super::id::JobId;
use super::model::{Job, Outcome, Phase, Submission};
use super::state::Jobs;

/// The state of a job, or of a whole array.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum JobState {
    /// The job waits. Of an array, no job has started.
    Queued,
    /// An attempt has its GPUs. Of an array, some job has started and some job has not ended.
    Running,
    /// The job, or every job of the array, has succeeded.
    Succeeded,
    /// The job, or some job of the array, has failed.
    Failed,
    /// The job or the array was cancelled, or some jobs of the array were and none failed.
    Cancelled,
}

/// A job or a whole array as it stands.
#[derive(Debug, Clone, Copy)]
pub struct JobStatus<'a> {
    /// The id of the job or the array.
    pub id: JobId,
    /// What was asked for.
    pub submission: &'a Submission,
    /// The job's record; `None` for a whole array, and for a job that has not yet asked for GPUs.
    pub job: Option<&'a Job>,
    /// The state of the job or the array.
    pub state: JobState,
    /// For a whole array, the states of its jobs.
    pub counts: Option<JobCounts>,
    /// For a whole array, its failed job with the lowest index.
    pub first_failed: Option<JobId>,
    /// When the first attempt started.
    pub started_ms: Option<u64>,
    /// When the job or the array ended.
    pub ended_ms: Option<u64>,
    /// Once it has ended: the exit code of the last attempt, or of an array's first failed job.
    pub exit_code: Option<u8>,
}

impl Jobs {
    /// A job or a whole array as it stands.
    pub fn status(&self, id: JobId) -> Option<JobStatus<'_>> {
        let entry = self.entries.get(&id.number)?;
        if entry.has_job(id.index) {
            Some(entry.status_of_job(id))
        } else if id.index.is_none() {
            Some(entry.status_of_array(id))
        } else {
            None
        }
    }
}

impl Entry {
    fn status_of_job(&self, id: JobId) -> JobStatus<'_> {
        let job = self.jobs.get(&id.index);
        let attempts = job.map_or(&[][..], |job| &job.attempts);
        let (state, ended_ms) = match (job.map(|job| &job.phase), self.submission.cancellation) {
            (Some(Phase::Running(_)), _) => (JobState::Running, None),
            (Some(Phase::Ended(end)), _) => (end.outcome.into(), Some(end.at_ms)),
            (None, Some(cancellation)) => (JobState::Cancelled, Some(cancellation.at_ms)),
            (Some(Phase::Due | Phase::Queued(_)), _) | (None, None) => (JobState::Queued, None),
        };
        let first_start_ms = attempts.first().map(|first| first.started_ms);
        JobStatus {
            id,
            submission: &self.submission,
            job,
            state,
            counts: None,
            first_failed: None,
            started_ms: first_start_ms.or_else(|| Some(job?.run()?.started_ms)),
            ended_ms,
            exit_code: ended_ms.and_then(|_| attempts.last()?.exit_code),
        }
    }

    fn status_of_array(&self, id: JobId) -> JobStatus<'_> {
        let counts = self.counts();
        let state = if counts.unfinished() > 0 {
            if self.first_start_ms.is_some() { JobState::Running } else { JobState::Queued }
        } else if self.submission.cancellation.is_some() {
            JobState::Cancelled
        } else if counts.failed > 0 {
            JobState::Failed
        } else if counts.cancelled > 0 {
            JobState::Cancelled
        } else {
            JobState::Succeeded
        };
        let exit_code = match (state, self.first_failed) {
            (JobState::Succeeded, _) => Some(0),
            (JobState::Failed, Some(failed)) => self.status_of_job(failed).exit_code,
            _ => None,
        };
        JobStatus {
            id,
            submission: &self.submission,
            job: None,
            state,
            counts: Some(counts),
            first_failed: self.first_failed,
            started_ms: self.first_start_ms,
            ended_ms: self.ended_ms(),
            exit_code,
        }
    }
}

impl From<Outcome> for JobState {
    fn from(outcome: Outcome) -> Self {
        match outcome {
            Outcome::Succeeded => Self::Succeeded,
            Outcome::Failed => Self::Failed,
            Outcome::Cancelled => Self::Cancelled,
        }
    }
}
