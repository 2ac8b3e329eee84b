//! Many messages from many sources, reduced to one result for every target.
//!
//! Each rank first combines the messages of its own sources, on the thread in `batch_combiner`. The
//! ranks then combine those partial results along a tree.

use std::fmt;
use std::marker::PhantomData;
use std::sync::{Arc, mpsc};

use super::batch_combiner::Combiner;
use super::batch_source::Source;
use super::context::Context;
use super::operation::Operation;
use super::partial::{self, Partial};
use crate::control::ControlPlane;
use crate::tree::Trees;
use crate::{Element, Error, ReduceOp};

/// The most sources, and the most targets.
const MAX_ENDPOINTS: usize = 1 << 16;
/// The queue of a rank's sources holds about this much, and at least one message.
const QUEUE_BYTES: usize = 1 << 20;
const MAX_QUEUED_MESSAGES: usize = 256;

/// The shape of a batch, which must be the same on every rank.
///
/// Sources and targets are numbered from 0, and number `i` lives on rank `i % size`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct BatchPlan {
    /// How many sources send.
    pub sources: usize,
    /// How many targets get the result.
    pub targets: usize,
    /// The values in each message.
    pub len: usize,
    /// How messages are combined. An average is over all messages.
    pub op: ReduceOp,
}

impl BatchPlan {
    /// A plan with these fields.
    pub fn new(sources: usize, targets: usize, len: usize, op: ReduceOp) -> Self {
        Self { sources, targets, len, op }
    }
}

/// One rank's part in a batch.
pub struct Batch<T> {
    operation: Operation,
    trees: Arc<Trees>,
    plan: BatchPlan,
    combiner: Combiner,
    element: PhantomData<T>,
}

impl Context {
    /// Starts a batch, and gives this rank's sources. Every rank must call it, and then
    /// [`Batch::results`], even one with no source or target.
    pub fn batch_allreduce<T: Element>(
        &self,
        name: &str,
        plan: BatchPlan,
    ) -> Result<(Batch<T>, Vec<Source<T>>), Error> {
        let BatchPlan { sources, targets, len, op } = plan;
        let allowed = 1..=MAX_ENDPOINTS;
        if !allowed.contains(&sources) || !allowed.contains(&targets) {
            return Err(Error::Argument(format!(
                "a batch has 1 to {MAX_ENDPOINTS} sources, and as many targets at most"
            )));
        }
        let data_type = T::DATA_TYPE;
        let description = format!(
            "batch allreduce ({op}) of {len} {data_type} values from {sources} sources to \
             {targets} targets"
        );
        let operation = self.begin(name, description)?;

        let message_bytes = len.saturating_mul(size_of::<T>()).max(1);
        let capacity = (QUEUE_BYTES / message_bytes).clamp(1, MAX_QUEUED_MESSAGES);
        let (queue, events) = mpsc::sync_channel(capacity);
        let numbers = numbers_on_this_rank(&operation.control, sources).collect();
        let combiner = Combiner::start(data_type, op, numbers, events, operation.keep_alive())?;
        let own_sources = numbers_on_this_rank(&operation.control, sources)
            .map(|number| Source::new(number, len, queue.clone()))
            .collect();

        let trees = Arc::clone(&self.trees);
        let batch = Batch { operation, trees, plan, combiner, element: PhantomData };
        Ok((batch, own_sources))
    }
}

impl<T: Element> Batch<T> {
    /// Waits until every source on every rank has finished, and gives each of this rank's targets
    /// its number and the result. The result is empty if no source sent anything.
    pub fn results(self) -> Result<Vec<(usize, Vec<T>)>, Error> {
        let Self { operation, trees, plan, combiner, .. } = &self;
        let reducer = partial::reducer(T::DATA_TYPE, plan.op);
        let parse = |bytes| {
            let message_bytes = plan.len * reducer.data_type.bytes();
            Partial::from_bytes(bytes, message_bytes).ok_or_else(|| operation.fail_as_garbled(0))
        };
        let merge = |own, theirs| {
            let mut own = parse(own)?;
            let theirs = parse(theirs)?;
            own.absorb(reducer, &theirs.values, theirs.messages);
            Ok(own.into_bytes())
        };

        let own = combiner.wait(operation)?.into_bytes();
        let mut total = parse(operation.allreduce(&trees.spanning(0), own, merge)?)?;
        reducer.finish(&mut total.values, total.messages);
        let result: Vec<T> =
            bytemuck::pod_collect_to_vec(&partial::narrowed(T::DATA_TYPE, total.values));
        let targets = numbers_on_this_rank(&operation.control, plan.targets);
        Ok(targets.map(|target| (target, result.clone())).collect())
    }
}

/// Those of `count` sources or targets that live on this rank.
fn numbers_on_this_rank(control: &ControlPlane, count: usize) -> impl Iterator<Item = usize> {
    (control.rank..count).step_by(control.size)
}

impl<T> fmt::Debug for Batch<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Batch({:?})", self.plan)
    }
}
