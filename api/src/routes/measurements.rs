//! The routes that measure the cluster.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode};
use tightknit_client::{MeasureRequest, Measurement, TestReport};
use tightknit_scheduler::cluster::AllocationId;
use tightknit_topology::MAX_GPUS;

use super::allocations::idempotency_key;
use super::app::App;
use super::body;
use super::extract::PathParam;
use crate::auth::Caller;
use crate::problem::Problem;

/// Enough for the name of every node.
const MAX_REQUEST_BYTES: usize = 4 << 20;
/// Enough for every pair of the largest node.
const MAX_REPORT_BYTES: usize = 256 << 10;
const MAX_MEGABYTES_PER_SECOND: u32 = 100_000_000;

/// Starts to measure idle nodes
#[utoipa::path(
    post,
    path = "/v1/measurements",
    params((
        "Idempotency-Key" = Option<String>,
        Header,
        min_length = 1,
        max_length = 255,
        description = "A repeat with the same key gives the same measurement"
    )),
    request_body = MeasureRequest,
    responses((status = 201, description = "Started", body = Measurement)),
)]
pub(super) async fn start(
    State(app): State<Arc<App>>,
    caller: Caller,
    headers: HeaderMap,
    body: Body,
) -> Result<(StatusCode, Json<Measurement>), Problem> {
    caller.may_administer()?;
    let key = idempotency_key(&headers, &caller)?;
    let request = body::json_up_to(body, MAX_REQUEST_BYTES).await?;
    let run = app.measurer.start(request, key).await?;
    let view = run.view().clone();
    Ok((StatusCode::CREATED, Json(view)))
}

/// A measurement's progress, and at its end what it has found
#[utoipa::path(
    get,
    path = "/v1/measurements/{id}",
    params(("id" = String, Path)),
    responses((status = 200, description = "The measurement", body = Measurement)),
)]
pub(super) async fn show(
    State(app): State<Arc<App>>,
    caller: Caller,
    id: PathParam,
) -> Result<Json<Measurement>, Problem> {
    caller.may_read()?;
    let Path(id) = id?;
    let view = app.measurer.find(&id)?.view().clone();
    Ok(Json(view))
}

/// Stops a measurement, which then stores nothing
#[utoipa::path(
    delete,
    path = "/v1/measurements/{id}",
    params(("id" = String, Path)),
    responses((status = 204, description = "It is stopping, or had ended already")),
)]
pub(super) async fn cancel(
    State(app): State<Arc<App>>,
    caller: Caller,
    id: PathParam,
) -> Result<StatusCode, Problem> {
    caller.may_administer()?;
    let Path(id) = id?;
    app.measurer.find(&id)?.cancel();
    Ok(StatusCode::NO_CONTENT)
}

/// For the ranks of a measurement's test: hands in the result
///
/// It needs only the secret of the test's clique.
#[utoipa::path(
    put,
    path = "/v1/cliques/{name}/result",
    params(("name" = String, Path)),
    request_body = TestReport,
    security((), ("token" = [])),
    responses((status = 204, description = "Taken")),
)]
pub(super) async fn report(
    State(app): State<Arc<App>>,
    name: PathParam,
    body: Body,
) -> Result<StatusCode, Problem> {
    let Path(name) = name?;
    let report: TestReport = body::json_up_to(body, MAX_REPORT_BYTES).await?;
    let is_speed = |speed: u32| (1..=MAX_MEGABYTES_PER_SECOND).contains(&speed);
    let is_pair = |&(a, b, speed): &(usize, usize, u32)| a < b && b < MAX_GPUS && is_speed(speed);
    if !report.result.pairs.iter().all(is_pair) {
        return Err(Problem::invalid(format!(
            "give each pair its lower GPU first, and 1 to {MAX_MEGABYTES_PER_SECOND} MB/s"
        )));
    }
    let id = AllocationId::from(name);
    app.writer.call(move |ledger| ledger.take_test_report(&id, report)).await?;
    Ok(StatusCode::NO_CONTENT)
}
