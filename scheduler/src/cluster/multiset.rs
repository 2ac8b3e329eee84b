//! An ordered set that counts how often it has each value.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

#[derive(Debug)]
pub(super) struct Multiset<T> {
    counts: BTreeMap<T, usize>,
}

impl<T> Default for Multiset<T> {
    fn default() -> Self {
        Self { counts: BTreeMap::new() }
    }
}

impl<T: Ord> Multiset<T> {
    pub fn insert(&mut self, value: T) {
        *self.counts.entry(value).or_default() += 1;
    }

    /// Removes one occurrence of a value.
    pub fn remove(&mut self, value: T) {
        if let Entry::Occupied(mut count) = self.counts.entry(value) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
    }

    /// The set's own copy of a value.
    pub fn get(&self, value: &T) -> Option<&T> {
        self.counts.get_key_value(value).map(|(own, _)| own)
    }

    /// Each value once, lowest first.
    pub fn distinct(&self) -> impl ExactSizeIterator<Item = &T> {
        self.counts.keys()
    }

    /// The lowest value that is at least `least`.
    pub fn lowest_from(&self, least: T) -> Option<&T> {
        self.counts.range(least..).next().map(|(value, _)| value)
    }

    /// The highest value that is less than `limit`.
    pub fn highest_below(&self, limit: T) -> Option<&T> {
        self.counts.range(..limit).next_back().map(|(value, _)| value)
    }

    pub fn lowest(&self) -> Option<&T> {
        self.counts.first_key_value().map(|(value, _)| value)
    }

    pub fn highest(&self) -> Option<&T> {
        self.counts.last_key_value().map(|(value, _)| value)
    }
}
