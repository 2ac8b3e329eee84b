//! A hash map that grows in small steps.

use std::hash::{BuildHasher, Hash};

use rustc_hash::{FxBuildHasher, FxHashMap};

const SHARDS: usize = 64;

/// A hash map in several tables. A table that fills up rehashes all its keys at once, and every
/// caller of the service waits for that, so no table holds more than a small part of the keys.
#[derive(Debug)]
pub(super) struct ShardedMap<K, V> {
    shards: Box<[FxHashMap<K, V>; SHARDS]>,
}

impl<K, V> Default for ShardedMap<K, V> {
    fn default() -> Self {
        Self { shards: Box::new(std::array::from_fn(|_| FxHashMap::default())) }
    }
}

impl<K: Hash + Eq, V> ShardedMap<K, V> {
    pub fn get(&self, key: &K) -> Option<&V> {
        self.shards[shard_of(key)].get(key)
    }

    pub fn insert(&mut self, key: K, value: V) {
        self.shards[shard_of(&key)].insert(key, value);
    }

    pub fn remove(&mut self, key: &K) -> Option<V> {
        self.shards[shard_of(key)].remove(key)
    }
}

/// Uses the middle bits of the key's hash, because a table uses the lowest and the highest.
fn shard_of(key: &impl Hash) -> usize {
    (FxBuildHasher.hash_one(key) >> 20) as usize % SHARDS
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn similar_keys_spread_over_all_tables_and_are_found_again() {
        let key = |number: usize| format!("{number:016x}");
        let count = 200 * SHARDS;
        let mut map = ShardedMap::default();
        for number in 0..count {
            map.insert(key(number), number);
        }
        assert!(map.shards.iter().all(|table| table.len() < 2 * count / SHARDS));

        for number in 0..count {
            assert_eq!(map.remove(&key(number)), Some(number));
            assert_eq!(map.get(&key(number)), None);
            assert_eq!(map.get(&key(number + 1)).is_some(), number + 1 < count);
        }
    }
}
