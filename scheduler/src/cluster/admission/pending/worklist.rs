//! Which cohorts the scheduling cycle must look at.
//!
//! A cohort starts as *unchecked*. Once the cycle has found that it does not fit, it is *unfit*,
//! and costs nothing until a node opens with enough GPUs for one of its containers. An unfit cohort
//! that is pinned is in no list: it becomes unchecked again when its own node opens.

use std::cell::Cell;
use std::collections::BTreeMap;

use super::class::Class;
use super::cohort::CohortId;
use crate::cluster::admission::entry::QueueKey;

/// Some cohorts, by their heads.
pub(in crate::cluster::admission) type Heads = BTreeMap<QueueKey, CohortId>;

#[derive(Debug, Default)]
pub(in crate::cluster::admission) struct Worklist {
    pub unchecked: Heads,
    /// By the GPUs of one container.
    unfit: BTreeMap<usize, Heads>,
    /// Whether the cycle has found any of the unchecked cohorts not to fit.
    pub has_findings: Cell<bool>,
}

impl Worklist {
    /// Whether the cycle has anything to look at, if no opened node has more than this many GPUs.
    pub fn has_work(&self, opened_gpus: usize) -> bool {
        !self.unchecked.is_empty() || self.unfit_up_to(opened_gpus).any(|heads| !heads.is_empty())
    }

    /// The unfit cohorts that this many GPUs on one node could help.
    pub fn unfit_up_to(&self, gpus: usize) -> impl Iterator<Item = &Heads> {
        self.unfit.range(..=gpus).map(|(_, heads)| heads)
    }

    pub(super) fn insert(&mut self, head: QueueKey, id: CohortId, is_unfit: bool, class: &Class) {
        if !is_unfit {
            self.unchecked.insert(head, id);
        } else if !class.is_pinned() {
            self.unfit.entry(class.query.gpus).or_default().insert(head, id);
        }
    }

    pub(super) fn remove(&mut self, head: QueueKey, is_unfit: bool, class: &Class) {
        if !is_unfit {
            self.unchecked.remove(&head);
        } else if let Some(heads) = self.unfit.get_mut(&class.query.gpus) {
            heads.remove(&head);
        }
    }
}
