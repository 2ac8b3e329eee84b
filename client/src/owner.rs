//! Nodes whose GPUs a kubelet or a NodeManager hands out, and allocations for pods on such nodes.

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
    /// The node's kubelet.
    Kubelet,
    /// The node's YARN NodeManager.
    NodeManager,
    /// An owner that a newer service has and this client does not.
    #[serde(other)]
    Unknown,
}

/// A pod or YARN container to which a node's owner has given GPUs.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Tenant {
    /// `namespace/pod`, or the container's id.
    pub name: String,
    /// The tenant's GPUs.
    pub gpus: Vec<usize>,
    /// The sum of the link weights of all pairs of these GPUs.
    pub cost: u64,
    /// What the same number of GPUs would cost on the empty node.
    pub ideal_cost: u64,
    /// The cost as a multiple of the ideal, in words for people: "2.4 × ideal".
    #[serde(skip_serializing_if = "Option::is_none")]
    pub versus_ideal: Option<String>,
}

/// The body of `POST /v1/gangs`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct GangRequest {
    /// The GPUs and conditions that the gang asks for.
    pub request: AllocationRequest,
    /// The gang's pods, one for each container.
    pub pods: Vec<Pod>,
    /// The nodes that the pods' selectors and tolerations allow, with how many pods fit on each.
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
    /// The pod's UID.
    pub uid: String,
}

impl Pod {
    /// The pod of this name and UID.
    pub fn new(name: String, uid: String) -> Self {
        Self { name, uid }
    }
}

/// How many pods of a gang fit on a node by CPU, memory and their other requests, leaving GPUs
/// aside.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Room {
    /// How many fit beside the pods that run there now.
    #[cfg_attr(feature = "openapi", schema(maximum = 65535))]
    pub now: u16,
    /// How many would fit once the node's GPU pods have left.
    #[cfg_attr(feature = "openapi", schema(maximum = 65535))]
    pub ever: u16,
}

impl Room {
    /// A node on which `now` pods fit at present, and `ever` at best.
    pub fn new(now: u16, ever: u16) -> Self {
        Self { now, ever }
    }
}
