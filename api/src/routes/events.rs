//! The events, as pages with long polling or as a stream of server-sent events.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::{Query, State};
use axum::http::HeaderMap;
use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde::Deserialize;
use tightknit_client::{Event, EventPage};

use super::app::App;
use super::extract::QueryParams;
use super::long_poll::{Check, long_poll};
use super::throttle::run_blocking;
use crate::auth::Caller;
use crate::ledger::{Ledger, Topic, read_segment};
use crate::problem::Problem;
use crate::store::Segment;

/// A page takes no more segments once it has this size.
const PAGE_BYTES: usize = 256 << 10;
/// How long a stream lasts. The client then connects again, and its token is checked again.
const STREAM_TIME: Duration = Duration::from_secs(300);
/// How long a browser waits before it connects again.
const RECONNECT_PAUSE: Duration = Duration::from_secs(1);
/// The length of each long poll that feeds a stream.
const STREAM_WAIT_SECONDS: u64 = 30;
/// The pause between those long polls, so that a stream does not call the writer for each commit.
const STREAM_PAUSE: Duration = Duration::from_millis(20);

#[derive(Deserialize, utoipa::IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub(super) struct EventQuery {
    /// The id of the last event that the caller has. 0 starts from the oldest event that is kept.
    /// If left out, the events start from now.
    after: Option<u64>,
    /// How long the reply may be delayed while its page would be empty.
    #[param(maximum = 60)]
    wait_seconds: Option<u64>,
}

/// What has happened, in order
///
/// With `Accept: text/event-stream` the reply is a stream, which `Last-Event-ID` resumes. If the
/// events that follow `after` are no longer kept, the reply is 410.
#[utoipa::path(
    get,
    path = "/v1/events",
    params(EventQuery),
    responses((
        status = 200,
        description = "Events",
        content((EventPage = "application/json"), (String = "text/event-stream")),
    )),
)]
pub(super) async fn list(
    State(app): State<Arc<App>>,
    caller: Caller,
    query: QueryParams<EventQuery>,
    headers: HeaderMap,
) -> Result<Response, Problem> {
    caller.may_read()?;
    let Query(query) = query?;
    let after = match last_event_id(&headers)?.or(query.after) {
        Some(after) => after,
        None => app.writer.call(|ledger| Ok(ledger.journal().last_id())).await?,
    };
    let accept = header_text(&headers, "accept").unwrap_or_default();
    if accept.contains("text/event-stream") {
        return event_stream(app, after).await;
    }
    let page = page(&app, after, query.wait_seconds).await?;
    Ok(Json(page).into_response())
}

/// The header with which a browser resumes a stream.
fn last_event_id(headers: &HeaderMap) -> Result<Option<u64>, Problem> {
    let Some(text) = header_text(headers, "last-event-id") else { return Ok(None) };
    let id = text.parse().map_err(|_| Problem::malformed("Last-Event-ID must be an event's id"))?;
    Ok(Some(id))
}

fn header_text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

async fn event_stream(app: Arc<App>, after: u64) -> Result<Response, Problem> {
    // The first page is read before the reply starts, so that a refusal gets its own status.
    let first_page = page(&app, after, None).await?;
    let shutdown = app.shutdown.clone();
    let later_pages =
        stream::unfold(first_page.next, move |after| next_stream_page(Arc::clone(&app), after));
    let events = stream::iter(first_page.items)
        .chain(later_pages.flat_map(stream::iter))
        .map(|event| sse::Event::default().id(event.id.to_string()).json_data(event));

    // A message with an id and no data lets a client resume even if no event has come.
    let opening = sse::Event::default().id(after.to_string()).retry(RECONNECT_PAUSE);
    let end = async move {
        let _ = tokio::time::timeout(STREAM_TIME, shutdown.requested()).await;
    };
    let messages = stream::iter([Ok(opening)]).chain(events).take_until(end);
    Ok(Sse::new(messages).keep_alive(KeepAlive::new()).into_response())
}

/// A stream's next events, and the id to continue from. `None` ends the stream.
async fn next_stream_page(app: Arc<App>, after: u64) -> Option<(Vec<Event>, u64)> {
    tokio::time::sleep(STREAM_PAUSE).await;
    let page = page(&app, after, Some(STREAM_WAIT_SECONDS)).await.ok()?;
    Some((page.items, page.next))
}

async fn page(app: &App, after: u64, wait_seconds: Option<u64>) -> Result<EventPage, Problem> {
    let check = move |ledger: &mut Ledger| {
        let segments = segments_of_page(ledger, after)?;
        if segments.is_empty() {
            return Ok(Check::Unchanged(segments, Topic::Events));
        }
        Ok(Check::Ready(segments))
    };
    let segments = long_poll(app, wait_seconds, check).await?;
    run_blocking(move || parse_page(&segments, after)).await?
}

fn segments_of_page(ledger: &Ledger, after: u64) -> Result<Vec<Segment>, Problem> {
    let mut segments = Vec::new();
    let mut bytes = 0;
    for segment in ledger.journal().segments_after(after)? {
        if bytes >= PAGE_BYTES {
            break;
        }
        bytes += segment.json.len();
        segments.push(segment.clone());
    }
    Ok(segments)
}

/// A page ends before a damaged segment. The page that would start with that segment is refused, so
/// that no reader skips events without knowing.
fn parse_page(segments: &[Segment], after: u64) -> Result<EventPage, Problem> {
    let mut page = EventPage::default();
    page.next = after;
    for segment in segments {
        match read_segment(segment) {
            Some(events) => page.items.extend(events.into_iter().filter(|event| event.id > after)),
            None if page.items.is_empty() => return Err(damaged(segment)),
            None => break,
        }
        page.next = segment.last;
    }
    Ok(page)
}

fn damaged(segment: &Segment) -> Problem {
    let Segment { first, last, .. } = segment;
    Problem::events_gone(format!(
        "the stored events {first} to {last} are damaged; list the state afresh, and go on after \
         event {last}"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn segment(id: u64, json: &str) -> Segment {
        Segment { first: id, last: id, json: json.as_bytes().into() }
    }

    #[test]
    fn a_reader_stops_at_a_damaged_segment_and_learns_how_to_go_on() {
        let segments = [
            segment(1, r#"[{"id": 1, "time_ms": 10, "kind": "queued"}]"#),
            segment(2, r#"[{"id": "#),
            segment(3, r#"[{"id": 3, "time_ms": 30, "kind": "released"}]"#),
        ];
        let first_page = parse_page(&segments, 0).unwrap();
        assert_eq!(first_page.items.len(), 1);
        assert_eq!(first_page.next, 1);

        let refusal = parse_page(&segments[1..], 1).unwrap_err();
        assert!(refusal.detail.contains("go on after event 2"), "{refusal:?}");
        assert_eq!(refusal.into_response().status(), 410);

        assert_eq!(parse_page(&segments[2..], 2).unwrap().items[0].id, 3);
    }
}
