use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Fault, Owner, Tenant};

/// The reply to `PUT /v1/nodes/{name}`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct RegisteredNode {
    /// Its name.
    pub name: String,
    /// How many GPUs it has.
    pub gpu_count: usize,
    /// Whether they are simulated.
    pub simulated: bool,
    /// What was doubtful in its topology.
    pub warnings: Vec<String>,
}

/// Whether a node takes jobs.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum NodeState {
    /// It does.
    Open,
    /// It takes no new ones.
    Cordoned,
    /// It takes no new ones, and those on it have notice.
    Draining,
    /// It was draining, and nothing is left on it.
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
    /// Its name.
    pub name: String,
    /// Whether it takes jobs.
    pub state: NodeState,
    /// Why it does not.
    pub note: Option<String>,
    /// How many GPUs it has.
    pub gpu_count: usize,
    /// Whether they are simulated.
    pub simulated: bool,
    /// Their models, where known.
    pub models: Vec<String>,
    /// Who hands them out.
    #[serde(default)]
    pub owner: Owner,
    /// Whom another owner than the service has given GPUs.
    #[serde(default)]
    pub tenants: Vec<Tenant>,
    /// If it has an agent: `reporting` or `silent`.
    pub agent: Option<String>,
    /// Whether that agent starts ranks.
    #[serde(default)]
    pub launcher: bool,
    /// Whether it comes from a backup, and takes no job until its agent or an operator confirms it.
    #[serde(default)]
    pub unconfirmed: bool,
    /// Its faulty GPUs.
    #[serde(default)]
    pub faults: Vec<Fault>,
    /// GPUs with a process that belongs to no allocation.
    #[serde(default)]
    pub busy: Vec<usize>,
    /// GPUs of ended allocations that are not yet reported idle.
    #[serde(default)]
    pub held_back: Vec<usize>,
    /// The GPUs that a job could have.
    pub free: Vec<usize>,
    /// Those of them that are kept for a waiting allocation.
    pub reserved: Vec<usize>,
    /// The GPUs of each allocation on it, by id.
    pub allocations: BTreeMap<String, Vec<usize>>,
    /// Its labels.
    pub labels: BTreeMap<String, String>,
    /// The domains that it counts in, innermost first.
    pub domains: Vec<String>,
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

/// The body of `PATCH /v1/nodes/{name}`. What is left out stays as it is.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct NodeChange {
    /// Open, cordoned or draining. A new state drops the note of the old one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub state: Option<NodeState>,
    /// With draining: how long its allocations have to leave; 60 if left out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub grace_seconds: Option<u32>,
    /// Why, for people.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
    /// Labels to set, or with `None` to remove.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, Option<String>>,
    /// Vouches that nothing runs on it but what is granted: frees held-back GPUs, and lifts the hold of a restore.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub confirm: bool,
    /// Does the same, and goes on as if it had never had an agent.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub forget_agent: bool,
}

/// The reply to `PUT /v1/domains`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct LoadedDomains {
    /// How many domains there are.
    pub domains: usize,
    /// What was doubtful in them.
    pub warnings: Vec<String>,
}
