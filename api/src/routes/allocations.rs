use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use tightknit_client::shared::random_token;
use tightknit_client::{self as wire, AllocationPage};
use tightknit_scheduler::cluster::{self, Allocation, AllocationId, Command, Demand, Event};

use super::page::{self, list_query};
use super::wait::WaitQuery;
use super::{App, Name, Parameters, body};
use crate::auth::Caller;
use crate::demand::demand;
use crate::grant::{self, Access};
use crate::ledger::{Credentials, Ledger, Topic};
use crate::problem::Problem;

/// A page ends early once it has this many, so that large gangs keep it within a reply's limit.
const MAX_PAGE_CONTAINERS: usize = 16_384;
const MAX_KEY_BYTES: usize = 255;
const ID_DIGITS: usize = 16;

#[derive(Deserialize, utoipa::IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub(super) struct CreateQuery {
    /// Answers without allocating.
    #[serde(default)]
    dry_run: bool,
}

/// Asks for GPUs
#[utoipa::path(post, path = "/v1/allocations",
    params(CreateQuery, ("Idempotency-Key" = Option<String>, Header, min_length = 1, max_length = 255, description = "A repeat gives the same allocation")),
    request_body = wire::AllocationRequest,
    responses((status = 201, description = "Granted", body = wire::Allocation),
        (status = 202, description = "Queued", body = wire::Allocation),
        (status = 200, description = "What a dry run would give", body = wire::Allocation)))]
pub(super) async fn create(
    State(app): State<App>,
    caller: Caller,
    query: Parameters<CreateQuery>,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, Problem> {
    caller.may_allocate()?;
    let mut demand = demand(body::json(body).await?)?;
    demand.user = demand.user.or(caller.name().map(Into::into));
    if query?.dry_run {
        let dry_run = move |ledger: &mut Ledger| {
            caller.may_ask(&demand, &ledger.cluster).and_then(|()| dry_run(ledger, demand))
        };
        return Ok(Json(app.writer.call(dry_run).await?).into_response());
    }
    allocate(app, caller, &headers, demand).await
}

pub(super) async fn allocate(
    app: App,
    caller: Caller,
    headers: &HeaderMap,
    demand: Demand,
) -> Result<Response, Problem> {
    // So that no user can take or guess the key of another.
    let own =
        |key: String| caller.user().map_or(key.clone(), |user| format!("{user}\n{key}")).into();
    let secret =
        random_token().map_err(|_| Problem::unavailable("the system gives no random bytes"))?;
    let (credentials, shared) =
        (Credentials { secret, idempotency_key: idempotency_key(headers)?.map(own) }, app.clone());
    let allocate = move |ledger: &mut Ledger| {
        caller.may_ask(&demand, &ledger.cluster)?;
        let id = ledger.allocate(demand, credentials)?;
        view_for(&caller, ledger, &id, &shared.url)
    };
    let allocation = app.writer.call(allocate).await?;
    let status = if allocation.state == wire::State::Queued {
        StatusCode::ACCEPTED
    } else {
        StatusCode::CREATED
    };
    Ok((
        status,
        [(header::LOCATION, format!("/v1/allocations/{}", allocation.id))],
        Json(allocation),
    )
        .into_response())
}

/// An allocation, with its secret for its owner
///
/// With `wait_seconds`, the reply waits while the revision is that of `after`, or else while it is queued.
#[utoipa::path(get, path = "/v1/allocations/{id}", params(("id" = String, Path), WaitQuery),
    responses((status = 200, description = "As it stands", body = wire::Allocation)))]
pub(super) async fn show(
    State(app): State<App>,
    caller: Caller,
    id: Name,
    query: Parameters<WaitQuery>,
) -> Result<Json<wire::Allocation>, Problem> {
    caller.may_read()?;
    let (id, WaitQuery { wait_seconds, after }, shared) =
        (AllocationId::from(id?.0), query?.0, app.clone());
    let look = move |ledger: &mut Ledger| {
        let view = view_for(&caller, ledger, &id, &shared.url)?;
        let is_no_news = after
            .as_ref()
            .map_or(view.state == wire::State::Queued, |after| *after == view.revision);
        Ok((view, is_no_news.then(|| Topic::Allocation(id.clone()))))
    };
    app.poll(wait_seconds, look).await.map(Json)
}

/// Starts a lease afresh
#[utoipa::path(post, path = "/v1/allocations/{id}/renew", params(("id" = String, Path)),
    responses((status = 200, description = "Renewed", body = wire::Allocation)))]
pub(super) async fn renew(
    State(app): State<App>,
    caller: Caller,
    id: Name,
    body: Body,
) -> Result<Json<wire::Allocation>, Problem> {
    caller.may_allocate()?;
    body::none(body, "a lease keeps the `ttl_seconds` of its request").await?;
    let (id, shared) = (AllocationId::from(id?.0), app.clone());
    let renew = move |ledger: &mut Ledger| {
        caller.may_control(ledger.allocation(&id)?)?;
        ledger.execute(Command::Renew(id.clone()))?;
        view_for(&caller, ledger, &id, &shared.url)
    };
    app.writer.call(renew).await.map(Json)
}

/// Ends an allocation, granted or waiting
#[utoipa::path(delete, path = "/v1/allocations/{id}", params(("id" = String, Path)),
    responses((status = 204, description = "Released, also when repeated")))]
pub(super) async fn release(
    State(app): State<App>,
    caller: Caller,
    id: Name,
) -> Result<StatusCode, Problem> {
    caller.may_allocate()?;
    let id = id?.0.into();
    let release = move |ledger: &mut Ledger| {
        caller.may_control(ledger.allocation(&id)?)?;
        Ok(ledger.execute(Command::Release(id))?)
    };
    app.writer.call(release).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Why an allocation waits, or why it is where it is
#[utoipa::path(get, path = "/v1/allocations/{id}/explain", params(("id" = String, Path)),
    responses((status = 200, description = "With no variables", body = wire::Allocation)))]
pub(super) async fn explain(
    State(app): State<App>,
    caller: Caller,
    id: Name,
) -> Result<Json<wire::Allocation>, Problem> {
    caller.may_read()?;
    let id = id?.0.into();
    let explain = move |ledger: &mut Ledger| Ok(grant::explained(ledger, ledger.allocation(&id)?));
    app.writer.call(explain).await.map(Json)
}

list_query!(ListQuery {
    /// Only those that wait, or only those that hold GPUs.
    waiting: Option<bool>,
    /// Only those of this queue, not of the queues in it.
    queue: Option<String>,
});

/// The live allocations, oldest first, without secrets
#[utoipa::path(get, path = "/v1/allocations", params(ListQuery),
    responses((status = 200, description = "One page", body = AllocationPage)))]
pub(super) async fn list(
    State(app): State<App>,
    caller: Caller,
    query: Parameters<ListQuery>,
) -> Result<Json<AllocationPage>, Problem> {
    caller.may_read()?;
    let ListQuery { waiting, queue, cursor, limit } = query?.0;
    let (first, limit) = page::bounds(cursor, limit, |cursor| cursor.parse().ok())?;
    let shared = app.clone();
    let page = move |ledger: &mut Ledger| {
        let access = Access { url: &shared.url, secret: None };
        let (mut page, mut containers) = (AllocationPage::default(), 0);
        let is_asked_for = |allocation: &&Allocation| {
            waiting.is_none_or(|waiting| waiting == (allocation.state == cluster::State::Queued))
                && queue.as_ref().is_none_or(|queue| queue == allocation.demand.queue_name())
        };
        for allocation in ledger.cluster.live_from(first.unwrap_or(0)).filter(is_asked_for) {
            if page.items.len() == limit || containers >= MAX_PAGE_CONTAINERS {
                page.next = Some(allocation.sequence.to_string());
                break;
            }
            containers += allocation
                .containers
                .len()
                .max(allocation.demand.pods.as_ref().map_or(0, |pods| pods.members.len()));
            page.items.push(grant::view(ledger, allocation, Some(&access)));
        }
        Ok(page)
    };
    app.writer.call(page).await.map(Json)
}

pub(super) fn is_allocation_id(name: &str) -> bool {
    name.len() == ID_DIGITS && name.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn view_for(
    caller: &Caller,
    ledger: &Ledger,
    id: &AllocationId,
    url: &str,
) -> Result<wire::Allocation, Problem> {
    let allocation = ledger.allocation(id)?;
    let access = Access {
        url,
        secret: caller.may_control(allocation).is_ok().then(|| ledger.secret(allocation)),
    };
    Ok(grant::view(ledger, allocation, Some(&access)))
}

/// Decides without applying. The allocation that it shows has no id.
fn dry_run(ledger: &Ledger, demand: Demand) -> Result<wire::Allocation, Problem> {
    match ledger
        .cluster
        .decide(Command::Allocate(String::new().into(), demand), ledger.now)?
        .first()
    {
        Some(Event::Allocation(allocation)) => Ok(grant::explained(ledger, allocation)),
        _ => Err(Problem::unavailable("the request led to no allocation")),
    }
}

fn idempotency_key(headers: &HeaderMap) -> Result<Option<String>, Problem> {
    let mut values = headers.get_all("idempotency-key").iter();
    match (values.next().map(|value| value.to_str()), values.next()) {
        (None, _) => Ok(None),
        (Some(Ok(key)), None) if (1..=MAX_KEY_BYTES).contains(&key.len()) => Ok(Some(key.into())),
        _ => Err(Problem::malformed(format!(
            "send one Idempotency-Key of 1 to {MAX_KEY_BYTES} ASCII characters"
        ))),
    }
}
