//! Converts a job or a whole array to its wire form.

use std::time::Duration;

use tightknit_client::{self as wire, AttemptEnd};
use tightknit_scheduler::cluster::Cluster;
use tightknit_scheduler::jobs::{Attempt, EndCause, Job, JobState, JobStatus, Jobs, Overuse, Run};

use super::allocation::{self, revision};
use super::resources;

/// A job as any reader sees it, without its command.
pub(crate) fn to_wire(
    jobs: &Jobs,
    cluster: &Cluster,
    status: &JobStatus,
    now: Duration,
) -> wire::Job {
    let spec = &status.submission.spec;
    let mut view = wire::Job::default();
    view.id = status.id.to_string();
    view.name = spec.name.clone();
    view.state = state(status.state);
    view.revision = job_revision(status);
    view.exit_code = status.exit_code;
    view.queue = spec.allocation.queue_name().into();
    view.user = spec.allocation.user.as_deref().map(String::from);
    view.priority = spec.allocation.priority;
    view.total_gpus = spec.allocation.total_gpus();
    resources::add_to_job(&mut view, &spec.allocation);
    view.retries = spec.retries;
    view.requeue = spec.requeue;
    view.after = spec.after.iter().map(|dependency| dependency.job.to_string()).collect();
    view.submitted_ms = status.submission.submitted_ms;
    view.started_ms = status.started_ms;
    view.ended_ms = status.ended_ms;
    view.array = array_status(status);
    if let Some(job) = status.job {
        view.attempts = job.attempts.iter().map(ended_attempt).collect();
        view.attempts.extend(job.run().map(running_attempt));
    }

    // An array that has not started waits for the same reason as its first job.
    let allocation_id = match status.counts {
        Some(_) if status.state == JobState::Queued => {
            jobs.first_queued_allocation(status.id.number)
        }
        _ => status.job.and_then(Job::allocation),
    };
    let held = allocation_id.and_then(|id| cluster.allocation(id));
    view.allocation = held.map(|held| allocation::to_wire(cluster, held, None, now));
    view.reason = jobs.explain(status).or_else(|| view.allocation.as_ref()?.reason.clone());
    view
}

pub(crate) fn job_revision(status: &JobStatus) -> String {
    let counts = status.counts.map(|counts| (counts.queued, counts.running));
    let attempts = status.job.map(|job| job.attempts.len());
    let is_stopping = status.job.and_then(Job::run).is_some_and(|run| run.stop.is_some());
    let has_overused = status.job.and_then(Job::run).is_some_and(|run| run.overuse.is_some());
    let priority = status.submission.spec.allocation.priority;
    revision((status.state, counts, attempts, is_stopping, has_overused, priority))
}

pub(crate) fn state(state: JobState) -> wire::JobState {
    match state {
        JobState::Queued => wire::JobState::Queued,
        JobState::Running => wire::JobState::Running,
        JobState::Succeeded => wire::JobState::Succeeded,
        JobState::Failed => wire::JobState::Failed,
        JobState::Cancelled => wire::JobState::Cancelled,
    }
}

fn array_status(status: &JobStatus) -> Option<wire::ArrayStatus> {
    let counts = status.counts?;
    let mut view = wire::ArrayStatus::default();
    view.indices = status.submission.spec.array.as_ref()?.to_string();
    view.queued = counts.queued;
    view.running = counts.running;
    view.succeeded = counts.succeeded;
    view.failed = counts.failed;
    view.cancelled = counts.cancelled;
    Some(view)
}

fn running_attempt(run: &Run) -> wire::Attempt {
    let mut view = wire::Attempt::default();
    view.allocation = run.allocation.to_string();
    view.nodes = run.instances.keys().map(ToString::to_string).collect();
    view.simulated = run.simulated;
    view.started_ms = run.started_ms;
    view.overuse = run.overuse.as_deref().map(overuse);
    view
}

fn ended_attempt(attempt: &Attempt) -> wire::Attempt {
    let mut view = wire::Attempt::default();
    view.allocation = attempt.allocation.to_string();
    view.nodes = attempt.nodes.iter().map(ToString::to_string).collect();
    view.simulated = attempt.simulated;
    view.started_ms = attempt.started_ms;
    view.ended_ms = Some(attempt.ended_ms);
    view.ended = Some(attempt_end(&attempt.cause));
    view.exit_code = attempt.exit_code;
    view.overuse = attempt.overuse.as_deref().map(overuse);
    view.reason = Some(attempt.to_string());
    view.node = attempt.cause.node_at_fault().map(ToString::to_string);
    if let Some(blame) = attempt.blame.as_ref().filter(|_| attempt.is_own_failure()) {
        view.node = Some(blame.node.to_string());
        view.rank = blame.rank;
    }
    view
}

fn overuse(overuse: &Overuse) -> wire::Overuse {
    let mut view = wire::Overuse::default();
    view.node = overuse.node.to_string();
    view.gpu = overuse.gpu;
    view.used_mib = overuse.used_mib;
    view.booked_mib = overuse.booked_mib;
    view
}

fn attempt_end(cause: &EndCause) -> AttemptEnd {
    match cause {
        EndCause::Exited => AttemptEnd::Exited,
        EndCause::SlowNode(_) => AttemptEnd::SlowNode,
        EndCause::OutOfMemory | EndCause::Overuse => AttemptEnd::OutOfMemory,
        EndCause::Cancelled | EndCause::Released => AttemptEnd::Cancelled,
        EndCause::Preempted(_) | EndCause::Drained(_) => AttemptEnd::Preempted,
        EndCause::Idle | EndCause::RunLimit | EndCause::Lease => AttemptEnd::TimedOut,
        EndCause::GpuFault { .. } => AttemptEnd::GpuFault,
        EndCause::NodeLost { .. } => AttemptEnd::NodeLost,
    }
}
