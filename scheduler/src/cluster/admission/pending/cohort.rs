//! The pending allocations of which a later one can be granted only if the first can.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Index, IndexMut};

use rustc_hash::FxHashMap;
use slab::Slab;

use super::class::{Class, ClassId};
use crate::cluster::admission::entry::{PendingEntry, QueueKey};
use crate::cluster::admission::quotas::{QueueId, User};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(in crate::cluster::admission) struct CohortId(usize);

impl CohortId {
    /// The id of no cohort.
    pub(super) const PLACEHOLDER: Self = Self(usize::MAX);
}

/// What the allocations of one cohort have in common.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::cluster::admission) struct CohortKey {
    pub(super) class: ClassId,
    pub queue: QueueId,
    /// What each allocation counts against the queue.
    pub charge: usize,
    pub max_run_seconds: Option<u32>,
    /// Whether the allocations are nominees, which wait for their victims or for room elsewhere.
    pub is_nominated: bool,
}

#[derive(Debug)]
pub(in crate::cluster::admission) struct Cohort {
    pub key: CohortKey,
    /// The GPUs of each allocation, in thousandths.
    milligpus: usize,
    /// None is empty.
    pub(super) groups: FxHashMap<User, Group>,
    /// The first allocation of each group that its user's limit does not hold back.
    pub(super) unparked: BTreeMap<QueueKey, User>,
    /// The first of `unparked`, while it is listed in the line.
    pub(super) head: Option<(QueueKey, User)>,
    /// Whether the worklist has the cohort among those that are known not to fit.
    pub(super) is_unfit: bool,
    /// The inventory's count of openings at which the head was last found not to fit.
    pub unfit_at: Cell<Option<u64>>,
}

/// The allocations of one cohort and user.
#[derive(Debug, Default)]
pub(super) struct Group {
    pub keys: BTreeSet<QueueKey>,
    /// Whether the user's limit holds the group back.
    pub is_parked: bool,
}

impl Cohort {
    pub(super) fn is_empty(&self) -> bool {
        self.groups.is_empty()
    }

    pub(super) fn entry<'a>(&self, key: QueueKey, user: &'a User) -> PendingEntry<'a> {
        let CohortKey { queue, charge, max_run_seconds, .. } = self.key;
        PendingEntry { queue, user, charge, milligpus: self.milligpus, key, max_run_seconds }
    }

    /// The head of a cohort that is listed.
    pub fn head(&self) -> PendingEntry<'_> {
        let (key, user) = self.head.as_ref().expect("a listed cohort has a head");
        self.entry(*key, user)
    }
}

#[derive(Debug, Default)]
pub(super) struct Cohorts {
    all: Slab<Cohort>,
    by_key: FxHashMap<CohortKey, CohortId>,
}

impl Index<CohortId> for Cohorts {
    type Output = Cohort;

    fn index(&self, id: CohortId) -> &Cohort {
        &self.all[id.0]
    }
}

impl IndexMut<CohortId> for Cohorts {
    fn index_mut(&mut self, id: CohortId) -> &mut Cohort {
        &mut self.all[id.0]
    }
}

impl Cohorts {
    pub fn find_or_add(&mut self, key: CohortKey, class: &mut Class) -> CohortId {
        *self.by_key.entry(key).or_insert_with(|| {
            let id = CohortId(self.all.insert(Cohort {
                key,
                milligpus: if class.query.gpus == 0 { 0 } else { key.charge },
                groups: FxHashMap::default(),
                unparked: BTreeMap::new(),
                head: None,
                is_unfit: false,
                unfit_at: Cell::new(None),
            }));
            class.cohorts.insert(id);
            id
        })
    }

    pub fn remove(&mut self, id: CohortId) -> Cohort {
        let cohort = self.all.remove(id.0);
        self.by_key.remove(&cohort.key);
        cohort
    }
}
