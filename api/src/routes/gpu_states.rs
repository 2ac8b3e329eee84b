//! Sorts a node's GPUs into the states that the overview counts.

use serde::{Deserialize, Serialize};
use tightknit_scheduler::GpuSet;
use tightknit_scheduler::cluster::{NodeAdmission, NodeStatus};
use tightknit_topology::Withheld;
use utoipa::ToSchema;

/// What a GPU is doing. A `stranded` GPU is free on a partly used node. A `closed` GPU is in MIG
/// mode, or unused on a node that takes no job.
///
/// Four states are given only with `detailed`. A `reserved` GPU is kept for a waiting allocation.
/// An `idle` one is held but does no work. A `sliced` one has fractions or MIG instances. A
/// `silent` one is on a node whose agent does not report.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub(super) enum GpuState {
    Free,
    Stranded,
    Busy,
    Faulty,
    Closed,
    Reserved,
    Idle,
    Sliced,
    Silent,
}

impl GpuState {
    /// The states of release 0.1.0. Its clients expect every GPU to be in one of them.
    pub const BASIC: &[Self] =
        &[Self::Free, Self::Stranded, Self::Busy, Self::Faulty, Self::Closed];
    pub const ALL: &[Self] = &[
        Self::Free,
        Self::Stranded,
        Self::Busy,
        Self::Faulty,
        Self::Closed,
        Self::Reserved,
        Self::Idle,
        Self::Sliced,
        Self::Silent,
    ];
}

/// A node's GPUs, each in exactly one state. The array is indexed by [`GpuState`].
pub(super) struct GpusByState([GpuSet; GpuState::ALL.len()]);

impl GpusByState {
    /// Uses only the states of [`GpuState::BASIC`].
    pub fn basic(node: &NodeStatus) -> Self {
        let usage = node.usage();
        // A GPU is withheld because it is in MIG mode, or because the driver has lost it.
        let lost = set_of(usage.withheld.iter().filter(|&gpu| is_lost(node, gpu)));
        let busy = usage.allocated | usage.held_back | usage.busy;
        let stranded = if busy.is_empty() { GpuSet::EMPTY } else { usage.free };

        let mut gpus = Self([GpuSet::EMPTY; GpuState::ALL.len()]);
        gpus.0[GpuState::Free as usize] = usage.free - stranded;
        gpus.0[GpuState::Stranded as usize] = stranded;
        gpus.0[GpuState::Busy as usize] = busy;
        gpus.0[GpuState::Faulty as usize] = usage.faulty | lost;
        gpus.0[GpuState::Closed as usize] = usage.closed | (usage.withheld - lost);
        gpus
    }

    /// Uses all the states.
    pub fn detailed(node: &NodeStatus) -> Self {
        let mut gpus = Self::basic(node);
        if node.health.silent {
            // What these GPUs do now is not known.
            gpus.move_to(GpuState::Silent, node.solver.gpus());
            return gpus;
        }
        let free = gpus.get(GpuState::Free) | gpus.get(GpuState::Stranded);
        gpus.move_to(GpuState::Reserved, node.reserved & free);
        gpus.move_to(GpuState::Sliced, sliced_gpus(node));
        for held in &node.idle {
            gpus.move_to(GpuState::Idle, held.gpus);
        }
        gpus
    }

    pub fn get(&self, state: GpuState) -> GpuSet {
        self.0[state as usize]
    }

    pub fn state_of(&self, gpu: usize) -> Option<GpuState> {
        GpuState::ALL.iter().copied().find(|&state| self.get(state).contains(gpu))
    }

    /// Gives GPUs another state. A faulty GPU stays faulty.
    fn move_to(&mut self, state: GpuState, gpus: GpuSet) {
        let moved = gpus - self.get(GpuState::Faulty);
        for set in &mut self.0 {
            *set -= moved;
        }
        self.0[state as usize] = self.get(state) | moved;
    }
}

/// The GPUs with fractions, and those with a MIG instance that is in use or could be granted.
fn sliced_gpus(node: &NodeStatus) -> GpuSet {
    let takes_jobs = node.settings.admission == NodeAdmission::Open && !node.health.unconfirmed;
    let instances = node.mig_instances().filter(|instance| takes_jobs || instance.holder.is_some());
    let with_instances = instances.map(|instance| instance.gpu);
    let with_fractions = node.fractions().map(|(gpu, _)| gpu);
    set_of(with_instances) | set_of(with_fractions)
}

fn set_of(gpus: impl Iterator<Item = usize>) -> GpuSet {
    GpuSet::from_indices(gpus).unwrap_or_default()
}

fn is_lost(node: &NodeStatus, gpu: usize) -> bool {
    node.topology.gpu(gpu).is_some_and(|gpu| gpu.withheld == Some(Withheld::Lost))
}
