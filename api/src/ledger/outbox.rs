//! What a change of state sends out: records for the store, events for the journal, and wake-ups
//! for long polls.

use std::time::Duration;

use tightknit_client::Event as JournalEvent;
use tightknit_client::shared::EventKind;
use tightknit_scheduler::cluster::{AllocationId, NodeName};

use super::journal::Journal;
use super::measuring::Measuring;
use super::watchers::{Topic, Watchers};
use crate::context::RequestContext;
use crate::store::Change;

/// The time and the request that an event is stamped with.
#[derive(Clone, Copy)]
pub(super) struct Stamp<'a> {
    pub now: Duration,
    pub context: &'a RequestContext,
}

pub(super) struct Outbox {
    /// The records that the next commit must write.
    pub changes: Vec<Change>,
    pub journal: Journal,
    pub watchers: Watchers,
    pub measuring: Measuring,
}

impl Outbox {
    pub fn new(journal: Journal) -> Self {
        Self {
            changes: Vec::new(),
            journal,
            watchers: Watchers::default(),
            measuring: Measuring::default(),
        }
    }

    pub fn store(&mut self, change: Change) {
        self.changes.push(change);
    }

    pub fn wake(&mut self, topic: Topic) {
        self.watchers.wake(&topic);
    }

    /// Adds an event to the journal, and returns it so that the caller can fill in more.
    pub fn event(&mut self, kind: EventKind, stamp: Stamp) -> &mut JournalEvent {
        self.journal.add(kind, stamp.now, stamp.context)
    }

    /// Adds an event about a node.
    pub fn node_event(
        &mut self,
        kind: EventKind,
        name: &NodeName,
        stamp: Stamp,
    ) -> &mut JournalEvent {
        let event = self.event(kind, stamp);
        event.node = Some(name.to_string());
        event
    }

    /// Adds an event about an allocation, and wakes the long polls on that allocation.
    pub fn allocation_event(
        &mut self,
        kind: EventKind,
        id: &AllocationId,
        stamp: Stamp,
    ) -> &mut JournalEvent {
        self.wake(Topic::Allocation(id.clone()));
        let event = self.event(kind, stamp);
        event.allocation = Some(id.to_string());
        event
    }

    /// Takes all records for a commit, with the new events as one more record.
    pub fn take_changes(&mut self) -> Vec<Change> {
        if self.journal.has_new_events() {
            self.journal.seal(&mut self.changes);
            self.wake(Topic::Events);
        }
        std::mem::take(&mut self.changes)
    }
}
