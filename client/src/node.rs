//! Nodes as the service shows them, and changes to their settings.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Decimal, Fault, NodeSpeeds, Owner, Tenant};

/// The reply to `PUT /v1/nodes/{name}`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct RegisteredNode {
    /// The node's name.
    pub name: String,
    /// How many GPUs the node has.
    pub gpu_count: usize,
    /// Whether the GPUs are simulated.
    pub simulated: bool,
    /// What was doubtful in the node's topology.
    pub warnings: Vec<String>,
}

/// Whether a node takes jobs.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum NodeState {
    /// The node takes jobs.
    Open,
    /// The node takes no new jobs.
    Cordoned,
    /// The node takes no new jobs, and its allocations have been given notice.
    Draining,
    /// The node was draining, and no allocation is left on it.
    Drained,
    /// A state that a newer service has and this client does not.
    #[default]
    #[serde(other)]
    Unknown,
}

/// A node as the service shows it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Node {
    /// The node's name.
    pub name: String,
    /// Whether the node takes jobs.
    pub state: NodeState,
    /// An operator's note on the state.
    pub note: Option<String>,
    /// How many GPUs the node has.
    pub gpu_count: usize,
    /// Whether the GPUs are simulated.
    pub simulated: bool,
    /// The GPU models, where known.
    pub models: Vec<String>,
    /// Who hands out the node's GPUs.
    #[serde(default)]
    pub owner: Owner,
    /// The pods or YARN containers that have GPUs here. Empty if the service owns the node.
    #[serde(default)]
    pub tenants: Vec<Tenant>,
    /// The state of the node's agent, if it has one: `reporting` or `silent`.
    pub agent: Option<String>,
    /// Whether the node's agent starts ranks.
    #[serde(default)]
    pub launcher: bool,
    /// Why that agent cannot hold jobs to their cores, memory and GPUs, if it cannot.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub no_limits: Option<String>,
    /// Whether the node was restored from a backup. Such a node takes no job until its agent or an
    /// operator confirms it.
    #[serde(default)]
    pub unconfirmed: bool,
    /// The node's faulty GPUs.
    #[serde(default)]
    pub faults: Vec<Fault>,
    /// GPUs with a process that belongs to no allocation.
    #[serde(default)]
    pub busy: Vec<usize>,
    /// GPUs of ended allocations that are not yet reported idle.
    #[serde(default)]
    pub held_back: Vec<usize>,
    /// GPUs that are held, and have done no work for ten seconds.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub idle: Vec<usize>,
    /// Whether the node was measured slow, between its GPUs or to other nodes.
    #[serde(default)]
    pub slow: bool,
    /// What measuring has found of the node.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub measured: Option<NodeSpeeds>,
    /// How many faults `doctor` finds in the node's topology.
    #[serde(default)]
    pub doctor_faults: usize,
    /// The GPUs that a job could have.
    pub free: Vec<usize>,
    /// The free GPUs that are reserved for a waiting allocation.
    pub reserved: Vec<usize>,
    /// The cores that jobs may book, if they are known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpus: Option<Decimal>,
    /// Those of the cores that no allocation has booked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub free_cpus: Option<Decimal>,
    /// The host memory that jobs may book, if it is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host_memory_mib: Option<u64>,
    /// What no allocation has booked of that memory.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub free_host_memory_mib: Option<u64>,
    /// The GPUs of which allocations have fractions.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub sliced: Vec<SlicedGpu>,
    /// The MIG instances, in the order of their GPUs.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub mig_instances: Vec<MigInstance>,
    /// The GPUs of each allocation on the node, by allocation id.
    pub allocations: BTreeMap<String, Vec<usize>>,
    /// The node's labels.
    pub labels: BTreeMap<String, String>,
    /// The domains that contain the node, innermost first.
    pub domains: Vec<String>,
}

/// A GPU of which allocations have fractions.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct SlicedGpu {
    /// The GPU's index.
    pub gpu: usize,
    /// The sum of the fractions.
    pub booked: Decimal,
}

/// A MIG instance as the service shows it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct MigInstance {
    /// The index of the instance's GPU.
    pub gpu: usize,
    /// The instance's profile, such as `1g.10gb`.
    pub profile: String,
    /// The instance's UUID.
    pub uuid: String,
    /// The instance's memory.
    pub memory_mib: u32,
    /// The id of the allocation that has the instance.
    pub allocation: Option<String>,
    /// What is wrong with the instance, or with its GPU.
    pub fault: Option<String>,
    /// Whether the instance has a process that belongs to no allocation.
    pub busy: bool,
    /// Whether the instance's allocation has ended, and it is not yet reported idle.
    pub held_back: bool,
}

/// One page of `GET /v1/nodes`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct NodePage {
    /// Nodes in order of name.
    pub items: Vec<Node>,
    /// The cursor of the next page, if there is one.
    pub next: Option<String>,
}

/// The body of `PATCH /v1/nodes/{name}`. A field that is left out changes nothing.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct NodeChange {
    /// Open, cordoned or draining. A new state drops the note of the old one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub state: Option<NodeState>,
    /// How long the allocations on a draining node have to leave; 60 if left out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub grace_seconds: Option<u32>,
    /// A note on the state, such as the reason for a cordon.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
    /// Labels to set, or with `None` to remove.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, Option<String>>,
    /// The cores that jobs may book, in place of what the agent reports. 0 goes back to that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpus: Option<Decimal>,
    /// The host memory that jobs may book, in place of what the agent reports. 0 goes back to that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host_memory_mib: Option<u64>,
    /// Confirms that only granted allocations run on the node. This frees held-back GPUs, and lets
    /// a node that was restored from a backup take jobs.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub confirm: bool,
    /// Does what `confirm` does, and also treats the node as one that never had an agent.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub forget_agent: bool,
    /// Refuses the change, with `node_changed`, unless the node is in this state.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub if_state: Option<NodeState>,
    /// Refuses the change likewise unless the node has this note. An empty text stands for none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub if_note: Option<String>,
}

/// The reply to `PUT /v1/domains`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct LoadedDomains {
    /// How many domains there are.
    pub domains: usize,
    /// What was doubtful in the file of domains.
    pub warnings: Vec<String>,
}
