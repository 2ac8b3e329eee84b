//! The audit trail: who held which GPUs when.
//!
//! Current holders come from the cluster, and past ones from the releases in the journal.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::ops::ControlFlow;
use std::sync::Arc;

use axum::Json;
use axum::extract::{Query, State};
use tightknit_client::{Audit, AuditQuery, Holding, Tenure};
use tightknit_scheduler::cluster::NodeStatus;
use tokio::sync::Semaphore;

use super::app::App;
use super::extract::QueryParams;
use super::throttle::run_blocking;
use crate::auth::Caller;
use crate::convert::tenure;
use crate::ledger::{Ledger, read_segment};
use crate::problem::Problem;
use crate::store::Segment;
use crate::writer::{Progress, Slice};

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
    // The journal comes last, so that a holder that leaves meanwhile is in it.
    let search = Search { query, ..Search::default() };
    let search = app.writer.scan(search, Search::copy_allocations).await?;
    let search = app.writer.scan_nodes(None, search, Search::copy_tenants).await?;
    let search = app.writer.scan(search, Search::copy_journal).await?;
    // The search holds the permit, since it goes on even if the caller disconnects.
    let run = move || {
        let _permit = permit;
        search.run()
    };
    run_blocking(run).await.map(Json)
}

/// What a search copies from the ledger, so that it can parse the journal off the writer thread.
#[derive(Default)]
struct Search {
    query: AuditQuery,
    /// The sequence number of the next allocation to look at.
    next_sequence: u64,
    /// The allocations and tenants that held GPUs when they were seen, and match the query.
    current_matches: Vec<Tenure>,
    segments: Vec<Segment>,
    now_ms: u64,
}

impl Search {
    fn copy_allocations(&mut self, ledger: &Ledger, slice: &mut Slice) -> Progress {
        for allocation in ledger.cluster.live_from(self.next_sequence) {
            if slice.is_over() {
                self.next_sequence = allocation.sequence;
                return Progress::Unfinished;
            }
            if let Some(tenure) = tenure::of_allocation(allocation, None) {
                self.keep_if_it_matches(tenure);
            }
        }
        Progress::Finished
    }

    fn copy_tenants(&mut self, node: &NodeStatus) -> ControlFlow<()> {
        for (name, tenant) in &node.health.tenants {
            let tenure = tenure::of_tenant(node, name, tenant, None);
            self.keep_if_it_matches(tenure);
        }
        ControlFlow::Continue(())
    }

    fn keep_if_it_matches(&mut self, tenure: Tenure) {
        self.current_matches.extend(narrowed(tenure, &self.query));
        // Only the newest can be in the reply. One more tells that the reply is not complete.
        if self.current_matches.len() == 2 * MAX_ITEMS {
            self.current_matches.sort_by_key(|tenure| Reverse(tenure.from_ms));
            self.current_matches.truncate(MAX_ITEMS + 1);
        }
    }

    fn copy_journal(&mut self, ledger: &Ledger, slice: &mut Slice) -> Progress {
        self.now_ms = ledger.now.as_millis() as u64;
        let last_copied = self.segments.last().map_or(0, |segment| segment.last);
        let Ok(segments) = ledger.journal().segments_after(last_copied) else {
            // The journal has dropped segments that were not copied yet, so start again.
            self.segments.clear();
            return Progress::Unfinished;
        };
        for segment in segments {
            if slice.is_over() {
                return Progress::Unfinished;
            }
            self.segments.push(segment.clone());
        }
        Progress::Finished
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
        // A holder that left after it was seen is among the releases too.
        let ended: HashSet<_> = audit.items.iter().map(identity).collect();
        let mut current_matches = self.current_matches;
        current_matches.retain(|tenure| !ended.contains(&identity(tenure)));
        audit.items.extend(current_matches);
        audit.items.sort_by_key(|tenure| Reverse(tenure.from_ms));
        audit.more = audit.items.len() > MAX_ITEMS;
        audit.items.truncate(MAX_ITEMS);
        audit
    }
}

/// What tells a tenure from all others, whether it has ended or not.
fn identity(tenure: &Tenure) -> (&str, u64, Option<&str>) {
    let first_node = tenure.holdings.first().map(|holding| holding.node.as_str());
    (&tenure.allocation, tenure.from_ms, first_node)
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

    /// The tenure of [`release`] while it lasts.
    fn holder(id: u64, from_ms: u64) -> Tenure {
        let mut tenure = read_segment(&release(id)).unwrap().remove(0).tenure.unwrap();
        tenure.from_ms = from_ms;
        tenure.until_ms = None;
        tenure
    }

    fn damaged(id: u64) -> Segment {
        Segment { first: id, last: id, json: b"[{".as_slice().into() }
    }

    #[test]
    fn of_many_holders_the_newest_are_listed() {
        let mut search = Search::default();
        for from_ms in 0..2 * MAX_ITEMS as u64 {
            search.keep_if_it_matches(holder(1, from_ms));
        }
        let audit = search.run();
        assert!(audit.more);
        assert!(audit.items.iter().map(|tenure| tenure.from_ms).eq((1000..2000).rev()));
    }

    #[test]
    fn a_holder_that_left_during_the_search_is_listed_once() {
        let current_matches = vec![holder(1, 0), holder(2, 0)];
        let search = Search { current_matches, segments: vec![release(1)], ..Search::default() };
        let ends = Vec::from_iter(search.run().items.iter().map(|tenure| tenure.until_ms));
        assert_eq!(ends, [Some(10), None]);
    }

    #[test]
    fn the_reply_says_since_when_no_release_is_missing() {
        for (case, segments, releases, kept_since_ms) in [
            ("complete", vec![release(1), release(2)], 2, None),
            ("oldest dropped", vec![release(2), release(3)], 2, Some(20)),
            ("damage in the middle", vec![release(1), damaged(2), release(3)], 2, Some(30)),
            ("damage at the end", vec![release(1), damaged(2)], 1, Some(NOW_MS)),
        ] {
            let audit = Search { segments, now_ms: NOW_MS, ..Search::default() }.run();
            assert_eq!(audit.items.len(), releases, "{case}");
            assert_eq!(audit.kept_since_ms, kept_since_ms, "{case}");
        }
    }
}
