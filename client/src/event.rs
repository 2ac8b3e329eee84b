//! What has happened in the cluster, and who held which GPU when. Times are milliseconds since 1970.

use serde::{Deserialize, Serialize};

/// One change that the service has stored.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Event {
    /// Rises with each event. Pass it as `after` to go on from here.
    pub id: u64,
    /// When it happened.
    pub time_ms: u64,
    /// Of an allocation: `queued`, `granted`, `notice`, `notice_withdrawn`, `fault`, `launched`,
    /// `moved`, `expired`, `preempted` or `released`. Of a node: `node_registered`, `node_changed`,
    /// `node_removed`, `gpu_faulty`, `gpu_healthy`, `agent_silent`, `agent_reporting`,
    /// `tenant_came` or `tenant_left`. Of the cluster: `queues_replaced`, `domains_replaced` or `restored`.
    pub kind: String,
    /// The allocation that it is about.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allocation: Option<String>,
    /// The node that it is about.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    /// More about it, for people.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub detail: Option<String>,
    /// The name of the token whose request led to it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub by: Option<String>,
    /// The id of that request.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request_id: Option<String>,
    /// With a grant or its release: the GPUs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tenure: Option<Tenure>,
}

/// Who held some GPUs, and when.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Tenure {
    /// The allocation's id, or the tenant's name.
    pub allocation: String,
    /// Whose it was.
    pub user: Option<String>,
    /// Its queue; empty for a tenant.
    pub queue: String,
    /// When it was granted.
    pub from_ms: u64,
    /// When it was released; `None` while it holds them.
    pub until_ms: Option<u64>,
    /// The GPUs of each container.
    pub holdings: Vec<Holding>,
}

/// Some GPUs of one node.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Holding {
    /// The node.
    pub node: String,
    /// Their indices.
    pub gpus: Vec<usize>,
    /// Their UUIDs in the same order, if all are known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub uuids: Option<Vec<String>>,
}

/// The reply to `GET /v1/events`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct EventPage {
    /// Oldest first.
    pub items: Vec<Event>,
    /// The `after` of the next call.
    pub next: u64,
}

/// The query of `GET /v1/audit`. What is left out does not narrow it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::IntoParams), into_params(parameter_in = Query))]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct AuditQuery {
    /// Only on this node.
    pub node: Option<String>,
    /// Only with this GPU: its UUID, or its index.
    pub gpu: Option<String>,
    /// Only of this user.
    pub user: Option<String>,
    /// Only those that lasted until this time or later.
    pub since_ms: Option<u64>,
    /// Only those that began at this time or earlier.
    pub until_ms: Option<u64>,
}

/// The reply to `GET /v1/audit`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Audit {
    /// The latest grant first.
    pub items: Vec<Tenure>,
    /// Whether more match than a reply holds. Narrow the query to see them.
    pub more: bool,
    /// Releases before this time are no longer on record; `None` if all are.
    pub kept_since_ms: Option<u64>,
}
