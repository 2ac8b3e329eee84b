//! What a preemption would do, as a dry run shows it.

use super::names::AllocationId;
use super::placement_info::Container;

/// The allocations that would have to leave for a waiting one, and the GPUs that it would get.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Preemption {
    /// The allocations that would get notice, oldest first. Each is live.
    pub victims: Vec<AllocationId>,
    /// The containers of the waiting allocation, as in a grant.
    pub placement: Vec<Container>,
}
