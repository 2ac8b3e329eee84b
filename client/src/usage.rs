//! What users, queues and GPU models have used. Times are milliseconds since 1970.

use serde::{Deserialize, Serialize};

/// What the items of a [`UsagePage`] stand for.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum UsageGrouping {
    /// Users. A pod outside any gang counts for its namespace.
    #[default]
    User,
    /// Queues that take allocations.
    Queue,
    /// GPU models.
    Model,
}

/// The length of each step of a series. Steps begin at whole hours or days in UTC.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum UsageStep {
    /// An hour.
    Hour,
    /// A day.
    Day,
}

/// The query of `GET /v1/usage`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::IntoParams), into_params(parameter_in = Query))]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct UsageQuery {
    /// What to add up by; `user` if left out.
    pub by: Option<UsageGrouping>,
    /// The start of the period; 30 days before its end if left out.
    pub since_ms: Option<u64>,
    /// The end of the period; now if left out.
    pub until_ms: Option<u64>,
    /// Counts only this user.
    pub user: Option<String>,
    /// Counts only this queue, and the queues below it.
    pub queue: Option<String>,
    /// Gives each item a `series` with steps of this length. A period has at most 1,000 steps.
    pub step: Option<UsageStep>,
    /// The `next` of the previous page.
    pub cursor: Option<String>,
    /// The most items in the page; 100 if left out.
    #[cfg_attr(feature = "openapi", param(minimum = 1, maximum = 1000))]
    pub limit: Option<usize>,
}

/// One page of `GET /v1/usage`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct UsagePage {
    /// Those that used anything in the period, in order of name.
    pub items: Vec<Usage>,
    /// The cursor of the next page, if there is one.
    pub next: Option<String>,
    /// The start of the period that was counted, which is at most 400 days ago.
    pub since_ms: u64,
    /// The end of the period that was counted, which is now at the latest.
    pub until_ms: u64,
}

/// What one user, queue or model has used in a period. It counts what was held, busy or not.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Usage {
    /// The user, queue or model. It is empty for the usage that has none.
    pub name: String,
    /// GPUs times seconds.
    pub gpu_seconds: f64,
    /// The part of `gpu_seconds` that was on simulated GPUs.
    pub simulated_gpu_seconds: f64,
    /// Booked cores times seconds.
    pub cpu_seconds: f64,
    /// Booked host memory, in MiB, times seconds.
    pub host_memory_mib_seconds: f64,
    /// The same for each step of the period, oldest first, if the query has a `step`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub series: Vec<UsagePoint>,
}

/// What was used in one step of a series.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct UsagePoint {
    /// The start of the hour or day. The first and last step count only their part of the period.
    pub from_ms: u64,
    /// GPUs times seconds.
    pub gpu_seconds: f64,
    /// The part of `gpu_seconds` that was on simulated GPUs.
    pub simulated_gpu_seconds: f64,
    /// Booked cores times seconds.
    pub cpu_seconds: f64,
    /// Booked host memory, in MiB, times seconds.
    pub host_memory_mib_seconds: f64,
}

impl UsageGrouping {
    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::User => "user",
            Self::Queue => "queue",
            Self::Model => "model",
        }
    }
}

impl UsageStep {
    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::Hour => "hour",
            Self::Day => "day",
        }
    }
}
