//! All allocations that the core remembers, by id and by sequence number.

use std::collections::BTreeMap;
use std::ops::Index;

use super::allocation::Allocation;
use super::names::AllocationId;
use super::sharded_map::ShardedMap;

/// The allocations that are *live*, which is to say not released, and those lately released.
#[derive(Debug, Default)]
pub(crate) struct AllocationTable {
    by_id: ShardedMap<AllocationId, Box<Allocation>>,
    /// By sequence number.
    live: BTreeMap<u64, AllocationId>,
    /// By release sequence number.
    released: BTreeMap<u64, Released>,
    last_sequence: u64,
}

/// What decides when a released allocation is forgotten. Each release looks at the oldest of these,
/// whose records have long left the CPU's cache.
#[derive(Debug)]
pub(crate) struct Released {
    pub id: AllocationId,
    pub sequence: u64,
    pub released_ms: Option<u64>,
}

/// For an id that the core's own indexes give.
impl Index<&AllocationId> for AllocationTable {
    type Output = Allocation;

    fn index(&self, id: &AllocationId) -> &Allocation {
        self.get(id).expect("an index has only the ids of this table")
    }
}

impl AllocationTable {
    pub fn get(&self, id: &AllocationId) -> Option<&Allocation> {
        self.by_id.get(id).map(|allocation| &**allocation)
    }

    /// The live allocation with a sequence number that the core's own indexes give.
    pub fn live(&self, sequence: u64) -> &Allocation {
        &self[&self.live[&sequence]]
    }

    pub fn get_live(&self, sequence: u64) -> Option<&Allocation> {
        self.live.get(&sequence).map(|id| &self[id])
    }

    /// The live allocations, oldest first, from this sequence number on.
    pub fn live_from(&self, sequence: u64) -> impl Iterator<Item = &Allocation> {
        self.live.range(sequence..).map(|(_, id)| &self[id])
    }

    /// The released allocations, in the order of their release.
    pub fn released(&self) -> impl ExactSizeIterator<Item = &Released> {
        self.released.values()
    }

    /// The highest sequence number so far.
    pub fn last_sequence(&self) -> u64 {
        self.last_sequence
    }

    pub fn last_release_sequence(&self) -> u64 {
        self.released.last_key_value().map_or(0, |(&last, _)| last)
    }

    pub fn insert(&mut self, allocation: Box<Allocation>) {
        let id = allocation.id.clone();
        let Allocation { sequence, released_ms, .. } = *allocation;
        if let Some(release_sequence) = allocation.release_sequence {
            self.released
                .insert(release_sequence, Released { id: id.clone(), sequence, released_ms });
        } else {
            self.live.insert(sequence, id.clone());
        }
        self.last_sequence = self.last_sequence.max(allocation.sequence);
        self.by_id.insert(id, allocation);
    }

    pub fn remove(&mut self, id: &AllocationId) -> Option<Box<Allocation>> {
        let allocation = self.by_id.remove(id)?;
        if let Some(release_sequence) = allocation.release_sequence {
            self.released.remove(&release_sequence);
        } else {
            self.live.remove(&allocation.sequence);
        }
        Some(allocation)
    }
}
