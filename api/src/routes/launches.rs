//! Starting a command on an allocation through its nodes' agents.

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::http::StatusCode;
use tightknit_client::{Launch, Outputs, Taken};
use tightknit_scheduler::cluster::AllocationId;

use super::wait::WaitQuery;
use super::{App, Name, Parameters, body};
use crate::auth::Caller;
use crate::ledger::{Ledger, Topic};
use crate::problem::Problem;

const MAX_LAUNCH_BYTES: usize = 256 << 10;
/// A count for each node of the largest gang.
const MAX_TAKEN_BYTES: usize = 5 << 20;

/// Has the agents start a command once for each GPU
#[utoipa::path(put, path = "/v1/allocations/{id}/launch", params(("id" = String, Path)), request_body = Launch,
    responses((status = 204, description = "Launched, also when repeated")))]
pub(super) async fn start(
    State(app): State<App>,
    caller: Caller,
    id: Name,
    body: Body,
) -> Result<StatusCode, Problem> {
    caller.may_allocate()?;
    let (id, launch): (AllocationId, Launch) =
        (id?.0.into(), body::json_up_to(body, MAX_LAUNCH_BYTES).await?);
    let mut texts = launch
        .command
        .iter()
        .chain(launch.env.keys())
        .chain(launch.env.values())
        .chain(&launch.directory);
    if launch.command.is_empty()
        || texts.any(|text| text.contains('\0'))
        || launch.env.keys().any(|name| name.is_empty() || name.contains('='))
    {
        return Err(Problem::invalid(
            "give a `command`, no NUL in any text, and variables' names without `=`",
        ));
    }
    let start = move |ledger: &mut Ledger| {
        caller.may_control(ledger.allocation(&id)?)?;
        ledger.launch(&id, launch, caller.name().map(Into::into))
    };
    app.writer.call(start).await.map(|()| StatusCode::NO_CONTENT)
}

/// Has the agents stop the command, as by SIGTERM
#[utoipa::path(delete, path = "/v1/allocations/{id}/launch", params(("id" = String, Path)), responses((status = 204, description = "It is being stopped")))]
pub(super) async fn stop(
    State(app): State<App>,
    caller: Caller,
    id: Name,
) -> Result<StatusCode, Problem> {
    caller.may_allocate()?;
    let id = id?.0.into();
    let stop = move |ledger: &mut Ledger| {
        caller.may_control(ledger.allocation(&id)?)?;
        ledger.stop_launch(&id)
    };
    app.writer.call(stop).await.map(|()| StatusCode::NO_CONTENT)
}

/// Says how much output has been taken, and waits for more
#[utoipa::path(post, path = "/v1/allocations/{id}/output", params(("id" = String, Path), WaitQuery), request_body = Taken,
    responses((status = 200, description = "What has come", body = Outputs)))]
pub(super) async fn read_output(
    State(app): State<App>,
    caller: Caller,
    id: Name,
    query: Parameters<WaitQuery>,
    body: Body,
) -> Result<Json<Outputs>, Problem> {
    caller.may_allocate()?;
    let id: AllocationId = id?.0.into();
    let taken = std::sync::Arc::<Taken>::new(body::json_up_to(body, MAX_TAKEN_BYTES).await?);
    let look = move |ledger: &mut Ledger| {
        caller.may_control(ledger.allocation(&id)?)?;
        let outputs = ledger.take_output(&id, &taken)?;
        let topic = outputs.nodes.is_empty().then(|| Topic::Output(id.clone()));
        Ok((outputs, topic))
    };
    app.poll(query?.wait_seconds, look).await.map(Json)
}
