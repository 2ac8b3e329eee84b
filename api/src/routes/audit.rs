//! The audit trail: who held which GPUs when.
//!
//! Current holders come from the cluster, and past ones from the releases in the journal.

use std::cmp::Reverse;
use std::sync::Arc;

use axum::Json;
use axum::extract::{Query, State};
use tightknit_client::{Audit, AuditQuery, Holding, Tenure};
use tightknit_scheduler::cluster::Cluster;
use tokio::sync::Semaphore;

use super::app::App;
use super::extract::QueryParams;
use super::throttle::run_blocking;
use crate::auth::Caller;
use crate::convert::tenure;
use crate::ledger::{Ledger, read_segment};
use crate::problem::Problem;
use crate::store::Segment;

const MAX_ITEMS: usize = 1000;
/// Limits the searches that run at once, because each reads the whole journal.
static SEARCH_PERMITS: Semaphore = Semaphore::const_new(4);

/// Who held which GPUs when
#[utoipa::path(
    get,
    path = "/v1/audit",
    params(AuditQuery),
    responses((status = 200, description = "At most 1,000 matches", body = Audit)),
)]
pub(super) async fn list(
    State(app): State<Arc<App>>,
    caller: Caller,
    query: QueryParams<AuditQuery>,
) -> Result<Json<Audit>, Problem> {
    caller.may_read()?;
    let Query(query) = query?;
    let Ok(permit) = SEARCH_PERMITS.try_acquire() else {
        return Err(Problem::busy("other searches of the audit trail are under way"));
    };
    let search = app.writer.call(move |ledger| Search::prepare(ledger, query)).await?;
    // The search holds the permit, since it goes on even if the caller disconnects.
    let run = move || {
        let _permit = permit;
        search.run()
    };
    run_blocking(run).await.map(Json)
}

/// What a search copies from the ledger, so that it can parse the journal off the writer thread.
struct Search {
    query: AuditQuery,
    current_matches: Vec<Tenure>,
    segments: Vec<Segment>,
    now_ms: u64,
}

impl Search {
    fn prepare(ledger: &Ledger, query: AuditQuery) -> Result<Self, Problem> {
        let current_matches = current_matches(&ledger.cluster, &query);
        let segments = ledger.journal().segments_after(0)?.cloned().collect();
        Ok(Self { query, current_matches, segments, now_ms: ledger.now.as_millis() as u64 })
    }

    fn run(self) -> Audit {
        let mut audit = Audit::default();
        // Releases are missing before the oldest kept event, and before the end of any damaged
        // segment. The first event after the last such gap gives `kept_since_ms`.
        let mut follows_gap = self.segments.first().is_some_and(|oldest| oldest.first > 1);
        for segment in &self.segments {
            let Some(events) = read_segment(segment) else {
                follows_gap = true;
                continue;
            };
            for event in events {
                if follows_gap {
                    audit.kept_since_ms = Some(event.time_ms);
                    follows_gap = false;
                }
                if let Some(tenure) = event.tenure
                    && tenure.until_ms.is_some()
                {
                    audit.items.extend(narrowed(tenure, &self.query));
                }
            }
        }
        if follows_gap {
            audit.kept_since_ms = Some(self.now_ms);
        }
        audit.items.extend(self.current_matches);
        audit.items.sort_by_key(|tenure| Reverse(tenure.from_ms));
        audit.more = audit.items.len() > MAX_ITEMS;
        audit.items.truncate(MAX_ITEMS);
        audit
    }
}

/// The allocations and tenants that hold GPUs now, and match the query.
fn current_matches(cluster: &Cluster, query: &AuditQuery) -> Vec<Tenure> {
    let mut matches = Vec::new();
    for allocation in cluster.live_from(0) {
        if let Some(tenure) = tenure::of_allocation(allocation, None) {
            matches.extend(narrowed(tenure, query));
        }
    }
    for node in cluster.nodes_from(None) {
        for (name, tenant) in &node.health.tenants {
            matches.extend(narrowed(tenure::of_tenant(&node, name, tenant, None), query));
        }
    }
    matches
}

/// The tenure with only the holdings that the query asks for; `None` if it does not match at all.
fn narrowed(mut tenure: Tenure, query: &AuditQuery) -> Option<Tenure> {
    let is_other_user = query.user.is_some() && query.user != tenure.user;
    let ended_too_early = tenure.until_ms.unwrap_or(u64::MAX) < query.since_ms.unwrap_or(0);
    let began_too_late = tenure.from_ms > query.until_ms.unwrap_or(u64::MAX);
    if is_other_user || ended_too_early || began_too_late {
        return None;
    }
    if let Some(node) = &query.node {
        tenure.holdings.retain(|holding| holding.node == *node);
    }
    if let Some(gpu) = &query.gpu {
        tenure.holdings.retain(|holding| has_gpu(holding, gpu));
    }
    if tenure.holdings.is_empty() { None } else { Some(tenure) }
}

/// `gpu` is a UUID or an index.
fn has_gpu(holding: &Holding, gpu: &str) -> bool {
    let has_uuid = holding.uuids.iter().flatten().any(|uuid| uuid.eq_ignore_ascii_case(gpu));
    has_uuid || gpu.parse().is_ok_and(|index| holding.gpus.contains(&index))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const NOW_MS: u64 = 99;

    /// A segment with one release, at ten times its id.
    fn release(id: u64) -> Segment {
        let tenure = json!({
            "allocation": format!("a{id}"), "queue": "default", "from_ms": 0, "until_ms": id * 10,
            "holdings": [{"node": "a", "gpus": [0]}],
        });
        let events = json!([{"id": id, "time_ms": id * 10, "kind": "released", "tenure": tenure}]);
        Segment { first: id, last: id, json: events.to_string().into_bytes().into() }
    }

    fn damaged(id: u64) -> Segment {
        Segment { first: id, last: id, json: b"[{".as_slice().into() }
    }

    #[test]
    fn the_reply_says_since_when_no_release_is_missing() {
        for (case, segments, releases, kept_since_ms) in [
            ("complete", vec![release(1), release(2)], 2, None),
            ("oldest dropped", vec![release(2), release(3)], 2, Some(20)),
            ("damage in the middle", vec![release(1), damaged(2), release(3)], 2, Some(30)),
            ("damage at the end", vec![release(1), damaged(2)], 1, Some(NOW_MS)),
        ] {
            let query = AuditQuery::default();
            let search = Search { query, current_matches: Vec::new(), segments, now_ms: NOW_MS };
            let audit = search.run();
            assert_eq!(audit.items.len(), releases, "{case}");
            assert_eq!(audit.kept_since_ms, kept_since_ms, "{case}");
        }
    }
}
