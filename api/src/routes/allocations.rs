use std::collections::HashMap;

use axum::Json;
use axum::body::Body;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::IntoResponse;
use serde::Deserialize;
use tightknit_client::{self as wire, AllocationPage, AllocationRequest};
use tightknit_scheduler::cluster::{
    self, Allocation, AllocationId, Command, Demand, NodeName, Refusal,
};
use tightknit_scheduler::{Policy, Require};

use super::{App, Name, body};
use crate::grant::{self, Access};
use crate::ledger::{Credentials, Ledger};
use crate::problem::Problem;

const DEFAULT_PAGE_ITEMS: usize = 100;
const MAX_PAGE_ITEMS: usize = 1000;
const MAX_KEY_BYTES: usize = 255;
const ID_BYTES: usize = 8;
const SECRET_BYTES: usize = 16;

pub(super) async fn create(
    State(app): State<App>,
    headers: HeaderMap,
    body: Body,
) -> Result<impl IntoResponse, Problem> {
    let demand = demand(body::json(body).await?)?;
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
    ))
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

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct PageQuery {
    cursor: Option<String>,
    limit: Option<usize>,
}

pub(super) async fn list(
    State(app): State<App>,
    query: Result<Query<PageQuery>, QueryRejection>,
) -> Result<Json<AllocationPage>, Problem> {
    let Query(PageQuery { cursor, limit }) = query?;
    let first = cursor.filter(|cursor| !cursor.is_empty()).map_or(Ok(0), |cursor| cursor.parse());
    let first =
        first.map_err(|_| Problem::malformed("`cursor` must be the `next` of an earlier page"))?;
    let limit = limit.unwrap_or(DEFAULT_PAGE_ITEMS);
    if !(1..=MAX_PAGE_ITEMS).contains(&limit) {
        return Err(Problem::malformed(format!("`limit` must be from 1 to {MAX_PAGE_ITEMS}")));
    }
    let page = move |ledger: &mut Ledger| {
        let access = Access { url: &app.url, secret: None };
        // A reason takes a look at every node, and waiting jobs are much alike.
        let mut reasons = HashMap::new();
        let mut view = |allocation: &Allocation| {
            let likeness = (
                allocation.state == cluster::State::Queued,
                allocation.demand.gpus,
                allocation.demand.require,
                allocation.demand.node.clone(),
            );
            let reason = reasons.entry(likeness).or_insert_with(|| reason(ledger, allocation));
            grant::view(&ledger.cluster, allocation, &access, reason.clone())
        };
        let mut live = ledger.cluster.live_from(first);
        let mut page = AllocationPage::default();
        page.items = live.by_ref().take(limit).map(&mut view).collect();
        page.next = live.next().map(|allocation| allocation.sequence.to_string());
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
    Ok(grant::view(&ledger.cluster, allocation, &access, reason(ledger, allocation)))
}

fn reason(ledger: &Ledger, allocation: &Allocation) -> Option<String> {
    let misfits = (allocation.state == cluster::State::Queued)
        .then(|| ledger.cluster.misfits(&allocation.demand));
    Some(misfits??.to_string())
}

fn demand(request: AllocationRequest) -> Result<Demand, Problem> {
    if let Some(count) = request.containers.filter(|&count| count != 1) {
        return Err(Problem::invalid(format!(
            "`containers` is {count}; this service grants 1 container an allocation"
        )));
    }
    if let Some(queue) = request.queue.filter(|queue| queue != "default") {
        return Err(Problem::invalid(format!("the only queue is `default`, not {queue:?}")));
    }
    let mut demand = Demand::new(request.gpus);
    demand.policy = match request.policy {
        None | Some(wire::Policy::Pack) => Policy::Pack,
        Some(wire::Policy::Spread) => Policy::Spread,
        Some(other) => {
            return Err(Problem::invalid(format!("this service lacks the policy {other:?}")));
        }
    };
    demand.require = match request.require {
        None => None,
        Some(wire::Require::Nvlink) => Some(Require::Nvlink),
        Some(wire::Require::Socket) => Some(Require::Socket),
        Some(other) => {
            return Err(Problem::invalid(format!("this service cannot require {other:?}")));
        }
    };
    demand.node = request.node.as_deref().map(NodeName::new).transpose()?;
    demand.priority = request.priority.unwrap_or(0);
    demand.ttl_seconds = request.ttl_seconds;
    demand.wait = request.wait.unwrap_or(false);
    Ok(demand)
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
