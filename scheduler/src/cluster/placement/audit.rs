//! Compares the index's answers with those of asking every node.

use std::collections::BTreeMap;

use super::access::Access;
use super::inventory::Inventory;
use super::node_query::NodeQuery;
use super::query::PlacementQuery;

impl Inventory {
    /// Audits each question that a search for a query could ask.
    pub fn audit(&self, query: &PlacementQuery, access: Access) -> Result<(), String> {
        self.audit_question(query, &query.least_on_one_node(), access)?;
        for candidate in self.candidates(query).iter().flatten() {
            self.audit_question(query, &candidate.node_query, access)?;
        }
        Ok(())
    }

    fn audit_question(
        &self,
        query: &PlacementQuery,
        node_query: &NodeQuery,
        access: Access,
    ) -> Result<(), String> {
        let survey = self.survey(query, node_query, access);
        let mut unfit_counts = BTreeMap::new();
        let mut best_rank = None;
        for (name, &id) in self.by_name() {
            if query.node.as_ref().is_some_and(|pinned| pinned != name) {
                continue;
            }
            let answer = node_query.score(&self[id], access.on(&self[id]));
            if survey.room_on(id) != answer.map_or(0, |score| score.containers) {
                return Err(format!("the index is wrong about the room on node {name}"));
            }
            match answer {
                Ok(score) => best_rank = best_rank.into_iter().chain([score.rank]).min(),
                Err(reason) => *unfit_counts.entry(reason).or_insert(0) += 1,
            }
        }

        let [best, _] = survey.best_two(true);
        if best.map(|best| best.rank) != best_rank {
            return Err("the index is wrong about the best node".into());
        }
        if self.unfit_counts(query, node_query, access) != Vec::from_iter(unfit_counts) {
            return Err("the index is wrong about why nodes do not fit".into());
        }
        Ok(())
    }
}
