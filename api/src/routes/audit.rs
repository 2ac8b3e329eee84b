//! Who held which GPU when: the live allocations and tenants, and the releases in the journal.

use std::cmp::Reverse;

use axum::Json;
use axum::extract::State;
use tightknit_client::{Audit, AuditQuery, Holding, Tenure};
use tokio::sync::Semaphore;

use super::{App, Parameters, body};
use crate::auth::Caller;
use crate::ledger::{Ledger, events_in, tenancy, tenure};
use crate::problem::Problem;

const MAX_ITEMS: usize = 1000;
/// A search reads the whole journal.
static SEARCHES: Semaphore = Semaphore::const_new(4);

/// Who held which GPUs when
#[utoipa::path(get, path = "/v1/audit", params(AuditQuery), responses((status = 200, description = "At most 1,000", body = Audit)))]
pub(super) async fn list(
    State(app): State<App>,
    caller: Caller,
    query: Parameters<AuditQuery>,
) -> Result<Json<Audit>, Problem> {
    caller.may_read()?;
    let (query, turn) = (
        query?.0,
        SEARCHES
            .try_acquire()
            .map_err(|_| Problem::busy("other searches of the audit trail are under way"))?,
    );
    let gather = move |ledger: &mut Ledger| {
        let live = ledger.cluster.live_from(0).filter_map(|allocation| tenure(allocation, None));
        let tenants = ledger.cluster.nodes_from(None).flat_map(|node| {
            node.health.tenants.iter().map(move |(name, tenant)| tenancy(&node, name, tenant, None))
        });
        let live =
            Vec::from_iter(live.chain(tenants).filter_map(|tenure| matching(tenure, &query)));
        Ok((query, live, Vec::from_iter(ledger.journal.after(0)?.cloned())))
    };
    let (query, live, segments) = app.writer.call(gather).await?;
    let search = move || {
        let ended = events_in(&segments)
            .filter_map(|event| event.tenure)
            .filter(|tenure| tenure.until_ms.is_some());
        let (mut audit, _turn) = (Audit::default(), turn);
        audit.items = ended.filter_map(|tenure| matching(tenure, &query)).chain(live).collect();
        audit.items.sort_by_key(|tenure| Reverse(tenure.from_ms));
        audit.more = audit.items.len() > MAX_ITEMS;
        audit.items.truncate(MAX_ITEMS);
        audit.kept_since_ms =
            events_in(&segments).next().filter(|oldest| oldest.id > 1).map(|oldest| oldest.time_ms);
        audit
    };
    body::off_thread(search).await.map(Json)
}

/// The tenure with only the containers that the query is about, if there are any.
fn matching(mut tenure: Tenure, query: &AuditQuery) -> Option<Tenure> {
    let has_gpu = |holding: &Holding, gpu: &String| {
        holding.uuids.iter().flatten().any(|uuid| uuid.eq_ignore_ascii_case(gpu))
            || gpu.parse().is_ok_and(|index| holding.gpus.contains(&index))
    };
    tenure.holdings.retain(|holding| {
        query.node.as_ref().is_none_or(|node| *node == holding.node)
            && query.gpu.as_ref().is_none_or(|gpu| has_gpu(holding, gpu))
    });
    let overlaps = query.since_ms <= Some(tenure.until_ms.unwrap_or(u64::MAX))
        && tenure.from_ms <= query.until_ms.unwrap_or(u64::MAX);
    (overlaps && !tenure.holdings.is_empty() && (query.user.is_none() || query.user == tenure.user))
        .then_some(tenure)
}
