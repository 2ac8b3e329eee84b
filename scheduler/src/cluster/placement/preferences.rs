//! Tightens a query beyond its needs: by its preferences, and while it holds out.

use std::sync::Arc;

use super::access::Access;
use super::inventory::Inventory;
use super::query::PlacementQuery;
use crate::cluster::model::Conditions;

impl Inventory {
    /// Adds to a query each preference with which it still fits. Returns the names of the others.
    pub fn add_preferences(
        &self,
        query: &mut PlacementQuery,
        prefers: Option<&Conditions>,
        access: Access,
    ) -> Vec<&'static str> {
        let Some(prefers) = prefers else { return Vec::new() };
        let mut unmet = Vec::new();
        for (name, preference) in prefers.clone().one_by_one() {
            query.conditions.push(Arc::new(preference));
            if !self.fits(query, access) {
                query.conditions.pop();
                unmet.push(name);
            }
        }
        unmet
    }

    /// Tightens the query of an allocation that holds out. Such an allocation insists on all the
    /// preferences that an empty cluster would meet. It also insists on the empty cluster's level
    /// and cost, unless one of those preferences is a level.
    pub fn add_hold_out(&self, query: &mut PlacementQuery, prefers: Option<&Conditions>) {
        let unmet = self.add_preferences(query, prefers, Access::EmptyCluster);
        let prefers_level = prefers.is_some_and(|prefers| prefers.level.is_some());
        if !prefers_level || unmet.contains(&Conditions::LEVEL_FIELD) {
            query.insists_on = self.ideal(query);
        }
    }
}
