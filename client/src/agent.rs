//! What a node's agent and the service tell each other.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Container, Launch, Owner};

/// The body of `PUT /v1/nodes/{name}/report`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Report {
    /// Differs each time that the agent starts.
    pub instance: String,
    /// If it starts ranks: the address at which other nodes reach them.
    pub launch_address: Option<String>,
    /// The GPUs that must not be handed out.
    pub faults: Vec<Fault>,
    /// The GPUs that have a process.
    pub busy: Vec<usize>,
    /// The `endings` of the latest work that it had before it looked.
    pub endings: u64,
    /// Who hands out the node's GPUs.
    pub owner: Owner,
    /// If that is not the service: the GPUs that it has handed out, by the name of their holder.
    pub tenants: BTreeMap<String, Vec<usize>>,
}

/// A faulty GPU.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Fault {
    /// Its index.
    pub gpu: usize,
    /// What is wrong with it.
    pub reason: String,
}

impl Fault {
    /// The fault of the GPU with this index.
    pub fn new(gpu: usize, reason: impl Into<String>) -> Self {
        Self { gpu, reason: reason.into() }
    }
}

/// The reply to `GET /v1/nodes/{name}/work`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Work {
    /// Changes when the rest does. Pass it as `after` to wait for that.
    pub revision: String,
    /// How many allocations have ended on the node.
    pub endings: u64,
    /// The jobs that should be there. Any other that the agent started must stop.
    pub tasks: Vec<Task>,
}

/// One node's part of a launch.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Task {
    /// The allocation's id.
    pub allocation: String,
    /// Whose it is, if a token of theirs launched it.
    pub owner: Option<String>,
    /// The agent that is to start it. A later one must not start it again.
    pub instance: String,
    /// Whether it should stop.
    pub stop: bool,
    /// What to run.
    pub launch: Launch,
    /// The node's containers.
    pub containers: Vec<Container>,
    /// The address of the node of rank 0.
    pub first_address: String,
}
