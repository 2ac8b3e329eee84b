//! The messages of a rendezvous. These types hold secrets, so none of them is `Debug`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// What rank 0 tells the other ranks, such as its NCCL id. The rendezvous host only relays it.
pub type Offer = BTreeMap<String, String>;

/// The body of `POST /v1/cliques/{name}/join`. A rank repeats it until the clique has formed.
#[derive(Clone, Default, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct JoinRequest {
    /// The secret from the grant, or that of a named clique.
    pub secret: String,
    /// The rank that the grant fixes for this process.
    pub rank: usize,
    /// The size that this rank expects.
    pub size: usize,
    /// A random text for each attempt to join. It lets the host tell a repeated request from a
    /// second process that claims the same rank.
    pub attempt: String,
    /// The generation to form, if the rank was a member of the previous one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub generation: Option<u64>,
    /// The data that rank 0 sends to the other ranks.
    #[serde(default, skip_serializing_if = "Offer::is_empty")]
    #[cfg_attr(feature = "openapi", schema(value_type = BTreeMap<String, String>))]
    pub offer: Offer,
    /// How long the host may delay the reply while nothing changes.
    #[serde(default)]
    pub wait_ms: u64,
    /// Whether the rank gives up unless this request completes the clique.
    #[serde(default)]
    pub last: bool,
}

/// The reply to a [`JoinRequest`].
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct JoinReply {
    /// The generation that the rank is a member of; `None` while the clique is still forming.
    pub generation: Option<u64>,
    /// The ranks that have not joined yet.
    pub missing: Vec<usize>,
    /// The data from rank 0, once the clique has formed.
    #[cfg_attr(feature = "openapi", schema(value_type = BTreeMap<String, String>))]
    pub offer: Offer,
}
