//! Whose a token is, so that a page can say what its holder may do before they try.

use axum::Json;
use serde::Serialize;

use crate::Role;
use crate::auth::Caller;
use crate::problem::Problem;

#[derive(Serialize, utoipa::ToSchema)]
pub(super) struct CallerIdentity {
    /// The token's name; `None` also at a service that has no tokens.
    name: Option<String>,
    /// `reader`, `user`, `node` or `admin`; `None` if the token is missing, unknown or revoked.
    #[schema(value_type = Option<String>)]
    role: Option<Role>,
}

/// The name and role of the caller's token
#[utoipa::path(get, path = "/v1/caller", security((), ("token" = [])),
    responses((status = 200, description = "Also without a valid token", body = CallerIdentity)))]
pub(super) async fn show(caller: Result<Caller, Problem>) -> Json<CallerIdentity> {
    let caller = caller.ok();
    let name = caller.as_ref().and_then(Caller::name).map(Into::into);
    Json(CallerIdentity { name, role: caller.as_ref().map(Caller::role) })
}
