use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::env;

/// The body of `POST /v1/allocations`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct AllocationRequest {
    /// GPUs in each container.
    pub gpus: usize,
    /// How many containers; 1 if left out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub containers: Option<usize>,
    /// The one node that will do; any if left out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    /// The queue; `default` if left out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub queue: Option<String>,
    /// Among waiting allocations, a higher priority is served first; 0 if left out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub priority: Option<i32>,
    /// A condition on the links of the set.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub require: Option<Require>,
    /// Pack if left out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub policy: Option<Policy>,
    /// How long the lease lasts without renewal; until released if left out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ttl_seconds: Option<u32>,
    /// Whether to wait in line when nothing fits now.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wait: Option<bool>,
}

impl AllocationRequest {
    /// Asks for one container with the cheapest `gpus` GPUs.
    pub fn new(gpus: usize) -> Self {
        Self {
            gpus,
            containers: None,
            node: None,
            queue: None,
            priority: None,
            require: None,
            policy: None,
            ttl_seconds: None,
            wait: None,
        }
    }
}

/// Which end of the cost scale a job wants.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Policy {
    /// The cheapest set.
    #[serde(alias = "PACK")]
    Pack,
    /// The costliest set.
    #[serde(alias = "SPREAD")]
    Spread,
}

/// A condition without which a set does not fit at all.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Require {
    /// The set is connected over NVLink.
    Nvlink,
    /// No pair's link crosses CPU sockets.
    Socket,
}

/// Where an allocation is in its life.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum State {
    /// Waiting for GPUs.
    Queued,
    /// Holding its GPUs.
    Granted,
    /// Its lease ran out. It keeps its GPUs until it is released.
    Expired,
    /// Ended.
    Released,
    /// A state that a newer service has and this client does not.
    #[default]
    #[serde(other)]
    Unknown,
}

/// An allocation as the service shows it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Allocation {
    /// Its id, which is safe in a URL.
    pub id: String,
    /// Where it is in its life.
    pub state: State,
    /// The sum of the weights of its GPUs' pairs; `None` until granted.
    pub cost: Option<u64>,
    /// Whether the cost is proven best for its node; `None` until granted.
    pub optimal: Option<bool>,
    /// If it is not: the best set costs at least this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lower_bound: Option<u64>,
    /// Why it is waiting.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// What it holds.
    pub containers: Vec<Container>,
}

/// One container's share of a grant.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Container {
    /// Its node.
    pub node: String,
    /// The indices of its GPUs. Local index `i` has the `i`-th.
    pub gpus: Vec<usize>,
    /// Whether those GPUs are simulated.
    #[serde(default)]
    pub simulated: bool,
    /// The variables to start it with.
    pub env: BTreeMap<String, String>,
}

impl fmt::Debug for Container {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut public = self.env.clone();
        public.remove(env::CLIQUE_SECRET);
        f.debug_struct("Container")
            .field("node", &self.node)
            .field("gpus", &self.gpus)
            .field("simulated", &self.simulated)
            .field("env", &public)
            .finish()
    }
}

/// One page of `GET /v1/allocations`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct AllocationPage {
    /// Live allocations, oldest first, without their secrets.
    pub items: Vec<Allocation>,
    /// The cursor of the next page, if there is one.
    pub next: Option<String>,
}
