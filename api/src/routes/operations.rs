//! The routes for probes, the version, Prometheus and backups.

use std::convert::Infallible;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::http::header;
use axum::response::IntoResponse;
use futures_util::stream;
use tokio::sync::Semaphore;

use super::app::App;
use super::throttle::{self, run_blocking};
use crate::auth::Caller;
use crate::ledger::Ledger;
use crate::metrics::ClusterCounts;
use crate::problem::Problem;
use crate::store::{Lead, encode_snapshot};

/// How long a probe or a scrape waits for the writer, so that it does not hang with the store.
const PROBE_TIME: Duration = Duration::from_secs(3);
/// How long a scrape then takes at most to count the nodes. Prometheus waits 10 s by default.
const COUNT_TIME: Duration = Duration::from_secs(6);

/// One backup is made at a time, because each takes as much memory as the store has data.
static BACKUP_PERMIT: Semaphore = Semaphore::const_new(1);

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

#[derive(serde::Serialize, utoipa::ToSchema)]
pub(super) struct ServiceVersion {
    /// The release, as `tightknit --version` prints it.
    version: &'static str,
}

/// The version of the service; with several replicas, that of the leader
#[utoipa::path(
    get,
    path = "/v1/version",
    security(()),
    responses((status = 200, description = "The version", body = ServiceVersion)),
)]
pub(super) async fn version() -> Json<ServiceVersion> {
    Json(ServiceVersion { version: env!("CARGO_PKG_VERSION") })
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
    let outcome = count_cluster(&app).await;
    app.metrics.ready.set(outcome.is_ok().into());
    let cluster_metrics = outcome.unwrap_or(None);
    app.metrics.leader.set(cluster_metrics.is_some().into());

    let content_type = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    Ok(([(header::CONTENT_TYPE, content_type)], app.metrics.encode(cluster_metrics)))
}

/// The counts for the cluster's gauges; `None` on a follower.
async fn count_cluster(app: &App) -> Result<Option<ClusterCounts>, Problem> {
    let count_queues = |ledger: &Ledger| {
        ClusterCounts::of_queues(&ledger.cluster, ledger.now).with_jobs(&ledger.jobs)
    };
    let Some(counts) = read_if_leader(app, count_queues).await? else { return Ok(None) };
    let scan = app.writer.scan_nodes(None, counts, |counts, node| {
        counts.add_node(node);
        ControlFlow::Continue(())
    });
    within(COUNT_TIME, scan).await.map(Some)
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
) -> Result<impl IntoResponse, Problem> {
    caller.may_administer()?;
    let permit = throttle::acquire(&BACKUP_PERMIT).await?;
    let snapshot = app.writer.snapshot().await?;
    // The encoding holds the permit, since it goes on even if the caller disconnects.
    let encode = move || {
        let _permit = permit;
        encode_snapshot(snapshot)
    };
    let parts = run_blocking(encode).await?.map_err(|error| {
        app.metrics.store_failures.inc();
        tracing::error!("a backup failed: {error}");
        Problem::unavailable("the service could not read its store; its log has the cause")
    })?;

    let length: usize = parts.iter().map(Vec::len).sum();
    let headers = [
        (header::CONTENT_TYPE, "application/octet-stream".to_owned()),
        (header::CONTENT_LENGTH, length.to_string()),
    ];
    let parts = stream::iter(parts.into_iter().map(Ok::<_, Infallible>));
    Ok((headers, Body::from_stream(parts)))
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
            within(PROBE_TIME, call).await.map(Some)
        }
    }
}

async fn within<T>(
    time: Duration,
    read: impl Future<Output = Result<T, Problem>>,
) -> Result<T, Problem> {
    match tokio::time::timeout(time, read).await {
        Ok(outcome) => outcome,
        Err(_elapsed) => Err(Problem::unavailable("the store is slow to answer")),
    }
}
