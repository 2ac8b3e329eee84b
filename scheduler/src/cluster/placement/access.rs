//! Which GPUs of the cluster a search may count on.

use crate::cluster::model::Node;
use crate::resources::Availability;

/// Which GPUs of the cluster a search may count on. On each node that is an [`Availability`].
#[derive(Clone, Copy)]
pub(crate) enum Access<'a> {
    /// The GPUs that are free now. The function gets the sequence number of an allocation that has
    /// a reservation, and says whether the GPUs of that reservation count too.
    Now(&'a dyn Fn(u64) -> bool),
    /// All GPUs in service on the nodes that take jobs.
    Eventually,
    /// All GPUs, on cordoned nodes too, as if nothing ran anywhere.
    EmptyCluster,
}

impl Access<'_> {
    pub const INCLUDING_RESERVED: Access<'static> = Access::Now(&|_| true);

    pub fn is_immediate(self) -> bool {
        matches!(self, Self::Now(_))
    }

    pub fn is_empty_cluster(self) -> bool {
        matches!(self, Self::EmptyCluster)
    }

    pub fn on(self, node: &Node) -> Availability {
        self.under_reservation(node.reserved_for)
    }

    /// The availability on a node that is reserved for this allocation, or for none.
    pub(super) fn under_reservation(self, reserved_for: Option<u64>) -> Availability {
        match self {
            Self::Now(may_use) if reserved_for.is_none_or(may_use) => {
                Availability::IncludingReserved
            }
            Self::Now(_) => Availability::Unreserved,
            Self::Eventually => Availability::Eventually,
            Self::EmptyCluster => Availability::EmptyCluster,
        }
    }
}
