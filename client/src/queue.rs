//! Queues as the service shows them.

use serde::{Deserialize, Serialize};

/// The reply to `GET` and `PUT /v1/queues`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct QueueList {
    /// The number of GPUs that the queues' percentages refer to.
    pub gpus: usize,
    /// How long a preempted allocation has to leave; `None` if preemption is off.
    pub grace_seconds: Option<u32>,
    /// The queues. A parent comes before its children.
    pub items: Vec<Queue>,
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
    /// The most GPUs that the queue may hold.
    pub maximum: usize,
    /// The most GPUs that one user may hold in the queue.
    pub user_limit: Option<usize>,
    /// Whether the queue's allocations can be preempted.
    pub preemptible: bool,
    /// How many GPUs the queue's allocations hold.
    pub held: usize,
    /// How many allocations wait in the queue.
    pub waiting: usize,
    /// How many GPUs the waiting allocations ask for.
    pub waiting_gpus: usize,
}
