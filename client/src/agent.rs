//! What a node's agent and the service tell each other.
//!
//! Both sides ignore unknown fields. Release 0.1.0 of the service refuses them in a report, so a
//! new field of [`Report`] must be left out while it has its default.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Decimal, LogOrder, Owner, Task, TaskExit};

/// The state of a node as its agent sees it: the body of `PUT /v1/nodes/{name}/report`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(default)]
#[non_exhaustive]
pub struct Report {
    /// Identifies what the agent remembers. It changes when the node restarts or the agent loses
    /// its state.
    pub instance: String,
    /// The address at which other nodes reach this node's ranks. Only an agent that starts ranks
    /// sets it.
    pub launch_address: Option<String>,
    /// The GPUs that must not be handed out.
    pub faults: Vec<Fault>,
    /// The GPUs that have a process.
    pub busy: Vec<usize>,
    /// The `endings` of the latest work that the agent had received before it checked the GPUs. The
    /// report frees no GPU of an allocation that ended later.
    pub endings: u64,
    /// Who hands out the node's GPUs.
    pub owner: Owner,
    /// The GPUs of each pod or YARN container, by its name. Empty if the service owns the node.
    pub tenants: BTreeMap<String, Vec<usize>>,
    /// How hard each GPU works. A GPU that cannot be measured is left out.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub utilization: Vec<GpuUtilization>,
    /// The tasks that have ended. Each is repeated for as long as the node's work lists it.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub exits: Vec<TaskExit>,
    /// Why an agent that starts ranks cannot hold them to their cores, memory and GPUs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub no_limits: Option<String>,
    /// The cores that jobs may book.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpus: Option<Decimal>,
    /// The host memory that jobs may book.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host_memory_mib: Option<u64>,
    /// The MIG instances that must not be handed out, by UUID, each with its fault.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub mig_faults: BTreeMap<String, String>,
    /// The UUIDs of the MIG instances that have a process.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub mig_busy: Vec<String>,
    /// The ids of the allocations without whole GPUs of which the agent still runs a process. No GPU
    /// tells when those have stopped.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub running: Vec<String>,
    /// The tasks that have used more GPU memory than their fractions allow.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub overuses: Vec<TaskOveruse>,
}

/// The most that a task has used of one GPU's memory, which is more than it has booked.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct TaskOveruse {
    /// The id of the task's allocation.
    pub allocation: String,
    /// The GPU's index.
    pub gpu: usize,
    /// What the task's processes have used together.
    pub used_mib: u64,
    /// What the task's fractions come to.
    pub booked_mib: u64,
}

impl TaskOveruse {
    /// The overuse of this allocation's task.
    pub fn new(allocation: &str, gpu: usize, used_mib: u64, booked_mib: u64) -> Self {
        Self { allocation: allocation.into(), gpu, used_mib, booked_mib }
    }
}

/// What an agent has measured on one GPU.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct GpuUtilization {
    /// The GPU's index.
    pub gpu: usize,
    /// The part of the last ten seconds in which the GPU ran a kernel, from 0 to 100.
    pub percent: u8,
    /// For how long the GPU has run none.
    pub idle_seconds: u64,
}

/// A faulty GPU.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Fault {
    /// The GPU's index.
    pub gpu: usize,
    /// What is wrong with the GPU.
    pub reason: String,
}

impl Fault {
    /// The fault of the GPU with this index.
    pub fn new(gpu: usize, reason: impl Into<String>) -> Self {
        Self { gpu, reason: reason.into() }
    }
}

/// What a node's agent should run: the reply to `GET /v1/nodes/{name}/work`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Work {
    /// Changes whenever `endings` or `tasks` do. Pass it as `after` to wait for a change.
    pub revision: String,
    /// Rises each time that GPUs of the node are held back, as when an allocation ends.
    pub endings: u64,
    /// The tasks that should be on the node. The agent must stop any other that it started.
    pub tasks: Vec<Task>,
    /// Logs that readers are waiting for. Each order is given once, whatever the `revision`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub logs: Vec<LogOrder>,
}
