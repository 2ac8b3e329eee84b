//! When the next job of a submission may ask for GPUs.

use std::time::Duration;

use super::command::JobEvent;
use super::entry::Entry;
use super::id::JobId;
use super::model::{Cancellation, Job, JobSpec};
use super::requests::cancelled;
use super::state::Jobs;
use super::status::JobState;
use crate::cluster::millis;

/// How many jobs of one array wait for GPUs at once. The rest follow as those start, with the
/// array's age, so a large array costs the pending queue no more than a small one.
const MAX_QUEUED_PER_ARRAY: usize = 32;

/// How a submission's dependencies stand.
pub(super) enum Dependencies {
    Met,
    /// This one has not ended.
    Awaited(JobId),
    /// This one had to succeed, and has not.
    Failed(JobId),
}

impl Jobs {
    /// The next change to a submission that has not ended: one more job asks for GPUs, or a failed
    /// dependency cancels them all.
    pub(super) fn admit(&self, entry: &Entry, now: Duration) -> Option<JobEvent> {
        let submission = &entry.submission;
        if submission.cancellation.is_some() || !entry.has_room() {
            return None;
        }
        let next = entry.next_unrecorded()?;
        match self.dependencies_of(&submission.spec) {
            Dependencies::Met => Some(JobEvent::Job(Job::due(next))),
            Dependencies::Awaited(_) => None,
            Dependencies::Failed(id) => {
                let cancellation = Cancellation { at_ms: millis(now), failed_dependency: Some(id) };
                Some(cancelled(submission, cancellation))
            }
        }
    }

    pub(super) fn dependencies_of(&self, spec: &JobSpec) -> Dependencies {
        let mut awaited = None;
        for dependency in &spec.after {
            // A job that has been forgotten had ended well enough, or this one would be cancelled.
            let Some(status) = self.status(dependency.job) else { continue };
            match status.state {
                JobState::Queued | JobState::Running => awaited = awaited.or(Some(dependency.job)),
                JobState::Failed | JobState::Cancelled if dependency.must_succeed => {
                    return Dependencies::Failed(dependency.job);
                }
                JobState::Succeeded | JobState::Failed | JobState::Cancelled => {}
            }
        }
        awaited.map_or(Dependencies::Met, Dependencies::Awaited)
    }
}

impl Entry {
    /// Whether one more job may ask for GPUs.
    fn has_room(&self) -> bool {
        self.recorded.queued < MAX_QUEUED_PER_ARRAY && !self.is_at_cap()
    }

    /// Whether as many jobs of the array hold or wait for GPUs as it allows.
    pub(super) fn is_at_cap(&self) -> bool {
        let cap = self.submission.spec.array.as_ref().and_then(|array| array.max_running());
        cap.is_some_and(|cap| self.live.len() >= cap)
    }
}
