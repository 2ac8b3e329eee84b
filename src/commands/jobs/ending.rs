//! How a command exits when the job that it waited for has ended.

use tightknit_client::{AttemptEnd, Job, JobState};

use crate::failure::Failure;

/// The code of a process that SIGTERM ended.
pub(super) const STOPPED_CODE: u8 = 143;
/// `EX_TEMPFAIL`, so that a script can tell a lost node from a bug.
const NODE_LOST_CODE: u8 = 75;

pub(super) fn outcome(job: &Job) -> Result<(), Failure> {
    if job.state == JobState::Succeeded {
        return Ok(());
    }
    let code = match (job.exit_code, job.attempts.last().and_then(|last| last.ended)) {
        // The job heeded its SIGTERM, but it has not finished its work.
        (Some(0), _) => STOPPED_CODE,
        (Some(code), _) => code,
        (None, Some(AttemptEnd::NodeLost)) => NODE_LOST_CODE,
        (None, _) => 1,
    };
    let reason = job.reason.as_deref().unwrap_or("it did not succeed");
    Err(Failure::with_code(code, reason).with_context(format!("job {}", job.id)))
}
