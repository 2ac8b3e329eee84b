use axum::Json;
use axum::body::Body;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use tightknit_client::{self as wire, AllocationPage};
use tightknit_scheduler::cluster::{AllocationId, Command, Demand, Event, Refusal};

use super::page::{self, PageQuery};
use super::{App, Name, body};
use crate::demand::demand;
use crate::grant::{self, Access};
use crate::ledger::{Credentials, Ledger};
use crate::problem::Problem;

/// A page ends early once it has this many, so that large gangs keep it within a reply's limit.
const MAX_PAGE_CONTAINERS: usize = 16_384;
const MAX_KEY_BYTES: usize = 255;
const ID_BYTES: usize = 8;
const SECRET_BYTES: usize = 16;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct CreateQuery {
    #[serde(default)]
    dry_run: bool,
}

pub(super) async fn create(
    State(app): State<App>,
    query: Result<Query<CreateQuery>, QueryRejection>,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, Problem> {
    let demand = demand(body::json(body).await?)?;
    if query?.dry_run {
        return Ok(Json(app.writer.call(|ledger| dry_run(ledger, demand)).await?).into_response());
    }
    let id = random_hex::<ID_BYTES>()?.into();
    let credentials = Credentials {
        secret: random_hex::<SECRET_BYTES>()?,
        idempotency_key: idempotency_key(&headers)?,
    };
    let allocate = move |ledger: &mut Ledger| {
        let id = ledger.allocate(id, demand, credentials)?;
        with_secret(ledger, &id, &app.url)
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

pub(super) async fn show(
    State(app): State<App>,
    id: Name,
) -> Result<Json<wire::Allocation>, Problem> {
    let id = id?.0.into();
    app.writer.call(move |ledger| with_secret(ledger, &id, &app.url)).await.map(Json)
}

pub(super) async fn renew(
    State(app): State<App>,
    id: Name,
) -> Result<Json<wire::Allocation>, Problem> {
    let id: AllocationId = id?.0.into();
    let renew = move |ledger: &mut Ledger| {
        ledger.execute(Command::Renew(id.clone()))?;
        with_secret(ledger, &id, &app.url)
    };
    app.writer.call(renew).await.map(Json)
}

pub(super) async fn release(State(app): State<App>, id: Name) -> Result<StatusCode, Problem> {
    let id = id?.0.into();
    app.writer.call(move |ledger| Ok(ledger.execute(Command::Release(id))?)).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(super) async fn explain(
    State(app): State<App>,
    id: Name,
) -> Result<Json<wire::Allocation>, Problem> {
    let id = id?.0.into();
    let explain = move |ledger: &mut Ledger| {
        Ok(grant::explained(
            ledger,
            ledger.cluster.allocation(&id).ok_or(Refusal::UnknownAllocation)?,
        ))
    };
    app.writer.call(explain).await.map(Json)
}

pub(super) async fn list(
    State(app): State<App>,
    query: PageQuery,
) -> Result<Json<AllocationPage>, Problem> {
    let (first, limit) = page::bounds(query, |cursor| cursor.parse().ok())?;
    let page = move |ledger: &mut Ledger| {
        let access = Access { url: &app.url, secret: None };
        let (mut page, mut containers) = (AllocationPage::default(), 0);
        for allocation in ledger.cluster.live_from(first.unwrap_or(0)) {
            if page.items.len() == limit || containers >= MAX_PAGE_CONTAINERS {
                page.next = Some(allocation.sequence.to_string());
                break;
            }
            containers += allocation.containers.len();
            page.items.push(grant::view(ledger, allocation, Some(&access)));
        }
        Ok(page)
    };
    app.writer.call(page).await.map(Json)
}

pub(super) fn is_allocation_id(name: &str) -> bool {
    name.len() == 2 * ID_BYTES && name.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn with_secret(ledger: &Ledger, id: &AllocationId, url: &str) -> Result<wire::Allocation, Problem> {
    let allocation = ledger.cluster.allocation(id).ok_or(Refusal::UnknownAllocation)?;
    let access = Access { url, secret: Some(ledger.secret(allocation)) };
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

fn random_hex<const BYTES: usize>() -> Result<String, Problem> {
    let mut bytes = [0; BYTES];
    getrandom::fill(&mut bytes)
        .map_err(|_| Problem::unavailable("the system gives no random bytes"))?;
    Ok(hex::encode(bytes))
}
