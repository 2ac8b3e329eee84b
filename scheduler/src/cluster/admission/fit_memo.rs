//! Spares the search for a query that did not fit, until a node changes that could help it.

use std::cell::Cell;

use crate::cluster::placement::{Inventory, NodeQuery, PlacementQuery};
use crate::resources::Availability;

/// What is known of one query under one availability.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct FitMemo {
    /// The inventory's last change at which the query was known not to fit.
    unfit_at_change: Cell<Option<u64>>,
}

impl FitMemo {
    /// A quick check that never says no to a query that fits. `least` is the query's
    /// [least question](PlacementQuery::least_on_one_node).
    pub fn may_fit(
        &self,
        inventory: &Inventory,
        least: &NodeQuery,
        availability: Availability,
    ) -> bool {
        let Some(seen) = self.unfit_at_change.get() else { return true };
        let Some(mut changed) = inventory.changed_since(seen) else { return true };
        if changed.any(|id| least.score(&inventory[id], availability).is_ok()) {
            return true;
        }
        self.unfit_at_change.set(Some(inventory.last_change()));
        false
    }

    pub fn fits(
        &self,
        inventory: &Inventory,
        query: &PlacementQuery,
        least: &NodeQuery,
        availability: Availability,
    ) -> bool {
        let fits =
            self.may_fit(inventory, least, availability) && inventory.fits(query, availability);
        self.unfit_at_change.set(if fits { None } else { Some(inventory.last_change()) });
        fits
    }
}
