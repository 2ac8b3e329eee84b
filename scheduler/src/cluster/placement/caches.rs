//! The caches of placement, under one bound on their memory. Each can be made again from the nodes,
//! and dropping one changes no decision.

use std::cell::RefCell;

use rustc_hash::FxHashMap;

use super::index::{Answers, Selections};
use super::inventory::Inventory;
use super::query::{Ideal, PlacementQuery};

/// The bound on all caches together, those of the nodes' solvers included.
const MAX_CACHE_BYTES: usize = 64 << 20;
/// A query has its conditions on the heap.
const BYTES_PER_IDEAL: usize = 2 * size_of::<(PlacementQuery, Option<IdealPlacement>)>() + 256;

#[derive(Debug)]
pub(super) struct Caches {
    pub max_bytes: usize,
    pub answers: RefCell<Answers>,
    pub selections: RefCell<Selections>,
    pub ideals: RefCell<FxHashMap<PlacementQuery, Option<IdealPlacement>>>,
}

impl Default for Caches {
    fn default() -> Self {
        Self {
            max_bytes: MAX_CACHE_BYTES,
            answers: RefCell::default(),
            selections: RefCell::default(),
            ideals: RefCell::default(),
        }
    }
}

/// What an empty cluster offers a query, and what that proves.
#[derive(Debug, Clone, Copy)]
pub(super) struct IdealPlacement {
    pub ideal: Ideal,
    /// The candidates for which no placement can cost less.
    pub floor_of: Option<FloorScope>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct FloorScope {
    pub tier: usize,
    pub simulated: bool,
}

#[derive(Clone, Copy)]
enum Cache {
    Answers,
    Selections,
    Ideals,
    StateIds,
    Solvers,
}

impl Cache {
    const ALL: [Self; 5] =
        [Self::Answers, Self::Selections, Self::Ideals, Self::StateIds, Self::Solvers];
}

impl Inventory {
    /// About how much memory the caches take.
    pub(super) fn cache_bytes(&self) -> usize {
        Cache::ALL.into_iter().map(|cache| self.bytes_of(cache)).sum()
    }

    /// Shrinks the largest cache, until all together are within their bound.
    pub(super) fn trim_caches(&self) {
        while self.cache_bytes() > self.caches.max_bytes {
            let largest = Cache::ALL.into_iter().max_by_key(|&cache| self.bytes_of(cache));
            match largest.expect("there are caches") {
                Cache::Answers => drop(self.caches.answers.take()),
                Cache::Selections => self.caches.selections.borrow_mut().drop_oldest(),
                Cache::Ideals => drop(self.caches.ideals.take()),
                Cache::StateIds => self.index.state_ids.borrow_mut().clear(),
                Cache::Solvers => self.solvers.clear_caches(),
            }
        }
    }

    fn bytes_of(&self, cache: Cache) -> usize {
        match cache {
            Cache::Answers => self.caches.answers.borrow().bytes(),
            Cache::Selections => self.caches.selections.borrow().bytes(),
            Cache::Ideals => self.caches.ideals.borrow().len() * BYTES_PER_IDEAL,
            Cache::StateIds => self.index.state_ids.borrow().bytes(),
            Cache::Solvers => self.solvers.cache_bytes(),
        }
    }

    /// What an empty cluster offers a query: from the cache, or else from `find`.
    pub(super) fn cached_ideal(
        &self,
        query: &PlacementQuery,
        find: impl FnOnce() -> Option<IdealPlacement>,
    ) -> Option<IdealPlacement> {
        // A node filter is large and soon replaced, and one node is asked as quickly as the cache.
        if query.node_filter.is_some() || query.node.is_some() {
            return find();
        }
        if let Some(&ideal) = self.caches.ideals.borrow().get(query) {
            return ideal;
        }
        let ideal = find();
        self.caches.ideals.borrow_mut().insert(query.clone(), ideal);
        ideal
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use tightknit_topology::Topology;

    use super::*;
    use crate::GpuSet;
    use crate::cluster::model::{AllocationSpec, Conditions, NodeName, NodeSettings};
    use crate::cluster::placement::Access;

    /// The costs of many kinds of request on 200 nodes, and the most that the caches held.
    fn place_many(max_bytes: usize) -> (Vec<Option<u64>>, usize) {
        let mut inventory = Inventory::default();
        inventory.caches.max_bytes = max_bytes;
        for number in 0..200_usize {
            let name = NodeName::new(&format!("n{number}")).unwrap();
            inventory.register(name.clone(), Arc::new(Topology::simulated_mesh()));
            let id = inventory.id(&name).unwrap();
            let labels = [("pool".into(), (number % 20).to_string())].into();
            inventory.set_settings(id, NodeSettings { labels, ..NodeSettings::default() });
            let taken = GpuSet::from_indices((0..8).filter(|gpu| number >> gpu & 1 == 1)).unwrap();
            inventory.update(id, |node| node.gpus.allocated = taken);
        }

        let mut costs = Vec::new();
        let mut most_bytes = 0;
        for kind in 0..160_usize {
            let labels = [("pool".into(), (kind / 8).to_string())].into();
            let needs = Some(Arc::new(Conditions { labels, ..Conditions::default() }));
            let query =
                PlacementQuery::of(&AllocationSpec { needs, ..AllocationSpec::new(1 + kind % 8) });
            costs.push(
                inventory.find(&query, Access::INCLUDING_RESERVED).map(|found| found.cost.value),
            );
            inventory.trim_caches();
            most_bytes = most_bytes.max(inventory.cache_bytes());
        }
        (costs, most_bytes)
    }

    #[test]
    fn a_tight_bound_holds_and_changes_no_answer() {
        let (costs, most_bytes) = place_many(usize::MAX);
        let (costs_when_tight, most_bytes_when_tight) = place_many(most_bytes / 10);
        assert!(most_bytes_when_tight <= most_bytes / 10);
        assert_eq!(costs_when_tight, costs);
    }
}
