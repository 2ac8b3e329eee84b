//! The one thread that reads and changes the state: decide a batch, commit it, then reply.
//!
//! Reads go the same way, so nothing is shown before it is durable.

use std::sync::mpsc::{self, RecvTimeoutError, TrySendError};
use std::time::{Duration, Instant, SystemTime};

use tightknit_topology::Weights;
use tokio::sync::oneshot;

use crate::ledger::Ledger;
use crate::problem::Problem;
use crate::store::{Snapshot, Store, StoreError};

const MAX_QUEUED_CALLS: usize = 8192;
const MAX_BATCH_CALLS: usize = 512;
const CALL_DEADLINE: Duration = Duration::from_secs(30);
const STOP_DEADLINE: Duration = Duration::from_secs(5);
const IDLE_TIME: Duration = Duration::from_secs(3600);

/// Runs against the ledger, and returns what sends its answer. Dropping either means failure.
type Call = Box<dyn FnOnce(&mut Ledger) -> Reply + Send>;
type Reply = Box<dyn FnOnce()>;

enum Message {
    /// With the time at which it was queued.
    Call(Instant, Call),
    Stop,
}

/// The way in for routes.
#[derive(Clone)]
pub(crate) struct Writer(mpsc::SyncSender<Message>);

pub(crate) struct WriterThread {
    writer: Writer,
    alive: oneshot::Receiver<()>,
}

impl Writer {
    /// Recovers the state and starts the thread.
    pub fn start(
        store: Box<dyn Store>,
        weights: Option<Weights>,
    ) -> Result<(Self, WriterThread), StoreError> {
        let mut state = State { store, weights, clock: Clock::start(), ledger: None };
        // What recovery decides for those who wait is stored before anything else happens.
        state.run_batch(Vec::new())?;
        let (sender, inbox) = mpsc::sync_channel(MAX_QUEUED_CALLS);
        let (alive_sender, alive) = oneshot::channel();
        let run = move || {
            state.run(&inbox);
            drop(alive_sender);
        };
        let spawned = std::thread::Builder::new().name("writer".into()).spawn(run);
        spawned.map_err(|error| StoreError::Io {
            place: "a new thread".into(),
            cause: error.to_string(),
        })?;
        Ok((Self(sender.clone()), WriterThread { writer: Self(sender), alive }))
    }

    /// Runs `work` in its turn, and gives its answer once all that it saw and did is durable.
    pub async fn call<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Ledger) -> Result<T, Problem> + Send + 'static,
    ) -> Result<T, Problem> {
        let (sender, answer) = oneshot::channel();
        let call: Call = Box::new(move |ledger| {
            // GPUs granted to a caller that has gone would never be released.
            let outcome = (!sender.is_closed()).then(|| work(ledger));
            Box::new(move || drop(outcome.map(|outcome| sender.send(outcome))))
        });
        self.0.try_send(Message::Call(Instant::now(), call)).map_err(|error| match error {
            TrySendError::Full(_) => {
                Problem::unavailable("the service has too many requests in hand")
            }
            TrySendError::Disconnected(_) => Problem::unavailable("the service is stopping"),
        })?;
        match tokio::time::timeout(CALL_DEADLINE, answer).await {
            Ok(Ok(outcome)) => outcome,
            Ok(Err(_)) => Err(Problem::unavailable(
                "the service could not use its store; its log has the cause",
            )),
            Err(_) => Err(Problem::unavailable("the store did not answer in time")),
        }
    }
}

impl WriterThread {
    /// Completes when the thread has ended. Await it at most once to the end.
    pub async fn ended(&mut self) {
        let _ = (&mut self.alive).await;
    }

    /// Lets the thread finish its calls and close the store.
    pub async fn stop(mut self) {
        if self.writer.0.try_send(Message::Stop).is_ok() {
            let _ = tokio::time::timeout(STOP_DEADLINE, self.ended()).await;
        }
    }
}

/// The time since 1970, so that stored times hold across a restart. It is read from the system
/// once and then runs steadily, so that a step of the system's clock ends no lease.
struct Clock {
    started: Instant,
    at_start: Duration,
}

impl Clock {
    fn start() -> Self {
        Self {
            started: Instant::now(),
            at_start: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(),
        }
    }

    fn at(&self, instant: Instant) -> Duration {
        self.at_start + (instant - self.started)
    }

    fn now(&self) -> Duration {
        self.at(Instant::now())
    }
}

struct State {
    store: Box<dyn Store>,
    weights: Option<Weights>,
    clock: Clock,
    /// `None` while memory may be ahead of the store.
    ledger: Option<Ledger>,
}

impl State {
    fn recover(&mut self) -> Result<Ledger, StoreError> {
        let snapshot = Snapshot::decode(self.store.load()?)?;
        Ledger::recover(snapshot, self.weights.clone(), self.clock.now())
    }

    fn run(mut self, inbox: &mpsc::Receiver<Message>) {
        let mut stopping = false;
        while !stopping {
            let deadline = self.ledger.as_ref().and_then(|ledger| ledger.cluster.poll_deadline());
            let wait = deadline.map_or(IDLE_TIME, |end| end.saturating_sub(self.clock.now()));
            let first = match inbox.recv_timeout(wait) {
                Err(RecvTimeoutError::Disconnected) => return,
                received => received.ok(),
            };
            let mut calls = Vec::new();
            for message in first.into_iter().chain(inbox.try_iter()).take(MAX_BATCH_CALLS) {
                match message {
                    Message::Call(queued, call) => calls.push((queued, call)),
                    Message::Stop => stopping = true,
                }
            }
            if let Err(error) = self.run_batch(calls) {
                tracing::error!("{error}");
            }
        }
    }

    /// After a failure the ledger is gone, so the next batch starts from what the store has.
    fn run_batch(&mut self, calls: Vec<(Instant, Call)>) -> Result<(), StoreError> {
        let mut ledger = self.ledger.take().map_or_else(|| self.recover(), Ok)?;
        if calls.is_empty() {
            ledger.handle_time(self.clock.now(), self.clock.now());
        }
        let run = |(queued, call): (Instant, Call)| {
            ledger.handle_time(self.clock.at(queued), self.clock.now());
            call(&mut ledger)
        };
        let replies: Vec<Reply> = calls.into_iter().map(run).collect();
        let changes = ledger.poll_changes();
        if !changes.is_empty() {
            self.store.commit(&changes)?;
        }
        self.ledger = Some(ledger);
        replies.into_iter().for_each(|reply| reply());
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicU8, Ordering::SeqCst};

    use tightknit_scheduler::cluster::{AllocationId, Command, Demand, NodeName};
    use tightknit_topology::Topology;

    use super::*;
    use crate::ledger::Credentials;
    use crate::store::{Change, Entries, Redb};

    const FAILS_BEFORE_WRITING: u8 = 1;
    const FAILS_AFTER_WRITING: u8 = 2;

    struct Faulty(Redb, Arc<AtomicU8>);

    impl Store for Faulty {
        fn load(&mut self) -> Result<Entries, StoreError> {
            self.0.load()
        }

        fn commit(&mut self, batch: &[Change]) -> Result<(), StoreError> {
            let fault = self.1.load(SeqCst);
            if fault != FAILS_BEFORE_WRITING {
                self.0.commit(batch)?;
            }
            if fault == 0 { Ok(()) } else { Err(StoreError::Damaged("by the test".into())) }
        }
    }

    #[tokio::test]
    async fn a_renewal_that_was_sent_in_time_counts_however_long_it_waits() {
        let (writer, _thread) = Writer::start(Box::new(Redb::open(None).unwrap()), None).unwrap();
        let id = || AllocationId::from("job".to_owned());
        let (queued, renewal_is_queued) = mpsc::channel();
        let grant_and_stall = writer.call(move |ledger| {
            renewal_is_queued.recv().unwrap();
            ledger.execute(Command::Register(
                NodeName::new("a")?,
                Arc::new(Topology::simulated_mesh()),
            ))?;
            let mut demand = Demand::new(1);
            demand.ttl_seconds = Some(2);
            ledger.allocate(
                id(),
                demand,
                Credentials { secret: String::new(), idempotency_key: None },
            )?;
            std::thread::sleep(Duration::from_millis(2100));
            Ok(())
        });
        let renew = writer.call(move |ledger| Ok(ledger.execute(Command::Renew(id()))?));
        let (granted, renewed, _) =
            tokio::join!(biased; grant_and_stall, renew, async { queued.send(()) });
        granted.and(renewed).unwrap();
    }

    #[tokio::test]
    async fn a_failed_commit_is_not_acknowledged_and_the_store_decides_what_happened() {
        let fault = Arc::new(AtomicU8::new(0));
        let (writer, _thread) =
            Writer::start(Box::new(Faulty(Redb::open(None).unwrap(), fault.clone())), None)
                .unwrap();
        for (name, mode, stored) in
            [("a", FAILS_BEFORE_WRITING, false), ("b", FAILS_AFTER_WRITING, true), ("c", 0, true)]
        {
            let name = NodeName::new(name).unwrap();
            let register = Command::Register(name.clone(), Arc::new(Topology::simulated_mesh()));
            fault.store(mode, SeqCst);
            assert_eq!(
                writer.call(|ledger| Ok(ledger.execute(register)?)).await.is_ok(),
                mode == 0
            );
            assert_eq!(
                writer.call(move |ledger| Ok(ledger.cluster.has_node(&name))).await.unwrap(),
                stored
            );
        }
    }
}
