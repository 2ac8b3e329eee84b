//! The event stream and the audit trail. Times are milliseconds since 1970.

use serde::{Deserialize, Serialize};

use crate::Decimal;

/// One change that the service has stored.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Event {
    /// Rises with each event. Pass it as `after` to continue from this event.
    pub id: u64,
    /// When the event happened.
    pub time_ms: u64,
    /// For an allocation: `queued`, `granted`, `notice`, `notice_withdrawn`, `fault`, `launched`,
    /// `moved`, `priority_changed`, `expired`, `preempted` or `released`. For a node:
    /// `node_registered`, `node_changed`, `node_removed`, `gpu_faulty`, `gpu_healthy`, `agent_silent`,
    /// `agent_reporting`, `tenant_came` or `tenant_left`. For the cluster: `queues_replaced`,
    /// `domains_replaced` or `restored`. For a job: `job_submitted`, `job_started`, `job_requeued`,
    /// `job_changed`, `job_overuse` or `job_ended`.
    pub kind: String,
    /// The allocation that the event is about.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allocation: Option<String>,
    /// The job that the event is about.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub job: Option<String>,
    /// The node that the event is about.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    /// More about the event, in words.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub detail: Option<String>,
    /// The name of the token whose request caused the event.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub by: Option<String>,
    /// The id of the request that caused the event.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request_id: Option<String>,
    /// The GPUs concerned, for a grant or a release.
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
    /// The user that held the GPUs.
    pub user: Option<String>,
    /// The allocation's queue; empty for a tenant.
    pub queue: String,
    /// When the GPUs were granted.
    pub from_ms: u64,
    /// When the GPUs were released; `None` while they are held.
    pub until_ms: Option<u64>,
    /// What cut the allocation short: `preempted`, `drained`, `idle`, `timed_out`, `lease_expired`,
    /// `node_lost` or `gpu_fault`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cause: Option<String>,
    /// The cause in words. Only the audit trail gives it; an event has it as its `detail`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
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
    /// The GPUs' indices.
    pub gpus: Vec<usize>,
    /// The part of its one GPU that was held, as a fraction or a MIG instance.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu_fraction: Option<Decimal>,
    /// The GPUs' UUIDs in the same order, if all are known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub uuids: Option<Vec<String>>,
}

/// The reply to `GET /v1/events`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct EventPage {
    /// The events, oldest first.
    pub items: Vec<Event>,
    /// The `after` of the next call.
    pub next: u64,
}

/// The query of `GET /v1/audit`. Each field that is given narrows the search.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::IntoParams), into_params(parameter_in = Query))]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct AuditQuery {
    /// Only GPUs on this node.
    pub node: Option<String>,
    /// Only containers with this GPU, given by UUID or index.
    pub gpu: Option<String>,
    /// Only GPUs that this user held.
    pub user: Option<String>,
    /// Only GPUs that were held in this queue, or in a queue below it.
    pub queue: Option<String>,
    /// Only GPUs that were held until this time or later.
    pub since_ms: Option<u64>,
    /// Only GPUs that were granted at this time or earlier.
    pub until_ms: Option<u64>,
    /// The `next` of the previous page.
    pub cursor: Option<String>,
    /// The most items in the page; 1,000 if left out.
    #[cfg_attr(feature = "openapi", param(minimum = 1, maximum = 1000))]
    pub limit: Option<usize>,
}

/// The reply to `GET /v1/audit`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Audit {
    /// The matches, latest grant first.
    pub items: Vec<Tenure>,
    /// Whether there are more matches than one reply holds.
    pub more: bool,
    /// The cursor of the next page, if there is one.
    pub next: Option<String>,
    /// The sums over all pages. Release 0.1.0 of the service gives none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub totals: Option<AuditTotals>,
    /// Releases before this time may be missing, because their events were dropped or are damaged.
    /// `None` if the record is complete.
    pub kept_since_ms: Option<u64>,
}

/// The sums over all matches of an [`AuditQuery`]. Time counts only within the query's period.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct AuditTotals {
    /// How many allocations match.
    pub allocations: u64,
    /// The allocations' GPUs times seconds.
    pub allocation_gpu_seconds: u64,
    /// How many pods and YARN containers match. A gang counts here too, by its pods.
    pub tenants: u64,
    /// The tenants' GPUs times seconds.
    pub tenant_gpu_seconds: u64,
}
