//! The route that lists allocations.
//!
//! A page is read in portions. Its last portion brings up to date the items whose GPUs have changed
//! meanwhile, so that no page shows a GPU in two allocations.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Query, State};
use tightknit_client::{self as wire, AllocationPage};
use tightknit_scheduler::cluster::{self, Allocation, AllocationId};

use super::app::App;
use super::extract::QueryParams;
use super::page::{PageBounds, contains_ignoring_case, list_query};
use super::queue_order;
use crate::auth::Caller;
use crate::convert;
use crate::convert::allocation::CliqueEndpoint;
use crate::ledger::Ledger;
use crate::problem::Problem;
use crate::writer::{Portion, Progress};

/// A page ends early once it has this many containers, so that large gangs do not make it huge.
pub(super) const MAX_PAGE_CONTAINERS: usize = 16_384;

list_query!(ListQuery {
    /// `true` lists only waiting allocations, and `false` only those that hold GPUs.
    waiting: Option<bool>,
    /// Lists only the allocations of this queue, without those of its child queues.
    queue: Option<String>,
    /// Lists only the allocations of this user.
    user: Option<String>,
    /// Lists only the allocations whose id, user or job's name contains this text, in upper or
    /// lower case.
    search: Option<String>,
    /// Adds the `total` to the page. Counting reads all live allocations.
    #[serde(default)]
    count: bool,
    /// Lists the waiting allocations by their `position`. It goes with no filter, and no `count`.
    #[serde(default)]
    by_position: bool,
});

impl ListQuery {
    fn matches(&self, ledger: &Ledger, allocation: &Allocation) -> bool {
        let is_waiting = allocation.state == cluster::State::Queued;
        self.waiting.is_none_or(|waiting| waiting == is_waiting)
            && self.queue.as_ref().is_none_or(|queue| queue == allocation.spec.queue_name())
            && self.user.as_deref().is_none_or(|user| allocation.spec.user.as_deref() == Some(user))
            && self.search.as_ref().is_none_or(|text| is_found_by(text, ledger, allocation))
    }

    fn has_filter(&self) -> bool {
        self.waiting.is_some()
            || self.queue.is_some()
            || self.user.is_some()
            || self.search.is_some()
    }
}

fn is_found_by(text: &str, ledger: &Ledger, allocation: &Allocation) -> bool {
    let job = ledger.jobs.job_on(&allocation.id);
    let submission = job.and_then(|job| ledger.jobs.submission(job.id.number));
    contains_ignoring_case(&allocation.id.to_string(), text)
        || allocation.spec.user.as_ref().is_some_and(|user| contains_ignoring_case(user, text))
        || submission.is_some_and(|submission| contains_ignoring_case(&submission.spec.name, text))
}

/// The live allocations, oldest first, without secrets
#[utoipa::path(
    get,
    path = "/v1/allocations",
    params(ListQuery),
    responses((status = 200, description = "One page", body = AllocationPage)),
)]
pub(super) async fn list(
    State(app): State<Arc<App>>,
    caller: Caller,
    query: QueryParams<ListQuery>,
) -> Result<Json<AllocationPage>, Problem> {
    caller.may_read()?;
    let Query(query) = query?;
    if query.by_position {
        if query.has_filter() || query.count {
            return Err(Problem::invalid("`by_position` goes only with `cursor` and `limit`"));
        }
        return queue_order::page(&app, query.cursor.as_deref(), query.limit).await.map(Json);
    }
    // A cursor is the sequence number of the page's first allocation.
    let bounds = PageBounds::new(query.cursor.as_deref(), query.limit, |text| text.parse().ok())?;
    let builder = PageBuilder::new(query, &bounds, Arc::clone(&app.url));
    let PageBuilder { query, mut page, .. } =
        app.writer.scan(builder, PageBuilder::read_portion).await?;
    if query.count {
        let counter = Counter { query, next_sequence: 0, total: 0 };
        page.total = Some(app.writer.scan(counter, Counter::read_portion).await?.total);
    }
    Ok(Json(page))
}

/// Counts the allocations of all pages.
struct Counter {
    query: ListQuery,
    next_sequence: u64,
    total: usize,
}

impl Counter {
    fn read_portion(&mut self, ledger: &Ledger, portion: &mut Portion) -> Progress {
        for allocation in ledger.cluster.live_from(self.next_sequence) {
            if portion.is_over() {
                self.next_sequence = allocation.sequence;
                return Progress::Unfinished;
            }
            if self.query.matches(ledger, allocation) {
                self.total += 1;
            }
        }
        Progress::Finished
    }
}

/// A page while it is being read.
struct PageBuilder {
    query: ListQuery,
    limit: usize,
    service_url: Arc<str>,
    /// The sequence number at which the next portion starts.
    next_sequence: u64,
    page: AllocationPage,
    /// What each item of the page was made from.
    sources: Vec<Source>,
    containers: usize,
}

/// An allocation, and which GPUs it had when it was listed.
struct Source {
    id: AllocationId,
    state: cluster::State,
    /// The containers of a gang of pods. No other allocation's change while its state stays.
    pod_containers: Option<Vec<cluster::Container>>,
}

impl Source {
    fn of(allocation: &Allocation) -> Self {
        let is_of_pods = allocation.spec.external_gang.is_some();
        Self {
            id: allocation.id.clone(),
            state: allocation.state,
            pod_containers: is_of_pods.then(|| allocation.containers.clone()),
        }
    }

    fn is_current(&self, allocation: &Allocation) -> bool {
        self.state == allocation.state
            && self.pod_containers.as_ref().is_none_or(|listed| *listed == allocation.containers)
    }
}

impl PageBuilder {
    fn new(query: ListQuery, bounds: &PageBounds<u64>, service_url: Arc<str>) -> Self {
        Self {
            query,
            limit: bounds.limit,
            service_url,
            next_sequence: bounds.first.unwrap_or(0),
            page: AllocationPage::default(),
            sources: Vec::new(),
            containers: 0,
        }
    }

    fn read_portion(&mut self, ledger: &Ledger, portion: &mut Portion) -> Progress {
        for allocation in ledger.cluster.live_from(self.next_sequence) {
            if portion.is_over() {
                self.next_sequence = allocation.sequence;
                return Progress::Unfinished;
            }
            if !self.query.matches(ledger, allocation) {
                continue;
            }
            if self.page.items.len() == self.limit || self.containers >= MAX_PAGE_CONTAINERS {
                self.page.next = Some(allocation.sequence.to_string());
                break;
            }
            let view = self.view(ledger, allocation);
            // A waiting gang has no containers yet, but it lists its pods.
            self.containers += view.containers.len().max(view.pods.len());
            self.page.items.push(view);
            self.sources.push(Source::of(allocation));
        }
        self.update_changed_items(ledger);
        Progress::Finished
    }

    fn update_changed_items(&mut self, ledger: &Ledger) {
        let items = std::mem::take(&mut self.page.items);
        let mut updated = Vec::with_capacity(items.len());
        for (item, source) in items.into_iter().zip(&self.sources) {
            let Some(allocation) = ledger.cluster.allocation(&source.id) else { continue };
            let is_live = allocation.state != cluster::State::Released;
            if source.is_current(allocation) {
                updated.push(item);
            } else if is_live && self.query.matches(ledger, allocation) {
                updated.push(self.view(ledger, allocation));
            }
        }
        self.page.items = updated;
    }

    fn view(&self, ledger: &Ledger, allocation: &Allocation) -> wire::Allocation {
        let endpoint = CliqueEndpoint { url: &self.service_url, secret: None };
        let view =
            convert::allocation::to_wire(&ledger.cluster, allocation, Some(&endpoint), ledger.now);
        ledger.with_command(allocation, view)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tightknit_scheduler::cluster::{AllocationSpec, Cluster, Command, NodeName};
    use tightknit_topology::Topology;

    use super::*;
    use crate::ledger::AllocationKeys;
    use crate::metrics::Metrics;
    use crate::store::StoredState;

    #[test]
    fn a_page_that_is_read_in_portions_shows_no_gpu_twice() {
        let metrics = Arc::new(Metrics::new());
        let mut ledger =
            Ledger::recover(StoredState::default(), Cluster::default(), 0, metrics, Duration::ZERO)
                .unwrap();
        let mesh = Arc::new(Topology::simulated_mesh());
        ledger.execute(Command::Register(NodeName::new("a").unwrap(), mesh)).unwrap();
        let [first, second, third, fourth] = [8, 4, 4, 4].map(|gpus| {
            let mut spec = AllocationSpec::new(gpus);
            spec.wait = true;
            let keys = AllocationKeys { secret: String::new(), idempotency_key: None };
            ledger.allocate(spec, keys).unwrap()
        });

        let query = serde_json::from_str("{}").unwrap();
        let mut builder = PageBuilder::new(query, &PageBounds { first: None, limit: 3 }, "".into());
        let mut read_one =
            |ledger: &Ledger| builder.read_portion(ledger, &mut Portion::lasting(Duration::ZERO));
        assert_eq!([read_one(&ledger), read_one(&ledger)], [Progress::Unfinished; 2]);
        ledger.execute(Command::Release(first)).unwrap();
        while read_one(&ledger) == Progress::Unfinished {}

        let listed = builder.page.items.iter().map(|item| (item.id.clone(), item.state));
        let granted = [second, third].map(|id| (id.to_string(), wire::State::Granted));
        assert_eq!(Vec::from_iter(listed), granted);
        let next_sequence = ledger.allocation(&fourth).unwrap().sequence;
        assert_eq!(builder.page.next, Some(next_sequence.to_string()));
    }
}
