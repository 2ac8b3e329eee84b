//! The routes that bring keys to a job's terminal. What the terminal shows is the job's output.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Deserialize;
use tightknit_client::TerminalInput;
use tightknit_scheduler::cluster::{AllocationId, NodeName};

use super::app::App;
use super::body;
use super::extract::{PathParam, QueryParams, allocation_id};
use crate::auth::Caller;
use crate::ledger::Ledger;
use crate::problem::Problem;
use crate::relay::Terminal;

#[derive(Deserialize, utoipa::IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub(super) struct KeysQuery {
    /// The `sequence` of the last input that the terminal has got.
    #[serde(default)]
    after: u64,
}

/// Types on the terminal of the job that runs on an allocation
#[utoipa::path(
    put,
    path = "/v1/allocations/{id}/terminal",
    params(("id" = String, Path)),
    request_body = TerminalInput,
    responses((status = 204, description = "The terminal has got the input")),
)]
pub(super) async fn type_keys(
    State(app): State<Arc<App>>,
    caller: Caller,
    id: PathParam,
    body: Body,
) -> Result<StatusCode, Problem> {
    caller.may_allocate()?;
    let id = allocation_id(&app, id).await?;
    let input: TerminalInput = body::json(body).await?;
    let keys = BASE64_STANDARD.decode(&input.base64);
    if !keys.is_ok_and(|keys| keys.len() <= TerminalInput::MAX_BYTES) {
        let limit = TerminalInput::MAX_BYTES;
        return Err(Problem::invalid(format!("`base64` must be at most {limit} bytes, in Base64")));
    }
    let terminal = terminal_on(&app, id).await?;
    caller.may_control_job_of(terminal.user.as_deref())?;
    tokio::select! {
        typed = terminal.type_keys(input) => typed?,
        () = app.shutdown.requested() => return Err(Problem::unavailable("the service is stopping")),
    }
    Ok(StatusCode::NO_CONTENT)
}

/// Confirms a terminal's input, and waits for the next
#[utoipa::path(
    get,
    path = "/v1/nodes/{name}/terminals/{id}",
    params(("name" = String, Path), ("id" = String, Path), KeysQuery),
    responses((
        status = 200,
        description = "The next input. If none has come, its `sequence` is 0",
        body = TerminalInput,
    )),
)]
pub(super) async fn take_keys(
    State(app): State<Arc<App>>,
    caller: Caller,
    path: PathParam<(String, String)>,
    query: QueryParams<KeysQuery>,
) -> Result<Json<TerminalInput>, Problem> {
    let Path((name, id)) = path?;
    let name = NodeName::new(&name)?;
    caller.may_act_for_node(&name)?;
    let Query(KeysQuery { after }) = query?;
    let terminal = terminal_on(&app, id.into()).await?;
    if terminal.node != name {
        return Err(no_terminal());
    }
    tokio::select! {
        input = terminal.next_input(after) => Ok(Json(input)),
        () = app.shutdown.requested() => Ok(Json(TerminalInput::default())),
    }
}

/// An allocation's terminal. The writer is asked only if the relay does not have it in hand.
async fn terminal_on(app: &App, id: AllocationId) -> Result<Arc<Terminal>, Problem> {
    if let Some(terminal) = app.relay.terminals.get(&id) {
        return Ok(terminal);
    }
    let allocation = id.clone();
    let find =
        move |ledger: &mut Ledger| find_terminal(ledger, &allocation).ok_or_else(no_terminal);
    let terminal = app.writer.call(find).await?;
    Ok(app.relay.terminals.get_or_insert(id, terminal))
}

fn find_terminal(ledger: &Ledger, id: &AllocationId) -> Option<Terminal> {
    let job = ledger.jobs.job_on(id)?;
    let node = job.run()?.instances.keys().next()?;
    let user = ledger.jobs.submission(job.id.number)?.spec.allocation.user.clone();
    let has_terminal = ledger.job_command(job.id.number)?.options.terminal;
    has_terminal.then(|| Terminal::new(user, node.clone()))
}

fn no_terminal() -> Problem {
    Problem::not_found("no job with a terminal runs on this allocation")
}
