//! The NICs that a set of GPUs reaches.
//!
//! A GPU sends through one NIC, which is among those nearest to it. So a set reaches as many NICs
//! as can each be given to another of its GPUs. Where a node's NICs are unknown, each GPU counts as
//! having its own. A *rail* is a NIC's position among those of its node: NICs in the same position
//! usually hang on the same leaf switch.

use smallvec::{SmallVec, smallvec};
use tightknit_topology::Topology;

use crate::GpuSet;

pub(crate) type Rail = u8;

/// The nearest NICs of each GPU of a node.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct NicMap {
    /// By GPU index. None is empty.
    nearest: Vec<SmallVec<[Rail; 8]>>,
    /// Whether the topology has no paths to NICs, so that a GPU's index stands for its rail.
    pub is_assumed: bool,
}

/// Some rails, each with the GPU that it is given to.
type Matching = SmallVec<[(Rail, usize); 8]>;

impl NicMap {
    pub(super) fn new(topology: &Topology) -> Self {
        let is_assumed = topology.nearest_nic(0).is_none();
        let nearest_of = |gpu: usize| {
            let Some(best) = topology.nearest_nic(gpu) else { return smallvec![gpu as Rail] };
            let nics = topology.nics().iter().enumerate();
            let nearest = nics.filter(|(_, nic)| nic.links.get(gpu) == Some(&best));
            nearest.map(|(rail, _)| rail as Rail).collect()
        };
        Self { nearest: (0..topology.gpu_count()).map(nearest_of).collect(), is_assumed }
    }

    /// How many NICs some GPUs reach.
    pub fn count(&self, gpus: GpuSet) -> usize {
        if self.is_assumed { gpus.len() } else { self.matching(gpus).len() }
    }

    /// The rail of each of some GPUs. A GPU that has no NIC to itself shares its first nearest.
    pub fn rails(&self, gpus: GpuSet) -> impl Iterator<Item = (usize, Rail)> {
        let matching = self.matching(gpus);
        gpus.iter().map(move |gpu| {
            let own = matching.iter().find(|&&(_, owner)| owner == gpu);
            (gpu, own.map_or(self.nearest[gpu][0], |&(rail, _)| rail))
        })
    }

    /// Those of some GPUs that have a NIC to themselves.
    pub(super) fn with_own_nic(&self, gpus: GpuSet) -> GpuSet {
        self.matching(gpus).iter().fold(GpuSet::EMPTY, |all, &(_, gpu)| all.with(gpu))
    }

    /// A maximum matching, by augmenting paths.
    fn matching(&self, gpus: GpuSet) -> Matching {
        let mut matching = Matching::new();
        for gpu in gpus.iter() {
            self.give_rail(gpu, &mut matching, &mut GpuSet::one(gpu));
        }
        matching
    }

    /// Gives a GPU a free rail, or one whose GPU can move to another. `moving` are the GPUs that
    /// have been asked to move.
    fn give_rail(&self, gpu: usize, matching: &mut Matching, moving: &mut GpuSet) -> bool {
        let position_of =
            |matching: &Matching, rail| matching.iter().position(|&(taken, _)| taken == rail);
        let rails = &self.nearest[gpu];
        if let Some(&free) = rails.iter().find(|&&rail| position_of(matching, rail).is_none()) {
            matching.push((free, gpu));
            return true;
        }
        for &rail in rails {
            let Some(position) = position_of(matching, rail) else { continue };
            let (_, owner) = matching[position];
            if moving.contains(owner) {
                continue;
            }
            moving.insert(owner);
            if self.give_rail(owner, matching, moving) {
                matching[position].1 = gpu;
                return true;
            }
        }
        false
    }
}
