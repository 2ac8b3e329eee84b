//! The models and labels that pending allocations ask for.
//!
//! Requests may all differ in their amounts, but they have few *targets*. A node that opens is
//! compared once with each, and the cohorts of a target that it misses are never looked at.

use std::cell::Cell;
use std::ops::Index;

use rustc_hash::FxHashMap;
use slab::Slab;

use crate::cluster::model::{Conditions, Node};
use crate::cluster::placement::PlacementQuery;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::cluster::admission) struct TargetId(usize);

/// The nodes that have a model and some labels.
#[derive(Debug)]
pub(in crate::cluster::admission) struct Target {
    /// Only the model and the labels are set.
    conditions: Conditions,
    classes: usize,
    /// The last answer of [`Self::has_opened`], with its count of openings.
    last_answer: Cell<Option<(u64, bool)>>,
}

impl Target {
    /// Whether the target has any of the nodes that are `opened` at a count of `openings`.
    pub fn has_opened(&self, opened: &[&Node], openings: u64) -> bool {
        if let Some((asked_at, answer)) = self.last_answer.get()
            && asked_at == openings
        {
            return answer;
        }
        let answer = opened.iter().any(|node| self.has(node));
        self.last_answer.set(Some((openings, answer)));
        answer
    }

    fn has(&self, node: &Node) -> bool {
        let mut labels = self.conditions.labels.iter();
        let mut models = node.models.iter().map(|(model, _)| model.as_deref());
        labels.all(|(name, value)| node.settings.labels.get(name) == Some(value))
            && (node.models.is_empty() || models.any(|model| self.conditions.admits_model(model)))
    }
}

#[derive(Debug, Default)]
pub(super) struct Targets {
    all: Slab<Target>,
    by_conditions: FxHashMap<Conditions, TargetId>,
}

impl Index<TargetId> for Targets {
    type Output = Target;

    fn index(&self, id: TargetId) -> &Target {
        &self.all[id.0]
    }
}

impl Targets {
    /// Adds a class to the target of what it `needs`.
    pub fn join(&mut self, needs: &PlacementQuery) -> TargetId {
        let mut conditions = Conditions::default();
        if let Some(needed) = needs.conditions.first() {
            conditions.model.clone_from(&needed.model);
            conditions.labels.clone_from(&needed.labels);
        }
        let id = *self.by_conditions.entry(conditions).or_insert_with_key(|conditions| {
            let conditions = conditions.clone();
            let target = Target { conditions, classes: 0, last_answer: Cell::new(None) };
            TargetId(self.all.insert(target))
        });
        self.all[id.0].classes += 1;
        id
    }

    pub fn leave(&mut self, id: TargetId) {
        self.all[id.0].classes -= 1;
        if self[id].classes == 0 {
            let target = self.all.remove(id.0);
            self.by_conditions.remove(&target.conditions);
        }
    }
}
