//! What a search may count on at one node, as it is or once some allocations have left.

use super::{Amounts, Booking, Claim, GpuShare, InstanceSet};
use crate::GpuSet;

/// What a search may count on at one node: all that is *eligible*, less what is booked.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Vacancy {
    /// What the search could have if no allocation were on the node.
    pub eligible: Claim,
    pub(super) booked: Booking,
}

impl Vacancy {
    /// The GPUs that are wholly free. Withheld ones stay in, as in `NodeGpus::available`.
    pub fn gpus(&self) -> GpuSet {
        self.eligible.gpus - self.booked.gpus
    }

    /// What is left of each eligible GPU that has fractions.
    pub fn remainders(&self) -> impl Iterator<Item = (usize, GpuShare)> {
        self.booked.remainders().filter(|&(gpu, _)| self.eligible.gpus.contains(gpu))
    }

    pub fn instances(&self) -> InstanceSet {
        self.eligible.instances - self.booked.instances
    }

    pub fn amounts(&self) -> Amounts {
        self.eligible.amounts - self.booked.amounts
    }

    /// Whether the end of a booking could add to the vacancy.
    pub fn is_limited_by(&self, booking: &Booking) -> bool {
        let shared_amounts = booking.amounts.zip(self.eligible.amounts, u64::min);
        booking.gpus.intersects(self.eligible.gpus)
            || booking.instances.intersects(self.eligible.instances)
            || !shared_amounts.is_none()
    }

    /// Counts on the end of a booking.
    pub fn release(&mut self, booking: &Booking) {
        self.booked.subtract(booking);
    }

    /// Takes back [`Self::release`].
    pub fn book(&mut self, booking: &Booking) {
        self.booked.add(booking);
    }
}
