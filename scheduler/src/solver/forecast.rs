//! Predicts what a node's own device plugin will give a pod.

use super::fragmentation::Fragmentation;
use super::{JointRequest, NoFit, PlaceError, Request, Require, Solver};
use crate::GpuSet;

/// The GPUs that a node would give some containers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Forecast {
    /// The GPUs of all the containers.
    pub gpus: GpuSet,
    /// The sum of the costs of the containers' sets.
    pub cost: u64,
    /// Among nodes of equal cost, the lowest leaves the best sets for later jobs.
    pub fragmentation: Fragmentation,
}

impl Solver {
    /// Gives each container in turn its cheapest set, as a plugin does that is told only their
    /// sizes. So `require` does not steer the choice, and can only refuse it.
    #[doc(hidden)]
    pub fn forecast(
        &self,
        sizes: &[usize],
        free: GpuSet,
        require: Option<Require>,
    ) -> Result<Forecast, NoFit> {
        let free = free & self.usable_gpus();
        let wanted = sizes.iter().copied().fold(0, usize::saturating_add);
        if wanted > free.len() {
            return Err(NoFit::TooFewFree { gpus: wanted, free: free.len() });
        }

        let mut gpus = GpuSet::EMPTY;
        let mut cost = 0;
        let mut ideal_gpus_lost = 0u16;
        for &size in sizes.iter().filter(|&&size| size > 0) {
            let each = Request::new(size, free - gpus);
            let cheapest = self.place_joint(&JointRequest {
                each,
                containers: 1,
                linked: false,
                least_nics: 0,
            })?;
            if require.is_some() {
                self.check_requirement(&Request { require, ..each }, cheapest.gpus)?;
            }
            gpus |= cheapest.gpus;
            cost += cheapest.cost;
            ideal_gpus_lost = ideal_gpus_lost.saturating_add(cheapest.ideal_gpus_lost);
        }
        let fragmentation = Fragmentation::new(self, free, gpus, ideal_gpus_lost);
        Ok(Forecast { gpus, cost, fragmentation })
    }

    /// Checks that the `cheapest` set meets the request's requirement. If it does not, the refusal
    /// says whether any set of the free GPUs would.
    fn check_requirement(&self, request: &Request, cheapest: GpuSet) -> Result<(), NoFit> {
        let within_cheapest = self.place(&Request { free: cheapest, ..*request });
        if !matches!(within_cheapest, Err(PlaceError::NoFit(_))) {
            return Ok(());
        }
        match self.place(request) {
            Err(PlaceError::NoFit(no_set_would)) => Err(no_set_would),
            _ => Err(NoFit::CheapestMisses { gpus: cheapest }),
        }
    }
}
