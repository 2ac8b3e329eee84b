//! The state of all jobs, and how an event changes it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use super::attempt::TaskExit;
use super::command::JobEvent;
use super::entry::Entry;
use super::id::JobId;
use super::model::{Job, Phase, Submission};
use crate::cluster::{AllocationId, NodeName};

/// All submissions and their jobs.
///
/// To recover, apply the last stored event of each submission, and then that of each job.
#[derive(Debug, Default)]
pub struct Jobs {
    pub(super) entries: BTreeMap<u64, Entry>,
    /// The job that waits for, or runs on, each allocation.
    by_allocation: BTreeMap<AllocationId, JobId>,
    /// The numbers of the submissions that wait for a job or a whole array.
    pub(super) dependents: BTreeMap<JobId, BTreeSet<u64>>,
    /// What is known of each running attempt besides its record.
    pub(super) progress: BTreeMap<JobId, Progress>,
    pub(super) dirty: DirtyQueue,
    /// When to reconcile a job again although nothing has changed.
    pub(super) timers: BTreeSet<(Duration, JobId)>,
    pub(super) totals: Totals,
    /// The submissions that have ended, by the time of their end and their number.
    pub(super) ended: BTreeSet<(u64, u64)>,
    /// The jobs of forgotten submissions whose records are still stored.
    pub(super) orphans: VecDeque<JobId>,
}

/// What is known of a running attempt and is not stored. Agents repeat an exit until its attempt
/// has ended, so all of this comes back after a restart.
#[derive(Debug, Default)]
pub(super) struct Progress {
    pub exits: BTreeMap<NodeName, TaskExit>,
    /// When the first failed task was reported.
    pub failure_seen_at: Option<Duration>,
    /// When the tasks got their present order to stop.
    pub ordered_at: Option<Duration>,
}

/// Sums over all submissions.
#[derive(Debug, Default)]
pub(super) struct Totals {
    pub queued_jobs: usize,
    pub running_jobs: usize,
    /// The jobs of the submissions that have ended.
    pub kept_jobs: usize,
}

/// What may need a step.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Subject {
    Submission(u64),
    Job(JobId),
}

/// A first-in, first-out queue that holds each subject once.
#[derive(Debug, Default)]
pub(super) struct DirtyQueue {
    order: VecDeque<Subject>,
    members: BTreeSet<Subject>,
}

impl DirtyQueue {
    pub fn push(&mut self, subject: Subject) {
        if self.members.insert(subject) {
            self.order.push_back(subject);
        }
    }

    pub fn pop(&mut self) -> Option<Subject> {
        let subject = self.order.pop_front()?;
        self.members.remove(&subject);
        Some(subject)
    }

    pub fn is_empty(&self) -> bool {
        self.order.is_empty()
    }
}

/// Reading.
impl Jobs {
    /// The number of the next submission. The newest is never forgotten, so no number comes twice.
    pub fn next_number(&self) -> u64 {
        self.entries.last_key_value().map_or(1, |(last, _)| last + 1)
    }

    /// The submission with this number.
    pub fn submission(&self, number: u64) -> Option<&Submission> {
        Some(&self.entries.get(&number)?.submission)
    }

    /// The submissions up to a number, newest first.
    pub fn submissions_down_from(&self, number: u64) -> impl Iterator<Item = &Submission> {
        self.entries.range(..=number).rev().map(|(_, entry)| &entry.submission)
    }

    /// The record of a job, if it has one.
    pub fn job(&self, id: JobId) -> Option<&Job> {
        self.entries.get(&id.number)?.jobs.get(&id.index)
    }

    /// The job that waits for, or runs on, an allocation.
    pub fn job_on(&self, allocation: &AllocationId) -> Option<&Job> {
        self.job(*self.by_allocation.get(allocation)?)
    }

    /// How many jobs are queued, those of arrays included.
    pub fn queued_jobs(&self) -> usize {
        self.totals.queued_jobs
    }

    /// How many jobs are running.
    pub fn running_jobs(&self) -> usize {
        self.totals.running_jobs
    }

    /// When [`JobCommand::Tick`](super::JobCommand::Tick) is next needed.
    pub fn poll_deadline(&self) -> Option<Duration> {
        if !self.dirty.is_empty() || !self.orphans.is_empty() {
            return Some(Duration::ZERO);
        }
        let next_timer = self.timers.first().map(|&(deadline, _)| deadline);
        next_timer.into_iter().chain(self.next_expiry()).min()
    }
}

/// Changing.
impl Jobs {
    /// Changes the state by one event, and marks as dirty what may then need a step.
    pub fn apply(&mut self, event: JobEvent) {
        match event {
            JobEvent::Submission(submission) => self.put_submission(*submission),
            JobEvent::Job(job) => self.put_job(job),
            JobEvent::SubmissionForgotten(number) => {
                self.subtract_from_totals(number);
                if let Some(entry) = self.entries.remove(&number) {
                    self.orphans
                        .extend(entry.jobs.into_keys().map(|index| JobId { number, index }));
                }
            }
            JobEvent::JobForgotten(id) => {
                self.orphans.pop_front_if(|first| *first == id);
            }
        }
    }

    fn put_submission(&mut self, submission: Submission) {
        let number = submission.number;
        self.subtract_from_totals(number);
        if let Some(entry) = self.entries.get_mut(&number) {
            entry.submission = submission;
            for &id in &entry.live {
                self.dirty.push(Subject::Job(id));
            }
        } else {
            for dependency in &submission.spec.after {
                if self.status(dependency.job).is_some_and(|status| status.ended_ms.is_none()) {
                    self.dependents.entry(dependency.job).or_default().insert(number);
                }
            }
            self.entries.insert(number, Entry::new(submission));
        }
        self.add_to_totals(number);
        self.dirty.push(Subject::Submission(number));
    }

    fn put_job(&mut self, job: Job) {
        let id = job.id;
        self.subtract_from_totals(id.number);
        let Some(entry) = self.entries.get_mut(&id.number) else {
            self.orphans.push_back(id);
            return;
        };
        let allocation = job.allocation().cloned();
        let has_ended = matches!(job.phase, Phase::Ended(_));
        if job.run().is_none() {
            self.progress.remove(&id);
        }
        if let Some(old) = entry.put(job).as_ref().and_then(Job::allocation) {
            self.by_allocation.remove(old);
        }
        self.by_allocation.extend(allocation.map(|allocation| (allocation, id)));
        self.add_to_totals(id.number);

        if has_ended {
            self.wake_dependents_of(id);
        } else {
            self.dirty.push(Subject::Job(id));
        }
        self.dirty.push(Subject::Submission(id.number));
    }

    pub(super) fn wake_dependents_of(&mut self, id: JobId) {
        for number in self.dependents.remove(&id).unwrap_or_default() {
            self.dirty.push(Subject::Submission(number));
        }
    }

    fn add_to_totals(&mut self, number: u64) {
        let Some(entry) = self.entries.get(&number) else { return };
        let counts = entry.counts();
        self.totals.queued_jobs += counts.queued;
        self.totals.running_jobs += counts.running;
        if let Some(ended_ms) = entry.ended_ms() {
            self.ended.insert((ended_ms, number));
            self.totals.kept_jobs += entry.jobs.len().max(1);
        }
    }

    fn subtract_from_totals(&mut self, number: u64) {
        let Some(entry) = self.entries.get(&number) else { return };
        let counts = entry.counts();
        self.totals.queued_jobs -= counts.queued;
        self.totals.running_jobs -= counts.running;
        if let Some(ended_ms) = entry.ended_ms() {
            self.ended.remove(&(ended_ms, number));
            self.totals.kept_jobs -= entry.jobs.len().max(1);
        }
    }
}
