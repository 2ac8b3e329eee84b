//! The pending allocations that compete for the same nodes, and so share one reservation.
//!
//! A pool is *under review* while its first allocation might get a reservation that it lacks.
//! Otherwise its `blockers` say which reservations must end before it is worth another look.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Index;

use rustc_hash::FxHashMap;
use slab::Slab;

use super::cohort::CohortId;
use super::worklist::Heads;
use crate::Require;
use crate::cluster::admission::entry::QueueKey;
use crate::cluster::admission::quotas::QueueId;
use crate::cluster::model::{Conditions, NodeName};
use crate::cluster::placement::{Inventory, PlacementQuery};
use crate::resources::Slice;
use std::sync::Arc;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct PoolId(usize);

/// All of a query that decides which nodes are of use to it.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
enum PoolKey {
    Pinned(NodeName),
    Unpinned {
        /// Without their levels.
        conditions: Vec<Conditions>,
        require: Option<Require>,
        mig_profile: Option<Arc<str>>,
        /// The GPUs of the smallest node that could hold a container.
        node_size: Option<usize>,
        /// Tells which nodes have too few cores or too little memory for a container.
        too_small: [Option<u16>; 2],
        /// A hash of the names in the node filter.
        filtered_nodes: Option<u64>,
    },
}

impl PoolKey {
    fn of(query: &PlacementQuery, inventory: &Inventory) -> Self {
        if let Some(node) = &query.node {
            return Self::Pinned(node.clone());
        }
        let mut conditions = Vec::new();
        for given in &query.conditions {
            let on_nodes = Conditions { level: None, ..Conditions::clone(given) };
            if on_nodes != Conditions::default() {
                conditions.push(on_nodes);
            }
        }
        let filtered_nodes = query.node_filter.as_ref().map(|filter| {
            let mut hasher = DefaultHasher::new();
            for name in filter.keys() {
                name.hash(&mut hasher);
            }
            hasher.finish()
        });
        let node_size = inventory.smallest_node_size_for(query.gpus);
        let mig_profile = query.slice.as_ref().and_then(Slice::mig_profile).map(Arc::from);
        Self::Unpinned {
            conditions,
            mig_profile,
            require: query.require,
            node_size,
            too_small: inventory.largest_too_small_for(query.amounts),
            filtered_nodes,
        }
    }
}

#[derive(Debug)]
pub(in crate::cluster::admission) struct Pool {
    key: PoolKey,
    classes: usize,
    /// The listed cohorts of each queue, but for those of nominees.
    pub heads: BTreeMap<QueueId, Heads>,
    /// The allocations whose reservations kept the pool from one, or the pool's own holder.
    pub blockers: Vec<u64>,
}

impl Pool {
    /// The node of a pinned pool.
    pub fn node(&self) -> Option<&NodeName> {
        match &self.key {
            PoolKey::Pinned(node) => Some(node),
            PoolKey::Unpinned { .. } => None,
        }
    }
}

#[derive(Debug, Default)]
pub(in crate::cluster::admission) struct Pools {
    all: Slab<Pool>,
    by_key: FxHashMap<PoolKey, PoolId>,
    pub unpinned_under_review: BTreeSet<PoolId>,
    pub pinned_under_review: BTreeSet<PoolId>,
    /// The unpinned pools that have blockers.
    blocked: BTreeSet<PoolId>,
}

impl Index<PoolId> for Pools {
    type Output = Pool;

    fn index(&self, id: PoolId) -> &Pool {
        &self.all[id.0]
    }
}

/// Membership.
impl Pools {
    /// Adds a class to the pool of its query.
    pub(super) fn join(&mut self, query: &PlacementQuery, inventory: &Inventory) -> PoolId {
        let id = *self.by_key.entry(PoolKey::of(query, inventory)).or_insert_with_key(|key| {
            let key = key.clone();
            let pool = Pool { key, classes: 0, heads: BTreeMap::new(), blockers: Vec::new() };
            PoolId(self.all.insert(pool))
        });
        self.all[id.0].classes += 1;
        id
    }

    pub(super) fn leave(&mut self, id: PoolId) {
        self.all[id.0].classes -= 1;
        if self[id].classes == 0 {
            self.end_review(id, Vec::new());
            let pool = self.all.remove(id.0);
            self.by_key.remove(&pool.key);
        }
    }

    /// Follows a change of a cohort's head.
    pub(super) fn replace_head(
        &mut self,
        id: PoolId,
        (queue, cohort): (QueueId, CohortId),
        old: Option<QueueKey>,
        new: Option<QueueKey>,
    ) {
        let pool = &mut self.all[id.0];
        let heads = pool.heads.entry(queue).or_default();
        if let Some(old) = old {
            heads.remove(&old);
        }
        heads.extend(new.map(|new| (new, cohort)));
        if heads.is_empty() {
            pool.heads.remove(&queue);
        }
        self.review(id);
    }
}

/// Reviews.
impl Pools {
    /// Puts a pool under review. With blockers, that asks only whether it can displace one.
    pub fn review(&mut self, id: PoolId) {
        match self[id].key {
            PoolKey::Pinned(_) => self.pinned_under_review.insert(id),
            PoolKey::Unpinned { .. } => self.unpinned_under_review.insert(id),
        };
    }

    /// Puts a pool under review, whatever has blocked it so far.
    pub fn review_afresh(&mut self, id: PoolId) {
        self.all[id.0].blockers.clear();
        self.blocked.remove(&id);
        self.review(id);
    }

    pub fn review_pinned_to(&mut self, node: &NodeName) {
        if let Some(&id) = self.by_key.get(&PoolKey::Pinned(node.clone())) {
            self.review(id);
        }
    }

    /// The unpinned pools that have blockers.
    pub fn blocked(&self) -> impl Iterator<Item = (PoolId, &Pool)> {
        self.blocked.iter().map(|&id| (id, &self[id]))
    }

    /// Reviews the pools that an allocation's reservation has blocked.
    pub fn review_blocked_by(&mut self, holder: u64) {
        let blocked = self.blocked().filter(|(_, pool)| pool.blockers.contains(&holder));
        for id in blocked.map(|(id, _)| id).collect::<Vec<_>>() {
            self.review_afresh(id);
        }
    }

    pub fn end_review(&mut self, id: PoolId, blockers: Vec<u64>) {
        if matches!(self[id].key, PoolKey::Pinned(_)) {
            self.pinned_under_review.remove(&id);
            return;
        }
        self.unpinned_under_review.remove(&id);
        if blockers.is_empty() {
            self.blocked.remove(&id);
        } else {
            self.blocked.insert(id);
        }
        self.all[id.0].blockers = blockers;
    }
}
