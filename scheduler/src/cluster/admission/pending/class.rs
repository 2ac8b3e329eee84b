//! The pending allocations that fit alike, and whether they can ever fit.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::ops::{Index, IndexMut};
use std::sync::Arc;

use rustc_hash::FxHashMap;
use slab::Slab;

use super::cohort::CohortId;
use super::pool::{PoolId, Pools};
use super::target::{TargetId, Targets};
use crate::cluster::admission::quotas::Quotas;
use crate::cluster::model::{AllocationSpec, Conditions, NodeName};
use crate::cluster::multiset::Multiset;
use crate::cluster::placement::{Access, Inventory, NodeChanges, NodeQuery, PlacementQuery};
use crate::resources::Availability;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(in crate::cluster::admission) struct ClassId(usize);

/// What the allocations of one class have in common.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(in crate::cluster::admission) struct ClassKey {
    needs: PlacementQuery,
    holds_out: bool,
    /// Preferences decide what fits only while an allocation holds out. Otherwise this is `None`.
    prefers: Option<Arc<Conditions>>,
}

impl ClassKey {
    pub fn of(spec: &AllocationSpec, holds_out: bool, quotas: &Quotas) -> Self {
        let mut needs = PlacementQuery::of(spec);
        needs.barred_models = quotas.always_barred_models(quotas.queue_of(spec), spec.milligpus());
        let prefers = if holds_out { spec.prefers.clone() } else { None };
        Self { needs, holds_out, prefers }
    }

    /// What will do for the class in the present cluster.
    pub fn into_query(self, inventory: &Inventory) -> PlacementQuery {
        let mut query = self.needs;
        if self.holds_out {
            inventory.add_hold_out(&mut query, self.prefers.as_deref());
        }
        query
    }
}

/// The pending allocations that fit alike.
#[derive(Debug)]
pub(in crate::cluster::admission) struct Class {
    key: Arc<ClassKey>,
    /// What will do for the class in the present cluster.
    pub query: PlacementQuery,
    /// The query's [least question](PlacementQuery::least_on_one_node).
    pub least: NodeQuery,
    pub pool: PoolId,
    pub(super) target: TargetId,
    pub(super) cohorts: BTreeSet<CohortId>,
    /// Whether the class would fit on the nodes that take jobs, if those were empty.
    pub can_ever_fit: bool,
    /// Up to this count of [`Classes::losses`], a class that can fit is sure to.
    sure_until: u64,
    /// The inventory's count of openings at which no opened node was of use to the class.
    pub unhelped_at: Cell<Option<u64>>,
}

impl Class {
    pub fn holds_out(&self) -> bool {
        self.key.holds_out
    }

    pub fn is_pinned(&self) -> bool {
        self.query.node.is_some()
    }
}

/// All classes. Whether each can ever fit is kept up to date without asking each at every change:
/// a class with 500 nodes to spare is asked again only after 500 nodes have lost something.
#[derive(Debug, Default)]
pub(super) struct Classes {
    all: Slab<Class>,
    by_key: FxHashMap<Arc<ClassKey>, ClassId>,
    pub targets: Targets,
    /// The sum of all [`NodeChanges::losses`].
    losses: u64,
    /// The unpinned classes that can fit, by [`Class::sure_until`].
    fitting: BTreeSet<(u64, ClassId)>,
    /// The unpinned classes that cannot.
    never_fitting: BTreeSet<ClassId>,
    holding_out: BTreeSet<ClassId>,
    /// The whole GPUs of each class's containers.
    container_sizes: Multiset<usize>,
    /// The pinned classes, by their node.
    pinned: FxHashMap<NodeName, BTreeSet<ClassId>>,
}

impl Index<ClassId> for Classes {
    type Output = Class;

    fn index(&self, id: ClassId) -> &Class {
        &self.all[id.0]
    }
}

impl IndexMut<ClassId> for Classes {
    fn index_mut(&mut self, id: ClassId) -> &mut Class {
        &mut self.all[id.0]
    }
}

impl Classes {
    /// Whether this many GPUs on one node are enough for a container of any class.
    pub fn has_container_within(&self, gpus: usize) -> bool {
        self.container_sizes.lowest().is_some_and(|&smallest| smallest <= gpus)
    }

    pub fn pinned_to(&self, node: &NodeName) -> impl Iterator<Item = ClassId> {
        self.pinned.get(node).into_iter().flatten().copied()
    }

    pub fn find_or_add(
        &mut self,
        key: ClassKey,
        inventory: &Inventory,
        pools: &mut Pools,
    ) -> ClassId {
        if let Some(&id) = self.by_key.get(&key) {
            return id;
        }
        let query = key.clone().into_query(inventory);
        let id = ClassId(self.all.vacant_key());
        if let Some(node) = &query.node {
            self.pinned.entry(node.clone()).or_default().insert(id);
        }
        if key.holds_out {
            self.holding_out.insert(id);
        }
        self.container_sizes.insert(query.whole_gpus());
        let key = Arc::new(key);
        self.by_key.insert(Arc::clone(&key), id);
        self.all.insert(Class {
            target: self.targets.join(&key.needs),
            key,
            least: query.least_on_one_node(),
            pool: pools.join(&query, inventory),
            query,
            cohorts: BTreeSet::new(),
            can_ever_fit: false,
            sure_until: 0,
            unhelped_at: Cell::new(None),
        });
        self.review(id, inventory);
        id
    }

    pub fn remove(&mut self, id: ClassId, pools: &mut Pools) {
        let class = self.all.remove(id.0);
        self.by_key.remove(&class.key);
        self.container_sizes.remove(class.query.whole_gpus());
        self.fitting.remove(&(class.sure_until, id));
        self.never_fitting.remove(&id);
        self.holding_out.remove(&id);
        self.targets.leave(class.target);
        pools.leave(class.pool);
        if let Some(node) = &class.query.node
            && let Some(on_node) = self.pinned.get_mut(node)
        {
            on_node.remove(&id);
            if on_node.is_empty() {
                self.pinned.remove(node);
            }
        }
    }

    /// Follows some changes to the nodes. Returns the classes that ask for something else than
    /// before, or that can now fit, or no longer.
    pub fn follow(&mut self, changes: &NodeChanges, inventory: &Inventory) -> Vec<ClassId> {
        let mut changed = Vec::new();
        if changes.ideals || changes.domains {
            changed = self.update_hold_outs(inventory);
        }
        self.losses += changes.losses;
        let mut concerned = self.concerned_by(changes, inventory);
        concerned.extend(&changed);
        for id in concerned {
            let could_fit = self[id].can_ever_fit;
            self.review(id, inventory);
            if self[id].can_ever_fit != could_fit || changes.domains {
                changed.push(id);
            }
        }
        changed
    }

    /// Brings the classes that hold out in line with what an empty cluster now offers, and returns
    /// those that have changed.
    fn update_hold_outs(&mut self, inventory: &Inventory) -> Vec<ClassId> {
        let mut changed = Vec::new();
        for &id in &self.holding_out {
            let class = &mut self.all[id.0];
            let query = ClassKey::clone(&class.key).into_query(inventory);
            if query != class.query {
                class.least = query.least_on_one_node();
                class.query = query;
                class.unhelped_at.set(None);
                changed.push(id);
            }
        }
        changed
    }

    /// The classes for which some changes may have decided whether they can ever fit.
    fn concerned_by(&self, changes: &NodeChanges, inventory: &Inventory) -> Vec<ClassId> {
        if changes.domains {
            return self.all.iter().map(|(id, _)| ClassId(id)).collect();
        }
        let mut concerned = Vec::new();
        let unsure = self.fitting.iter().take_while(|(until, _)| *until < self.losses);
        concerned.extend(unsure.map(|&(_, id)| id));
        concerned.extend(changes.lasting.iter().flat_map(|name| self.pinned_to(name)));

        let nodes = changes.lasting.iter().filter_map(|name| inventory.get(name));
        let nodes: Vec<_> = nodes.filter(|node| node.closure().is_none()).collect();
        if nodes.is_empty() {
            return concerned;
        }
        for &id in &self.never_fitting {
            let least = &self[id].least;
            if nodes.iter().any(|node| least.score(node, Availability::Eventually).is_ok()) {
                concerned.push(id);
            }
        }
        concerned
    }

    /// Works out whether a class can ever fit.
    fn review(&mut self, id: ClassId, inventory: &Inventory) {
        let class = &mut self.all[id.0];
        let spare_nodes = inventory.spare_nodes(&class.query, Access::Eventually);
        class.can_ever_fit = spare_nodes.is_some();
        if class.is_pinned() {
            return;
        }
        self.fitting.remove(&(class.sure_until, id));
        self.never_fitting.remove(&id);
        match spare_nodes {
            Some(spare_nodes) => {
                class.sure_until = self.losses + spare_nodes as u64;
                self.fitting.insert((class.sure_until, id));
            }
            None => {
                self.never_fitting.insert(id);
            }
        }
    }
}
