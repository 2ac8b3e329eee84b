//! What allocations hold of one node, and what is kept there for a pending one.

use smallvec::SmallVec;

use super::{Amounts, GpuShare};
use crate::GpuSet;

/// MIG instances, by their positions among all those of a node.
pub(crate) type InstanceSet = GpuSet;

/// What one or several allocations hold of a node.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Booking {
    /// The GPUs that are held whole, or of which a slice is.
    pub gpus: GpuSet,
    /// Each GPU with fractions once, in order, with their sum.
    pub fractions: SmallVec<[(u8, GpuShare); 2]>,
    pub instances: InstanceSet,
    pub amounts: Amounts,
}

impl Booking {
    /// The GPUs with fractions.
    pub fn sliced_gpus(&self) -> GpuSet {
        self.fractions.iter().fold(GpuSet::EMPTY, |all, &(gpu, _)| all.with(gpu.into()))
    }

    /// Each GPU with fractions, and what they leave of it.
    pub fn remainders(&self) -> impl Iterator<Item = (usize, GpuShare)> {
        self.fractions.iter().map(|&(gpu, booked)| (gpu.into(), GpuShare::WHOLE - booked))
    }

    pub fn add_fraction(&mut self, gpu: usize, share: GpuShare) {
        self.gpus.insert(gpu);
        match self.fractions.binary_search_by_key(&gpu, |&(gpu, _)| gpu.into()) {
            Ok(position) => self.fractions[position].1 = self.fractions[position].1 + share,
            Err(position) => self.fractions.insert(position, (gpu as u8, share)),
        }
    }

    pub fn add(&mut self, other: &Self) {
        self.gpus |= other.gpus;
        self.instances |= other.instances;
        self.amounts += other.amounts;
        for &(gpu, share) in &other.fractions {
            self.add_fraction(gpu.into(), share);
        }
    }

    /// Takes back a part of the booking. A GPU stays held while it has another fraction.
    pub fn subtract(&mut self, other: &Self) {
        self.gpus -= other.gpus;
        self.instances -= other.instances;
        self.amounts -= other.amounts;
        if other.fractions.is_empty() {
            return;
        }
        for (gpu, booked) in &mut self.fractions {
            let given_back = other.fractions.iter().find(|(other, _)| other == gpu);
            *booked = *booked - given_back.map_or(GpuShare::NONE, |&(_, share)| share);
        }
        self.fractions.retain(|(_, booked)| *booked > GpuShare::NONE);
        self.gpus |= self.sliced_gpus();
    }
}

/// What a reservation or a nomination keeps of a node. A claim for a fraction keeps other slices
/// off its whole GPU.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Claim {
    pub gpus: GpuSet,
    pub instances: InstanceSet,
    pub amounts: Amounts,
}

/// Where one container's slice goes on a node.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Slot {
    pub gpu: usize,
    pub share: GpuShare,
    /// The position of the MIG instance; `None` for a fraction.
    pub instance: Option<usize>,
}
