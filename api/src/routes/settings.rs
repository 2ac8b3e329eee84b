//! The routes that show and replace the queues and the domains.

use std::ops::ControlFlow;
use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use serde_json::{Value, json};
use tightknit_client::{LoadedDomains, QueueList, QueueUsage};
use tightknit_scheduler::cluster::{Command, Level, Queues};
use tightknit_topology::Domains;

use super::app::App;
use super::body;
use super::extract::PathParam;
use crate::auth::Caller;
use crate::convert;
use crate::ledger::Ledger;
use crate::problem::Problem;

/// The queues' limits and use
#[utoipa::path(
    get,
    path = "/v1/queues",
    responses((status = 200, description = "The queues", body = QueueList)),
)]
pub(super) async fn show_queues(
    State(app): State<Arc<App>>,
    caller: Caller,
) -> Result<Json<QueueList>, Problem> {
    caller.may_read()?;
    app.writer.call(|ledger| Ok(convert::queue::list(&ledger.cluster, ledger.now))).await.map(Json)
}

/// The recent usage of a queue that has a half-life, and of its users
#[utoipa::path(
    get,
    path = "/v1/queues/{name}/usage",
    params(("name" = String, Path)),
    responses((status = 200, description = "The usage, after decay", body = QueueUsage)),
)]
pub(super) async fn show_queue_usage(
    State(app): State<Arc<App>>,
    caller: Caller,
    name: PathParam,
) -> Result<Json<QueueUsage>, Problem> {
    caller.may_read()?;
    let Path(name) = name?;
    let read = move |ledger: &mut Ledger| {
        let cluster = &ledger.cluster;
        if !cluster.queues().any(|queue| *queue.name == name) {
            return Err(Problem::not_found(
                "no queue has this name; list the queues to see theirs",
            ));
        }
        cluster.recent_usage(&name, ledger.now).ok_or_else(|| {
            Problem::not_found(format!(
                "queue {name} does not count recent usage for fair share; give it a \
                 `usage_half_life_seconds`, or see `tightknit usage` for GPU-hours"
            ))
        })
    };
    let usage = app.writer.call(read).await?;
    Ok(Json(convert::queue::usage(usage)))
}

/// Replaces the queues
#[utoipa::path(
    put,
    path = "/v1/queues",
    request_body(
        content = String,
        content_type = "text/plain",
        description = "A YAML tree of queues, or YARN's capacity-scheduler.xml",
    ),
    responses((status = 200, description = "The new queues", body = QueueList)),
)]
pub(super) async fn set_queues(
    State(app): State<Arc<App>>,
    caller: Caller,
    body: Body,
) -> Result<Json<QueueList>, Problem> {
    caller.may_administer()?;
    let (queues, notes) = body::file(body, Queues::parse_with_notes).await?;
    let replace = |ledger: &mut Ledger| {
        ledger.execute(Command::SetQueues(Arc::new(queues)))?;
        let mut list = convert::queue::list(&ledger.cluster, ledger.now);
        list.notes = notes;
        Ok(list)
    };
    app.writer.call(replace).await.map(Json)
}

/// The racks, spines and NVLink domains
#[utoipa::path(
    get,
    path = "/v1/domains",
    responses((status = 200, description = "As `tightknit topo` dumps them", body = Object)),
)]
pub(super) async fn show_domains(
    State(app): State<Arc<App>>,
    caller: Caller,
) -> Result<Json<Value>, Problem> {
    caller.may_read()?;
    match app.writer.call(|ledger| Ok(ledger.cluster.domains().cloned())).await? {
        Some(domains) => Ok(Json(json!(domains))),
        None => Ok(Json(json!({"domains": []}))),
    }
}

/// Replaces the domains
#[utoipa::path(
    put,
    path = "/v1/domains",
    request_body(
        content = String,
        content_type = "text/plain",
        description = "Any domains that `tightknit topo` reads: ours, Slurm's or ibnetdiscover's",
    ),
    responses((status = 200, description = "Loaded", body = LoadedDomains)),
)]
pub(super) async fn set_domains(
    State(app): State<Arc<App>>,
    caller: Caller,
    body: Body,
) -> Result<Json<LoadedDomains>, Problem> {
    caller.may_administer()?;
    let (domains, warnings) = body::file(body, Domains::parse).await?;
    let mut reply = LoadedDomains::default();
    reply.domains = domains.iter().count();
    reply.warnings = warnings.iter().map(ToString::to_string).collect();

    app.writer.execute(Command::SetDomains(Some(Arc::new(domains)))).await?;
    let count_outside = app.writer.scan_nodes(None, 0, |count, node| {
        let has_at_most_a_zone = node.domain_levels.iter().all(|&level| level == Level::Anywhere);
        *count += usize::from(has_at_most_a_zone);
        ControlFlow::Continue(())
    });
    let nodes_outside = count_outside.await?;
    if nodes_outside > 0 {
        reply.warnings.push(format!("registered nodes that are in no domain: {nodes_outside}"));
    }
    Ok(Json(reply))
}

/// Removes the domains
#[utoipa::path(delete, path = "/v1/domains", responses((status = 204, description = "Removed")))]
pub(super) async fn remove_domains(
    State(app): State<Arc<App>>,
    caller: Caller,
) -> Result<StatusCode, Problem> {
    caller.may_administer()?;
    app.writer.execute(Command::SetDomains(None)).await?;
    Ok(StatusCode::NO_CONTENT)
}
