//! For how long jobs are remembered after they have ended.

use std::time::Duration;

use super::command::JobEvent;
use super::state::Jobs;

const KEPT_FOR: Duration = Duration::from_secs(30 * 24 * 3600);
/// Past this many ended jobs, the submission that ended first is forgotten early.
const MAX_KEPT_JOBS: usize = 250_000;

impl Jobs {
    /// The next record to drop, if any is due.
    pub(super) fn next_to_forget(&self, now: Duration) -> Option<JobEvent> {
        if let Some(&id) = self.orphans.front() {
            return Some(JobEvent::JobForgotten(id));
        }
        // A forgotten dependency counts as met, so its dependents must have seen its end first.
        if !self.dirty.is_empty() || self.next_expiry()? > now {
            return None;
        }
        let (_, number) = self.first_to_expire()?;
        Some(JobEvent::SubmissionForgotten(number))
    }

    /// When the next submission is due to be forgotten.
    pub(super) fn next_expiry(&self) -> Option<Duration> {
        let (ended_ms, _) = self.first_to_expire()?;
        // The submission that ended last is kept whatever its size, so that its user can see it.
        if self.totals.kept_jobs > MAX_KEPT_JOBS && self.ended.len() > 1 {
            return Some(Duration::ZERO);
        }
        Some(Duration::from_millis(ended_ms) + KEPT_FOR)
    }

    /// The newest submission stays, so that recovery finds the last number.
    fn first_to_expire(&self) -> Option<(u64, u64)> {
        let newest = self.next_number() - 1;
        self.ended.iter().copied().find(|&(_, number)| number != newest)
    }
}
