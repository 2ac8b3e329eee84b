use std::fmt;

use serde::{Deserialize, Serialize};

use super::Refusal;
use crate::{GpuSet, Policy, Request, Require};

/// The longest DNS name.
pub(super) const MAX_NODE_NAME_BYTES: usize = 253;

/// A node's name: letters, digits, `.`, `_` and `-`, as in a host name.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct NodeName(String);

impl NodeName {
    /// Checks a name.
    pub fn new(name: &str) -> Result<Self, Refusal> {
        let valid = name.len() <= MAX_NODE_NAME_BYTES
            && name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
        if valid { Ok(Self(name.into())) } else { Err(Refusal::BadNodeName) }
    }
}

impl fmt::Display for NodeName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

/// An allocation's id. The caller makes it, since the core has no source of randomness.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct AllocationId(String);

impl From<String> for AllocationId {
    fn from(id: String) -> Self {
        Self(id)
    }
}

impl fmt::Display for AllocationId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

/// What an allocation asks for.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Demand {
    /// GPUs in the container.
    pub gpus: usize,
    /// Pack or spread.
    pub policy: Policy,
    /// A condition on the set's links.
    pub require: Option<Require>,
    /// Among waiting allocations, a higher priority is served first.
    pub priority: i32,
    /// How long the lease lasts without renewal; `None` is until released.
    pub ttl_seconds: Option<u32>,
    /// Whether to wait in line when nothing fits now.
    pub wait: bool,
    /// The one node that will do; `None` is any.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node: Option<NodeName>,
}

impl Demand {
    /// Asks for the cheapest `gpus` GPUs, now, until released.
    pub fn new(gpus: usize) -> Self {
        Self {
            gpus,
            policy: Policy::Pack,
            require: None,
            priority: 0,
            ttl_seconds: None,
            wait: false,
            node: None,
        }
    }

    pub(super) fn admits(&self, node: &NodeName) -> bool {
        self.node.as_ref().is_none_or(|wanted| wanted == node)
    }

    pub(super) fn among(&self, free: GpuSet) -> Request {
        Request { policy: self.policy, require: self.require, ..Request::new(self.gpus, free) }
    }
}

/// Where an allocation is in its life.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum State {
    /// Waiting for GPUs.
    Queued,
    /// Holding its GPUs.
    Granted,
    /// Its lease ran out. Its job may still be running, so it keeps its GPUs until released.
    Expired,
    /// Ended, and remembered only so that a repeated request gets the same answer.
    Released,
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Queued => "queued",
            Self::Granted => "granted",
            Self::Expired => "expired",
            Self::Released => "released",
        })
    }
}

/// A demand and what came of it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Allocation {
    /// Its id.
    pub id: AllocationId,
    /// Rises with each new allocation.
    pub sequence: u64,
    /// What it asked for.
    pub demand: Demand,
    /// Where it is in its life.
    pub state: State,
    /// What it was granted; empty until then.
    pub containers: Vec<Container>,
    /// Once released: rises with each release.
    pub release_sequence: Option<u64>,
}

impl Allocation {
    /// The containers whose GPUs nobody else may have.
    pub(super) fn held(&self) -> &[Container] {
        if matches!(self.state, State::Granted | State::Expired) { &self.containers } else { &[] }
    }
}

/// The GPUs of one container, as they were when granted.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Container {
    /// Its node.
    pub node: NodeName,
    /// The indices of its GPUs.
    pub gpus: GpuSet,
    /// Their UUIDs in the same order, if all are known.
    pub uuids: Option<Vec<String>>,
    /// Whether the node's GPUs are simulated.
    pub simulated: bool,
    /// The sum of the weights of its pairs.
    pub cost: u64,
    /// Whether no set of the node's free GPUs could have a better cost.
    pub optimal: bool,
    /// The best such set costs at least this.
    pub lower_bound: u64,
    /// Its GPUs in the order of their ranks; empty if that is the order of their indices.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ring: Vec<usize>,
}
