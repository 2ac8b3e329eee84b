//! The queues and the domains.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::http::StatusCode;
use serde_json::{Value, json};
use tightknit_client::{LoadedDomains, Queue, QueueList};
use tightknit_scheduler::cluster::{Cluster, Command, QueueStatus, Queues};
use tightknit_topology::Domains;

use super::{App, body};
use crate::auth::Caller;
use crate::problem::Problem;

/// The queues' shares and use
#[utoipa::path(get, path = "/v1/queues", responses((status = 200, description = "As they stand", body = QueueList)))]
pub(super) async fn show_queues(
    State(app): State<App>,
    caller: Caller,
) -> Result<Json<QueueList>, Problem> {
    caller.may_read()?;
    app.writer.call(|ledger| Ok(queues(&ledger.cluster))).await.map(Json)
}

/// Replaces the queues
#[utoipa::path(put, path = "/v1/queues",
    request_body(content = String, content_type = "text/plain", description = "A YAML tree of queues"),
    responses((status = 200, description = "As they now stand", body = QueueList)))]
pub(super) async fn set_queues(
    State(app): State<App>,
    caller: Caller,
    body: Body,
) -> Result<Json<QueueList>, Problem> {
    caller.may_administer()?;
    let command = Command::SetQueues(Arc::new(body::file(body, Queues::parse).await?));
    let set = |ledger: &mut crate::ledger::Ledger| {
        ledger.execute(command)?;
        Ok(queues(&ledger.cluster))
    };
    app.writer.call(set).await.map(Json)
}

/// The racks, spines and NVLink domains
#[utoipa::path(get, path = "/v1/domains", responses((status = 200, description = "As `tightknit topo` dumps them", body = Object)))]
pub(super) async fn show_domains(
    State(app): State<App>,
    caller: Caller,
) -> Result<Json<Value>, Problem> {
    caller.may_read()?;
    let domains = app.writer.call(|ledger| Ok(ledger.cluster.domains().cloned())).await?;
    Ok(Json(domains.map_or_else(|| json!({"domains": []}), |domains| json!(domains))))
}

/// Replaces the domains
#[utoipa::path(put, path = "/v1/domains",
    request_body(content = String, content_type = "text/plain", description = "YAML, or the topology.conf of Slurm"),
    responses((status = 200, description = "Loaded", body = LoadedDomains)))]
pub(super) async fn set_domains(
    State(app): State<App>,
    caller: Caller,
    body: Body,
) -> Result<Json<LoadedDomains>, Problem> {
    caller.may_administer()?;
    let (domains, warnings) = body::file(body, Domains::parse).await?;
    let mut loaded = LoadedDomains::default();
    loaded.domains = domains.iter().count();
    loaded.warnings = warnings.iter().map(ToString::to_string).collect();
    let set = |ledger: &mut crate::ledger::Ledger| {
        ledger.execute(Command::SetDomains(Some(Arc::new(domains))))?;
        Ok(ledger.cluster.nodes_from(None).filter(|node| node.domains.is_empty()).count())
    };
    let outside = app.writer.call(set).await?;
    loaded.warnings.extend(
        (outside > 0).then(|| format!("registered nodes that are in no domain: {outside}")),
    );
    Ok(Json(loaded))
}

/// Removes the domains
#[utoipa::path(delete, path = "/v1/domains", responses((status = 204, description = "Removed")))]
pub(super) async fn remove_domains(
    State(app): State<App>,
    caller: Caller,
) -> Result<StatusCode, Problem> {
    caller.may_administer()?;
    app.writer.call(|ledger| Ok(ledger.execute(Command::SetDomains(None))?)).await?;
    Ok(StatusCode::NO_CONTENT)
}

fn queues(cluster: &Cluster) -> QueueList {
    let view = |status: &QueueStatus| {
        let mut queue = Queue::default();
        (queue.name, queue.parent) =
            (status.name.to_string(), status.parent.as_deref().map(Into::into));
        (queue.guaranteed, queue.maximum, queue.user_limit) =
            (status.guaranteed, status.maximum, status.user_limit);
        (queue.preemptible, queue.held) = (status.preemptible, status.held);
        (queue.waiting, queue.waiting_gpus) = (status.waiting, status.waiting_gpus);
        queue
    };
    let mut list = QueueList::default();
    (list.gpus, list.grace_seconds) =
        (cluster.usable_gpus(), cluster.queue_settings().grace_seconds());
    list.items = cluster.queues().map(view).collect();
    list
}
