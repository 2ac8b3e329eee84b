//! The routes that submit, show, change and cancel jobs.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::{Query, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use tightknit_client::{self as wire, JobChange, JobRequest};
use tightknit_scheduler::jobs::{JobCommand, JobId, JobStatus};

use super::allocations::{idempotency_key, new_secret};
use super::app::App;
use super::body;
use super::extract::{PathParam, QueryParams, job_id};
use super::long_poll::{Check, WaitQuery, long_poll};
use crate::auth::Caller;
use crate::convert;
use crate::convert::job_request::{MAX_COMMAND_BYTES, Submitter};
use crate::ledger::{Ledger, Topic};
use crate::measure::call_ahead_of_tests;
use crate::problem::Problem;

/// Leaves room for JSON's escapes, and for the rest of the request.
const MAX_JOB_BYTES: usize = 2 * MAX_COMMAND_BYTES;
/// How long a cancellation's reply waits for the job's processes to end.
const CANCEL_WAIT_SECONDS: u64 = 2;

/// Submits a job, or an array of jobs
#[utoipa::path(
    post,
    path = "/v1/jobs",
    params((
        "Idempotency-Key" = Option<String>,
        Header,
        min_length = 1,
        max_length = 255,
        description = "A repeat with the same key gives the same job"
    )),
    request_body = JobRequest,
    responses((status = 201, description = "Submitted", body = wire::Job)),
)]
pub(super) async fn submit(
    State(app): State<Arc<App>>,
    caller: Caller,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, Problem> {
    caller.may_allocate()?;
    let submitter = Submitter {
        name: caller.name().map(String::from),
        idempotency_key: idempotency_key(&headers, &caller)?,
        secret: new_secret()?,
    };
    let request = body::json_up_to(body, MAX_JOB_BYTES).await?;
    let (mut spec, command) = convert::job_request::submission(request, submitter)?;
    let submit = move |ledger: &mut Ledger| {
        caller.fill_in_defaults(&mut spec.allocation, &ledger.cluster);
        caller.may_request(&spec.allocation, &ledger.cluster)?;
        let id = ledger.submit(spec, command)?;
        view_for(&caller, ledger, id)
    };
    let job = call_ahead_of_tests(&app.writer, submit).await?;
    let location = [(header::LOCATION, format!("/v1/jobs/{}", job.id))];
    Ok((StatusCode::CREATED, location, Json(job)).into_response())
}

/// A job with its attempts, or a whole array
///
/// With `wait_seconds`, the reply waits while the revision equals `after`. Without `after`, it
/// waits until the job has ended.
#[utoipa::path(
    get,
    path = "/v1/jobs/{id}",
    params(("id" = String, Path), WaitQuery),
    responses((status = 200, description = "The job", body = wire::Job)),
)]
pub(super) async fn show(
    State(app): State<Arc<App>>,
    caller: Caller,
    id: PathParam,
    query: QueryParams<WaitQuery>,
) -> Result<Json<wire::Job>, Problem> {
    caller.may_read()?;
    let id = job_id(id)?;
    let Query(WaitQuery { wait_seconds, after }) = query?;
    let check = move |ledger: &mut Ledger| {
        let view = view_for(&caller, ledger, id)?;
        let is_unchanged = match &after {
            Some(known_revision) => view.revision == *known_revision,
            None => view.ended_ms.is_none(),
        };
        Ok(if is_unchanged { Check::Unchanged(view, Topic::Job(id)) } else { Check::Ready(view) })
    };
    long_poll(&app, wait_seconds, check).await.map(Json)
}

/// Changes the priority of a job, or of a whole array
#[utoipa::path(
    patch,
    path = "/v1/jobs/{id}",
    params(("id" = String, Path)),
    request_body = JobChange,
    responses((status = 200, description = "The job", body = wire::Job)),
)]
pub(super) async fn change(
    State(app): State<Arc<App>>,
    caller: Caller,
    id: PathParam,
    body: Body,
) -> Result<Json<wire::Job>, Problem> {
    caller.may_allocate()?;
    let id = job_id(id)?;
    let change: JobChange = body::json(body).await?;
    let change = move |ledger: &mut Ledger| {
        let has_ended = controlled_job(&caller, ledger, id)?.ended_ms.is_some();
        if id.index.is_some() {
            let array = id.number;
            let detail = format!("the jobs of an array share one priority; change that of {array}");
            return Err(Problem::invalid(detail));
        }
        if let Some(priority) = change.priority.filter(|_| !has_ended) {
            ledger.handle(JobCommand::SetPriority(id.number, priority))?;
        }
        view_for(&caller, ledger, id)
    };
    app.writer.call(change).await.map(Json)
}

/// Cancels a job, or a whole array
///
/// A running job stays `running` until its processes have ended. The reply waits a moment for that.
#[utoipa::path(
    delete,
    path = "/v1/jobs/{id}",
    params(("id" = String, Path)),
    responses((status = 204, description = "Cancelled, or it had ended already")),
)]
pub(super) async fn cancel(
    State(app): State<Arc<App>>,
    caller: Caller,
    id: PathParam,
) -> Result<StatusCode, Problem> {
    caller.may_allocate()?;
    let id = job_id(id)?;
    // Cancelling again changes nothing, so every round of the poll can do it.
    let cancel = move |ledger: &mut Ledger| {
        controlled_job(&caller, ledger, id)?;
        ledger.handle(JobCommand::Cancel(id))?;
        if ledger.job(id)?.ended_ms.is_none() {
            return Ok(Check::Unchanged((), Topic::Job(id)));
        }
        Ok(Check::Ready(()))
    };
    long_poll(&app, Some(CANCEL_WAIT_SECONDS), cancel).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// A job, if the caller controls it.
pub(super) fn controlled_job<'a>(
    caller: &Caller,
    ledger: &'a Ledger,
    id: JobId,
) -> Result<JobStatus<'a>, Problem> {
    let status = ledger.job(id)?;
    caller.may_control_job_of(status.submission.spec.allocation.user.as_deref())?;
    Ok(status)
}

/// A job as this caller may see it: with its command only if the caller controls it.
fn view_for(caller: &Caller, ledger: &Ledger, id: JobId) -> Result<wire::Job, Problem> {
    let status = ledger.job(id)?;
    let mut view = convert::job::to_wire(&ledger.jobs, &ledger.cluster, &status, ledger.now);
    if caller.may_control_job_of(view.user.as_deref()).is_ok()
        && let Some(command) = ledger.job_command(id.number)
    {
        view.command = command.launch.command.clone();
        view.directory = command.launch.directory.clone();
    }
    Ok(view)
}
