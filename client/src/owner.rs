//! Nodes whose GPUs a kubelet or a NodeManager hands out, and allocations for pods on them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::AllocationRequest;

/// Who hands out a node's GPUs.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Owner {
    /// The service.
    #[default]
    Service,
    /// Its kubelet.
    Kubelet,
    /// Its YARN NodeManager.
    NodeManager,
    /// An owner that a newer service has and this client does not.
    #[serde(other)]
    Unknown,
}

/// A pod or YARN container that a node's owner has given GPUs.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Tenant {
    /// `namespace/pod`, or the container's id.
    pub name: String,
    /// Its GPUs.
    pub gpus: Vec<usize>,
    /// The sum of the weights of their pairs.
    pub cost: u64,
    /// What as many GPUs would cost on the empty node.
    pub ideal_cost: u64,
}

/// The body of `POST /v1/gangs`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct GangRequest {
    /// What it asks for.
    pub request: AllocationRequest,
    /// One for each container.
    pub pods: Vec<Pod>,
    /// The nodes that the pods' selectors and tolerations allow, by name.
    pub rooms: BTreeMap<String, Room>,
}

impl GangRequest {
    /// Asks for a container for each pod.
    pub fn new(
        mut request: AllocationRequest,
        pods: Vec<Pod>,
        rooms: BTreeMap<String, Room>,
    ) -> Self {
        request.containers = Some(pods.len());
        Self { request, pods, rooms }
    }
}

/// One pod of a gang.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Pod {
    /// `namespace/pod`.
    pub name: String,
    /// Its UID.
    pub uid: String,
}

impl Pod {
    /// The pod of this name and UID.
    pub fn new(name: String, uid: String) -> Self {
        Self { name, uid }
    }
}

/// How many pods of a gang a node holds by all that they request but GPUs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Room {
    /// As it stands.
    #[cfg_attr(feature = "openapi", schema(maximum = 65535))]
    pub now: u16,
    /// Once the pods that have GPUs there have left.
    #[cfg_attr(feature = "openapi", schema(maximum = 65535))]
    pub ever: u16,
}

impl Room {
    /// It holds this many now, and this many at best.
    pub fn new(now: u16, ever: u16) -> Self {
        Self { now, ever }
    }
}
