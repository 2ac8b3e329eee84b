//! Requests for GPUs, and the allocations that result.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Conditions, Decimal, Pod, env};

/// The body of `POST /v1/allocations`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct AllocationRequest {
    /// GPUs in each container. It is 1 for a part of a GPU, and may be 0 with `cpus` or
    /// `host_memory_mib`.
    #[cfg_attr(feature = "openapi", schema(maximum = 128))]
    pub gpus: usize,
    /// Cores in each container, to thousandths. If left out, the queue's default for each GPU, or
    /// else none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpus: Option<Decimal>,
    /// Host memory in each container. If left out, the queue's default for each GPU, or else none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host_memory_mib: Option<u64>,
    /// Each container gets this part of one GPU: over 0 and under 1, to thousandths.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu_fraction: Option<Decimal>,
    /// Each container gets the part of one GPU that has this much of its memory.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu_memory_mib: Option<u32>,
    /// Each container gets an existing MIG instance of this profile, such as `1g.10gb`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mig: Option<String>,
    /// How many containers; 1 if left out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub containers: Option<usize>,
    /// The only node that may be used; any node if left out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    /// The queue. If left out, it is the only queue that the token may use, or else `default`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub queue: Option<String>,
    /// Within a queue, a higher priority is served first; 0 if left out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub priority: Option<i32>,
    /// The user that the allocation counts against, for a queue's per-user limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    /// Conditions that a placement must meet.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "openapi", schema(value_type = Option<crate::conditions::Condition>))]
    pub require: Option<Conditions>,
    /// Conditions that a placement should meet if possible.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "openapi", schema(value_type = Option<crate::conditions::Condition>))]
    pub prefer: Option<Conditions>,
    /// Whether a gang may have GPUs of several models; false if left out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mix_models: Option<bool>,
    /// Whether a gang may have nodes of several zones, if no one zone holds it; false if left out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub span_zones: Option<bool>,
    /// Whether to take the cheapest or the costliest set of GPUs; `pack` if left out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub policy: Option<Policy>,
    /// How long the lease lasts without renewal; until released if left out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ttl_seconds: Option<u32>,
    /// Whether to wait in the queue when nothing fits now.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wait: Option<bool>,
    /// How long to wait for an ideal set of GPUs before taking the best set that is free.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hold_out_seconds: Option<u32>,
    /// The allocation expires this long after its grant, even if it is renewed. A request with this
    /// limit can be backfilled.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_run_seconds: Option<u32>,
}

impl AllocationRequest {
    /// Asks for one container with the cheapest `gpus` GPUs.
    pub fn new(gpus: usize) -> Self {
        Self {
            gpus,
            cpus: None,
            host_memory_mib: None,
            gpu_fraction: None,
            gpu_memory_mib: None,
            mig: None,
            containers: None,
            node: None,
            queue: None,
            priority: None,
            user: None,
            require: None,
            prefer: None,
            mix_models: None,
            span_zones: None,
            policy: None,
            ttl_seconds: None,
            wait: None,
            hold_out_seconds: None,
            max_run_seconds: None,
        }
    }
}

/// Whether a request wants the cheapest or the costliest set of GPUs.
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

/// The state of an allocation.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum State {
    /// Waiting for GPUs.
    Queued,
    /// Holding its GPUs.
    Granted,
    /// The lease or the run time ran out. The allocation keeps its GPUs until it is released.
    Expired,
    /// The notice period ran out. The allocation keeps its GPUs until it is released.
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
    /// The allocation's id, which is safe in a URL.
    pub id: String,
    /// The end of the id, which the routes take in its place.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub short_id: Option<String>,
    /// The allocation's state.
    pub state: State,
    /// Changes with the state, the notice or the faults. Pass it as `after` to wait for a change.
    #[serde(default)]
    pub revision: String,
    /// The allocation's queue.
    #[serde(default)]
    pub queue: String,
    /// The user that the allocation counts against.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    /// The id of the job whose attempt this is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub job: Option<String>,
    /// That job's name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub job_name: Option<String>,
    /// The exit code of the command that was launched on the allocation, once it has ended on all
    /// nodes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exit_code: Option<u8>,
    /// The priority within the queue.
    #[serde(default)]
    pub priority: i32,
    /// The number of GPUs requested, over all containers. A part of a GPU counts as one.
    #[serde(default)]
    pub total_gpus: usize,
    /// The cores of each container: the request's, or else its queue's default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpus: Option<Decimal>,
    /// The host memory of each container: the request's, or else its queue's default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host_memory_mib: Option<u64>,
    /// The part of one GPU that each container asks for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu_fraction: Option<Decimal>,
    /// The memory of one GPU that each container asks for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu_memory_mib: Option<u32>,
    /// The MIG profile that each container asks for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mig: Option<String>,
    /// The sum of the link weights of all GPU pairs, between containers too; `None` until granted.
    pub cost: Option<u64>,
    /// Whether the cost is proven best at the placement's level; `None` until granted.
    pub optimal: Option<bool>,
    /// The least that the best placement can cost. Given only if `optimal` is false.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lower_bound: Option<u64>,
    /// The tightest level that contains all the GPUs: `nvlink`, `node`, `rack`, `spine` or
    /// `anywhere`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub level: Option<String>,
    /// The name of the node or domain that contains all the GPUs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub place: Option<String>,
    /// What the same request would cost in an empty cluster.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ideal_cost: Option<u64>,
    /// How the grant compares with that in an empty cluster, in words for people: "1.0 × ideal",
    /// "2.4 × ideal" or "narrower bottleneck than ideal".
    #[serde(skip_serializing_if = "Option::is_none")]
    pub versus_ideal: Option<String>,
    /// What limits the job, in words for people: "n3 reaches 2 NICs".
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limited_by: Option<String>,
    /// The node that reaches the fewest NICs. Not given within one node or one NVLink domain.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bottleneck: Option<Bottleneck>,
    /// How many NICs the bottleneck would reach in an empty cluster, if there would be one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ideal_nics: Option<usize>,
    /// The length of the lease, which restarts at the grant and at each renewal.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ttl_seconds: Option<u32>,
    /// How long after its grant the allocation expires: the request's limit, or else its queue's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_run_seconds: Option<u32>,
    /// When the allocation was asked for, in milliseconds since 1970.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub submitted_ms: Option<u64>,
    /// When the allocation was granted, in milliseconds since 1970.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub granted_ms: Option<u64>,
    /// When a waiting allocation is expected to start, in milliseconds since 1970. It is given near
    /// the front of the line, if the run limits of others tell it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expected_start_ms: Option<u64>,
    /// The mean utilization of the allocation's GPUs over ten seconds, if agents measure them all.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub utilization_percent: Option<u8>,
    /// For how long none of the allocation's GPUs has worked. Given with `utilization_percent`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub idle_seconds: Option<u64>,
    /// How many of its GPUs have done no work for ten seconds. Given with `utilization_percent`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub idle_gpus: Option<usize>,
    /// The position in the queue, from 1, while the allocation waits.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub position: Option<usize>,
    /// The seconds until preemption, once the allocation has been given notice.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub notice_seconds: Option<u64>,
    /// Why the allocation waits, has been given notice or has ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// What cut the allocation short: `preempted`, `drained`, `idle`, `timed_out`, `lease_expired`,
    /// `node_lost` or `gpu_fault`. Given once the allocation has ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cause: Option<String>,
    /// What is wrong with the allocation's GPUs and nodes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub faults: Vec<String>,
    /// Why this placement was chosen. Given by `explain` and dry runs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub explanation: Option<String>,
    /// The next best placement at the same level. Given by `explain` and dry runs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub runner_up: Option<RunnerUp>,
    /// Whom the allocation would preempt. Given by a dry run that would wait, if it has victims.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub would_preempt: Option<Preemption>,
    /// The pods of a Kubernetes gang, one for each container.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pods: Vec<Pod>,
    /// The containers that were granted.
    pub containers: Vec<Container>,
}

/// The node of a grant that reaches the fewest NICs, and so sets the pace of its collectives.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Bottleneck {
    /// The node's name.
    pub node: String,
    /// How many NICs the allocation's GPUs on the node reach.
    pub nics: usize,
    /// Whether the node's NICs are unknown, so that one is counted for each GPU.
    pub assumed: bool,
}

/// A placement that was not chosen.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct RunnerUp {
    /// The placement's node or domain.
    pub place: String,
    /// The placement's GPUs, if it is another set on the same node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpus: Option<Vec<usize>>,
    /// The placement's cost.
    pub cost: u64,
    /// How the placement compares with that in an empty cluster, in words for people.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub versus_ideal: Option<String>,
    /// Why the placement was not chosen, in words.
    pub lost_because: String,
}

/// The allocations that would make way for a request, and the GPUs that it would then get.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Preemption {
    /// The allocations that would get notice, oldest first.
    pub victims: Vec<Victim>,
    /// Where the request would run once they have left. Each `env` is empty.
    pub containers: Vec<Container>,
}

/// An allocation that would be preempted.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Victim {
    /// The allocation's id.
    pub id: String,
    /// The id of the job whose attempt this is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub job: Option<String>,
    /// That job's name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub job_name: Option<String>,
    /// The allocation's queue.
    pub queue: String,
    /// The user that the allocation counts against.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    /// The priority within its queue.
    pub priority: i32,
    /// The number of GPUs that it would lose, over all containers.
    pub total_gpus: usize,
}

/// A share of one node, granted to an allocation.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Container {
    /// The node's name.
    pub node: String,
    /// The indices of the container's GPUs on the node. Local rank `i` uses the `i`-th.
    pub gpus: Vec<usize>,
    /// The cores that the container has booked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpus: Option<Decimal>,
    /// The host memory that the container has booked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host_memory_mib: Option<u64>,
    /// The part of its one GPU that the container has booked, to thousandths. Not given for whole
    /// GPUs or a MIG instance.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu_fraction: Option<Decimal>,
    /// The memory of that part, if the GPU's is known, or that of the MIG instance.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu_memory_mib: Option<u32>,
    /// The UUID of the container's MIG instance, which is on its one GPU.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mig_uuid: Option<String>,
    /// The NICs of those GPUs, such as `mlx5_0`. Given if the allocation spans nodes and the node's
    /// NICs are known.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub nics: Vec<String>,
    /// Whether the GPUs are simulated.
    #[serde(default)]
    pub simulated: bool,
    /// The environment variables to start the container with.
    pub env: BTreeMap<String, String>,
}

/// Leaves out the clique's secret.
impl fmt::Debug for Container {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut public = self.env.clone();
        public.remove(env::CLIQUE_SECRET);
        f.debug_struct("Container")
            .field("node", &self.node)
            .field("gpus", &self.gpus)
            .field("cpus", &self.cpus)
            .field("host_memory_mib", &self.host_memory_mib)
            .field("gpu_fraction", &self.gpu_fraction)
            .field("gpu_memory_mib", &self.gpu_memory_mib)
            .field("mig_uuid", &self.mig_uuid)
            .field("nics", &self.nics)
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
    /// How many items all pages have together, if the query has `count`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub total: Option<usize>,
    /// The cursor of the next page, if there is one.
    pub next: Option<String>,
}
