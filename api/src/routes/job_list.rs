//! The route that lists jobs and arrays, or the jobs of one array.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Query, State};
use tightknit_client::{JobPage, JobQuery, JobState};
use tightknit_scheduler::jobs::{JobId, JobStatus, Jobs};

use super::app::App;
use super::extract::QueryParams;
use super::page::{PageBounds, contains_ignoring_case};
use crate::auth::Caller;
use crate::convert;
use crate::ledger::Ledger;
use crate::problem::Problem;
use crate::writer::{Portion, Progress};

/// A page ends early once its attempts name this many nodes, so that large gangs do not make it
/// huge.
const MAX_PAGE_NODES: usize = 16_384;

/// The jobs and arrays, newest first, or the jobs of one array by index
#[utoipa::path(
    get,
    path = "/v1/jobs",
    params(JobQuery),
    responses((status = 200, description = "One page", body = JobPage)),
)]
pub(super) async fn list(
    State(app): State<Arc<App>>,
    caller: Caller,
    query: QueryParams<JobQuery>,
) -> Result<Json<JobPage>, Problem> {
    caller.may_read()?;
    let Query(query) = query?;
    // The type reads any word as `Unknown`, for the sake of old clients.
    if query.state == Some(JobState::Unknown) {
        return Err(Problem::invalid("`state` is queued, running, succeeded, failed or cancelled"));
    }
    // A cursor is the id of the page's first job.
    let bounds = PageBounds::new(query.cursor.as_deref(), query.limit, |text| text.parse().ok())?;
    let start = match &query.array {
        Some(array) => start_in_array(&app, array, bounds.first).await?,
        None => JobId::whole(bounds.first.map_or(u64::MAX, |first: JobId| first.number)),
    };
    let mut page = JobPage::default();
    if query.count == Some(true) {
        let counter = Counter { query: query.clone(), start: start_of_list(start), total: 0 };
        page.total = Some(app.writer.scan(counter, Counter::read_portion).await?.total);
    }
    let builder = PageBuilder { query, limit: bounds.limit, start, page, nodes: 0 };
    let builder = app.writer.scan(builder, PageBuilder::read_portion).await?;
    Ok(Json(builder.page))
}

async fn start_in_array(app: &App, array: &str, cursor: Option<JobId>) -> Result<JobId, Problem> {
    let id: JobId = array.parse().map_err(Problem::malformed)?;
    let is_array = app.writer.call(move |ledger| Ok(ledger.job(id)?.counts.is_some())).await?;
    if !is_array {
        return Err(Problem::invalid(format!("job {id} is no array")));
    }
    let index = cursor.and_then(|cursor| cursor.index).unwrap_or(0);
    Ok(JobId { number: id.number, index: Some(index) })
}

/// Where the first page starts, given where any page does.
fn start_of_list(start_of_page: JobId) -> JobId {
    match start_of_page.index {
        Some(_) => JobId { index: Some(0), ..start_of_page },
        None => JobId::whole(u64::MAX),
    }
}

/// Counts the jobs of all pages.
struct Counter {
    query: JobQuery,
    /// Where the next portion starts.
    start: JobId,
    total: usize,
}

impl Counter {
    fn read_portion(&mut self, ledger: &Ledger, portion: &mut Portion) -> Progress {
        for id in ids_from(self.start, &ledger.jobs) {
            if portion.is_over() {
                self.start = id;
                return Progress::Unfinished;
            }
            if ledger.jobs.status(id).is_some_and(|status| matches(&self.query, &status)) {
                self.total += 1;
            }
        }
        Progress::Finished
    }
}

/// A page while it is being read.
struct PageBuilder {
    query: JobQuery,
    limit: usize,
    /// Where the next portion starts. It has an index if the jobs of an array are listed.
    start: JobId,
    page: JobPage,
    nodes: usize,
}

impl PageBuilder {
    fn read_portion(&mut self, ledger: &Ledger, portion: &mut Portion) -> Progress {
        for id in ids_from(self.start, &ledger.jobs) {
            if portion.is_over() {
                self.start = id;
                return Progress::Unfinished;
            }
            let Some(status) = ledger.jobs.status(id) else { continue };
            if !matches(&self.query, &status) {
                continue;
            }
            if self.page.items.len() >= self.limit || self.nodes >= MAX_PAGE_NODES {
                self.page.next = Some(id.to_string());
                break;
            }
            let job = convert::job::to_wire(&ledger.jobs, &ledger.cluster, &status, ledger.now);
            self.nodes += job.attempts.iter().map(|attempt| attempt.nodes.len()).sum::<usize>();
            self.page.items.push(job);
        }
        Progress::Finished
    }
}

fn matches(query: &JobQuery, status: &JobStatus) -> bool {
    let JobQuery { user, queue, name, search, state, ended, .. } = query;
    let spec = &status.submission.spec;
    user.as_deref().is_none_or(|user| spec.allocation.user.as_deref() == Some(user))
        && queue.as_ref().is_none_or(|queue| queue == spec.allocation.queue_name())
        && name.as_ref().is_none_or(|name| spec.name.contains(name))
        && state.is_none_or(|state| state == convert::job::state(status.state))
        && ended.is_none_or(|ended| ended == status.ended_ms.is_some())
        && search.as_ref().is_none_or(|text| is_found_by(text, status))
}

fn is_found_by(text: &str, status: &JobStatus) -> bool {
    let spec = &status.submission.spec;
    // The id of one job of an array also finds the array.
    let is_named = |id: JobId| id == status.id || JobId::whole(id.number) == status.id;
    text.parse().is_ok_and(is_named)
        || contains_ignoring_case(&spec.name, text)
        || spec.allocation.user.as_ref().is_some_and(|user| contains_ignoring_case(user, text))
}

fn ids_from(start: JobId, jobs: &Jobs) -> Box<dyn Iterator<Item = JobId> + '_> {
    let number = start.number;
    let Some(index) = start.index else {
        let submissions = jobs.submissions_down_from(number);
        return Box::new(submissions.map(|submission| JobId::whole(submission.number)));
    };
    let array = jobs.submission(number).and_then(|submission| submission.spec.array.as_ref());
    let indices = array.into_iter().flat_map(move |array| array.indices_from(index));
    Box::new(indices.map(move |index| JobId { number, index: Some(index) }))
}
