//! The thread that combines the messages of one rank's sources.
//!
//! The sources feed one short queue, so memory does not grow with the number of messages. Each
//! source's messages are combined apart from the others', so the result does not depend on how the
//! threads take turns.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use super::operation::{KeepAlive, Operation};
use super::partial::{self, Partial};
use crate::control::{Stopwatch, TICK};
use crate::{DataType, Error, ReduceOp};

/// What a source puts in the queue.
pub(super) enum Event {
    Message {
        source: usize,
        values: Vec<u8>,
    },
    Finished {
        source: usize,
    },
    /// The source was dropped before it finished.
    Abandoned {
        source: usize,
    },
}

struct AbandonedSource(usize);

/// The handle of the thread.
pub(super) struct Combiner {
    activity: Arc<Activity>,
    outcome: Receiver<Result<Partial, AbandonedSource>>,
}

/// What shows whether this rank's sources are still at work.
struct Activity {
    events_handled: AtomicU64,
    unfinished_sources: Mutex<BTreeSet<usize>>,
}

impl Activity {
    fn unfinished_sources(&self) -> MutexGuard<'_, BTreeSet<usize>> {
        self.unfinished_sources.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Combiner {
    /// Starts the thread for this rank's `sources`. It runs until `events` has no sender left.
    pub fn start(
        data_type: DataType,
        op: ReduceOp,
        sources: BTreeSet<usize>,
        events: Receiver<Event>,
        keep_alive: KeepAlive,
    ) -> Result<Self, Error> {
        let activity = Arc::new(Activity {
            events_handled: AtomicU64::new(0),
            unfinished_sources: Mutex::new(sources),
        });
        let shared = Arc::clone(&activity);
        let (send_outcome, outcome) = mpsc::channel();
        std::thread::Builder::new()
            .name("tightknit-batch".into())
            .spawn(move || send_outcome.send(combine(data_type, op, &events, &shared, keep_alive)))
            .map_err(Error::host("start the batch's thread"))?;
        Ok(Self { activity, outcome })
    }

    /// Waits for all that this rank's sources send. Ends the clique if a source is abandoned, or if
    /// none does anything for the clique's timeout.
    pub fn wait(&self, operation: &Operation) -> Result<Partial, Error> {
        let control = &operation.control;
        let fail = |problem: String| control.fail(Error::host("finish the batch")(problem));
        let mut events_seen = 0;
        let mut silence = Stopwatch::since(Instant::now());
        loop {
            operation.check()?;
            match self.outcome.recv_timeout(TICK) {
                Ok(Ok(partial)) => return Ok(partial),
                Ok(Err(AbandonedSource(source))) => {
                    let problem = format!("source {source} was dropped; call its `finish` first");
                    return Err(fail(problem));
                }
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(fail("its thread has ended".into()));
                }
                Err(RecvTimeoutError::Timeout) => control.check_interrupt()?,
            }

            let events_handled = self.activity.events_handled.load(Relaxed);
            if events_handled != events_seen {
                events_seen = events_handled;
                silence = Stopwatch::since(Instant::now());
            }
            let first_unfinished = self.activity.unfinished_sources().first().copied();
            let timeout = control.timeout();
            if let Some(source) = first_unfinished
                && silence.total() >= timeout
            {
                let problem =
                    format!("source {source} has neither sent nor finished for {timeout:?}");
                return Err(fail(problem));
            }
        }
    }
}

fn combine(
    data_type: DataType,
    op: ReduceOp,
    events: &Receiver<Event>,
    activity: &Activity,
    mut keep_alive: KeepAlive,
) -> Result<Partial, AbandonedSource> {
    let reducer = partial::reducer(data_type, op);
    let mut by_source = BTreeMap::<usize, Partial>::new();
    for event in events {
        activity.events_handled.fetch_add(1, Relaxed);
        keep_alive.send_if_due();
        match event {
            Event::Message { source, values } => {
                let values = partial::widened(data_type, values);
                by_source.entry(source).or_default().absorb(reducer, &values, 1);
            }
            Event::Finished { source } => {
                activity.unfinished_sources().remove(&source);
            }
            Event::Abandoned { source } => return Err(AbandonedSource(source)),
        }
    }
    let mut total = Partial::default();
    for partial in by_source.into_values() {
        total.absorb(reducer, &partial.values, partial.messages);
    }
    Ok(total)
}
