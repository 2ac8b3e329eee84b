use super::decide::{MAX_MODELS, MAX_NODES, MAX_WAITING};
use super::names::MAX_NAME_BYTES;
use super::{AllocationId, NodeName, Owner, State};

/// Why a command changed nothing.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages explain the variants and their fields")]
pub enum Refusal {
    /// It does not fit now, for this reason.
    #[error("{0}")]
    NoFit(String),
    /// It is over what its queue or user may have now.
    #[error("{0}")]
    OverLimit(String),
    #[error("waiting would not help: {0}")]
    NeverFits(String),
    /// A value that cannot be right, with the fix.
    #[error("{0}")]
    Invalid(String),
    #[error(
        "a node's name must be 1 to {MAX_NAME_BYTES} letters, digits, `.`, `_` or `-`, \
         and start with a letter or digit"
    )]
    BadNodeName,
    #[error("{MAX_WAITING} allocations are waiting, which is the limit; try again later")]
    TooManyWaiting,
    #[error("the cluster has {MAX_NODES} nodes, which is the limit")]
    TooManyNodes,
    #[error("the cluster would have over {MAX_MODELS} GPU models, which is the limit")]
    TooManyModels,
    #[error("allocation {0} exists already; use a new id")]
    IdTaken(AllocationId),
    #[error("no allocation has this id; list the allocations to see the live ones")]
    UnknownAllocation,
    #[error("no node has this name; list the nodes to see theirs")]
    UnknownNode,
    #[error(
        "allocation {0} is {1}, so it has no lease to renew; once it has ended, release it and ask again"
    )]
    NotGranted(AllocationId, State),
    #[error(
        "GPU {gpu} of node {node} is allocated, so it must stay, with the same UUID; \
         drain the node, or release its allocation first"
    )]
    GpuInUse { node: NodeName, gpu: usize },
    #[error(
        "allocation {allocation} is on node {node}; drain the node, and remove it once that is released"
    )]
    NodeInUse { node: NodeName, allocation: AllocationId },
    #[error("the GPUs of node {node} are handed out by {owner}; {obstacle}")]
    OtherOwner { node: NodeName, owner: Owner, obstacle: &'static str },
    #[error("{uuid} is already a GPU of node {node}; register a machine under one name only")]
    UuidTaken { uuid: String, node: NodeName },
    #[error(
        "queue {queue} has live allocations, such as {allocation}, so it must stay and hold no \
         queues; release them first"
    )]
    QueueInUse { queue: String, allocation: AllocationId },
}
