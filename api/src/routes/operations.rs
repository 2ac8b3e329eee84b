//! The routes for probes, Prometheus and backups.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::http::header;
use axum::response::IntoResponse;

use super::app::App;
use super::throttle::run_blocking;
use crate::auth::Caller;
use crate::ledger::Ledger;
use crate::problem::Problem;
use crate::store::{Lead, encode_backup};

/// How long a probe or a scrape waits for the writer, so that it does not hang with the store.
const PROBE_TIME: Duration = Duration::from_secs(3);

/// Whether the process is running
#[utoipa::path(
    get,
    path = "/healthz",
    security(()),
    responses((status = 200, description = "`ok`", body = String)),
)]
pub(super) async fn health() -> &'static str {
    "ok\n"
}

/// Whether this replica can answer: it leads and its store works, or it knows the leader
#[utoipa::path(
    get,
    path = "/readyz",
    security(()),
    responses((status = 200, description = "`leader` or `follower`", body = String)),
)]
pub(super) async fn readiness(State(app): State<Arc<App>>) -> Result<&'static str, Problem> {
    match read_if_leader(&app, |_| ()).await? {
        Some(()) => Ok("leader\n"),
        None => Ok("follower\n"),
    }
}

/// This replica's metrics. The leader adds those of the cluster
#[utoipa::path(
    get,
    path = "/metrics",
    responses((
        status = 200,
        description = "OpenMetrics",
        body = String,
        content_type = "application/openmetrics-text",
    )),
)]
pub(super) async fn metrics(
    State(app): State<Arc<App>>,
    caller: Caller,
) -> Result<impl IntoResponse, Problem> {
    caller.may_read()?;
    let outcome =
        read_if_leader(&app, |ledger| crate::metrics::of_cluster(&ledger.cluster, ledger.now))
            .await;
    app.metrics.ready.set(outcome.is_ok().into());
    let cluster_metrics = outcome.unwrap_or(None);
    app.metrics.leader.set(cluster_metrics.is_some().into());

    let content_type = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    Ok(([(header::CONTENT_TYPE, content_type)], app.metrics.encode(cluster_metrics.as_ref())))
}

/// All that is stored, secrets included, for `tightknit restore`
#[utoipa::path(
    get,
    path = "/v1/backup",
    responses((
        status = 200,
        description = "Lines of JSON",
        body = String,
        content_type = "application/octet-stream",
    )),
)]
pub(super) async fn backup(
    State(app): State<Arc<App>>,
    caller: Caller,
) -> Result<Vec<u8>, Problem> {
    caller.may_administer()?;
    let entries = app.writer.dump().await?;
    run_blocking(move || encode_backup(entries)).await
}

/// Reads from the ledger if this replica leads. `None` on a follower, and an error if no leader is
/// known or the store does not work.
async fn read_if_leader<T: Send + 'static>(
    app: &App,
    read: fn(&Ledger) -> T,
) -> Result<Option<T>, Problem> {
    let lead = app.lead.borrow().clone();
    match lead {
        Lead::Other(_) => Ok(None),
        Lead::Unknown(cause) => Err(Problem::unavailable(&cause)),
        Lead::Own(_) => {
            let call = app.writer.call(move |ledger| Ok(read(ledger)));
            match tokio::time::timeout(PROBE_TIME, call).await {
                Ok(outcome) => outcome.map(Some),
                Err(_elapsed) => Err(Problem::unavailable("the store is slow to answer")),
            }
        }
    }
}
