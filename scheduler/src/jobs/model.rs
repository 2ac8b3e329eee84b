//! The stored records of submissions and jobs. Times are in milliseconds since 1970.

use serde::{Deserialize, Serialize};

use super::array::Array;
use super::attempt::{Attempt, Run};
use super::id::JobId;
use crate::cluster::{AllocationId, AllocationSpec};

/// What a submission asks for.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobSpec {
    /// The name under which lists show the job.
    pub name: String,
    /// What each attempt asks of the cluster. If it does not `wait`, the submission is refused
    /// unless its first attempt starts at once.
    pub allocation: AllocationSpec,
    /// Set if the submission is an array of jobs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub array: Option<Array>,
    /// The jobs that must have ended first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub after: Vec<Dependency>,
    /// How often a job runs again after a failure of its own.
    pub retries: u32,
    /// Whether a job runs again after a preemption, a GPU fault or a lost node.
    pub requeue: bool,
    /// The time between SIGTERM and SIGKILL, unless a notice sets that time.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub grace_seconds: Option<u32>,
    /// Whether each attempt first checks that none of its nodes is slow.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub check_nodes: bool,
}

impl JobSpec {
    /// A single job that waits for its GPUs, is requeued, and is not retried.
    pub fn new(name: impl Into<String>, allocation: AllocationSpec) -> Self {
        Self {
            name: name.into(),
            allocation: AllocationSpec { wait: true, ..allocation },
            array: None,
            after: Vec::new(),
            retries: 0,
            requeue: true,
            grace_seconds: None,
            check_nodes: false,
        }
    }

    /// How many jobs the submission has.
    pub fn size(&self) -> usize {
        self.array.as_ref().map_or(1, Array::size)
    }
}

/// A job, or a whole array, that must have ended before another may start.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Dependency {
    /// What is waited for.
    pub job: JobId,
    /// Whether the dependent job is cancelled unless this one succeeds.
    pub must_succeed: bool,
}

/// What one request made: a job, or an array of jobs.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Submission {
    /// Each new submission has the next number.
    pub number: u64,
    /// What was asked for, with the present priority.
    pub spec: JobSpec,
    /// When the request was accepted.
    pub submitted_ms: u64,
    /// Set once the whole submission is cancelled.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cancellation: Option<Cancellation>,
}

/// When and why a submission was cancelled.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cancellation {
    /// When it happened.
    pub at_ms: u64,
    /// The dependency that did not succeed; `None` if a user cancelled the submission.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failed_dependency: Option<JobId>,
}

/// How far one job has come. A job has no record until it first asks for GPUs, so an array of any
/// size is accepted at once.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Job {
    /// The job's id.
    pub id: JobId,
    /// Where the job is in its life.
    pub phase: Phase,
    /// The attempts that have ended, oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub attempts: Vec<Attempt>,
    /// Whether this one job of an array has been cancelled.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_cancelled: bool,
}

impl Job {
    pub(super) fn due(id: JobId) -> Self {
        Self { id, phase: Phase::Due, attempts: Vec::new(), is_cancelled: false }
    }

    pub(super) fn with_phase(&self, phase: Phase) -> Self {
        Self { phase, attempts: self.attempts.clone(), ..*self }
    }

    /// The allocation that the job waits for or runs on.
    pub fn allocation(&self) -> Option<&AllocationId> {
        match &self.phase {
            Phase::Queued(allocation) => Some(allocation),
            Phase::Running(run) => Some(&run.allocation),
            Phase::Due | Phase::Ended(_) => None,
        }
    }

    /// The attempt that is running.
    pub fn run(&self) -> Option<&Run> {
        match &self.phase {
            Phase::Running(run) => Some(run),
            _ => None,
        }
    }
}

/// Where a job is in its life.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    /// The job must ask for GPUs.
    Due,
    /// The job waits for this allocation to be granted.
    Queued(AllocationId),
    /// An attempt has its GPUs.
    Running(Box<Run>),
    /// Nothing more will happen to the job.
    Ended(End),
}

/// How a job ended.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct End {
    /// Whether the job succeeded.
    pub outcome: Outcome,
    /// When the job ended.
    pub at_ms: u64,
    /// Why the job got no allocation, if that is why it failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub refusal: Option<String>,
}

/// The ways in which a job can end.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    /// Every process of its last attempt exited with 0.
    Succeeded,
    /// It has no attempt left.
    Failed,
    /// A user cancelled it, or a dependency did not succeed.
    Cancelled,
}
