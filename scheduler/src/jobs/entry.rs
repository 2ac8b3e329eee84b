//! A submission in memory, with the records of its jobs.

use std::collections::{BTreeMap, BTreeSet};

use super::id::JobId;
use super::model::{Job, Outcome, Phase, Submission};

/// How many jobs are in each state.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[allow(missing_docs, reason = "each field is named after its state")]
pub struct JobCounts {
    pub queued: usize,
    pub running: usize,
    pub succeeded: usize,
    pub failed: usize,
    pub cancelled: usize,
}

impl JobCounts {
    /// How many jobs have not ended.
    pub fn unfinished(&self) -> usize {
        self.queued + self.running
    }

    fn of_phase(&mut self, phase: &Phase) -> &mut usize {
        match phase {
            Phase::Due | Phase::Queued(_) => &mut self.queued,
            Phase::Running(_) => &mut self.running,
            Phase::Ended(end) => match end.outcome {
                Outcome::Succeeded => &mut self.succeeded,
                Outcome::Failed => &mut self.failed,
                Outcome::Cancelled => &mut self.cancelled,
            },
        }
    }
}

#[derive(Debug)]
pub(super) struct Entry {
    pub submission: Submission,
    /// The jobs that have a record. The key of a job that is in no array is `None`.
    pub jobs: BTreeMap<Option<u32>, Job>,
    /// Those of them that have not ended.
    pub live: BTreeSet<JobId>,
    /// The states of the jobs that have a record.
    pub recorded: JobCounts,
    /// Every job of the array with a lower index has a record.
    next_index: u32,
    /// The failed job with the lowest index.
    pub first_failed: Option<JobId>,
    pub first_start_ms: Option<u64>,
    last_end_ms: u64,
}

impl Entry {
    pub fn new(submission: Submission) -> Self {
        Self {
            submission,
            jobs: BTreeMap::new(),
            live: BTreeSet::new(),
            recorded: JobCounts::default(),
            next_index: 0,
            first_failed: None,
            first_start_ms: None,
            last_end_ms: 0,
        }
    }

    /// Adds or replaces a job's record, and returns the old one.
    pub fn put(&mut self, job: Job) -> Option<Job> {
        let id = job.id;
        *self.recorded.of_phase(&job.phase) += 1;
        let first_start_ms = job.attempts.first().map(|first| first.started_ms);
        let first_start_ms = first_start_ms.or(job.run().map(|run| run.started_ms));
        self.first_start_ms = self.first_start_ms.into_iter().chain(first_start_ms).min();
        if let Phase::Ended(end) = &job.phase {
            self.live.remove(&id);
            self.last_end_ms = self.last_end_ms.max(end.at_ms);
            if end.outcome == Outcome::Failed {
                self.first_failed = Some(self.first_failed.map_or(id, |first| first.min(id)));
            }
        } else {
            self.live.insert(id);
        }

        let old = self.jobs.insert(id.index, job);
        if let Some(old) = &old {
            *self.recorded.of_phase(&old.phase) -= 1;
        }
        if let Some(next) = self.next_unrecorded() {
            self.next_index = next.index.unwrap_or(0);
        }
        old
    }

    /// Whether an id with this index names one job of the submission.
    pub fn has_job(&self, index: Option<u32>) -> bool {
        match (&self.submission.spec.array, index) {
            (Some(array), Some(index)) => array.contains(index),
            (None, None) => true,
            _ => false,
        }
    }

    /// The first job that has no record yet.
    pub fn next_unrecorded(&self) -> Option<JobId> {
        if self.unrecorded() == 0 {
            return None;
        }
        let number = self.submission.number;
        let Some(array) = &self.submission.spec.array else { return Some(JobId::whole(number)) };
        let mut indices = array.indices_from(self.next_index).map(Some);
        let index = indices.find(|index| !self.jobs.contains_key(index))?;
        Some(JobId { number, index })
    }

    fn unrecorded(&self) -> usize {
        self.submission.spec.size().saturating_sub(self.jobs.len())
    }

    /// The states of all jobs. One without a record is queued, or cancelled with its submission.
    pub fn counts(&self) -> JobCounts {
        let mut counts = self.recorded;
        if self.submission.cancellation.is_some() {
            counts.cancelled += self.unrecorded();
        } else {
            counts.queued += self.unrecorded();
        }
        counts
    }

    /// When the last job ended, once all have.
    pub fn ended_ms(&self) -> Option<u64> {
        if self.counts().unfinished() > 0 {
            return None;
        }
        let cancelled_ms = self.submission.cancellation.map_or(0, |cancelled| cancelled.at_ms);
        Some(self.last_end_ms.max(cancelled_ms))
    }
}
