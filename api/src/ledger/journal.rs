//! The latest events, for the event stream and the audit trail.
//!
//! The events of one commit are stored together as a segment. The oldest segments are dropped once
//! all of them together pass a size.

use std::collections::VecDeque;
use std::time::Duration;

use tightknit_client::shared::EventKind;
use tightknit_client::{Event, Holding};

use crate::context::RequestContext;
use crate::metrics::Metrics;
use crate::problem::Problem;
use crate::store::{Change, Segment};

/// The most segments that one commit drops, so that commits stay small after the size is lowered.
const MAX_DROPPED_AT_ONCE: usize = 16;

pub(crate) struct Journal {
    /// Oldest first.
    segments: VecDeque<Segment>,
    /// The size of all segments.
    bytes: usize,
    max_bytes: usize,
    /// Events that are in no segment yet.
    new_events: Vec<Event>,
    /// Events that are in a segment, and will be logged once the segment is committed.
    unlogged_events: Vec<Event>,
}

impl Journal {
    pub(super) fn recover(mut segments: Vec<Segment>, max_bytes: usize) -> Self {
        segments.sort_by_key(|segment| segment.first);
        let bytes = segments.iter().map(|segment| segment.json.len()).sum();
        Self {
            segments: segments.into(),
            bytes,
            max_bytes,
            new_events: Vec::new(),
            unlogged_events: Vec::new(),
        }
    }

    /// The id of the last event that readers can get.
    pub fn last_id(&self) -> u64 {
        self.segments.back().map_or(0, |segment| segment.last)
    }

    /// The segments that have events after the event `id`; all that are kept if `id` is 0. Fails if
    /// the event that followed `id` is not kept.
    pub fn segments_after(&self, id: u64) -> Result<impl Iterator<Item = &Segment>, Problem> {
        let start = self.segments.partition_point(|segment| segment.last < id);
        let has_gap = self.segments.get(start).is_none_or(|segment| id + 1 < segment.first);
        if id > 0 && has_gap {
            let detail = "the events that followed this one are not on record; list the state \
                          afresh, and go on from now";
            return Err(Problem::events_gone(detail));
        }
        Ok(self.segments.range(start..).filter(move |segment| segment.last > id))
    }

    /// Adds an event, and returns it so that the caller can fill in what it is about.
    pub(super) fn add(
        &mut self,
        kind: EventKind,
        now: Duration,
        context: &RequestContext,
    ) -> &mut Event {
        let mut event = Event::default();
        event.id = self.last_id() + self.new_events.len() as u64 + 1;
        event.time_ms = now.as_millis() as u64;
        event.kind = kind.as_str().into();
        event.by = context.caller.as_deref().map(String::from);
        event.request_id = context.request_id.as_deref().map(String::from);
        self.new_events.push_mut(event)
    }

    pub(super) fn has_new_events(&self) -> bool {
        !self.new_events.is_empty()
    }

    /// Makes a segment of the new events. Adds the records that store it, and that drop old
    /// segments, to `changes`.
    pub(super) fn seal(&mut self, changes: &mut Vec<Change>) {
        let Some(segment) = Segment::of(&self.new_events) else { return };
        self.unlogged_events.append(&mut self.new_events);
        self.bytes += segment.json.len();
        // The new segment is added afterwards, so it is kept whatever its size.
        self.drop_oldest_segments(changes);
        changes.push(Change::segment(&segment));
        self.segments.push_back(segment);
    }

    fn drop_oldest_segments(&mut self, changes: &mut Vec<Change>) {
        for _ in 0..MAX_DROPPED_AT_ONCE {
            if self.bytes <= self.max_bytes {
                return;
            }
            let Some(oldest) = self.segments.pop_front() else { return };
            self.bytes -= oldest.json.len();
            changes.push(Change::segment_removed(&oldest));
        }
    }

    /// Logs and counts the sealed events. Call it once they are committed.
    pub(super) fn log_committed(&mut self, metrics: &Metrics) {
        for event in self.unlogged_events.drain(..) {
            metrics.count_event(&event.kind);
            let tenure = event.tenure.as_ref();
            tracing::info!(
                event = event.id,
                allocation = event.allocation,
                job = event.job,
                node = event.node,
                user = tenure.and_then(|tenure| tenure.user.as_deref()),
                gpus = tenure.map(|tenure| describe_holdings(&tenure.holdings)),
                detail = event.detail,
                by = event.by,
                request_id = event.request_id,
                "{}",
                event.kind
            );
        }
    }
}

/// Parses a segment's events. A damaged segment is logged, and gives `None`; the caller must then
/// tell its reader that events are missing.
pub(crate) fn read_segment(segment: &Segment) -> Option<Vec<Event>> {
    match serde_json::from_slice(&segment.json) {
        Ok(events) => Some(events),
        Err(error) => {
            let Segment { first, last, .. } = segment;
            tracing::error!("the stored events {first} to {last} cannot be read: {error}");
            None
        }
    }
}

/// Lists GPUs by node, as in `a:0,1 b:4,5`.
fn describe_holdings(holdings: &[Holding]) -> String {
    let mut parts = Vec::new();
    for holding in holdings {
        let gpus: Vec<String> = holding.gpus.iter().map(ToString::to_string).collect();
        parts.push(format!("{}:{}", holding.node, gpus.join(",")));
    }
    parts.join(" ")
}
