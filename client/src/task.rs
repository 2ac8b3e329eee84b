//! A task as the service gives it to an agent, and its exit as the agent reports it.
//!
//! An agent of release 0.1.0 ignores the fields of [`Task`] that it does not know, and is never
//! given the task of a job.

use serde::{Deserialize, Serialize};

use crate::{Container, Launch, Per};

/// One node's part of a job's attempt, or of a launch.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Task {
    /// The allocation's id.
    pub allocation: String,
    /// The name of the token that submitted the command, if the service has tokens.
    pub owner: Option<String>,
    /// The `instance` of the agent that should start the task. Any other must not start it, since
    /// it cannot know whether the task has run.
    pub instance: String,
    /// Whether the task should get SIGTERM.
    pub stop: bool,
    /// How long after `stop` a job's task is killed. Left out while a notice is running.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kill_after_seconds: Option<u32>,
    /// Whether the service wants the task's exit in the node's reports.
    #[serde(default)]
    pub wants_exit: bool,
    /// What to run.
    pub launch: Launch,
    /// Given if the task belongs to a job.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub job: Option<JobTask>,
    /// The allocation's containers on this node.
    pub containers: Vec<Container>,
    /// The address of the node of rank 0.
    pub first_address: String,
}

/// What a task knows of its job.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct JobTask {
    /// The job's id.
    pub id: String,
    /// The job's name.
    pub name: String,
    /// The attempt's number, from 0.
    pub attempt: usize,
    /// How many containers the allocation has on all nodes.
    pub container_count: usize,
    /// The position in the allocation of each of this node's containers.
    pub container_indices: Vec<usize>,
    /// How the processes are started.
    pub options: TaskOptions,
}

/// How a job's processes are started. The fields are those of `JobRequest`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(default)]
#[non_exhaustive]
pub struct TaskOptions {
    /// What a process is started for.
    pub per: Per,
    /// The pattern of a file to append the output to.
    pub output: Option<String>,
    /// Whether each line of output begins with its process's rank.
    pub label: bool,
    /// Whether the process gets a terminal.
    pub terminal: bool,
    /// Whether the job is a test of a measurement. Its command is then only arguments, for the
    /// agent's own program.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_test: bool,
    /// Whether the agent's own program first checks the job's nodes.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub check_nodes: bool,
}

/// How a task ended.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(default)]
#[non_exhaustive]
pub struct TaskExit {
    /// The allocation's id.
    pub allocation: String,
    /// The exit code, as a shell reports it.
    pub code: u8,
    /// The rank whose exit code that is.
    pub rank: Option<usize>,
    /// The rank that the task's ranks say their clique has lost.
    pub lost_rank: Option<usize>,
    /// When the first process failed, in milliseconds since 1970.
    pub failed_ms: Option<u64>,
    /// Whether the task ended because the service told it to.
    pub stopped: bool,
    /// Whether the task was killed for using more memory than it had booked.
    pub out_of_memory: bool,
    /// Whether the task's supervisor was killed, so that `code` means nothing.
    pub lost: bool,
    /// What went wrong, if the exit code does not say it all.
    pub problem: Option<String>,
    /// The last output of a task that failed.
    pub tail: String,
}
