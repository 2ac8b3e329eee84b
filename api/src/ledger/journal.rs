//! The latest events, for the event stream and the audit trail. Each commit adds one segment, and
//! the oldest go once all together pass a size.

use std::collections::VecDeque;
use std::time::Duration;

use axum::http::StatusCode;
use tightknit_client::{Event, Holding, Tenure};
use tightknit_scheduler::cluster::{Allocation, NodeStatus, Tenant};

use crate::http::Context;
use crate::metrics::Metrics;
use crate::problem::Problem;
use crate::store::{Change, Segment};

/// So that a commit stays small after the limit has been lowered.
const MAX_DROPPED_AT_ONCE: usize = 16;

pub(crate) struct Journal {
    segments: VecDeque<Segment>,
    bytes: usize,
    max_bytes: usize,
    unsealed: Vec<Event>,
    unannounced: Vec<Event>,
}

impl Journal {
    pub fn recover(mut segments: Vec<Segment>, max_bytes: usize) -> Self {
        segments.sort_by_key(|segment| segment.first);
        let bytes = segments.iter().map(|segment| segment.json.len()).sum();
        Self {
            segments: segments.into(),
            bytes,
            max_bytes,
            unsealed: Vec::new(),
            unannounced: Vec::new(),
        }
    }

    /// The id of the last event that readers can have.
    pub fn last_id(&self) -> u64 {
        self.segments.back().map_or(0, |segment| segment.last)
    }

    pub(super) fn add(&mut self, kind: &str, now: Duration, context: &Context) -> &mut Event {
        let mut event = Event::default();
        (event.id, event.time_ms) =
            (self.last_id() + 1 + self.unsealed.len() as u64, now.as_millis() as u64);
        (event.kind, event.by) = (kind.into(), context.by.as_deref().map(Into::into));
        event.request_id = context.request_id.as_deref().map(Into::into);
        self.unsealed.push_mut(event)
    }

    /// Makes a segment of the new events, and says whether there were any.
    pub(super) fn seal(&mut self, changes: &mut Vec<Change>) -> bool {
        let Some(segment) = Segment::of(&self.unsealed) else { return false };
        self.unannounced.append(&mut self.unsealed);
        self.bytes += segment.json.len();
        for _ in 0..MAX_DROPPED_AT_ONCE {
            let Some(oldest) = self.segments.pop_front_if(|_| self.bytes > self.max_bytes) else {
                break;
            };
            self.bytes -= oldest.json.len();
            changes.push(Change::segment_removed(&oldest));
        }
        changes.push(Change::segment(&segment));
        self.segments.push_back(segment);
        true
    }

    pub(super) fn announce(&mut self, metrics: &Metrics) {
        for Event { id, kind, allocation, node, detail, by, request_id, tenure, .. } in
            self.unannounced.drain(..)
        {
            metrics.count_event(&kind);
            let (user, gpus) = tenure.map(|tenure| (tenure.user, listed(&tenure.holdings))).unzip();
            tracing::info!(
                event = id,
                allocation,
                node,
                user = user.flatten(),
                gpus,
                detail,
                by,
                request_id,
                "{kind}"
            );
        }
    }

    /// The segments with events after this one; all that are kept if it is 0.
    pub fn after(&self, id: u64) -> Result<impl Iterator<Item = &Segment>, Problem> {
        let start = self.segments.partition_point(|segment| segment.last < id);
        if id > 0 && self.segments.get(start).is_none_or(|segment| id + 1 < segment.first) {
            let detail = "the events that followed this one are not on record; list the state afresh, and go on from now";
            return Err(Problem::new(StatusCode::GONE, "events_gone", detail));
        }
        Ok(self.segments.range(start..).filter(move |segment| segment.last > id))
    }
}

/// The events of some segments. One that cannot be read gives none.
pub(crate) fn events_in(segments: &[Segment]) -> impl Iterator<Item = Event> {
    segments
        .iter()
        .flat_map(|segment| serde_json::from_slice::<Vec<Event>>(&segment.json).unwrap_or_default())
}

/// `None` if it holds nothing.
pub(crate) fn tenure(allocation: &Allocation, until_ms: Option<u64>) -> Option<Tenure> {
    allocation.containers.first()?;
    let mut tenure = Tenure::default();
    (tenure.allocation, tenure.queue) =
        (allocation.id.to_string(), allocation.demand.queue_name().into());
    tenure.user = allocation.demand.user.as_deref().map(Into::into);
    (tenure.from_ms, tenure.until_ms) = (allocation.granted_ms.unwrap_or(0), until_ms);
    for container in &allocation.containers {
        let holding = tenure.holdings.push_mut(Holding::default());
        (holding.node, holding.gpus, holding.uuids) =
            (container.node.to_string(), container.gpus.iter().collect(), container.uuids.clone());
    }
    Some(tenure)
}

/// A tenant's time on its GPUs. A pod's user is its namespace.
pub(crate) fn tenancy(
    node: &NodeStatus,
    name: &str,
    tenant: &Tenant,
    until_ms: Option<u64>,
) -> Tenure {
    let mut tenure = Tenure::default();
    (tenure.allocation, tenure.from_ms, tenure.until_ms) = (name.into(), tenant.since_ms, until_ms);
    tenure.user = name.split_once('/').map(|(namespace, _)| namespace.into());
    let holding = tenure.holdings.push_mut(Holding::default());
    (holding.node, holding.gpus) = (node.name.to_string(), tenant.gpus.iter().collect());
    holding.uuids = tenant.gpus.iter().map(|gpu| node.topology.gpu(gpu)?.uuid.clone()).collect();
    tenure
}

/// As in `a:0,1 b:4,5`.
fn listed(holdings: &[Holding]) -> String {
    let one = |holding: &Holding| {
        format!(
            "{}:{}",
            holding.node,
            Vec::from_iter(holding.gpus.iter().map(ToString::to_string)).join(",")
        )
    };
    Vec::from_iter(holdings.iter().map(one)).join(" ")
}
