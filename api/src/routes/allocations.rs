//! The routes that make, show, renew and release allocations.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::{Query, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use tightknit_client as wire;
use tightknit_client::shared::random_token;
use tightknit_scheduler::cluster::{AllocationId, AllocationSpec, Command, Event};

use super::app::App;
use super::body;
use super::extract::{PathParam, QueryParams, allocation_id};
use super::long_poll::{Check, WaitQuery, long_poll};
use crate::auth::Caller;
use crate::convert;
use crate::convert::allocation::CliqueEndpoint;
use crate::ledger::{AllocationKeys, Ledger, Topic};
use crate::measure::call_ahead_of_tests;
use crate::problem::Problem;

const MAX_KEY_BYTES: usize = 255;

#[derive(Deserialize, utoipa::IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub(super) struct CreateQuery {
    /// Answers without allocating. A request with `wait` also learns whom it would preempt.
    #[serde(default)]
    dry_run: bool,
}

/// Asks for GPUs
#[utoipa::path(
    post,
    path = "/v1/allocations",
    params(
        CreateQuery,
        (
            "Idempotency-Key" = Option<String>,
            Header,
            min_length = 1,
            max_length = 255,
            description = "A repeat with the same key gives the same allocation"
        ),
    ),
    request_body = wire::AllocationRequest,
    responses(
        (status = 201, description = "Granted", body = wire::Allocation),
        (status = 202, description = "Queued", body = wire::Allocation),
        (status = 200, description = "The result of a dry run", body = wire::Allocation),
    ),
)]
pub(super) async fn create(
    State(app): State<Arc<App>>,
    caller: Caller,
    query: QueryParams<CreateQuery>,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, Problem> {
    caller.may_allocate()?;
    let spec = convert::request::allocation_spec(body::json(body).await?)?;
    if query?.dry_run {
        let allocation = app.writer.call(move |ledger| dry_run(ledger, &caller, spec)).await?;
        return Ok(Json(allocation).into_response());
    }
    allocate(&app, caller, &headers, spec).await
}

/// Makes an allocation, and replies with 201 if it is granted or 202 if it waits.
pub(super) async fn allocate(
    app: &App,
    caller: Caller,
    headers: &HeaderMap,
    mut spec: AllocationSpec,
) -> Result<Response, Problem> {
    let secret = new_secret()?;
    let keys = AllocationKeys { secret, idempotency_key: idempotency_key(headers, &caller)? };
    let url = Arc::clone(&app.url);
    let allocate = move |ledger: &mut Ledger| {
        // A gang of pods counts for the user that the controller names, and not for the controller.
        if spec.external_gang.is_none() {
            caller.fill_in_defaults(&mut spec, &ledger.cluster);
        }
        caller.may_request(&spec, &ledger.cluster)?;
        let id = ledger.allocate(spec, keys)?;
        view_for(&caller, ledger, &id, &url)
    };
    let allocation = call_ahead_of_tests(&app.writer, allocate).await?;

    let is_queued = allocation.state == wire::State::Queued;
    let status = if is_queued { StatusCode::ACCEPTED } else { StatusCode::CREATED };
    let location = [(header::LOCATION, format!("/v1/allocations/{}", allocation.id))];
    Ok((status, location, Json(allocation)).into_response())
}

/// An allocation. Only its user and admins get its secret
///
/// With `wait_seconds`, the reply waits while the revision equals `after`. Without `after`, it
/// waits while the allocation is queued.
#[utoipa::path(
    get,
    path = "/v1/allocations/{id}",
    params(("id" = String, Path), WaitQuery),
    responses((status = 200, description = "The allocation", body = wire::Allocation)),
)]
pub(super) async fn show(
    State(app): State<Arc<App>>,
    caller: Caller,
    id: PathParam,
    query: QueryParams<WaitQuery>,
) -> Result<Json<wire::Allocation>, Problem> {
    caller.may_read()?;
    let id = allocation_id(&app, id).await?;
    let Query(WaitQuery { wait_seconds, after }) = query?;
    let url = Arc::clone(&app.url);
    let check = move |ledger: &mut Ledger| {
        let view = view_for(&caller, ledger, &id, &url)?;
        let is_unchanged = match &after {
            Some(known_revision) => view.revision == *known_revision,
            None => view.state == wire::State::Queued,
        };
        if is_unchanged {
            return Ok(Check::Unchanged(view, Topic::Allocation(id.clone())));
        }
        Ok(Check::Ready(view))
    };
    long_poll(&app, wait_seconds, check).await.map(Json)
}

/// Restarts an allocation's lease
#[utoipa::path(
    post,
    path = "/v1/allocations/{id}/renew",
    params(("id" = String, Path)),
    responses((status = 200, description = "Renewed", body = wire::Allocation)),
)]
pub(super) async fn renew(
    State(app): State<Arc<App>>,
    caller: Caller,
    id: PathParam,
    body: Body,
) -> Result<Json<wire::Allocation>, Problem> {
    caller.may_allocate()?;
    body::empty(body, "a lease keeps the `ttl_seconds` of its request").await?;
    let id = allocation_id(&app, id).await?;
    let url = Arc::clone(&app.url);
    let renew = move |ledger: &mut Ledger| {
        caller.may_control(ledger.allocation(&id)?)?;
        ledger.execute(Command::Renew(id.clone()))?;
        view_for(&caller, ledger, &id, &url)
    };
    app.writer.call(renew).await.map(Json)
}

/// Ends an allocation, granted or waiting
#[utoipa::path(
    delete,
    path = "/v1/allocations/{id}",
    params(("id" = String, Path)),
    responses((status = 204, description = "Released, now or earlier")),
)]
pub(super) async fn release(
    State(app): State<Arc<App>>,
    caller: Caller,
    id: PathParam,
) -> Result<StatusCode, Problem> {
    caller.may_allocate()?;
    let id = allocation_id(&app, id).await?;
    let release = move |ledger: &mut Ledger| {
        caller.may_control(ledger.allocation(&id)?)?;
        ledger.execute(Command::Release(id))?;
        Ok(StatusCode::NO_CONTENT)
    };
    app.writer.call(release).await
}

/// Why an allocation waits, or why it got its placement
#[utoipa::path(
    get,
    path = "/v1/allocations/{id}/explain",
    params(("id" = String, Path)),
    responses((
        status = 200,
        description = "The allocation with an explanation, and without `env`",
        body = wire::Allocation,
    )),
)]
pub(super) async fn explain(
    State(app): State<Arc<App>>,
    caller: Caller,
    id: PathParam,
) -> Result<Json<wire::Allocation>, Problem> {
    caller.may_read()?;
    let id = allocation_id(&app, id).await?;
    let explain = move |ledger: &mut Ledger| {
        let allocation = ledger.allocation(&id)?;
        let view = convert::allocation::explained(&ledger.cluster, allocation, ledger.now);
        Ok(ledger.with_command(allocation, view))
    };
    app.writer.call(explain).await.map(Json)
}

/// An allocation as this caller may see it: with its secret only if the caller controls it.
fn view_for(
    caller: &Caller,
    ledger: &Ledger,
    id: &AllocationId,
    url: &str,
) -> Result<wire::Allocation, Problem> {
    let allocation = ledger.allocation(id)?;
    let mut endpoint = CliqueEndpoint { url, secret: None };
    if caller.may_control(allocation).is_ok() {
        endpoint.secret = Some(ledger.secret(allocation));
    }
    let view =
        convert::allocation::to_wire(&ledger.cluster, allocation, Some(&endpoint), ledger.now);
    Ok(ledger.with_command(allocation, view))
}

/// Decides a request without applying the decision. The allocation in the reply has no id.
fn dry_run(
    ledger: &Ledger,
    caller: &Caller,
    mut spec: AllocationSpec,
) -> Result<wire::Allocation, Problem> {
    caller.fill_in_defaults(&mut spec, &ledger.cluster);
    caller.may_request(&spec, &ledger.cluster)?;
    let no_id = AllocationId::from(String::new());
    let events = ledger.cluster.decide(Command::Allocate(no_id, spec), ledger.now)?;
    let Some(Event::Allocation(allocation)) = events.first() else {
        return Err(Problem::unavailable("the request led to no allocation"));
    };
    let mut view = convert::allocation::dry_run(&ledger.cluster, allocation, ledger.now);
    for victim in view.would_preempt.iter_mut().flat_map(|preemption| &mut preemption.victims) {
        if let Some(job) = ledger.jobs.job_on(&AllocationId::from(victim.id.clone())) {
            victim.job = Some(job.id.to_string());
            victim.job_name = ledger.jobs.submission(job.id.number).map(|of| of.spec.name.clone());
        }
    }
    Ok(view)
}

pub(super) fn new_secret() -> Result<String, Problem> {
    random_token().map_err(|_| Problem::unavailable("the system gives no random bytes"))
}

/// The request's idempotency key as it is stored. A user's key is prefixed with the user's name, so
/// that no user can take or guess the key of another.
pub(super) fn idempotency_key(
    headers: &HeaderMap,
    caller: &Caller,
) -> Result<Option<Arc<str>>, Problem> {
    let mut values = headers.get_all("idempotency-key").iter();
    let Some(value) = values.next() else { return Ok(None) };
    let is_repeated = values.next().is_some();
    let key = value.to_str().unwrap_or_default();
    if is_repeated || !(1..=MAX_KEY_BYTES).contains(&key.len()) {
        let detail = format!("send one Idempotency-Key of 1 to {MAX_KEY_BYTES} ASCII characters");
        return Err(Problem::malformed(detail));
    }
    match caller.user_name() {
        Some(user) => Ok(Some(format!("{user}\n{key}").into())),
        None => Ok(Some(key.into())),
    }
}
