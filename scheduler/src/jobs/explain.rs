//! In words: why a job waits, is being stopped, or has ended.

use std::fmt::{self, Display, Formatter};

use super::admit::Dependencies;
use super::attempt::{Attempt, Blame, EndCause, Loss, Overuse};
use super::entry::Entry;
use super::model::{End, Job, JobSpec, Outcome, Phase};
use super::reconcile::MAX_ATTEMPTS;
use super::state::Jobs;
use super::status::{JobState, JobStatus};
use crate::cluster::{AllocationId, Cause};

impl Jobs {
    /// Why a job or an array stands as it does. `None` if nothing needs saying, or if the job waits
    /// for GPUs, which its allocation explains.
    pub fn explain(&self, status: &JobStatus) -> Option<String> {
        let entry = self.entries.get(&status.id.number)?;
        let cancellation = status.submission.cancellation;
        if let Some(failed) = cancellation.and_then(|cancelled| cancelled.failed_dependency) {
            return Some(format!("job {failed}, which it waited for, did not succeed"));
        }
        let Some(job) = status.job else { return self.explain_unrecorded(entry, status) };
        match &job.phase {
            Phase::Due => Some("it is about to ask for GPUs".into()),
            Phase::Queued(_) => None,
            Phase::Running(run) => {
                Some(format!("it is being stopped: {}", run.stop.as_ref()?.cause))
            }
            Phase::Ended(end) => explain_end(job, end, &status.submission.spec),
        }
    }

    /// The allocation of an array's first job that waits for GPUs.
    pub fn first_queued_allocation(&self, number: u64) -> Option<&AllocationId> {
        let mut live = self.entries.get(&number)?.live.iter().filter_map(|&id| self.job(id));
        live.find(|job| job.run().is_none())?.allocation()
    }

    /// Explains a whole array, or a job that has not yet asked for GPUs.
    fn explain_unrecorded(&self, entry: &Entry, status: &JobStatus) -> Option<String> {
        match status.state {
            JobState::Queued => match self.dependencies_of(&status.submission.spec) {
                Dependencies::Awaited(id) => Some(format!("it waits for job {id}")),
                _ if status.id.index.is_none() => None,
                _ if entry.is_at_cap() => Some("its array runs as many jobs as it may".into()),
                _ => Some("earlier jobs of its array wait for GPUs".into()),
            },
            JobState::Running | JobState::Failed => {
                let first = self.status(entry.first_failed?)?;
                Some(format!("job {} failed: {}", first.id, self.explain(&first)?))
            }
            JobState::Cancelled if status.submission.cancellation.is_none() => {
                Some("some of its jobs were cancelled".into())
            }
            JobState::Cancelled => Some(EndCause::Cancelled.to_string()),
            JobState::Succeeded => None,
        }
    }
}

fn explain_end(job: &Job, end: &End, spec: &JobSpec) -> Option<String> {
    if let Some(refusal) = &end.refusal {
        return Some(format!("its request for GPUs was refused: {refusal}"));
    }
    let last = job.attempts.last();
    match end.outcome {
        Outcome::Succeeded => None,
        Outcome::Cancelled if last.is_some_and(|last| last.cause == EndCause::Released) => {
            Some(EndCause::Released.to_string())
        }
        Outcome::Cancelled => Some(EndCause::Cancelled.to_string()),
        Outcome::Failed => {
            let last = last?;
            Some(if job.attempts.len() >= MAX_ATTEMPTS {
                format!("{last}; it has had {MAX_ATTEMPTS} attempts, which is the limit")
            } else if last.is_own_failure() && spec.retries > 0 {
                format!("{last}; it has no retry left")
            } else if last.is_own_failure() || last.cause.is_timeout() {
                last.to_string()
            } else {
                format!("{last}; it may not be requeued")
            })
        }
    }
}

/// Says how the attempt ended.
impl Display for Attempt {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (Some(code), Some(Blame { node, rank, problem })) = (self.exit_code, &self.blame)
        else {
            return match self.cause {
                EndCause::Exited => f.write_str("it exited with 0"),
                _ => self.cause.fmt(f),
            };
        };
        match (&self.cause, problem, rank) {
            (EndCause::OutOfMemory, ..) => write!(f, "on node {node}, {}", self.cause),
            (EndCause::Exited, Some(problem), _) => write!(f, "on node {node}, {problem}"),
            (EndCause::Exited, None, Some(rank)) => {
                write!(f, "on node {node}, rank {rank} exited with {code}")
            }
            (EndCause::Exited, None, None) => write!(f, "on node {node}, it exited with {code}"),
            (other, ..) => other.fmt(f),
        }
    }
}

impl Display for Overuse {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self { node, gpu, used_mib, booked_mib } = self;
        write!(f, "it used {used_mib} MiB of GPU {gpu} on node {node}, and has {booked_mib} MiB")
    }
}

impl Display for EndCause {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exited => f.write_str("one of its processes has failed"),
            Self::OutOfMemory => f.write_str("it used more memory than it had asked for"),
            Self::SlowNode(node) => write!(f, "the check before its start found node {node} slow"),
            Self::Overuse => f.write_str("it used more GPU memory than its share"),
            Self::Cancelled => f.write_str("it was cancelled"),
            Self::Released => f.write_str("its allocation has been released"),
            Self::Preempted(Cause::Drain) => f.write_str("its node was drained"),
            Self::Drained(node) => write!(f, "node {node} is being drained"),
            Self::Preempted(Cause::Priority(id)) => {
                write!(f, "it was preempted for allocation {id}, which has a higher priority")
            }
            Self::Preempted(Cause::Reclaim(id)) => {
                write!(f, "it was preempted for allocation {id}, whose queue took its share back")
            }
            Self::Idle | Self::Preempted(Cause::Idle) => {
                f.write_str("its GPUs were idle for longer than its queue allows")
            }
            Self::RunLimit => f.write_str("its time limit has passed"),
            Self::Lease => f.write_str("its lease ran out, since nobody renewed it"),
            Self::GpuFault { node, gpu, fault } => {
                write!(f, "GPU {gpu} of node {node} became faulty: {fault}")
            }
            Self::NodeLost { node, loss } => match loss {
                Loss::Silent => write!(f, "the agent of node {node} fell silent"),
                Loss::Restarted => write!(f, "node {node} restarted, or its agent lost its state"),
                Loss::SupervisorKilled => write!(f, "its supervisor on node {node} was killed"),
            },
        }
    }
}
