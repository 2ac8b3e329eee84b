//! The secret and the idempotency key of each allocation, which the core does not know.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tightknit_scheduler::cluster::AllocationId;

use super::short_ids::ShortIds;

#[derive(Clone)]
pub(crate) struct AllocationKeys {
    /// Admits a rank to the allocation's clique.
    pub secret: String,
    /// The key of the request that made the allocation.
    pub idempotency_key: Option<Arc<str>>,
}

pub(super) const ID_DIGITS: usize = 16;

/// Whether a text has the form of the ids that the ledger gives to allocations.
pub(crate) fn is_allocation_id(text: &str) -> bool {
    text.len() == ID_DIGITS && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Has an entry for every allocation that the core remembers.
#[derive(Default)]
pub(super) struct KeyIndex {
    by_allocation: BTreeMap<AllocationId, AllocationKeys>,
    by_idempotency_key: BTreeMap<Arc<str>, AllocationId>,
    pub short_ids: ShortIds,
}

impl KeyIndex {
    /// A new id: eight hexadecimal digits of the time, in steps of 64 ms, and eight random ones.
    /// The time comes first so that the records of one batch share a few pages of the store.
    pub fn unused_id(&self, now: Duration) -> AllocationId {
        let time = (now.as_millis() / 64) as u32;
        loop {
            let id = AllocationId::from(format!("{time:08x}{:08x}", fastrand::u32(..)));
            if !self.short_ids.is_taken(&id) {
                return id;
            }
        }
    }

    pub fn insert(&mut self, id: AllocationId, keys: AllocationKeys) {
        if let Some(key) = &keys.idempotency_key {
            self.by_idempotency_key.insert(Arc::clone(key), id.clone());
        }
        self.short_ids.insert(&id);
        self.by_allocation.insert(id, keys);
    }

    pub fn remove(&mut self, id: &AllocationId) {
        self.short_ids.remove(id);
        if let Some(keys) = self.by_allocation.remove(id)
            && let Some(key) = keys.idempotency_key
        {
            self.by_idempotency_key.remove(&key);
        }
    }

    /// The keys of an allocation, which must be one that the core remembers.
    pub fn of(&self, id: &AllocationId) -> &AllocationKeys {
        &self.by_allocation[id]
    }

    /// The allocation that a request with this idempotency key made.
    pub fn find(&self, idempotency_key: &str) -> Option<&AllocationId> {
        self.by_idempotency_key.get(idempotency_key)
    }
}
