//! The body of an error reply.

use serde::{Deserialize, Serialize};

/// An error from the service, as `application/problem+json` (RFC 9457).
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(default)]
#[non_exhaustive]
pub struct Problem {
    /// The HTTP status.
    pub status: u16,
    /// The name of the HTTP status.
    pub title: String,
    /// A stable word for programs to match, such as `no_fit`.
    pub code: String,
    /// The cause and the fix, for people.
    pub detail: String,
}
