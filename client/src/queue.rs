use serde::{Deserialize, Serialize};

/// The reply to `GET` and `PUT /v1/queues`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct QueueList {
    /// The GPUs of the cluster that shares are taken of.
    pub gpus: usize,
    /// How long a preempted allocation has to leave; `None` if none is ever preempted.
    pub grace_seconds: Option<u32>,
    /// Each queue comes before those in it.
    pub items: Vec<Queue>,
}

/// A queue as it stands. Amounts are GPUs, and include those of the queues in it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Queue {
    /// Its name.
    pub name: String,
    /// The queue that it is in.
    pub parent: Option<String>,
    /// What it can always get back.
    pub guaranteed: usize,
    /// The most that it may hold.
    pub maximum: usize,
    /// The most that one user may hold in it.
    pub user_limit: Option<usize>,
    /// Whether its allocations can be preempted.
    pub preemptible: bool,
    /// What its allocations hold.
    pub held: usize,
    /// How many allocations wait in it.
    pub waiting: usize,
    /// What they ask for.
    pub waiting_gpus: usize,
}
