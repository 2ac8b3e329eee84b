//! Who hands out a node's GPUs.
//!
//! Each node has one owner: the service, or an *external* one, which is another cluster manager.
//! Those to whom an external owner has given GPUs are the node's *tenants*. The core's logic never
//! asks which owner a node has, only what kind of [`Pool`] the owner's nodes form.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::GpuSet;

/// Who hands out a node's GPUs. The order is that in which messages list the owners.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(rename_all = "snake_case")]
pub enum Owner {
    /// The node's kubelet.
    Kubelet,
    /// The node's YARN NodeManager.
    NodeManager,
    /// The scheduler itself.
    #[default]
    Service,
}

/// How the scheduler may use the nodes of one owner.
#[derive(Debug, Clone, Copy)]
pub(in crate::cluster) struct Pool {
    /// Whether allocations land on the nodes, whose GPUs then count towards the queues' quotas.
    pub takes_allocations: bool,
    /// Whether the owner, and not a grant, decides which GPUs a container gets. Such an owner
    /// reports its tenants, and a grant there only books room until its own tenants appear.
    pub owner_binds_gpus: bool,
}

impl Owner {
    pub(in crate::cluster) fn pool(self) -> Pool {
        match self {
            Self::Service => Pool { takes_allocations: true, owner_binds_gpus: false },
            Self::Kubelet => Pool { takes_allocations: true, owner_binds_gpus: true },
            Self::NodeManager => Pool { takes_allocations: false, owner_binds_gpus: true },
        }
    }

    pub(super) fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Service => "the service",
            Self::Kubelet => "its kubelet",
            Self::NodeManager => "its NodeManager",
        })
    }
}

/// One to whom a node's external owner has given GPUs, such as a pod or a YARN container.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tenant {
    /// The tenant's GPUs.
    pub gpus: GpuSet,
    /// When the tenant was first reported with these GPUs, in milliseconds.
    pub since_ms: u64,
}
