//! Why a command changed nothing, in the words that its sender gets.

use super::limits::{MAX_MODELS, MAX_NAME_BYTES, MAX_NODES, MAX_PENDING, MAX_TENANT_NAME_BYTES};
use super::names::{AllocationId, NodeName};
use super::owner::Owner;
use super::state::State;

/// Why a command changed nothing.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages explain the variants and their fields")]
pub enum Refusal {
    /// The request does not fit now. `explain` words the reason, here and in the next two.
    #[error("{0}")]
    NoFit(String),
    /// The request is over what its queue or user may have now.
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
    #[error("{MAX_PENDING} allocations are waiting, which is the limit; try again later")]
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
        "allocation {0} is {1}, so it has no lease to renew; \
         once it has ended, release it and ask again"
    )]
    NotGranted(AllocationId, State),
    #[error(
        "GPU {gpu} of node {node} is allocated, so it must stay, with the same UUID; \
         drain the node, or release its allocation first"
    )]
    GpuInUse { node: NodeName, gpu: usize },
    #[error(
        "MIG instance {uuid} of node {node} is allocated, so it must stay; \
         drain the node, or release its allocation first"
    )]
    InstanceInUse { node: NodeName, uuid: String },
    #[error(
        "allocation {allocation} is on node {node}; \
         drain the node, and remove it once that is released"
    )]
    NodeInUse { node: NodeName, allocation: AllocationId },
    #[error("the GPUs of node {node} are handed out by {owner}; {obstacle}")]
    OtherOwner { node: NodeName, owner: Owner, obstacle: HandoverObstacle },
    #[error("{uuid} is already a GPU of node {node}; register a machine under one name only")]
    UuidTaken { uuid: String, node: NodeName },
    #[error(
        "queue {queue} has live allocations, such as {allocation}, so it must stay and hold no \
         queues; release them first"
    )]
    QueueInUse { queue: String, allocation: AllocationId },
}

/// What keeps a node from passing to another owner.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum HandoverObstacle {
    /// An agent still reports for the present owner.
    #[error("stop what reports for it, and it changes hands 30 s later")]
    StillReporting,
    /// The node has allocations.
    #[error("release the allocations on it first")]
    HasAllocations,
    /// The node had tenants at its last report.
    #[error(
        "it was last seen with GPUs in use; \
         once they are idle, run `tightknit nodes confirm --forget-agent`"
    )]
    HasTenants,
}

/// The refusals about tenants and external gangs. Their senders know those as pods.
impl Refusal {
    pub(super) fn bad_tenant_name() -> Self {
        Self::Invalid(format!(
            "a pod's or container's name must be one line of 1 to {MAX_TENANT_NAME_BYTES} bytes"
        ))
    }

    pub(super) fn bad_tenant_uid() -> Self {
        Self::Invalid(format!("a pod's UID must be one line of at most {MAX_NAME_BYTES} bytes"))
    }

    pub(super) fn wrong_member_count() -> Self {
        Self::Invalid("there must be one pod for each container".into())
    }

    pub(in crate::cluster) fn not_an_external_gang(id: &AllocationId) -> Self {
        Self::Invalid(format!("allocation {id} is not for pods"))
    }
}
