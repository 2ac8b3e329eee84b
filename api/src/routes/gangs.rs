//! The routes that the Kubernetes controller calls. Only allocations that are made here are placed
//! on nodes that a kubelet owns.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;
use tightknit_client::{self as wire, GangRequest};
use tightknit_scheduler::cluster::Command;

use super::app::App;
use super::extract::{PathParam, allocation_id};
use super::{allocations, body};
use crate::auth::Caller;
use crate::convert;
use crate::problem::Problem;

/// Enough for 5,000 nodes and as many pods, with names of 80 characters.
const MAX_BODY_BYTES: usize = 1280 << 10;

/// Asks for GPUs for a gang of pods
#[utoipa::path(
    post,
    path = "/v1/gangs",
    params((
        "Idempotency-Key" = Option<String>,
        Header,
        min_length = 1,
        max_length = 255,
        description = "A repeat with the same key gives the same allocation"
    )),
    request_body = GangRequest,
    responses(
        (status = 201, description = "Granted", body = wire::Allocation),
        (status = 202, description = "Queued", body = wire::Allocation),
    ),
)]
pub(super) async fn create(
    State(app): State<Arc<App>>,
    caller: Caller,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, Problem> {
    caller.may_administer()?;
    let request = body::json_up_to(body, MAX_BODY_BYTES).await?;
    let spec = convert::request::gang_spec(request)?;
    allocations::allocate(&app, caller, &headers, spec).await
}

/// Replaces the nodes on which a waiting gang's pods fit
#[utoipa::path(
    put,
    path = "/v1/gangs/{id}/rooms",
    params(("id" = String, Path)),
    request_body = BTreeMap<String, wire::Room>,
    responses((status = 204, description = "Replaced, or ignored if the gang no longer waits")),
)]
pub(super) async fn set_rooms(
    State(app): State<Arc<App>>,
    caller: Caller,
    id: PathParam,
    body: Body,
) -> Result<StatusCode, Problem> {
    caller.may_administer()?;
    let id = allocation_id(&app, id).await?;
    let rooms: BTreeMap<String, wire::Room> = body::json_up_to(body, MAX_BODY_BYTES).await?;
    let filter = convert::request::node_filter(rooms)?;
    app.writer.execute(Command::SetNodeFilter(id, filter)).await?;
    Ok(StatusCode::NO_CONTENT)
}
