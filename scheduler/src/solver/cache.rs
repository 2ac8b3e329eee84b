//! A bounded table of answers that threads share.

use std::hash::Hash;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustc_hash::FxHashMap;

/// The memory that some caches take together, in bytes.
pub(super) type SharedBytes = Arc<AtomicUsize>;

/// Holds up to `LIMIT` entries, and starts afresh when it is full.
#[derive(Debug)]
pub(super) struct Cache<K, V, const LIMIT: usize> {
    entries: Mutex<FxHashMap<K, V>>,
    shared_bytes: SharedBytes,
}

impl<K, V, const LIMIT: usize> Cache<K, V, LIMIT> {
    /// Gives all the memory back.
    pub fn clear(&self) {
        let entries = std::mem::take(&mut *self.lock());
        self.shared_bytes.fetch_sub(bytes_of(&entries), Relaxed);
    }

    /// Ignores poisoning: every entry is complete, so a panic elsewhere leaves the table sound.
    #[inline]
    fn lock(&self) -> MutexGuard<'_, FxHashMap<K, V>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<K, V, const LIMIT: usize> Drop for Cache<K, V, LIMIT> {
    fn drop(&mut self) {
        self.clear();
    }
}

/// No entry is ever removed by itself, so the capacity changes only when the table grows.
fn bytes_of<K, V>(entries: &FxHashMap<K, V>) -> usize {
    entries.capacity() * size_of::<(K, V)>()
}

impl<K: Eq + Hash, V: Clone, const LIMIT: usize> Cache<K, V, LIMIT> {
    pub fn new(shared_bytes: &SharedBytes) -> Self {
        Self { entries: Mutex::default(), shared_bytes: Arc::clone(shared_bytes) }
    }

    #[inline]
    pub fn get(&self, key: &K) -> Option<V> {
        self.lock().get(key).cloned()
    }

    pub fn insert(&self, key: K, value: V) {
        let mut entries = self.lock();
        if entries.len() == LIMIT {
            entries.clear();
        }
        let bytes_before = bytes_of(&entries);
        entries.insert(key, value);
        self.shared_bytes.fetch_add(bytes_of(&entries) - bytes_before, Relaxed);
    }

    #[cfg(test)]
    pub fn len(&self) -> usize {
        self.lock().len()
    }
}
