//! What a queue and its users have used, as it is stored.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// The usage of one queue and its users at one instant. Amounts are GPU-milliseconds, each of which
/// counts half as much after every half-life.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RecentUsage {
    /// The instant, in milliseconds. Later usage follows from the records of the allocations.
    pub as_of_ms: u64,
    /// The usage of the queue, with that of the queues in it.
    pub gpu_ms: u64,
    /// The usage of each user of a leaf. Allocations without a user are under the empty name.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub users: BTreeMap<Arc<str>, u64>,
}
