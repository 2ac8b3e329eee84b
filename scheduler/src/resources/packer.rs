//! The allocator of fractions on one node.

use smallvec::SmallVec;

use super::GpuShare;
use crate::{GpuSet, Request, Solver};

/// Hands out fractions of one node's GPUs, one after another.
///
/// A fraction goes to the sliced GPU that it fills best. Only if none has room does it open a free
/// GPU: the one that the solver gives a job of one GPU, which leaves the best sets to later jobs.
#[derive(Debug, Clone)]
pub struct SlicePacker {
    free: GpuSet,
    remainders: SmallVec<[(usize, GpuShare); 8]>,
}

impl SlicePacker {
    /// Starts with some wholly `free` GPUs, and what is left of each GPU that is sliced already.
    pub fn new(free: GpuSet, remainders: impl IntoIterator<Item = (usize, GpuShare)>) -> Self {
        Self { free, remainders: remainders.into_iter().collect() }
    }

    /// Books one fraction, and returns its GPU. `share_on` is its share of each GPU.
    pub fn take(&mut self, solver: &Solver, share_on: impl Fn(usize) -> GpuShare) -> Option<usize> {
        let with_room = self.remainders.iter_mut().filter(|(gpu, left)| *left >= share_on(*gpu));
        if let Some((gpu, left)) = with_room.min_by_key(|(gpu, left)| *left - share_on(*gpu)) {
            *left = *left - share_on(*gpu);
            return Some(*gpu);
        }
        let gpu = solver.place(&Request::new(1, self.free)).ok()?.gpus.lowest()?;
        self.free = self.free.without(gpu);
        self.remainders.push((gpu, GpuShare::WHOLE - share_on(gpu)));
        Some(gpu)
    }

    /// How many such fractions there is room for.
    pub fn room(&self, share_on: impl Fn(usize) -> GpuShare) -> usize {
        let free = self.free.iter().map(|gpu| (gpu, GpuShare::WHOLE));
        let all = self.remainders.iter().copied().chain(free);
        all.map(|(gpu, left)| left.count_of(share_on(gpu))).sum()
    }
}
