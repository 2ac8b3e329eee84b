//! What a node's own plugin will give a pod, and how that node compares with others.

use super::{Load, NoFit, PlaceError, Request, Require, Solver};
use crate::GpuSet;

/// The GPUs that a node would give some containers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Forecast {
    /// Those of all containers.
    pub gpus: GpuSet,
    /// The sum of the costs of the containers' sets.
    pub cost: u64,
    /// Among nodes of equal cost, the lowest leaves the best room for later jobs.
    pub room_rank: u32,
}

impl Solver {
    /// Gives each container in turn its cheapest set, as a plugin does that is told only their sizes.
    /// So `require` does not steer the choice, and can only refuse it.
    #[doc(hidden)]
    pub fn forecast(
        &self,
        sizes: &[usize],
        free: GpuSet,
        require: Option<Require>,
    ) -> Result<Forecast, NoFit> {
        let free = free & self.usable_gpus();
        let wanted = sizes.iter().fold(0, |sum: usize, &size| sum.saturating_add(size));
        if wanted > free.len() {
            return Err(NoFit::TooFewFree { gpus: wanted, free: free.len() });
        }
        let (mut gpus, mut cost, mut damage) = (GpuSet::EMPTY, 0, 0u16);
        for &size in sizes.iter().filter(|&&size| size > 0) {
            let each = Request::new(size, free - gpus);
            let packing = self.pack(&Load { each, containers: 1, linked: false })?;
            let unmet_among = |free| match self.place(&Request { require, free, ..each }) {
                Err(PlaceError::NoFit(unmet)) => Some(unmet),
                _ => None,
            };
            if require.is_some() && unmet_among(packing.gpus).is_some() {
                return Err(
                    unmet_among(each.free).unwrap_or(NoFit::CheapestMisses { gpus: packing.gpus })
                );
            }
            (gpus, cost, damage) =
                (gpus | packing.gpus, cost + packing.cost, damage.saturating_add(packing.damage));
        }
        Ok(Forecast { gpus, cost, room_rank: self.room_rank(gpus, damage, free) })
    }

    /// A node in use goes before a whole one; then the one where fewer ideal sets are broken; then the fuller.
    pub(crate) fn room_rank(&self, taken: GpuSet, damage: u16, free: GpuSet) -> u32 {
        let breaks_whole = free == self.usable_gpus() && taken != free;
        u32::from(breaks_whole) << 24 | u32::from(damage) << 8 | free.len() as u32
    }
}
