//! Many messages from many sources, reduced to one result for every target.
//!
//! A rank's sources feed one short queue, which a thread combines source by source. So memory does
//! not grow with the number of messages, and the result does not depend on how threads take turns.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::marker::PhantomData;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender, TrySendError};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use super::Context;
use super::operation::Operation;
use super::partial::{self, Partial};
use crate::post::{Stopwatch, TICK};

use crate::tensor::Place;
use crate::{DataType, Element, Error, ReduceOp, Tensor};

const MAX_TASKS: usize = 1 << 16;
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

enum Event {
    Message(usize, Vec<u8>),
    Finished(usize),
    Abandoned(usize),
}

/// One rank's part in a batch.
pub struct Batch<T> {
    context: Context,
    operation: Operation,
    plan: BatchPlan,
    local: Arc<Local>,
    /// What this rank's sources sent, or the first that was dropped unfinished.
    combined: Receiver<Result<Partial, usize>>,
    element: PhantomData<T>,
}

/// What shows whether this rank's sources are still at work.
struct Local {
    events: AtomicU64,
    unfinished: Mutex<BTreeSet<usize>>,
}

/// A sender of messages. It can move to a thread of its own.
pub struct Source<T> {
    number: usize,
    len: usize,
    queue: Option<SyncSender<Event>>,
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
        if [sources, targets].iter().any(|count| !(1..=MAX_TASKS).contains(count)) {
            return Err(Error::Argument(format!(
                "a batch has 1 to {MAX_TASKS} sources, and as many targets at most"
            )));
        }
        let data_type = T::DATA_TYPE;
        let what = format!(
            "batch allreduce ({op}) of {len} {data_type} values from {sources} sources to {targets} targets"
        );
        let operation = self.begin(name, what)?;
        let numbers = (self.post.rank..sources).step_by(self.post.size);
        let capacity =
            (QUEUE_BYTES / len.saturating_mul(size_of::<T>()).max(1)).clamp(1, MAX_QUEUED_MESSAGES);
        let ((queue, events), (report, combined)) = (mpsc::sync_channel(capacity), mpsc::channel());
        let unfinished = Mutex::new(numbers.clone().collect());
        let local = Arc::new(Local { events: AtomicU64::new(0), unfinished });
        let (shared, pulse) = (Arc::clone(&local), operation.pulse());
        let work = move || report.send(combine(data_type, op, &events, &shared, pulse));
        let thread = std::thread::Builder::new().name("tightknit-batch".into()).spawn(work);
        thread.map_err(Error::host("start the batch's thread"))?;
        let sources = numbers.map(|number| Source {
            number,
            len,
            queue: Some(queue.clone()),
            element: PhantomData,
        });
        let batch =
            Batch { context: self.clone(), operation, plan, local, combined, element: PhantomData };
        Ok((batch, sources.collect()))
    }
}

/// Runs until every source is gone.
fn combine(
    data_type: DataType,
    op: ReduceOp,
    events: &Receiver<Event>,
    local: &Local,
    mut pulse: impl FnMut(),
) -> Result<Partial, usize> {
    let reducer = partial::reducer(data_type, op);
    let mut by_source = BTreeMap::<usize, Partial>::new();
    for event in events {
        local.events.fetch_add(1, Relaxed);
        pulse();
        match event {
            Event::Message(source, values) => by_source.entry(source).or_default().absorb(
                reducer,
                &partial::widened(data_type, values),
                1,
            ),
            Event::Finished(source) => {
                _ = local.unfinished.lock().unwrap_or_else(PoisonError::into_inner).remove(&source)
            }
            Event::Abandoned(source) => return Err(source),
        }
    }
    let mut whole = Partial::default();
    by_source
        .into_values()
        .for_each(|partial| whole.absorb(reducer, &partial.values, partial.messages));
    Ok(whole)
}

impl<T: Element> Batch<T> {
    /// Waits until every source on every rank has finished, and gives each of this rank's targets
    /// its number and the result. The result is empty if no source sent anything.
    pub fn results(self) -> Result<Vec<(usize, Vec<T>)>, Error> {
        let Self { context, operation, plan, .. } = &self;
        let reducer = partial::reducer(T::DATA_TYPE, plan.op);
        let read = |bytes| {
            Partial::from_bytes(bytes, plan.len * reducer.data_type.bytes())
                .ok_or_else(|| operation.garbled(0))
        };
        let merge = |own, theirs| {
            let (mut own, theirs) = (read(own)?, read(theirs)?);
            own.absorb(reducer, &theirs.values, theirs.messages);
            Ok(own.into_bytes())
        };
        let mut whole =
            read(context.up_and_down(operation, self.local_part()?.into_bytes(), merge)?)?;
        reducer.finish(&mut whole.values, whole.messages);
        let result: Vec<T> =
            bytemuck::pod_collect_to_vec(&partial::narrowed(T::DATA_TYPE, whole.values));
        let targets = (context.post.rank..plan.targets).step_by(context.post.size);
        Ok(targets.map(|target| (target, result.clone())).collect())
    }

    fn local_part(&self) -> Result<Partial, Error> {
        let post = &self.operation.post;
        let give_up = |problem: String| Err(post.fail(Error::host("finish the batch")(problem)));
        let (mut events, mut silence) = (0, Stopwatch::since(Instant::now()));
        loop {
            self.operation.check()?;
            match self.combined.recv_timeout(TICK) {
                Ok(Ok(partial)) => return Ok(partial),
                Ok(Err(source)) => {
                    return give_up(format!(
                        "source {source} was dropped; call its `finish` first"
                    ));
                }
                Err(RecvTimeoutError::Disconnected) => {
                    return give_up("its thread has ended".into());
                }
                Err(RecvTimeoutError::Timeout) => post.check_interrupt()?,
            }
            if std::mem::replace(&mut events, self.local.events.load(Relaxed)) != events {
                silence = Stopwatch::since(Instant::now());
            }
            let silent = self
                .local
                .unfinished
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .first()
                .copied();
            if let Some(source) = silent.filter(|_| silence.tick() >= post.timeout()) {
                return give_up(format!(
                    "source {source} has neither sent nor finished for {:?}",
                    post.timeout()
                ));
            }
        }
    }
}

impl<T: Element> Source<T> {
    /// Its number in the plan.
    pub fn number(&self) -> usize {
        self.number
    }

    /// Sends a message, waiting while the queue is full. The queue never waits for another rank.
    pub fn send(&mut self, message: &(impl Tensor + ?Sized)) -> Result<(), Error> {
        let event = self.event(message)?;
        self.queue().send(event).map_err(|_| batch_is_over())
    }

    /// Sends a message unless the queue is full, and says whether it did.
    pub fn try_send(&mut self, message: &(impl Tensor + ?Sized)) -> Result<bool, Error> {
        match self.queue().try_send(self.event(message)?) {
            Ok(()) => Ok(true),
            Err(TrySendError::Full(_)) => Ok(false),
            Err(TrySendError::Disconnected(_)) => Err(batch_is_over()),
        }
    }

    /// Says that this source has sent all. One that is dropped without it fails the batch.
    pub fn finish(mut self) {
        let _ = self.queue.take().map(|queue| queue.send(Event::Finished(self.number)));
    }

    fn queue(&self) -> &SyncSender<Event> {
        self.queue.as_ref().expect("only finishing takes it")
    }

    fn event(&self, message: &(impl Tensor + ?Sized)) -> Result<Event, Error> {
        let message = message.view();
        match message.place {
            Place::Host(bytes) if (message.len, message.data_type) == (self.len, T::DATA_TYPE) => {
                Ok(Event::Message(self.number, bytes.to_vec()))
            }
            Place::Host(_) => Err(Error::Argument(format!(
                "the message has {} {} values; the plan says {} {}",
                message.len,
                message.data_type,
                self.len,
                T::DATA_TYPE
            ))),
            Place::Gpu(_) => Err(Error::Argument(
                "a batch works on host memory; read the message from the GPU first".into(),
            )),
        }
    }
}

fn batch_is_over() -> Error {
    Error::host("send to the batch")("another of its sources was dropped before it finished")
}

impl<T> Drop for Source<T> {
    fn drop(&mut self) {
        let _ = self.queue.take().map(|queue| queue.send(Event::Abandoned(self.number)));
    }
}

impl<T> fmt::Debug for Batch<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Batch({:?})", self.plan)
    }
}

impl<T> fmt::Debug for Source<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Source({})", self.number)
    }
}
