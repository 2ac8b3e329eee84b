//! The limits on what the core accepts.

pub(crate) const MAX_NODES: usize = 200_000;
pub(crate) const MAX_MODELS: usize = 256;
pub(crate) const MAX_DOMAIN_DEPTH: usize = 16;

/// How many allocations may wait, in all queues together.
pub(crate) const MAX_PENDING: usize = 100_000;
pub(super) const MAX_QUEUES: usize = 1000;
pub(crate) const MAX_QUEUE_DEPTH: usize = 6;

/// The most containers of one allocation.
pub const MAX_CONTAINERS: usize = 16_384;
/// The most GPUs of one allocation. Their cost still fits in 64 bits under the highest weights.
pub(super) const MAX_ALLOCATION_GPUS: usize = 65_536;

/// The most labels of a node, or in a condition.
pub const MAX_LABELS: usize = 64;
/// The length of a node's name or of free text. It is that of the longest DNS name.
pub(super) const MAX_NAME_BYTES: usize = 253;
/// The length of a tenant's name: room for a DNS label, a slash and a DNS name.
pub(super) const MAX_TENANT_NAME_BYTES: usize = 63 + 1 + 253;
