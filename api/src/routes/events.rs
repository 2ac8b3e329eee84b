//! The events, as pages with long polling or as a stream of server-sent events.

use std::time::Duration;

use axum::Json;
use axum::extract::State;
use axum::http::{HeaderMap, header};
use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde::Deserialize;
use tightknit_client::EventPage;

use super::{App, Parameters, body};
use crate::auth::Caller;
use crate::ledger::{Ledger, Topic, events_in};
use crate::problem::Problem;

/// A page takes no more segments once it is past this.
const PAGE_BYTES: usize = 256 << 10;
/// Then the client connects again, and its token is checked again.
const STREAM_TIME: Duration = Duration::from_secs(300);
const STREAM_WAIT_SECONDS: u64 = 30;
/// So that streams do not ask the writer again after each of its commits.
const STREAM_PAUSE: Duration = Duration::from_millis(20);

#[derive(Deserialize, utoipa::IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub(super) struct EventQuery {
    /// The id of the last event that is known: 0 for the oldest that is kept, and from now if left out.
    after: Option<u64>,
    /// How long to hold a page back while it would be empty.
    #[param(maximum = 60)]
    wait_seconds: Option<u64>,
}

/// What has happened, in order
///
/// With `Accept: text/event-stream` it is a stream, which `Last-Event-ID` resumes. A place that is
/// no longer on record gives 410.
#[utoipa::path(get, path = "/v1/events", params(EventQuery),
    responses((status = 200, description = "Events", content((EventPage = "application/json"), (String = "text/event-stream")))))]
pub(super) async fn list(
    State(app): State<App>,
    caller: Caller,
    query: Parameters<EventQuery>,
    headers: HeaderMap,
) -> Result<Response, Problem> {
    caller.may_read()?;
    let (EventQuery { after, wait_seconds }, text) =
        (query?.0, |name: &str| headers.get(name)?.to_str().ok());
    let resumed = text("last-event-id")
        .map(str::parse)
        .transpose()
        .map_err(|_| Problem::malformed("Last-Event-ID must be an event's id"))?;
    let after = match resumed.or(after) {
        Some(after) => after,
        None => app.writer.call(|ledger| Ok(ledger.journal.last_id())).await?,
    };
    if !text(header::ACCEPT.as_str()).is_some_and(|accept| accept.contains("text/event-stream")) {
        return Ok(Json(page(&app, after, wait_seconds).await?).into_response());
    }
    let (first, shared) = (page(&app, after, None).await?, app.clone());
    // An id with no data tells a client where it stands before any event has come.
    let start = stream::iter([Ok(sse::Event::default()
        .id(after.to_string())
        .retry(Duration::from_secs(1)))]);
    let later = stream::unfold((app, first.next), |(app, after)| async move {
        tokio::time::sleep(STREAM_PAUSE).await;
        let page = page(&app, after, Some(STREAM_WAIT_SECONDS)).await.ok()?;
        Some((page.items, (app, page.next)))
    });
    let events = stream::iter([first.items]).chain(later).flat_map(stream::iter);
    let events =
        events.map(|event| sse::Event::default().id(event.id.to_string()).json_data(event));
    let end = async move { drop(tokio::time::timeout(STREAM_TIME, shared.stopping()).await) };
    Ok(Sse::new(start.chain(events).take_until(end)).keep_alive(KeepAlive::new()).into_response())
}

async fn page(app: &App, after: u64, wait_seconds: Option<u64>) -> Result<EventPage, Problem> {
    let look = move |ledger: &mut Ledger| {
        let mut bytes = 0;
        let segments = ledger.journal.after(after)?.take_while(|segment| {
            bytes += segment.json.len();
            bytes - segment.json.len() < PAGE_BYTES
        });
        let segments = Vec::from_iter(segments.cloned());
        let topic = segments.is_empty().then_some(Topic::Events);
        Ok((segments, topic))
    };
    let (segments, mut page) = (app.poll(wait_seconds, look).await?, EventPage::default());
    page.next = segments.last().map_or(after, |segment| segment.last);
    page.items =
        body::off_thread(move || events_in(&segments).filter(|event| event.id > after).collect())
            .await?;
    Ok(page)
}
