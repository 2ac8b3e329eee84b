//! Jobs: commands that the service queues, runs and runs again. Times are milliseconds since 1970.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Allocation, AllocationRequest, Decimal};

/// The body of `POST /v1/jobs`.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct JobRequest {
    /// What each attempt asks for. It waits in the queue, whatever its `wait` says.
    pub request: AllocationRequest,
    /// The program and its arguments. No shell reads them.
    pub command: Vec<String>,
    /// The name under which lists show the job; the program's if left out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    /// What a process is started for; `gpu` if left out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub per: Option<Per>,
    /// Environment variables. No route shows their values, which are erased when the job ends.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub env: BTreeMap<String, String>,
    /// The folder to run in; the account's home if left out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub directory: Option<String>,
    /// How often the job runs again after a failure of its own; 0 if left out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retries: Option<u32>,
    /// Whether the job runs again after a preemption, a GPU fault or a lost node; true if left out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub requeue: Option<bool>,
    /// Makes an array of jobs with these indices, such as `0-19`. `0-19%4` runs at most 4 at once.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub array: Option<String>,
    /// The ids of jobs or arrays that must succeed first. If one does not, this job is cancelled.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub after: Vec<String>,
    /// The ids of jobs or arrays that must end first, in any way.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub after_any: Vec<String>,
    /// A file on the nodes to which output is appended, besides the log. `%j` stands for the job's
    /// id, `%A` for its array's, `%a` for its index, `%x` for its name, and `%N` for the node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output: Option<String>,
    /// Whether each line of output begins with its process's rank; if left out, whenever the job
    /// has several processes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub label: Option<bool>,
    /// The time between SIGTERM and SIGKILL, unless a notice sets it; if left out, 30, or 5 after a
    /// process has failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub grace_seconds: Option<u32>,
    /// Whether to refuse the job unless it can start at once.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub immediate: bool,
    /// Whether the job's one process gets a terminal, as for `tightknit shell`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub terminal: bool,
    /// Whether to check the job's nodes before it starts, and place it again if one is slow.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub check_nodes: bool,
}

impl JobRequest {
    /// Asks to run a command once for each GPU of `request`.
    pub fn new(
        request: AllocationRequest,
        command: impl IntoIterator<Item = impl Into<String>>,
    ) -> Self {
        Self {
            request,
            command: command.into_iter().map(Into::into).collect(),
            name: None,
            per: None,
            env: BTreeMap::new(),
            directory: None,
            retries: None,
            requeue: None,
            array: None,
            after: Vec::new(),
            after_any: Vec::new(),
            output: None,
            label: None,
            grace_seconds: None,
            immediate: false,
            terminal: false,
            check_nodes: false,
        }
    }
}

/// Leaves out the arguments and the variables, which may hold secrets.
impl fmt::Debug for JobRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("JobRequest")
            .field("request", &self.request)
            .field("program", &self.command.first())
            .finish_non_exhaustive()
    }
}

/// What a job starts a process for.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Per {
    /// Each GPU, as torchrun would.
    #[default]
    Gpu,
    /// Each container, for a program such as torchrun or vLLM that uses several GPUs.
    Container,
}

/// The state of a job, or of a whole array.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum JobState {
    /// Waiting for GPUs, or for other jobs.
    Queued,
    /// An attempt has its GPUs.
    Running,
    /// Every process exited with 0.
    Succeeded,
    /// No attempt is left.
    Failed,
    /// Cancelled by a user, or because a dependency did not succeed.
    Cancelled,
    /// A state that a newer service has and this client does not.
    #[default]
    #[serde(other)]
    Unknown,
}

/// A job, or a whole array, as the service shows it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Job {
    /// A number such as `17`, or `17_3` for the job with index 3 of array 17.
    pub id: String,
    /// The job's name.
    pub name: String,
    /// The job's state.
    pub state: JobState,
    /// Changes with the state and the attempts. Pass it as `after` to wait for a change.
    pub revision: String,
    /// Why the job waits, is being stopped, or has not succeeded.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// Once the job has ended: the exit code of its last attempt, if that is known. An array has
    /// that of its first failed job.
    pub exit_code: Option<u8>,
    /// The job's queue.
    pub queue: String,
    /// The user that the job counts against.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    /// The priority within the queue.
    pub priority: i32,
    /// The number of GPUs of one attempt, over all containers.
    pub total_gpus: usize,
    /// The part of one GPU that each container asks for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu_fraction: Option<Decimal>,
    /// The memory of one GPU that each container asks for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu_memory_mib: Option<u32>,
    /// The MIG profile that each container asks for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mig: Option<String>,
    /// The program and its arguments. Only the job's user and admins get them, and not in lists.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub command: Vec<String>,
    /// The folder that the job runs in. It is given along with `command`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub directory: Option<String>,
    /// How often the job runs again after a failure of its own.
    pub retries: u32,
    /// Whether the job runs again after a preemption, a GPU fault or a lost node.
    pub requeue: bool,
    /// The ids of the jobs that this one waits, or waited, for.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub after: Vec<String>,
    /// When the job was submitted.
    pub submitted_ms: u64,
    /// When its first attempt started.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub started_ms: Option<u64>,
    /// When the job ended. It is given exactly if nothing more will happen to the job.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ended_ms: Option<u64>,
    /// Given if this is a whole array.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub array: Option<ArrayStatus>,
    /// The allocation that the job waits for or runs on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allocation: Option<Allocation>,
    /// The attempts, oldest first. An array has none of its own.
    pub attempts: Vec<Attempt>,
}

/// How many jobs of an array are in each state.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct ArrayStatus {
    /// The array's indices, such as `0-19%4`.
    pub indices: String,
    /// How many jobs wait.
    pub queued: usize,
    /// How many jobs run.
    pub running: usize,
    /// How many jobs have succeeded.
    pub succeeded: usize,
    /// How many jobs have failed.
    pub failed: usize,
    /// How many jobs were cancelled.
    pub cancelled: usize,
}

/// One run of a job, on an allocation of its own.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Attempt {
    /// The allocation's id.
    pub allocation: String,
    /// The allocation's nodes, in order of name.
    pub nodes: Vec<String>,
    /// Whether the attempt ran on simulated GPUs.
    #[serde(default)]
    pub simulated: bool,
    /// When the attempt got its GPUs.
    pub started_ms: u64,
    /// When the attempt ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ended_ms: Option<u64>,
    /// Why the attempt ended; null while it runs.
    pub ended: Option<AttemptEnd>,
    /// The exit code of the process that failed first, as a shell gives it; null if not known.
    pub exit_code: Option<u8>,
    /// How the attempt ended, in words.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// The node where the first thing went wrong.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    /// The rank of the process that failed first.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rank: Option<usize>,
    /// Given if the attempt has used more GPU memory than its fraction allows.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub overuse: Option<Overuse>,
}

/// The most that an attempt was seen to use of one GPU's memory, which is more than it had booked.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Overuse {
    /// The GPU's node.
    pub node: String,
    /// The GPU's index.
    pub gpu: usize,
    /// What the attempt's processes used together.
    pub used_mib: u64,
    /// What the attempt's fractions of that GPU come to.
    pub booked_mib: u64,
}

/// Why an attempt ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum AttemptEnd {
    /// Its processes ended by themselves, well or badly.
    Exited,
    /// It made way for another job, or its node was drained.
    Preempted,
    /// One of its nodes fell silent or restarted.
    NodeLost,
    /// One of its GPUs became faulty.
    GpuFault,
    /// Its time limit or its lease ran out, or it left its GPUs idle for too long.
    TimedOut,
    /// It used more host memory or GPU memory than it had asked for.
    OutOfMemory,
    /// The check that its job asked for found one of its nodes slow.
    SlowNode,
    /// Its job was cancelled, or its allocation released.
    Cancelled,
    /// A cause that a newer service has and this client does not.
    #[serde(other)]
    Unknown,
}

/// The body of `PATCH /v1/jobs/{id}`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct JobChange {
    /// The new priority of the job, or of all jobs of the array.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub priority: Option<i32>,
}

/// The query of `GET /v1/jobs`. Each filter that is given narrows the list.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::IntoParams), into_params(parameter_in = Query))]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct JobQuery {
    /// Lists the jobs of the array with this id, by index, in place of all jobs and arrays.
    pub array: Option<String>,
    /// Only jobs of this user.
    pub user: Option<String>,
    /// Only jobs of this queue, without those of its child queues.
    pub queue: Option<String>,
    /// Only jobs whose name contains this text.
    pub name: Option<String>,
    /// Only jobs whose id is this text, or whose name or user contains it in upper or lower case.
    pub search: Option<String>,
    /// Only jobs in this state.
    pub state: Option<JobState>,
    /// `true` lists only jobs that have ended, and `false` only those that have not.
    pub ended: Option<bool>,
    /// `true` adds the `total` to the page. Counting reads all the jobs.
    pub count: Option<bool>,
    /// The `next` of the previous page.
    pub cursor: Option<String>,
    /// The most items in the page; 100 if left out.
    #[cfg_attr(feature = "openapi", param(minimum = 1, maximum = 1000))]
    pub limit: Option<usize>,
}

/// One page of `GET /v1/jobs`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct JobPage {
    /// Jobs and whole arrays, newest first.
    pub items: Vec<Job>,
    /// How many items all pages have together, if the query has `count`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub total: Option<usize>,
    /// The cursor of the next page, if there is one.
    pub next: Option<String>,
}
