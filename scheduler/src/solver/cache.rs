//! A bounded table of answers that threads share.

use std::hash::Hash;
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustc_hash::FxHashMap;

/// Holds up to `LIMIT` entries, and starts afresh when it is full.
#[derive(Debug)]
pub(super) struct Cache<K, V, const LIMIT: usize> {
    entries: Mutex<FxHashMap<K, V>>,
}

impl<K: Eq + Hash, V: Clone, const LIMIT: usize> Cache<K, V, LIMIT> {
    pub fn new() -> Self {
        Self { entries: Mutex::default() }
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
        entries.insert(key, value);
    }

    #[cfg(test)]
    pub fn len(&self) -> usize {
        self.lock().len()
    }

    /// Ignores poisoning: every entry is complete, so a panic elsewhere leaves the table sound.
    #[inline]
    fn lock(&self) -> MutexGuard<'_, FxHashMap<K, V>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
