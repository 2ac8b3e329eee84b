//! Compares the index's answers with those of asking every node.

use std::collections::BTreeMap;

use super::access::Access;
use super::domain_tree::FreeGpusAround;
use super::inventory::Inventory;
use super::node_query::{NodeQuery, Question, Rank};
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

    /// Checks that the few nodes which packing compares include one of the `best` cost.
    fn audit_packing(
        &self,
        query: &PlacementQuery,
        node_query: &NodeQuery,
        access: Access,
        best: Option<Rank>,
    ) -> Result<(), String> {
        if self.has_fitting_node(query, node_query, access) != best.is_some() {
            return Err("the index is wrong about whether any node fits".into());
        }
        if node_query.question == Question::HowMany {
            return Ok(());
        }
        let [packed, _] = self.best_packed(query, node_query, access);
        let cost =
            |simulated, cost_key| (simulated, if query.whole_gpus() > 0 { cost_key } else { 0 });
        let found = packed.map(|it| cost(it.standing.merit.simulated, it.standing.merit.cost_key));
        if found != best.map(|rank| cost(rank.simulated, rank.cost_key)) {
            return Err("packing misses the cheapest nodes".into());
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
        let mut standings = Vec::new();
        for (name, &id) in self.by_name() {
            if query.node.as_ref().is_some_and(|pinned| pinned != name) {
                continue;
            }
            let answer = node_query.score(&self[id], access.on(&self[id]));
            if survey.room_on(id) != answer.map_or(0, |score| score.containers) {
                return Err(format!("the index is wrong about the room on node {name}"));
            }
            match answer {
                Ok(score) => {
                    let tree = self.domain_tree();
                    let mut around = FreeGpusAround::default();
                    if access.is_immediate() {
                        around = tree.free_gpus_around(tree.of_node(id));
                    }
                    standings.push((score.rank, around));
                }
                Err(reason) => *unfit_counts.entry(reason).or_insert(0) += 1,
            }
        }

        standings.sort_unstable();
        if !query.is_plain() {
            self.audit_packing(
                query,
                node_query,
                access,
                standings.first().map(|&(rank, _)| rank),
            )?;
        }
        let best_two = survey.best_two(access.is_immediate()).into_iter().flatten();
        if query.whole_gpus() > 0
            && !best_two
                .map(|node| (node.rank, node.free_gpus_around))
                .eq(standings.into_iter().take(2))
        {
            return Err("the index is wrong about the best node".into());
        }
        if self.unfit_counts(query, node_query, access) != Vec::from_iter(unfit_counts) {
            return Err("the index is wrong about why nodes do not fit".into());
        }
        Ok(())
    }
}
