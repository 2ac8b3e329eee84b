//! Keeps one copy of equal node filters. A filter can name every node, and gangs of like pods have
//! the same one.

use std::hash::BuildHasher;
use std::sync::{Arc, Weak};

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::external_gang::NodeFilter;

#[derive(Debug, Default)]
pub(crate) struct SharedFilters {
    by_hash: FxHashMap<u64, Weak<NodeFilter>>,
}

impl SharedFilters {
    /// Replaces a filter by an equal one that is in use already, if there is one.
    pub fn share(&mut self, filter: &mut Arc<NodeFilter>) {
        // Drop the entries of unused filters before the map would grow.
        if self.by_hash.len() == self.by_hash.capacity() {
            self.by_hash.retain(|_, known| known.strong_count() > 0);
        }
        let known = self.by_hash.entry(FxBuildHasher.hash_one(&**filter)).or_default();
        match known.upgrade() {
            Some(equal) if equal == *filter => *filter = equal,
            _ => *known = Arc::downgrade(filter),
        }
    }
}
