//! An ordered map that finds the entries with enough headroom, or with small enough needs, without
//! looking at the others.
//!
//! It is a treap. Each branch knows the least and the most of each number below it, so a search
//! skips the branches that cannot have a match.

use std::hash::{BuildHasher, Hash};

use rustc_hash::FxBuildHasher;
use smallvec::SmallVec;

use crate::resources::Headroom;

#[derive(Debug, Clone)]
pub(crate) struct RoomTree<K, V> {
    root: Link<K, V>,
}

type Link<K, V> = Option<Box<Branch<K, V>>>;

/// The least and the most of each number among some entries.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Bounds {
    pub least: Headroom,
    pub most: Headroom,
}

impl Bounds {
    fn of(headroom: Headroom) -> Self {
        Self { least: headroom, most: headroom }
    }
}

#[derive(Debug, Clone)]
struct Branch<K, V> {
    key: K,
    value: V,
    own: Headroom,
    /// Of this entry and all below it.
    bounds: Bounds,
    /// A hash of the key. None below is higher, which keeps the tree shallow.
    height: u64,
    before: Link<K, V>,
    after: Link<K, V>,
}

impl<K, V> Default for RoomTree<K, V> {
    fn default() -> Self {
        Self { root: None }
    }
}

impl<K: Ord + Hash, V: Copy> RoomTree<K, V> {
    /// `None` if there is no entry.
    pub fn bounds(&self) -> Option<&Bounds> {
        Some(&self.root.as_ref()?.bounds)
    }

    /// Adds an entry whose key is new.
    pub fn insert(&mut self, key: K, value: V, own: Headroom) {
        // A second round mixes the bits of keys that merely count up.
        let hash = FxBuildHasher.hash_one(&key);
        let height = FxBuildHasher.hash_one(hash ^ (hash >> 29));
        let bounds = Bounds::of(own);
        let entry = Branch { key, value, own, bounds, height, before: None, after: None };
        insert(&mut self.root, Box::new(entry));
    }

    pub fn remove(&mut self, key: &K) {
        remove(&mut self.root, key);
    }

    /// The values of the entries that match, in order of key. `may_match` must hold of the bounds
    /// of any entries among which one matches.
    pub fn matching(&self, may_match: impl Fn(&Bounds) -> bool) -> impl Iterator<Item = V> {
        self.matching_entries(may_match).map(|(value, _)| value)
    }

    /// The same as [`Self::matching`], with each entry's headroom.
    pub fn matching_entries(
        &self,
        may_match: impl Fn(&Bounds) -> bool,
    ) -> impl Iterator<Item = (V, &Headroom)> {
        let mut ahead = SmallVec::<[&Branch<K, V>; 16]>::new();
        let mut unvisited = self.root.as_deref();
        std::iter::from_fn(move || {
            loop {
                while let Some(branch) = unvisited.filter(|branch| may_match(&branch.bounds)) {
                    ahead.push(branch);
                    unvisited = branch.before.as_deref();
                }
                let branch = ahead.pop()?;
                unvisited = branch.after.as_deref();
                if may_match(&Bounds::of(branch.own)) {
                    return Some((branch.value, &branch.own));
                }
            }
        })
    }
}

impl<K, V> Branch<K, V> {
    fn update_bounds(&mut self) {
        let mut bounds = Bounds::of(self.own);
        for child in self.before.iter().chain(&self.after) {
            bounds.least = bounds.least.least(child.bounds.least);
            bounds.most = bounds.most.most(child.bounds.most);
        }
        self.bounds = bounds;
    }
}

fn insert<K: Ord, V>(link: &mut Link<K, V>, mut entry: Box<Branch<K, V>>) {
    match link {
        Some(branch) if branch.height >= entry.height => {
            let side = if entry.key < branch.key { &mut branch.before } else { &mut branch.after };
            insert(side, entry);
            branch.update_bounds();
        }
        _ => {
            (entry.before, entry.after) = split(link.take(), &entry.key);
            entry.update_bounds();
            *link = Some(entry);
        }
    }
}

fn remove<K: Ord, V>(link: &mut Link<K, V>, key: &K) {
    let Some(branch) = link else { return };
    if *key == branch.key {
        *link = join(branch.before.take(), branch.after.take());
        return;
    }
    remove(if *key < branch.key { &mut branch.before } else { &mut branch.after }, key);
    branch.update_bounds();
}

/// The entries before a key, and the others.
fn split<K: Ord, V>(link: Link<K, V>, key: &K) -> (Link<K, V>, Link<K, V>) {
    let Some(mut branch) = link else { return (None, None) };
    if branch.key < *key {
        let (before, after) = split(branch.after.take(), key);
        branch.after = before;
        branch.update_bounds();
        (Some(branch), after)
    } else {
        let (before, after) = split(branch.before.take(), key);
        branch.before = after;
        branch.update_bounds();
        (before, Some(branch))
    }
}

/// Joins two trees. All keys of the first are before those of the second.
fn join<K, V>(first: Link<K, V>, second: Link<K, V>) -> Link<K, V> {
    match (first, second) {
        (Some(mut first), Some(second)) if first.height >= second.height => {
            first.after = join(first.after.take(), Some(second));
            first.update_bounds();
            Some(first)
        }
        (first, Some(mut second)) => {
            second.before = join(first, second.before.take());
            second.update_bounds();
            Some(second)
        }
        (first, None) => first,
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::collections::BTreeMap;

    use super::*;
    use crate::resources::Amounts;

    fn room(millicpus: u64, host_memory_mib: u64) -> Headroom {
        Headroom { amounts: Amounts { millicpus, host_memory_mib }, ..Headroom::default() }
    }

    #[test]
    fn a_search_finds_what_a_scan_does() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut tree = RoomTree::default();
        let mut plain = BTreeMap::new();
        for _ in 0..2000 {
            let key = rng.u32(..200);
            let some = room(rng.u64(..100), rng.u64(..100));
            if plain.remove(&key).is_some() {
                tree.remove(&key);
            } else {
                plain.insert(key, some);
                tree.insert(key, key, some);
            }
            let larger = plain.iter().filter(|(_, own)| some.is_within(own)).map(|(&key, _)| key);
            assert!(tree.matching(|bounds| some.is_within(&bounds.most)).eq(larger));
            let smaller = plain.iter().filter(|(_, own)| own.is_within(&some)).map(|(&key, _)| key);
            assert!(tree.matching(|bounds| bounds.least.is_within(&some)).eq(smaller));
        }
    }

    #[test]
    fn a_search_for_one_of_many_looks_at_few() {
        let mut tree = RoomTree::default();
        for key in 0..20_000_u32 {
            tree.insert(key, key, room(u64::from(key == 12_345), 0));
        }
        let looks = Cell::new(0);
        let found = tree.matching(|bounds| {
            looks.update(|count| count + 1);
            bounds.most.amounts.millicpus > 0
        });
        assert!(found.eq([12_345]));
        assert!(looks.get() < 120, "{}", looks.get());
    }
}
