//! The answers of the groups. A state's answer to a question never changes, so no change to a node
//! makes one stale.

use rustc_hash::FxHashMap;

use super::likeness::StateId;
use crate::cluster::placement::node_query::{NodeQuery, NodeScore, Question, UnfitReason};
use crate::resources::Availability;
use crate::{GpuSet, Policy, Require};

type Answer = Result<NodeScore, UnfitReason>;
type Table = FxHashMap<(StateId, Availability), Answer>;

/// A table has up to twice the room that it uses.
const BYTES_PER_ANSWER: usize = 2 * size_of::<((StateId, Availability), Answer)>();
const BYTES_PER_TABLE: usize = 2 * size_of::<(GpuQuestion, Table)>();

#[derive(Debug, Default)]
pub(in crate::cluster::placement) struct Answers {
    tables: FxHashMap<GpuQuestion, Table>,
    answer_count: usize,
}

/// What is left of a query once its filters have chosen the `suitable` GPUs of a shape. Requests
/// that differ only in their filters share it.
#[derive(Debug, PartialEq, Eq, Hash)]
struct GpuQuestion {
    question: Question,
    gpus: usize,
    policy: Policy,
    require: Option<Require>,
    suitable: GpuSet,
}

/// The answers to one question.
pub(in crate::cluster::placement) struct AnswersTo<'a> {
    table: &'a mut Table,
    answer_count: &'a mut usize,
}

impl Answers {
    pub fn to(&mut self, query: &NodeQuery, suitable: GpuSet) -> AnswersTo<'_> {
        let NodeQuery { question, gpus, policy, require, .. } = *query;
        let key = GpuQuestion { question, gpus, policy, require, suitable };
        AnswersTo {
            table: self.tables.entry(key).or_default(),
            answer_count: &mut self.answer_count,
        }
    }

    pub fn bytes(&self) -> usize {
        self.answer_count * BYTES_PER_ANSWER + self.tables.len() * BYTES_PER_TABLE
    }
}

impl AnswersTo<'_> {
    /// The answer in a state: from the table, or else from `ask`.
    pub fn of(
        &mut self,
        state: StateId,
        availability: Availability,
        ask: impl FnOnce() -> Answer,
    ) -> Answer {
        *self.table.entry((state, availability)).or_insert_with(|| {
            *self.answer_count += 1;
            ask()
        })
    }
}
