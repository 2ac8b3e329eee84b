//! Tells a caller who it is, so that the web page can offer only what the caller may do.

use axum::Json;
use serde::Serialize;

use crate::auth::{Caller, Role};
use crate::problem::Problem;

#[derive(Default, Serialize, utoipa::ToSchema)]
pub(super) struct CallerIdentity {
    /// The token's name; `None` without a valid token, and at a service that has no tokens.
    name: Option<String>,
    /// `reader`, `user`, `node` or `admin`; `None` if the token is missing, unknown or revoked.
    #[schema(value_type = Option<String>)]
    role: Option<Role>,
    /// The queues that a user may use, with those below them. `*` stands for all queues.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schema(required = false)]
    queues: Vec<String>,
}

/// The name and role of the caller's token
#[utoipa::path(
    get,
    path = "/v1/caller",
    security((), ("token" = [])),
    responses((
        status = 200,
        description = "The identity; both fields are null if the token is not valid",
        body = CallerIdentity,
    )),
)]
pub(super) async fn show(caller: Result<Caller, Problem>) -> Json<CallerIdentity> {
    let Ok(caller) = caller else { return Json(CallerIdentity::default()) };
    Json(CallerIdentity {
        name: caller.name().map(String::from),
        role: Some(caller.role()),
        queues: caller.user_queues().to_vec(),
    })
}
