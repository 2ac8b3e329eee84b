//! One attempt of a job, while it runs and once it has ended.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::cluster::{AllocationId, Cause, NodeName};

/// An attempt that has its GPUs.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Run {
    /// The attempt's allocation.
    pub allocation: AllocationId,
    /// When the allocation was granted.
    pub started_ms: u64,
    /// For each node, the instance of its agent that is to run the task. No other instance starts
    /// the task, so the task cannot start twice.
    pub instances: BTreeMap<NodeName, String>,
    /// The address of the node that has rank 0.
    pub first_address: String,
    /// Whether the GPUs are simulated.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub simulated: bool,
    /// Set once the tasks have been told to stop.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stop: Option<Stop>,
    /// Set once a task has used more GPU memory than its share.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub overuse: Option<Box<Overuse>>,
}

/// The most that an attempt was seen to use of one GPU's memory, which is more than it had booked.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Overuse {
    /// The GPU's node.
    pub node: NodeName,
    /// The GPU's index.
    pub gpu: usize,
    /// What the attempt's processes used together.
    pub used_mib: u64,
    /// What the attempt's fractions of that GPU come to.
    pub booked_mib: u64,
}

/// Why an attempt is being stopped, and how.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stop {
    /// The first cause.
    pub cause: EndCause,
    /// What the tasks are told.
    pub order: StopOrder,
}

/// What the tasks of an attempt are told. Both orders begin with SIGTERM. The more urgent sorts
/// first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StopOrder {
    /// SIGKILL follows after this many seconds.
    KillAfter(u32),
    /// A notice of this many seconds is running. The service says when it has run out, since a
    /// pause of the service lengthens a notice.
    Notice(u32),
}

/// Why an attempt ends.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EndCause {
    /// Its processes ended by themselves, well or badly.
    Exited,
    /// A task used more memory than it had booked.
    OutOfMemory,
    /// The check before its start found this node slow.
    SlowNode(NodeName),
    /// A task used more GPU memory than its share, in a queue that stops such jobs.
    Overuse,
    /// Its job was cancelled.
    Cancelled,
    /// Somebody released its allocation.
    Released,
    /// Its allocation was given notice.
    Preempted(Cause),
    /// Its allocation was given notice because this node is being drained.
    Drained(NodeName),
    /// Its allocation was given notice because its GPUs were idle.
    Idle,
    /// Its time limit passed.
    RunLimit,
    /// Its lease was not renewed.
    Lease,
    /// One of its GPUs became faulty.
    GpuFault {
        /// The GPU's node.
        node: NodeName,
        /// The GPU's index.
        gpu: usize,
        /// What the agent reported.
        fault: String,
    },
    /// What became of one of its tasks cannot be known.
    NodeLost {
        /// The task's node.
        node: NodeName,
        /// What happened there.
        loss: Loss,
    },
}

impl EndCause {
    /// Whether the attempt has run into a limit on time, which another attempt would too.
    pub fn is_timeout(&self) -> bool {
        matches!(self, Self::Idle | Self::RunLimit | Self::Lease)
    }

    /// The node whose hardware or agent is at fault.
    pub fn node_at_fault(&self) -> Option<&NodeName> {
        match self {
            Self::GpuFault { node, .. } | Self::NodeLost { node, .. } | Self::SlowNode(node) => {
                Some(node)
            }
            _ => None,
        }
    }
}

/// How a task was lost.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Loss {
    /// The node's agent stopped reporting. The task may still run.
    Silent,
    /// The node has restarted, or its agent has lost its state.
    Restarted,
    /// The task's supervisor was killed.
    SupervisorKilled,
}

/// An attempt that has ended.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attempt {
    /// The attempt's allocation.
    pub allocation: AllocationId,
    /// The nodes of its tasks, in order of name.
    pub nodes: Vec<NodeName>,
    /// When the allocation was granted.
    pub started_ms: u64,
    /// When the attempt ended.
    pub ended_ms: u64,
    /// Whether the GPUs were simulated.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub simulated: bool,
    /// Why the attempt ended.
    pub cause: EndCause,
    /// The exit code as a shell gives it; `None` if it is not known.
    pub exit_code: Option<u8>,
    /// Where the exit code comes from, unless that is 0.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub blame: Option<Blame>,
    /// Set if a task used more GPU memory than its share.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub overuse: Option<Box<Overuse>>,
}

impl Attempt {
    /// Whether the job itself failed, which uses up a retry.
    pub fn is_own_failure(&self) -> bool {
        match self.cause {
            EndCause::Exited => self.exit_code != Some(0),
            EndCause::OutOfMemory | EndCause::Overuse => true,
            _ => false,
        }
    }
}

/// The process whose failure came first.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Blame {
    /// The process's node.
    pub node: NodeName,
    /// The process's rank; `None` if none was started.
    pub rank: Option<usize>,
    /// What went wrong, if the exit code does not say it all.
    pub problem: Option<String>,
}

/// How a task ended, as its agent reports it.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct TaskExit {
    /// The exit code as a shell gives it.
    pub code: u8,
    /// The rank whose exit code that is.
    pub rank: Option<usize>,
    /// The rank that this task's ranks say their clique has lost.
    pub lost_rank: Option<usize>,
    /// When the first process failed, by the node's clock.
    pub failed_ms: Option<u64>,
    /// Whether the task ended because it was told to.
    pub was_stopped: bool,
    /// Whether the task was killed for using more memory than it had booked.
    pub is_out_of_memory: bool,
    /// Whether the supervisor died, so that the exit code is not known.
    pub is_lost: bool,
    /// What went wrong, if the exit code does not say it all.
    pub problem: Option<String>,
    /// Whether the report that brought the exit shows the task's GPUs idle.
    pub are_gpus_idle: bool,
}

impl TaskExit {
    /// Whether the task failed by itself.
    pub(super) fn is_failure(&self) -> bool {
        self.code != 0 && !self.was_stopped && !self.is_lost
    }
}
