//! The routes that bring a job's output from its nodes to a reader. The writer is asked once, for
//! the caller's right and the nodes; the output itself goes through the relay.

use std::convert::Infallible;
use std::future::ready;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Path, Query, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use futures_util::StreamExt;
use serde::Deserialize;
use tightknit_client::shared::OpenLine;
use tightknit_client::{LogBatch, LogEvent, LogRequest};
use tightknit_scheduler::cluster::NodeName;
use tightknit_scheduler::jobs::JobId;

use super::app::App;
use super::body;
use super::extract::{PathParam, QueryParams, job_id};
use super::jobs::controlled_job;
use crate::auth::Caller;
use crate::ledger::Ledger;
use crate::problem::Problem;
use crate::relay::{AttemptLog, NodeLog};

/// Enough for an offset for each node of the largest gang.
const MAX_REQUEST_BYTES: usize = 5 << 20;
const MAX_BATCH_BYTES: usize = 512 << 10;
/// A stream ends after this long, so that its reader's right is checked again.
const STREAM_TIME: Duration = Duration::from_secs(55);

#[derive(Deserialize, utoipa::IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub(super) struct LogQuery {
    /// The attempt's number, from 0; the last attempt if left out.
    attempt: Option<usize>,
}

/// A job's output so far. Only its user and admins get it
#[utoipa::path(
    get,
    path = "/v1/jobs/{id}/logs",
    params(("id" = String, Path), LogQuery),
    responses((
        status = 200,
        description = "Standard output and standard error of all nodes; empty before the first attempt",
        body = String,
        content_type = "text/plain",
    )),
)]
pub(super) async fn show(
    State(app): State<Arc<App>>,
    caller: Caller,
    id: PathParam,
    query: QueryParams<LogQuery>,
) -> Result<Response, Problem> {
    caller.may_allocate()?;
    let id = job_id(id)?;
    let Query(LogQuery { attempt }) = query?;
    let log = app.writer.call(move |ledger| attempt_log(ledger, &caller, id, attempt)).await?;

    let mut open_line = OpenLine::default();
    let text_of = move |event: LogEvent| {
        let mut bytes = Vec::new();
        for chunk in &event.batch.chunks {
            bytes.extend(BASE64_STANDARD.decode(&chunk.base64).unwrap_or_default());
        }
        open_line.continued_by(&event.node, bytes)
    };
    let events = app.relay.logs.read(log, &LogRequest::default())?;
    let text = events.map(text_of).filter(|bytes| ready(!bytes.is_empty()));
    let headers = [
        (header::CONTENT_TYPE, "text/plain; charset=utf-8"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    Ok((headers, Body::from_stream(text.map(Ok::<_, Infallible>))).into_response())
}

/// Streams a job's output, from where the reader has got to
///
/// The stream can end at any time. Ask again, with the last `next_offset` of each node, until every
/// node has `finished`.
#[utoipa::path(
    post,
    path = "/v1/jobs/{id}/output",
    params(("id" = String, Path)),
    request_body = LogRequest,
    responses((
        status = 200,
        description = "A line of JSON for each batch, such as \
                       `{\"node\": \"a\", \"batch\": {\"chunks\": [], \"next_offset\": 0, \"finished\": true}}`",
        body = String,
        content_type = "text/plain",
    )),
)]
pub(super) async fn stream(
    State(app): State<Arc<App>>,
    caller: Caller,
    id: PathParam,
    body: Body,
) -> Result<Response, Problem> {
    caller.may_allocate()?;
    let id = job_id(id)?;
    let request: LogRequest = body::json_up_to(body, MAX_REQUEST_BYTES).await?;
    let attempt = request.attempt;
    let log = app.writer.call(move |ledger| attempt_log(ledger, &caller, id, attempt)).await?;

    let shutdown = app.shutdown.clone();
    let end = async move {
        let _ = tokio::time::timeout(STREAM_TIME, shutdown.requested()).await;
    };
    let events = app.relay.logs.read(log, &request)?.take_until(end);
    let lines = events.map(|event| serde_json::to_string(&event).map(|json| json + "\n"));
    let content_type = [(header::CONTENT_TYPE, "text/plain; charset=utf-8")];
    Ok((content_type, Body::from_stream(lines)).into_response())
}

/// Passes some of a task's log to the reader that asked for it
#[utoipa::path(
    put,
    path = "/v1/nodes/{name}/logs/{stream}",
    params(("name" = String, Path), ("stream" = String, Path)),
    request_body = LogBatch,
    responses((status = 204, description = "The reader has room for it")),
)]
pub(super) async fn send(
    State(app): State<Arc<App>>,
    caller: Caller,
    path: PathParam<(String, String)>,
    body: Body,
) -> Result<StatusCode, Problem> {
    let Path((name, stream)) = path?;
    let name = NodeName::new(&name)?;
    caller.may_act_for_node(&name)?;
    let batch = body::json_up_to(body, MAX_BATCH_BYTES).await?;
    app.relay.logs.deliver(&name, &stream, batch).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Where the log of a job's attempt is. It has no nodes if the job has had no attempt.
fn attempt_log(
    ledger: &Ledger,
    caller: &Caller,
    id: JobId,
    number: Option<usize>,
) -> Result<AttemptLog, Problem> {
    let status = controlled_job(caller, ledger, id)?;
    if let Some(array) = status.counts.and(status.submission.spec.array.as_ref()) {
        let first = JobId { index: array.first_from(0), ..id };
        let example = match status.first_failed {
            Some(failed) => format!("{failed}, which failed"),
            None => first.to_string(),
        };
        let detail = format!("{id} is an array; name one of its jobs, such as {example}");
        return Err(Problem::invalid(detail));
    }
    let ended = status.job.map_or(&[][..], |job| &job.attempts);
    let run = status.job.and_then(|job| job.run());
    let count = ended.len() + usize::from(run.is_some());
    let Some(number) = number.or(count.checked_sub(1)) else { return Ok(AttemptLog::default()) };

    let (allocation, nodes): (_, Vec<&NodeName>) = match (ended.get(number), run) {
        (Some(attempt), _) => (&attempt.allocation, attempt.nodes.iter().collect()),
        (None, Some(run)) if number < count => (&run.allocation, run.instances.keys().collect()),
        _ => {
            let detail = format!("job {id} has no attempt {number}; it has had {count}, from 0");
            return Err(Problem::not_found(detail));
        }
    };
    let tail = ledger.log_tail(allocation);
    let node_log = |name: &NodeName| NodeLog {
        node: name.clone(),
        is_reachable: ledger.cluster.health(name).is_some_and(|health| {
            !health.silent
                && health.agent.as_ref().is_some_and(|agent| agent.launch_address.is_some())
        }),
        tail: tail.filter(|tail| tail.node == *name).map(|tail| tail.text.clone()),
    };
    Ok(AttemptLog {
        allocation: allocation.to_string(),
        is_running: number == ended.len(),
        nodes: nodes.into_iter().map(node_log).collect(),
    })
}
