//! The routes that a node's agent calls.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::{Path, Query, State};
use axum::http::{HeaderMap, StatusCode};
use tightknit_client::shared::Capabilities;
use tightknit_client::{self as wire, Output, Taken, Work};
use tightknit_scheduler::cluster::{AllocationId, NodeName};

use super::app::App;
use super::body;
use super::extract::{PathParam, QueryParams, node_name};
use super::long_poll::{Check, WaitQuery, long_poll};
use crate::auth::Caller;
use crate::convert;
use crate::ledger::{Ledger, Topic, WorkQuery};
use crate::problem::Problem;

const MAX_OUTPUT_BYTES: usize = 512 << 10;
/// Enough for the tails of all the exits that an agent puts in one report.
const MAX_REPORT_BYTES: usize = 4 << 20;

#[derive(utoipa::IntoParams)]
#[into_params(parameter_in = Header)]
#[allow(dead_code, reason = "it only describes what `stated_capabilities` reads")]
struct AgentHeaders {
    /// What the agent can do, comma-separated. If left out, what agents of release 0.1.0 can do.
    #[param(rename = "Tightknit-Capabilities", nullable = false)]
    capabilities: Option<String>,
}

/// Reports a node's faulty and busy GPUs, and the tasks that have ended
///
/// Once a node has reported, it takes new jobs only while its reports keep coming.
#[utoipa::path(
    put,
    path = "/v1/nodes/{name}/report",
    params(("name" = String, Path), AgentHeaders),
    request_body = wire::Report,
    responses((status = 204, description = "Accepted")),
)]
pub(super) async fn report(
    State(app): State<Arc<App>>,
    caller: Caller,
    name: PathParam,
    headers: HeaderMap,
    body: Body,
) -> Result<StatusCode, Problem> {
    let name = node_name(name)?;
    caller.may_act_for_node(&name)?;
    let capabilities = stated_capabilities(&headers)?;
    let mut report: wire::Report = body::json_up_to(body, MAX_REPORT_BYTES).await?;
    let exits = std::mem::take(&mut report.exits);
    let overuses = std::mem::take(&mut report.overuses);
    let report = convert::request::report(report, capabilities)?;
    app.writer
        .call(move |ledger| {
            ledger.take_report(name.clone(), report, exits)?;
            ledger.take_overuses(&name, overuses)
        })
        .await?;
    Ok(StatusCode::NO_CONTENT)
}

/// What a node's agent should run, and how many allocations have ended on the node
#[utoipa::path(
    get,
    path = "/v1/nodes/{name}/work",
    params(("name" = String, Path), WaitQuery, AgentHeaders),
    responses((
        status = 200,
        description = "The work. It lists no tasks if its revision equals `after`",
        body = Work,
    )),
)]
pub(super) async fn work(
    State(app): State<Arc<App>>,
    caller: Caller,
    name: PathParam,
    query: QueryParams<WaitQuery>,
    headers: HeaderMap,
) -> Result<Json<Work>, Problem> {
    let name = node_name(name)?;
    caller.may_act_for_node(&name)?;
    let Query(WaitQuery { wait_seconds, after }) = query?;
    let capabilities = stated_capabilities(&headers)?;
    let url = Arc::clone(&app.url);
    let node = name.clone();
    let check = move |ledger: &mut Ledger| {
        let query = WorkQuery {
            node: &name,
            known_revision: after.as_deref(),
            capabilities: &capabilities,
            service_url: &url,
        };
        let work = ledger.work(&query)?;
        if after.as_ref() == Some(&work.revision) {
            return Ok(Check::Unchanged(work, Topic::Work(name.clone())));
        }
        Ok(Check::Ready(work))
    };
    let logs = tokio::select! {
        biased;
        logs = app.relay.logs.next_orders(&node) => logs,
        work = long_poll(&app, wait_seconds, check.clone()) => return work.map(Json),
    };
    // The work goes along, so that a steady flow of readers cannot hold it up.
    let mut work = long_poll(&app, None, check).await?;
    work.logs = logs;
    Ok(Json(work))
}

/// Offers a launch's output, and waits for the reader to take it
#[utoipa::path(
    put,
    path = "/v1/nodes/{name}/output/{id}",
    params(("name" = String, Path), ("id" = String, Path), WaitQuery),
    request_body = Output,
    responses((status = 200, description = "How much the reader has taken", body = Taken)),
)]
pub(super) async fn offer_output(
    State(app): State<Arc<App>>,
    caller: Caller,
    path: PathParam<(String, String)>,
    query: QueryParams<WaitQuery>,
    body: Body,
) -> Result<Json<Taken>, Problem> {
    let Path((name, id)) = path?;
    let name = NodeName::new(&name)?;
    let id = AllocationId::from(id);
    caller.may_act_for_node(&name)?;
    let output: Output = body::json_up_to(body, MAX_OUTPUT_BYTES).await?;
    let check = move |ledger: &mut Ledger| {
        let count = ledger.offer_output(&id, &name, output.clone())?;
        let mut reply = Taken::default();
        reply.taken.insert(name.to_string(), count);
        if count <= output.first {
            return Ok(Check::Unchanged(reply, Topic::OutputTaken(id.clone(), name.clone())));
        }
        Ok(Check::Ready(reply))
    };
    long_poll(&app, query?.wait_seconds, check).await.map(Json)
}

/// The capabilities in a request's headers, or the baseline if the agent states none.
fn stated_capabilities(headers: &HeaderMap) -> Result<Capabilities, Problem> {
    if !headers.contains_key(Capabilities::HEADER) {
        return Ok(Capabilities::baseline());
    }
    // HTTP lets a proxy split a list over several headers of the same name.
    let mut parts = Vec::new();
    for value in headers.get_all(Capabilities::HEADER) {
        parts.push(String::from_utf8_lossy(value.as_bytes()));
    }
    Capabilities::parse(&parts.join(",")).map_err(Problem::malformed)
}
