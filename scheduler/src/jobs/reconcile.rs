//! The next step of one job. Nothing here changes the state.

use std::collections::BTreeMap;
use std::time::Duration;

use itertools::Itertools;

use super::attempt::{Attempt, EndCause, Run, Stop, StopOrder};
use super::blame::first_cause;
use super::id::JobId;
use super::model::{End, Job, JobSpec, Outcome, Phase};
use super::state::{Jobs, Progress};
use super::stop::Situation;
use crate::cluster::{Allocation, AllocationSpec, Cluster, Command, State, millis};

/// A job fails after this many attempts, however they ended.
pub(super) const MAX_ATTEMPTS: usize = 1000;
/// A job keeps off the nodes that failed its last few attempts.
const MAX_AVOIDED_NODES: usize = 8;
/// How long after SIGKILL an attempt waits for its tasks' exits. A supervisor gives up on a process
/// that does not die after two minutes.
const EXIT_REPORT_TIME: Duration = Duration::from_secs(180);

#[allow(clippy::large_enum_variant, reason = "a step is carried out at once, and never kept")]
pub(super) enum Step {
    /// Ask the cluster for an allocation.
    Allocate(AllocationSpec),
    /// Replace the job's record, and then send the cluster this command, if any.
    Update(Job, Option<Command>),
    /// Bring the job's allocation in line with the job.
    Send(Command),
    /// Look again at this time, or when something changes.
    Wait(Option<Duration>),
}

impl Jobs {
    pub(super) fn next_step(&self, id: JobId, cluster: &Cluster, now: Duration) -> Step {
        let Some(job) = self.job(id) else { return Step::Wait(None) };
        let submission = &self.entries[&id.number].submission;
        let spec = &submission.spec;
        let is_cancelled = job.is_cancelled || submission.cancellation.is_some();
        let allocation = job.allocation().and_then(|allocation| cluster.allocation(allocation));
        let allocation = allocation.filter(|allocation| allocation.state != State::Released);

        let step = match (&job.phase, allocation) {
            (Phase::Ended(_), _) => Step::Wait(None),
            (Phase::Running(run), _) => {
                let nothing_known = Progress::default();
                let progress = self.progress.get(&id).unwrap_or(&nothing_known);
                let situation =
                    Situation { spec, run, is_cancelled, allocation, progress, cluster, now };
                step_while_running(job, &situation)
            }
            (Phase::Due, _) if !is_cancelled => Step::Allocate(next_request(spec, job)),
            (Phase::Queued(_), Some(allocation)) if !is_cancelled => {
                step_while_queued(job, allocation, cluster)
            }
            // The job is cancelled, or its allocation has been released. No task has been started.
            (Phase::Due | Phase::Queued(_), _) => {
                let release = allocation.map(|unused| Command::Release(unused.id.clone()));
                Step::Update(job.with_phase(ended(Outcome::Cancelled, now)), release)
            }
        };

        let priority = spec.allocation.priority;
        match (step, allocation) {
            (Step::Wait(None), Some(allocation)) if allocation.spec.priority != priority => {
                Step::Send(Command::SetPriority(allocation.id.clone(), priority))
            }
            (step, _) => step,
        }
    }
}

/// What a job's next attempt asks of the cluster.
fn next_request(spec: &JobSpec, job: &Job) -> AllocationSpec {
    let at_fault = job.attempts.iter().rev().filter_map(|attempt| attempt.cause.node_at_fault());
    let avoid = at_fault.unique().take(MAX_AVOIDED_NODES).cloned().collect();
    AllocationSpec { avoid, ..spec.allocation.clone() }
}

fn step_while_queued(job: &Job, allocation: &Allocation, cluster: &Cluster) -> Step {
    let Some(started_ms) = allocation.granted_ms else { return Step::Wait(None) };
    let mut instances = BTreeMap::new();
    let mut first_address = None;
    for container in &allocation.containers {
        let agent = cluster.health(&container.node).and_then(|health| health.agent.as_ref());
        let instance = agent.map(|agent| agent.instance.clone()).unwrap_or_default();
        instances.insert(container.node.clone(), instance);
        first_address = first_address.or_else(|| agent?.launch_address.clone());
    }
    let run = Run {
        allocation: allocation.id.clone(),
        started_ms,
        instances,
        first_address: first_address.unwrap_or_default(),
        simulated: allocation.containers.iter().any(|container| container.simulated),
        stop: None,
        overuse: None,
    };
    Step::Update(job.with_phase(Phase::Running(Box::new(run))), None)
}

fn step_while_running(job: &Job, situation: &Situation) -> Step {
    let Situation { run, now, .. } = *situation;
    let stop = situation.stop();

    // 1. End the attempt once no more exits will come.
    let is_settled =
        |node| situation.exits().contains_key(node) || situation.loss_on(node).is_some();
    let give_up_at = give_up_at(situation);
    let is_overdue = give_up_at.is_some_and(|deadline| deadline <= now);
    if situation.allocation.is_none() || is_overdue || run.instances.keys().all(is_settled) {
        return end_attempt(job, situation, stop);
    }

    // 2. Give the tasks a new order.
    if stop != run.stop {
        let run = Run { stop, ..run.clone() };
        return Step::Update(job.with_phase(Phase::Running(Box::new(run))), None);
    }

    // 3. Wait for the next exit, or for the next deadline.
    let deadlines =
        [situation.stop_after_failure_at(), situation.withdrawn_notice_end(), give_up_at];
    Step::Wait(deadlines.into_iter().flatten().filter(|&deadline| deadline > now).min())
}

/// When an attempt that is being killed ends even without its tasks' exits.
fn give_up_at(situation: &Situation) -> Option<Duration> {
    let StopOrder::KillAfter(seconds) = situation.run.stop.as_ref()?.order else { return None };
    Some(situation.progress.ordered_at? + Duration::from_secs(seconds.into()) + EXIT_REPORT_TIME)
}

fn end_attempt(job: &Job, situation: &Situation, stop: Option<Stop>) -> Step {
    let Situation { spec, run, allocation, now, .. } = *situation;
    let known_exits = || situation.exits().values().filter(|exit| !exit.is_lost);
    let has_every_exit = known_exits().count() == run.instances.len();

    let cause = end_cause(situation, stop, has_every_exit);
    let (exit_code, blame) = match first_cause(situation.exits(), allocation) {
        // The other tasks only failed for want of the lost one.
        _ if matches!(cause, EndCause::NodeLost { .. }) => (None, None),
        Some((code, blame)) => (Some(code), Some(blame)),
        None => (has_every_exit.then_some(0), None),
    };
    let slow_node = job.slow_node(spec, exit_code, blame.as_ref());
    let cause = slow_node.filter(|_| cause == EndCause::Exited).unwrap_or(cause);
    let mut job = job.clone();
    job.attempts.push(Attempt {
        allocation: run.allocation.clone(),
        nodes: run.instances.keys().cloned().collect(),
        started_ms: run.started_ms,
        ended_ms: millis(now),
        simulated: run.simulated,
        cause,
        exit_code,
        blame,
        overuse: run.overuse.clone(),
    });
    job.phase =
        outcome_after(&job.attempts, spec).map_or(Phase::Due, |outcome| ended(outcome, now));

    let are_gpus_idle = has_every_exit && known_exits().all(|exit| exit.are_gpus_idle);
    let release = if are_gpus_idle { Command::ReleaseIdle } else { Command::Release };
    Step::Update(job, allocation.map(|held| release(held.id.clone())))
}

fn end_cause(situation: &Situation, stop: Option<Stop>, has_every_exit: bool) -> EndCause {
    let exits = || situation.exits().values();
    let ended_by_itself = has_every_exit && !exits().any(|exit| exit.was_stopped);
    let has_succeeded = ended_by_itself && exits().all(|exit| exit.code == 0);
    let cause = match stop.map(|stop| stop.cause) {
        Some(EndCause::Cancelled) => EndCause::Cancelled,
        Some(fault @ EndCause::GpuFault { .. }) if !has_succeeded => fault,
        // An order that came too late to change anything is no cause.
        _ if ended_by_itself => EndCause::Exited,
        Some(cause) => cause,
        None if has_every_exit => EndCause::Exited,
        None => EndCause::Released,
    };
    if cause == EndCause::Exited && exits().any(|exit| exit.is_out_of_memory) {
        return EndCause::OutOfMemory;
    }
    cause
}

/// How a job ends after these attempts; `None` if it goes back in line.
fn outcome_after(attempts: &[Attempt], spec: &JobSpec) -> Option<Outcome> {
    let last = attempts.last()?;
    let may_run_again = match last.cause {
        EndCause::Exited if last.exit_code == Some(0) => return Some(Outcome::Succeeded),
        EndCause::Cancelled | EndCause::Released => return Some(Outcome::Cancelled),
        EndCause::SlowNode(_) => true,
        EndCause::Exited | EndCause::OutOfMemory | EndCause::Overuse => {
            let failures = attempts.iter().filter(|attempt| attempt.is_own_failure()).count();
            failures <= spec.retries as usize
        }
        EndCause::Preempted(_)
        | EndCause::Drained(_)
        | EndCause::GpuFault { .. }
        | EndCause::NodeLost { .. } => spec.requeue,
        EndCause::Idle | EndCause::RunLimit | EndCause::Lease => false,
    };
    if may_run_again && attempts.len() < MAX_ATTEMPTS { None } else { Some(Outcome::Failed) }
}

fn ended(outcome: Outcome, now: Duration) -> Phase {
    Phase::Ended(End { outcome, at_ms: millis(now), refusal: None })
}
