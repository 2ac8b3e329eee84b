//! Queues as the service shows them.

use serde::{Deserialize, Serialize};

use crate::Decimal;

/// The reply to `GET` and `PUT /v1/queues`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct QueueList {
    /// The number of GPUs that the queues' percentages refer to.
    pub gpus: usize,
    /// How long a preempted allocation has to leave; `None` if preemption is off.
    pub grace_seconds: Option<u32>,
    /// The longest run limit with which a job may use the idle GPUs of a reservation whose start
    /// is unknown. At 0 no job may.
    #[serde(default)]
    pub backfill_seconds: u32,
    /// The queues. A parent comes before its children.
    pub items: Vec<Queue>,
    /// In the reply to a new file: the settings of YARN's that were not carried over.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
}

/// A queue's limits and use. Amounts are GPUs, and include those of child queues.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Queue {
    /// The queue's name.
    pub name: String,
    /// The parent queue.
    pub parent: Option<String>,
    /// How many GPUs the queue can always get back from other queues.
    pub guaranteed: usize,
    /// The most GPUs that the queue can get back: its guarantee, and all that the queues around it
    /// have given to none of their children.
    #[serde(default)]
    pub claimable: usize,
    /// The most GPUs that the queue may hold.
    pub maximum: usize,
    /// The most GPUs that one user may hold in the queue.
    pub user_limit: Option<usize>,
    /// The most that `maximum` can become as the cluster grows. Given only if it has such a bound.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub maximum_ceiling: Option<usize>,
    /// The same for `user_limit`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user_limit_ceiling: Option<usize>,
    /// The queue's own limits on GPU models. Those of the queues around it apply too.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub model_limits: Vec<ModelLimit>,
    /// The longest run limit that a request may have, and the one that it gets if it names none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_run_seconds: Option<u32>,
    /// The highest priority that a request may have.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_priority: Option<i32>,
    /// For how long an allocation's GPUs may all be idle before it gets notice.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_idle_seconds: Option<u32>,
    /// The time after which usage counts half. Given only if the queue counts its recent usage.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usage_half_life_seconds: Option<u32>,
    /// The queue's recent usage, after decay. Given only if the queue counts it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub recent_gpu_seconds: Option<u64>,
    /// Whether the queue's allocations can be preempted.
    pub preemptible: bool,
    /// Whether a job that uses more GPU memory than its fraction allows is stopped.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub stop_overuse: bool,
    /// The cores for each GPU of a request that names none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpus_per_gpu: Option<Decimal>,
    /// The host memory for each GPU of a request that names none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host_memory_mib_per_gpu: Option<u64>,
    /// How many GPUs the queue's allocations hold, rounded up.
    pub held: usize,
    /// The same to thousandths. Given only if that is not a whole number.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub held_gpus: Option<Decimal>,
    /// The cores that the queue's allocations have booked, if any.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub held_cpus: Option<Decimal>,
    /// The host memory that the queue's allocations have booked, if any.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub held_host_memory_mib: Option<u64>,
    /// How many allocations wait in the queue.
    pub waiting: usize,
    /// How many GPUs the waiting allocations ask for.
    pub waiting_gpus: usize,
}

/// A queue's limit on the GPUs of one model.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct ModelLimit {
    /// Words of the model's name, such as `H100`.
    pub model: String,
    /// The most GPUs of the model that the queue may hold.
    pub maximum: usize,
    /// How many GPUs of the model the queue's allocations hold.
    pub held: usize,
}

/// The reply to `GET /v1/queues/{name}/usage`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct QueueUsage {
    /// The queue's recent usage, after decay. It includes that of child queues.
    pub recent_gpu_seconds: u64,
    /// The users of a queue that takes allocations, heaviest first. There are at most 4,000.
    pub users: Vec<UserUsage>,
}

/// What one user has lately used in a queue.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct UserUsage {
    /// The user; `None` for all allocations that name none.
    pub user: Option<String>,
    /// The user's recent usage, after decay.
    pub recent_gpu_seconds: u64,
}
