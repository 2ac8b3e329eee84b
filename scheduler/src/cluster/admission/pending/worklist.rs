//! Which cohorts the scheduling cycle must look at.
//!
//! A cohort starts as *unchecked*. Once the cycle has found that it does not fit, it is *unfit*,
//! and costs nothing until a node opens with enough GPUs and headroom for one of its containers. An
//! unfit cohort that is pinned is in no list: it becomes unchecked again when its own node opens.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use itertools::Either;

use super::class::Class;
use super::cohort::CohortId;
use crate::cluster::admission::entry::QueueKey;
use crate::cluster::room_tree::RoomTree;
use crate::resources::{GpuShare, Headroom};

/// Some cohorts, by their heads.
pub(in crate::cluster::admission) type Heads = BTreeMap<QueueKey, CohortId>;

#[derive(Debug, Default)]
pub(in crate::cluster::admission) struct Worklist {
    pub unchecked: Heads,
    /// Those that ask for whole GPUs alone, by the GPUs of one container.
    unfit: BTreeMap<usize, Heads>,
    /// The others, with what one container needs.
    unfit_with_parts: BTreeMap<Likeness, RoomTree<QueueKey, CohortId>>,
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
    pub fn has_work(&self, opened: Option<&OpenedRoom>) -> bool {
        let could_be_helped = |room: &OpenedRoom| {
            let has_plain = self.unfit.range(..=room.gpus).any(|(_, heads)| !heads.is_empty());
            has_plain || !self.unfit_with_parts.is_empty()
        };
        !self.unchecked.is_empty() || opened.is_some_and(could_be_helped)
    }

    /// The unfit cohorts that the opened nodes could help, in several lists that are each in order.
    pub fn unfit_within(
        &self,
        room: &OpenedRoom,
    ) -> impl Iterator<Item = impl Iterator<Item = CohortId>> {
        let plain = self.unfit.range(..=room.gpus).map(|(_, heads)| heads.values().copied());
        let with_parts = self.unfit_with_parts.iter();
        let with_parts = with_parts
            .take_while(|(likeness, _)| likeness.whole_gpus <= room.gpus)
            .map(|(_, heads)| heads.matching(|needs| needs.least.is_within(&room.headroom)));
        plain.map(Either::Left).chain(with_parts.map(Either::Right))
    }

    pub(super) fn insert(&mut self, head: QueueKey, id: CohortId, is_unfit: bool, class: &Class) {
        if !is_unfit {
            self.unchecked.insert(head, id);
            return;
        }
        if class.is_pinned() {
            return;
        }
        if class.query.is_plain() {
            self.unfit.entry(class.query.gpus).or_default().insert(head, id);
        } else {
            let heads = self.unfit_with_parts.entry(Likeness::of(class)).or_default();
            heads.insert(head, id, class.least.needs());
        }
    }

    pub(super) fn remove(&mut self, head: QueueKey, is_unfit: bool, class: &Class) {
        if !is_unfit {
            self.unchecked.remove(&head);
        } else if class.query.is_plain() {
            if let Some(heads) = self.unfit.get_mut(&class.query.gpus) {
                heads.remove(&head);
            }
        } else if let Entry::Occupied(mut heads) = self.unfit_with_parts.entry(Likeness::of(class))
        {
            heads.get_mut().remove(&head);
            if heads.get().bounds().is_none() {
                heads.remove();
            }
        }
    }
}
