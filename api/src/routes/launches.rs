//! The routes that run a command on an allocation, through the agents of its nodes.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::http::StatusCode;
use tightknit_client::shared::StrictLaunch;
use tightknit_client::{Launch, Outputs, Taken};

use super::app::App;
use super::body;
use super::extract::{PathParam, QueryParams, allocation_id};
use super::long_poll::{Check, WaitQuery, long_poll};
use crate::auth::Caller;
use crate::convert::job_request::check_launch;
use crate::ledger::{Ledger, Topic};
use crate::problem::Problem;

const MAX_LAUNCH_BYTES: usize = 256 << 10;
/// Enough for a count for each node of the largest gang.
const MAX_TAKEN_BYTES: usize = 5 << 20;

/// Has the agents start a command once for each GPU
#[utoipa::path(
    put,
    path = "/v1/allocations/{id}/launch",
    params(("id" = String, Path)),
    request_body = Launch,
    responses((status = 204, description = "Launched, now or by an earlier identical request")),
)]
pub(super) async fn start(
    State(app): State<Arc<App>>,
    caller: Caller,
    id: PathParam,
    body: Body,
) -> Result<StatusCode, Problem> {
    caller.may_allocate()?;
    let id = allocation_id(&app, id).await?;
    let StrictLaunch(launch) = body::json_up_to(body, MAX_LAUNCH_BYTES).await?;
    check_launch(&launch)?;
    let start = move |ledger: &mut Ledger| {
        caller.may_control(ledger.allocation(&id)?)?;
        ledger.launch(&id, launch, caller.name().map(String::from))
    };
    app.writer.call(start).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Has the agents stop the command, as by SIGTERM
#[utoipa::path(
    delete,
    path = "/v1/allocations/{id}/launch",
    params(("id" = String, Path)),
    responses((status = 204, description = "The command is being stopped")),
)]
pub(super) async fn stop(
    State(app): State<Arc<App>>,
    caller: Caller,
    id: PathParam,
) -> Result<StatusCode, Problem> {
    caller.may_allocate()?;
    let id = allocation_id(&app, id).await?;
    let stop = move |ledger: &mut Ledger| {
        caller.may_control(ledger.allocation(&id)?)?;
        ledger.stop_launch(&id)
    };
    app.writer.call(stop).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Says how much output the reader has taken, and waits for more
#[utoipa::path(
    post,
    path = "/v1/allocations/{id}/output",
    params(("id" = String, Path), WaitQuery),
    request_body = Taken,
    responses((status = 200, description = "The new output", body = Outputs)),
)]
pub(super) async fn read_output(
    State(app): State<Arc<App>>,
    caller: Caller,
    id: PathParam,
    query: QueryParams<WaitQuery>,
    body: Body,
) -> Result<Json<Outputs>, Problem> {
    caller.may_allocate()?;
    let id = allocation_id(&app, id).await?;
    let taken: Taken = body::json_up_to(body, MAX_TAKEN_BYTES).await?;
    // The long poll clones `check` for each round, and the counts may be large.
    let taken = Arc::new(taken);
    let check = move |ledger: &mut Ledger| {
        caller.may_control(ledger.allocation(&id)?)?;
        let outputs = ledger.take_output(&id, &taken)?;
        if outputs.nodes.is_empty() {
            return Ok(Check::Unchanged(outputs, Topic::OutputOffered(id.clone())));
        }
        Ok(Check::Ready(outputs))
    };
    long_poll(&app, query?.wait_seconds, check).await.map(Json)
}
