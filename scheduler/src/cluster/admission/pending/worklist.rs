//! Which cohorts the scheduling cycle must look at.
//!
//! A cohort starts as *unchecked*. Once the cycle has found that it does not fit, it is *unfit*,
//! and costs nothing until a node of its target opens with enough GPUs and headroom for one of its
//! containers. An unfit cohort that is pinned is in no list: it becomes unchecked again when its
//! own node opens.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use super::class::Class;
use super::cohort::CohortId;
use super::target::TargetId;
use crate::cluster::admission::entry::QueueKey;
use crate::cluster::room_tree::RoomTree;
use crate::resources::{GpuShare, Headroom};

/// Some cohorts, by their heads.
pub(in crate::cluster::admission) type Heads = BTreeMap<QueueKey, CohortId>;

#[derive(Debug, Default)]
pub(in crate::cluster::admission) struct Worklist {
    pub unchecked: Heads,
    /// With what one container of each needs. No map or tree in it is empty.
    unfit: BTreeMap<TargetId, BTreeMap<Likeness, RoomTree<QueueKey, CohortId>>>,
    /// Whether the cycle has found any of the unchecked cohorts not to fit.
    pub has_findings: Cell<bool>,
}

/// The most that any opened node has available.
#[derive(Debug, Clone, Copy, Default)]
pub(in crate::cluster::admission) struct OpenedRoom {
    pub gpus: usize,
    pub headroom: Headroom,
}

/// Which sort of thing a container needs. A tree of one sort has no 0 among its least needs, and so
/// can skip more.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Likeness {
    whole_gpus: usize,
    profiles: u64,
    /// Whether it needs a fraction, GPU memory, cores and host memory.
    needs: [bool; 4],
}

impl Likeness {
    fn of(class: &Class) -> Self {
        let Headroom { amounts, share, gpu_memory_mib, profiles } = class.least.needs();
        let needs = [
            share > GpuShare::NONE,
            gpu_memory_mib > 0,
            amounts.millicpus > 0,
            amounts.host_memory_mib > 0,
        ];
        Self { whole_gpus: class.query.whole_gpus(), profiles, needs }
    }
}

impl Worklist {
    /// Whether the cycle may have anything to look at.
    pub fn has_work(&self, has_opened_nodes: bool) -> bool {
        !self.unchecked.is_empty() || has_opened_nodes && !self.unfit.is_empty()
    }

    /// The unfit cohorts that the opened nodes could help, in several lists that are each in order.
    pub fn unfit_within(
        &self,
        room: &OpenedRoom,
        has_opened: impl Fn(TargetId) -> bool,
    ) -> impl Iterator<Item = impl Iterator<Item = CohortId>> {
        let targets = self.unfit.iter().filter(move |&(&target, _)| has_opened(target));
        let trees = targets.flat_map(|(_, trees)| {
            trees.iter().take_while(|(likeness, _)| likeness.whole_gpus <= room.gpus)
        });
        trees.map(|(_, heads)| heads.matching(|needs| needs.least.is_within(&room.headroom)))
    }

    pub(super) fn insert(&mut self, head: QueueKey, id: CohortId, is_unfit: bool, class: &Class) {
        if !is_unfit {
            self.unchecked.insert(head, id);
        } else if !class.is_pinned() {
            let trees = self.unfit.entry(class.target).or_default();
            trees.entry(Likeness::of(class)).or_default().insert(head, id, class.least.needs());
        }
    }

    pub(super) fn remove(&mut self, head: QueueKey, is_unfit: bool, class: &Class) {
        if !is_unfit {
            self.unchecked.remove(&head);
            return;
        }
        let Entry::Occupied(mut trees) = self.unfit.entry(class.target) else { return };
        let Entry::Occupied(mut heads) = trees.get_mut().entry(Likeness::of(class)) else { return };
        heads.get_mut().remove(&head);
        if heads.get().bounds().is_none() {
            heads.remove();
        }
        if trees.get().is_empty() {
            trees.remove();
        }
    }
}
