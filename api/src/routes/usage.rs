//! The route that says who has used how much.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Query, State};
use tightknit_client::{UsagePage, UsageQuery};
use tokio::sync::Semaphore;

use super::app::App;
use super::extract::QueryParams;
use super::page::PageBounds;
use super::throttle::{self, run_blocking};
use crate::auth::Caller;
use crate::convert::queue::with_descendants;
use crate::ledger::Ledger;
use crate::problem::Problem;
use crate::usage::{Period, Report};

/// Limits the reports that are added up at once, because each may read a year of every account.
static REPORT_PERMITS: Semaphore = Semaphore::const_new(2);

/// What each user, queue or GPU model has used in a period
///
/// Allocations and pods that still run count up to now.
#[utoipa::path(
    get,
    path = "/v1/usage",
    params(UsageQuery),
    responses((status = 200, description = "One page", body = UsagePage)),
)]
pub(super) async fn list(
    State(app): State<Arc<App>>,
    caller: Caller,
    query: QueryParams<UsageQuery>,
) -> Result<Json<UsagePage>, Problem> {
    caller.may_read()?;
    let Query(query) = query?;
    // A cursor is the name of the page's first item, so any text is one.
    let limit = PageBounds::new(None, query.limit, |_| Some(()))?.limit;
    let permit = throttle::acquire(&REPORT_PERMITS).await?;

    let begin = move |ledger: &mut Ledger| {
        let period = Period::of(&query, ledger.now.as_millis() as u64)?;
        let queues = query.queue.as_deref().map(|path| with_descendants(&ledger.cluster, path));
        Ok(Report::new(query, period, queues))
    };
    let report = app.writer.call(begin).await?;
    let scan = app
        .writer
        .scan(report, |report, ledger, portion| report.read_portion(ledger.usage(), portion));
    let report = scan.await?;
    // The sums hold the permit, since they go on even if the caller disconnects.
    let add_up = move || {
        let _permit = permit;
        report.into_page(limit)
    };
    run_blocking(add_up).await.map(Json)
}
