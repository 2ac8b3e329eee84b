use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Conditions, Pod, env};

/// The body of `POST /v1/allocations`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct AllocationRequest {
    /// GPUs in each container.
    #[cfg_attr(feature = "openapi", schema(minimum = 1, maximum = 128))]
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
    /// Within a queue, a higher priority is served first; 0 if left out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub priority: Option<i32>,
    /// Whose it is, for a queue's limit on each user.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    /// Conditions without which it does not fit.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "openapi", schema(value_type = Option<crate::conditions::Condition>))]
    pub require: Option<Conditions>,
    /// Conditions that it gets if they can be had.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "openapi", schema(value_type = Option<crate::conditions::Condition>))]
    pub prefer: Option<Conditions>,
    /// Whether a gang may have GPUs of several models; not if left out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mix_models: Option<bool>,
    /// Pack if left out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub policy: Option<Policy>,
    /// How long the lease lasts without renewal; until released if left out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ttl_seconds: Option<u32>,
    /// Whether to wait in line when nothing fits now.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wait: Option<bool>,
    /// How long it waits for an ideal set before it takes the best there is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hold_out_seconds: Option<u32>,
    /// How long after its grant it expires, however it is renewed. This lets it backfill.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_run_seconds: Option<u32>,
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
            user: None,
            require: None,
            prefer: None,
            mix_models: None,
            policy: None,
            ttl_seconds: None,
            wait: None,
            hold_out_seconds: None,
            max_run_seconds: None,
        }
    }
}

/// Which end of the cost scale a job wants.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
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

/// Where an allocation is in its life.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum State {
    /// Waiting for GPUs.
    Queued,
    /// Holding its GPUs.
    Granted,
    /// Its lease or its time ran out. It keeps its GPUs until it is released.
    Expired,
    /// Its notice ran out. It too keeps its GPUs until it is released.
    Preempted,
    /// Ended.
    Released,
    /// A state that a newer service has and this client does not.
    #[default]
    #[serde(other)]
    Unknown,
}

/// An allocation as the service shows it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Allocation {
    /// Its id, which is safe in a URL.
    pub id: String,
    /// Where it is in its life.
    pub state: State,
    /// Changes with its state, notice or faults. Pass it as `after` to wait for that.
    #[serde(default)]
    pub revision: String,
    /// Its queue.
    #[serde(default)]
    pub queue: String,
    /// Whose it is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    /// Its priority.
    #[serde(default)]
    pub priority: i32,
    /// The GPUs that it asks for, in all its containers.
    #[serde(default)]
    pub total_gpus: usize,
    /// The sum of the weights of its GPUs' pairs, between containers too; `None` until granted.
    pub cost: Option<u64>,
    /// Whether the cost is proven best at its level; `None` until granted.
    pub optimal: Option<bool>,
    /// If it is not: the best set costs at least this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lower_bound: Option<u64>,
    /// What holds all its GPUs: `nvlink`, `node`, `rack`, `spine` or `anywhere`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub level: Option<String>,
    /// The name of that node or domain.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub place: Option<String>,
    /// What it would cost in an empty cluster.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ideal_cost: Option<u64>,
    /// Its lease, which starts afresh at the grant and at each renewal.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ttl_seconds: Option<u32>,
    /// While it waits: its place in line, from 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub position: Option<usize>,
    /// While it has notice: the seconds until it is preempted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub notice_seconds: Option<u64>,
    /// Why it waits, has notice or has ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// What is wrong with the GPUs and nodes that it holds.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub faults: Vec<String>,
    /// From `explain` and dry runs: why a grant is where it is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub explanation: Option<String>,
    /// From `explain` and dry runs: the next best placement at its level.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub runner_up: Option<RunnerUp>,
    /// The pods that it is for, one for each container.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pods: Vec<Pod>,
    /// What it holds.
    pub containers: Vec<Container>,
}

/// A placement that was not chosen.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct RunnerUp {
    /// Its node or domain.
    pub place: String,
    /// Its GPUs, if it is another set of the same node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpus: Option<Vec<usize>>,
    /// Its cost.
    pub cost: u64,
    /// Why it lost, for people.
    pub lost_because: String,
}

/// One container's share of a grant.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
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
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct AllocationPage {
    /// Live allocations, oldest first, without their secrets.
    pub items: Vec<Allocation>,
    /// The cursor of the next page, if there is one.
    pub next: Option<String>,
}
