//! What can be asked of the jobs, and the changes that follow.

use super::attempt::{Overuse, TaskExit};
use super::id::JobId;
use super::model::{Job, JobSpec, Submission};
use super::state::Jobs;
use crate::cluster::{AllocationId, Cluster, Command, Event, NodeName, Refusal, Report};

/// Something asked of the jobs, or of the cluster below them.
#[derive(Debug, Clone)]
#[allow(clippy::large_enum_variant, reason = "a command is handled at once, and never kept")]
pub enum JobCommand {
    /// A command for the cluster. It passes through here so that the jobs can follow its effects.
    Cluster(Command),
    /// An agent's report, with the exits of its tasks by their allocations.
    Report(NodeName, Report, Vec<(AllocationId, TaskExit)>),
    /// An agent's word that its task of this allocation has used more GPU memory than its share.
    Overuse(AllocationId, Overuse),
    /// Submits a job or an array, which gets the number [`Jobs::next_number`].
    Submit(JobSpec),
    /// Cancels a job or a whole array. It does nothing to one that has ended.
    Cancel(JobId),
    /// Changes the priority of a submission's jobs.
    SetPriority(u64, i32),
    /// Goes on with what is due. Send it at [`Jobs::poll_deadline`].
    Tick,
}

/// A change of state. Each event replaces or removes one stored record.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum JobEvent {
    /// A submission stands like this.
    Submission(Box<Submission>),
    /// A job stands like this.
    Job(Job),
    /// A submission that has ended is no longer remembered. The records of its jobs follow, a few
    /// at a time.
    SubmissionForgotten(u64),
    /// The record of a forgotten submission's job is dropped.
    JobForgotten(JobId),
}

/// What the pure state machines need of the program that runs them.
pub trait Host {
    /// An id for an allocation of this job. The id is either used at once, or given back.
    fn new_allocation_id(&mut self, job: JobId) -> AllocationId;

    /// Takes back an id whose allocation was refused.
    fn return_allocation_id(&mut self, id: &AllocationId);

    /// Sees an event of the cluster, just before it is applied.
    fn observe_cluster(&mut self, jobs: &Jobs, cluster: &Cluster, event: &Event);

    /// Sees an event of the jobs, just before it is applied.
    fn observe_jobs(&mut self, jobs: &Jobs, event: &JobEvent);

    /// Hears that the last job of a submission has ended. After recovery it may hear so again.
    fn observe_end(&mut self, jobs: &Jobs, number: u64);
}

/// Why a command changed nothing.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum JobRefusal {
    /// The cluster refuses the command, or the job's request.
    #[error(transparent)]
    Cluster(#[from] Refusal),
    /// No job has this id.
    #[error("there is no job {0}; `tightknit jobs --all` lists those that are kept")]
    UnknownJob(JobId),
    /// This many jobs or submissions have not ended.
    #[error("{limit} {noun} have not ended yet, which is the limit; try again later")]
    TooMany {
        /// The limit.
        limit: usize,
        /// What is counted.
        noun: &'static str,
    },
}
