//! The audit trail: who held which GPUs when.
//!
//! Current holders come from the cluster, and past ones from the releases in the journal.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::ControlFlow;
use std::sync::Arc;

use axum::Json;
use axum::extract::{Query, State};
use tightknit_client::{Audit, AuditQuery, AuditTotals, Decimal, Holding, Tenure};
use tightknit_scheduler::cluster::NodeStatus;
use tokio::sync::Semaphore;

use super::app::App;
use super::extract::QueryParams;
use super::page::PageBounds;
use super::throttle::run_blocking;
use crate::auth::Caller;
use crate::convert::queue::with_descendants;
use crate::convert::tenure;
use crate::ledger::{Ledger, read_segment};
use crate::problem::Problem;
use crate::store::Segment;
use crate::writer::{Portion, Progress};

const MAX_ITEMS: usize = 1000;
/// Limits the searches that run at once, because each reads the whole journal.
static SEARCH_PERMITS: Semaphore = Semaphore::const_new(4);

/// Who held which GPUs when
#[utoipa::path(
    get,
    path = "/v1/audit",
    params(AuditQuery),
    responses((status = 200, description = "One page", body = Audit)),
)]
pub(super) async fn list(
    State(app): State<Arc<App>>,
    caller: Caller,
    query: QueryParams<AuditQuery>,
) -> Result<Json<Audit>, Problem> {
    caller.may_read()?;
    let Query(query) = query?;
    let limit = query.limit.or(Some(MAX_ITEMS));
    let bounds = PageBounds::new(query.cursor.as_deref(), limit, Position::from_cursor)?;
    let Ok(permit) = SEARCH_PERMITS.try_acquire() else {
        return Err(Problem::busy("other searches of the audit trail are under way"));
    };
    let begin = move |ledger: &mut Ledger| {
        let queues = query.queue.as_deref().map(|path| with_descendants(&ledger.cluster, path));
        let now_ms = ledger.now.as_millis() as u64;
        Ok(Search { query, queues, first: bounds.first, now_ms, ..Search::default() })
    };
    let search = app.writer.call(begin).await?;
    // The journal comes last, so that a holder that leaves meanwhile is in it.
    let search = app.writer.scan(search, Search::copy_allocations).await?;
    let search = app.writer.scan_nodes(None, search, Search::copy_tenants).await?;
    let search = app.writer.scan(search, Search::copy_journal).await?;
    // The search holds the permit, since it goes on even if the caller disconnects.
    let run = move || {
        let _permit = permit;
        search.run(bounds.limit)
    };
    run_blocking(run).await.map(Json)
}

/// What a search copies from the ledger, so that it can parse the journal off the writer thread.
#[derive(Default)]
struct Search {
    query: AuditQuery,
    /// The queues that the query's `queue` stands for.
    queues: Option<BTreeSet<String>>,
    /// Where the page starts.
    first: Option<Position>,
    /// The sequence number of the next allocation to look at.
    next_sequence: u64,
    /// The matches that may be in the page.
    candidates: Vec<Tenure>,
    /// What each match adds to the totals, by the hash of its position.
    sizes: BTreeMap<u64, Size>,
    segments: Vec<Segment>,
    now_ms: u64,
}

impl Search {
    fn copy_allocations(&mut self, ledger: &Ledger, portion: &mut Portion) -> Progress {
        for allocation in ledger.cluster.live_from(self.next_sequence) {
            if portion.is_over() {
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

    /// A holder that leaves during the search comes here twice, and counts as it ended.
    fn keep_if_it_matches(&mut self, tenure: Tenure) {
        if self.queues.as_ref().is_some_and(|queues| !queues.contains(&tenure.queue)) {
            return;
        }
        let Some(tenure) = narrowed(tenure, &self.query) else { return };
        let position = Position::of(&tenure);
        self.sizes.insert(position.fingerprint(), self.size_of(&tenure));
        if self.first.as_ref().is_none_or(|first| position >= *first) {
            self.candidates.push(tenure);
        }
        if self.candidates.len() == 2 * MAX_ITEMS {
            self.keep_first_candidates();
        }
    }

    /// Keeps as many as a page can have, and one more to tell where the next page starts.
    fn keep_first_candidates(&mut self) {
        self.candidates
            .sort_by_cached_key(|tenure| (Position::of(tenure), tenure.until_ms.is_none()));
        self.candidates.dedup_by_key(|tenure| Position::of(tenure));
        self.candidates.truncate(MAX_ITEMS + 1);
    }

    fn size_of(&self, tenure: &Tenure) -> Size {
        let from_ms = tenure.from_ms.max(self.query.since_ms.unwrap_or(0));
        let until_ms = tenure.until_ms.unwrap_or(self.now_ms);
        let until_ms = until_ms.min(self.query.until_ms.unwrap_or(u64::MAX));
        let gpus: f64 = tenure.holdings.iter().map(gpus_of).sum();
        let gpu_ms = gpus * until_ms.saturating_sub(from_ms) as f64;
        Size { is_tenant: tenure.queue.is_empty(), gpu_seconds: gpu_ms / 1000.0 }
    }

    fn totals(&self) -> AuditTotals {
        let of_kind = |is_tenant| {
            let sizes = self.sizes.values().filter(move |size| size.is_tenant == is_tenant);
            let gpu_seconds: f64 = sizes.clone().map(|size| size.gpu_seconds).sum();
            (sizes.count() as u64, gpu_seconds.round() as u64)
        };
        let mut totals = AuditTotals::default();
        (totals.allocations, totals.allocation_gpu_seconds) = of_kind(false);
        (totals.tenants, totals.tenant_gpu_seconds) = of_kind(true);
        totals
    }

    fn copy_journal(&mut self, ledger: &Ledger, portion: &mut Portion) -> Progress {
        self.now_ms = ledger.now.as_millis() as u64;
        let last_copied = self.segments.last().map_or(0, |segment| segment.last);
        let Ok(segments) = ledger.journal().segments_after(last_copied) else {
            // The journal has dropped segments that were not copied yet, so start again.
            self.segments.clear();
            return Progress::Unfinished;
        };
        for segment in segments {
            if portion.is_over() {
                return Progress::Unfinished;
            }
            self.segments.push(segment.clone());
        }
        Progress::Finished
    }

    fn run(mut self, limit: usize) -> Audit {
        let mut audit = Audit::default();
        // Releases are missing before the oldest kept event, and before the end of any damaged
        // segment. The first event after the last such gap gives `kept_since_ms`.
        let mut follows_gap = self.segments.first().is_some_and(|oldest| oldest.first > 1);
        for segment in std::mem::take(&mut self.segments) {
            let Some(events) = read_segment(&segment) else {
                follows_gap = true;
                continue;
            };
            for event in events {
                if follows_gap {
                    audit.kept_since_ms = Some(event.time_ms);
                    follows_gap = false;
                }
                if let Some(mut tenure) = event.tenure
                    && tenure.until_ms.is_some()
                {
                    tenure.reason = event.detail.filter(|_| event.allocation.is_some());
                    self.keep_if_it_matches(tenure);
                }
            }
        }
        if follows_gap {
            audit.kept_since_ms = Some(self.now_ms);
        }
        audit.totals = Some(self.totals());
        self.keep_first_candidates();
        audit.next = self.candidates.get(limit).map(|tenure| Position::of(tenure).to_cursor());
        audit.more = audit.next.is_some();
        audit.items = self.candidates;
        audit.items.truncate(limit);
        audit
    }
}

fn gpus_of(holding: &Holding) -> f64 {
    holding.gpu_fraction.map_or(holding.gpus.len() as f64, Decimal::get)
}

/// What one match adds to the totals.
struct Size {
    is_tenant: bool,
    gpu_seconds: f64,
}

/// A tenure's place in the list, which is the same whether it has ended or not. No two share one.
#[derive(PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Position {
    from_ms: Reverse<u64>,
    first_node: String,
    holder: String,
}

impl Position {
    fn of(tenure: &Tenure) -> Self {
        let first_node = tenure.holdings.first().map(|holding| holding.node.clone());
        Self {
            from_ms: Reverse(tenure.from_ms),
            first_node: first_node.unwrap_or_default(),
            holder: tenure.allocation.clone(),
        }
    }

    fn from_cursor(cursor: &str) -> Option<Self> {
        let (from_ms, rest) = cursor.split_once(':')?;
        let (first_node, holder) = rest.split_once(':')?;
        let from_ms = Reverse(from_ms.parse().ok()?);
        Some(Self { from_ms, first_node: first_node.into(), holder: holder.into() })
    }

    fn to_cursor(&self) -> String {
        format!("{}:{}:{}", self.from_ms.0, self.first_node, self.holder)
    }

    /// Stands for the position where a whole cluster's would take too much memory.
    fn fingerprint(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.hash(&mut hasher);
        hasher.finish()
    }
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
    fn pages_list_each_holder_once_and_share_their_totals() {
        let mut listed = Vec::new();
        let mut first = None;
        for has_more in [true, true, false] {
            let mut search = Search { first, now_ms: 10_000, ..Search::default() };
            // Three holders share each time, so a page ends between two of them.
            for id in 0..2500 {
                search.keep_if_it_matches(holder(id, id / 3));
            }
            let audit = search.run(MAX_ITEMS);
            assert_eq!((audit.more, audit.totals.unwrap().allocations), (has_more, 2500));
            first = audit.next.as_deref().and_then(Position::from_cursor);
            listed.extend(audit.items);
        }
        assert!(listed.iter().map(|tenure| tenure.from_ms).eq((0..2500).rev().map(|id| id / 3)));
        assert_eq!(BTreeSet::from_iter(listed.iter().map(|tenure| &tenure.allocation)).len(), 2500);
    }

    #[test]
    fn a_holder_that_left_during_the_search_is_listed_and_counted_once() {
        let mut search = Search { segments: vec![release(100)], now_ms: 5000, ..Search::default() };
        search.keep_if_it_matches(holder(100, 0));
        search.keep_if_it_matches(holder(200, 0));
        let audit = search.run(MAX_ITEMS);
        let ends = Vec::from_iter(audit.items.iter().map(|tenure| tenure.until_ms));
        assert_eq!(ends, [Some(1000), None]);
        let totals = audit.totals.unwrap();
        assert_eq!((totals.allocations, totals.allocation_gpu_seconds), (2, 1 + 5));
    }

    #[test]
    fn the_reply_says_since_when_no_release_is_missing() {
        for (case, segments, releases, kept_since_ms) in [
            ("complete", vec![release(1), release(2)], 2, None),
            ("oldest dropped", vec![release(2), release(3)], 2, Some(20)),
            ("damage in the middle", vec![release(1), damaged(2), release(3)], 2, Some(30)),
            ("damage at the end", vec![release(1), damaged(2)], 1, Some(NOW_MS)),
        ] {
            let audit = Search { segments, now_ms: NOW_MS, ..Search::default() }.run(MAX_ITEMS);
            assert_eq!(audit.items.len(), releases, "{case}");
            assert_eq!(audit.kept_since_ms, kept_since_ms, "{case}");
        }
    }
}
