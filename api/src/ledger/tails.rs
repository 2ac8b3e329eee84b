//! The last output of attempts that failed. It is stored, in case their nodes are lost.

use std::collections::BTreeMap;

use tightknit_scheduler::cluster::{AllocationId, NodeName};
use tightknit_scheduler::jobs::Attempt;

use super::outbox::Outbox;
use crate::store::{Change, LogTailRecord};

/// The most of one tail that is kept.
const MAX_TAIL_BYTES: usize = 8 << 10;
/// Past this size of all tails, the oldest are dropped.
const MAX_BYTES: usize = 64 << 20;
/// As long as a job is kept.
const KEPT_FOR_MS: u64 = 30 * 24 * 3600 * 1000;
/// More than one, so that old tails dwindle without a timer of their own.
const MAX_DROPPED_AT_ONCE: usize = 16;

#[derive(Default)]
pub(super) struct Tails {
    /// Allocations' ids begin with the time, so the oldest comes first.
    stored: BTreeMap<AllocationId, LogTailRecord>,
    stored_bytes: usize,
    /// The tails of tasks whose attempt still runs. Only one of each attempt will be stored.
    offered: BTreeMap<AllocationId, BTreeMap<NodeName, String>>,
}

impl Tails {
    pub fn recover(records: Vec<(AllocationId, LogTailRecord)>) -> Self {
        let stored_bytes = records.iter().map(|(_, record)| size_of_tail(record)).sum();
        Self { stored: records.into_iter().collect(), stored_bytes, offered: BTreeMap::new() }
    }

    pub fn get(&self, id: &AllocationId) -> Option<&LogTailRecord> {
        self.stored.get(id)
    }

    /// Notes the tail of a running attempt's task.
    pub fn offer(&mut self, id: &AllocationId, node: &NodeName, text: &str) {
        let start = text.ceil_char_boundary(text.len().saturating_sub(MAX_TAIL_BYTES));
        self.offered.entry(id.clone()).or_default().insert(node.clone(), text[start..].into());
    }

    /// Stores the tail of the task that is blamed for the end of an attempt, or else any other.
    pub fn settle(&mut self, attempt: &Attempt, outbox: &mut Outbox) {
        let id = &attempt.allocation;
        let Some(mut offered) = self.offered.remove(id) else { return };
        let blamed = attempt.blame.as_ref().and_then(|blame| offered.remove_entry(&blame.node));
        let Some((node, text)) = blamed.or_else(|| offered.pop_first()) else { return };
        let record = LogTailRecord { node, text, ended_ms: attempt.ended_ms };
        self.stored_bytes += size_of_tail(&record);
        self.drop_oldest(attempt.ended_ms, outbox);
        outbox.store(Change::log_tail(id, Some(&record)));
        self.stored.insert(id.clone(), record);
    }

    fn drop_oldest(&mut self, now_ms: u64, outbox: &mut Outbox) {
        for _ in 0..MAX_DROPPED_AT_ONCE {
            let Some(oldest) = self.stored.first_entry() else { return };
            if self.stored_bytes <= MAX_BYTES && now_ms < oldest.get().ended_ms + KEPT_FOR_MS {
                return;
            }
            let (id, record) = oldest.remove_entry();
            self.stored_bytes -= size_of_tail(&record);
            outbox.store(Change::log_tail(&id, None));
        }
    }
}

/// With what a record costs besides its text, so that short tails are bounded too.
fn size_of_tail(record: &LogTailRecord) -> usize {
    record.text.len() + 256
}
