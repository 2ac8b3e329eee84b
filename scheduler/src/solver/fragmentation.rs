//! What taking some GPUs costs later jobs. It decides between nodes that offer sets of equal cost.

use super::ranking::LATER_SIZES;
use super::{Request, Solver};
use crate::GpuSet;

/// On nodes of up to this many GPUs, later jobs are tried out; on larger ones they are estimated.
const MAX_TRIED_GPUS: usize = 16;

/// How much a placement fragments its node. The fields compare in order, and the lowest is best.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Fragmentation {
    /// Whether the placement takes only a part of a node that was wholly free.
    splits_idle_node: bool,
    /// See [`Solver::ideal_gpus_lost`].
    ideal_gpus_lost: u16,
    /// The node's free GPUs before the placement, so that the fuller node wins.
    free_gpus: u8,
}

impl Fragmentation {
    pub(super) fn new(solver: &Solver, free: GpuSet, taken: GpuSet, ideal_gpus_lost: u16) -> Self {
        Self {
            splits_idle_node: free == solver.usable_gpus() && taken != free,
            ideal_gpus_lost,
            free_gpus: free.len() as u8,
        }
    }
}

impl Solver {
    /// How many fewer GPUs later jobs could have in sets as good as an empty node's, summed over
    /// the sizes that the look-ahead expects.
    pub(crate) fn ideal_gpus_lost(&self, free: GpuSet, taken: GpuSet) -> u16 {
        let mut before = 0;
        let mut after = 0;
        for size in LATER_SIZES {
            before += self.gpus_in_ideal_sets(free, size);
            after += self.gpus_in_ideal_sets(free - taken, size);
        }
        before.saturating_sub(after) as u16
    }

    /// How many of the `free` GPUs jobs of one size could have in sets as good as an empty node's.
    fn gpus_in_ideal_sets(&self, free: GpuSet, size: usize) -> usize {
        if self.gpus().len() > MAX_TRIED_GPUS {
            return free.len() / size * size;
        }
        let ideal_cost = self.best_cost(size, self.gpus());
        let mut left = free;
        while let Ok(next) = self.place(&Request::new(size, left)) {
            if Some(next.cost) != ideal_cost {
                break;
            }
            left -= next.gpus;
        }
        free.len() - left.len()
    }
}
