//! For probes, Prometheus and backups.

use std::time::Duration;

use axum::extract::State;
use axum::http::header;
use axum::response::IntoResponse;

use super::App;
use crate::auth::Caller;
use crate::metrics::of_cluster;
use crate::problem::Problem;
use crate::store::{Lead, encode_backup};

/// A probe or a scrape must not hang with the store.
const PROBE_TIME: Duration = Duration::from_secs(3);

/// Whether the process serves
#[utoipa::path(get, path = "/healthz", security(()), responses((status = 200, description = "It does", body = String)))]
pub(super) async fn health() -> &'static str {
    "ok\n"
}

/// Whether this replica can answer: it leads and its store works, or it knows the leader
#[utoipa::path(get, path = "/readyz", security(()), responses((status = 200, description = "`leader` or `follower`", body = String)))]
pub(super) async fn readiness(State(app): State<App>) -> Result<&'static str, Problem> {
    Ok(as_leader(&app, |_| ()).await?.map_or("follower\n", |()| "leader\n"))
}

/// This replica's metrics, and from the leader the cluster's
#[utoipa::path(get, path = "/metrics", responses((status = 200, description = "OpenMetrics", body = String, content_type = "application/openmetrics-text")))]
pub(super) async fn metrics(
    State(app): State<App>,
    caller: Caller,
) -> Result<impl IntoResponse, Problem> {
    caller.may_read()?;
    let cluster = as_leader(&app, |ledger| of_cluster(&ledger.cluster)).await;
    app.metrics.ready.set(cluster.is_ok().into());
    app.metrics.leader.set(matches!(cluster, Ok(Some(_))).into());
    let content_type = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    Ok(([(header::CONTENT_TYPE, content_type)], app.metrics.text(cluster.ok().flatten())))
}

/// All that is stored, secrets included, for `tightknit restore`
#[utoipa::path(get, path = "/v1/backup", responses((status = 200, description = "Lines of JSON", body = String, content_type = "application/octet-stream")))]
pub(super) async fn backup(State(app): State<App>, caller: Caller) -> Result<Vec<u8>, Problem> {
    caller.may_administer()?;
    let entries = app.writer.dump().await?;
    super::body::off_thread(move || encode_backup(entries)).await
}

/// `None` on a follower.
async fn as_leader<T: Send + 'static>(
    app: &App,
    look: fn(&crate::ledger::Ledger) -> T,
) -> Result<Option<T>, Problem> {
    let lead = app.lead.borrow().clone();
    match lead {
        Lead::Other(_) => Ok(None),
        Lead::Unknown(cause) => Err(Problem::unavailable(&cause)),
        Lead::Own(_) => {
            let answer = tokio::time::timeout(
                PROBE_TIME,
                app.writer.call(move |ledger| Ok(Some(look(ledger)))),
            );
            answer.await.map_err(|_| Problem::unavailable("the store is slow to answer"))?
        }
    }
}
