//! The one thread that reads and changes the state: decide a batch, commit it, then reply.
//!
//! Reads go the same way, so nothing is shown before it is durable, or by a leader that has been replaced.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, TrySendError};
use std::time::{Duration, Instant, SystemTime};

use tightknit_topology::Weights;
use tokio::sync::oneshot;

use crate::Config;
use crate::http::Context;
use crate::ledger::{Ledger, Settings};
use crate::metrics::Metrics;
use crate::problem::Problem;
use crate::store::{self, Entries, Lead, Store, StoreError};

const MAX_QUEUED_CALLS: usize = 16_384;
const MAX_BATCH_CALLS: usize = 512;
const CALL_DEADLINE: Duration = Duration::from_secs(30);
const STOP_DEADLINE: Duration = Duration::from_secs(5);
/// How soon an idle writer notices that it has won or lost the lead.
const IDLE_TIME: Duration = Duration::from_millis(100);
/// A longer gap between two rounds means that the process was paused, or its store was.
const STALL_TIME: Duration = Duration::from_secs(2);
/// Between tries to load a store that keeps failing.
const RETRY_TIME: Duration = Duration::from_secs(1);

pub(crate) const NOT_APPLIED: &str = "a follower does not apply --queues or --domains; send the leader SIGHUP, or use `tightknit queues load`";

/// Runs against the ledger, and returns what sends its answer. Dropping either means failure.
type Call = Box<dyn FnOnce(&mut Ledger) -> Reply + Send>;
type Reply = Box<dyn FnOnce()>;

enum Message {
    /// With the time at which it was queued.
    Call(Instant, Call),
    Dump(oneshot::Sender<Result<Entries, Problem>>),
    Stop,
}

/// The way in for routes.
#[derive(Clone)]
pub(crate) struct Writer(mpsc::SyncSender<Message>);

pub(crate) struct WriterThread {
    writer: Writer,
    end: oneshot::Receiver<StoreError>,
}

impl Writer {
    /// Recovers the state, if this replica leads, and starts the thread.
    pub fn start(
        store: Box<dyn Store>,
        config: &Config,
        metrics: Arc<Metrics>,
    ) -> Result<(Self, WriterThread), StoreError> {
        let mut state = State {
            store,
            weights: config.weights.clone(),
            journal_bytes: config.journal_bytes,
            metrics,
            clock: Clock::start(),
            ledger: None,
            has_loaded: false,
            last_write_failed: false,
            next_try: Instant::now(),
        };
        // A follower's files may be older than what the leader has stored since, so only a start as leader applies them.
        if let Some((term, mut ledger)) = state.recover()? {
            let settings =
                Settings { queues: config.queues.clone(), domains: config.domains.clone() };
            ledger
                .configure(settings)
                .map_err(|refusal| StoreError::Settings(refusal.to_string()))?;
            state.commit(term, ledger)?;
        } else if config.queues.is_some() || config.domains.is_some() {
            tracing::warn!("{NOT_APPLIED}");
        }
        let (sender, inbox) = mpsc::sync_channel(MAX_QUEUED_CALLS);
        let (ending, end) = oneshot::channel();
        let run = move || state.run(&inbox).map_err(|cause| ending.send(cause)).is_ok();
        let spawned = std::thread::Builder::new().name("writer".into()).spawn(run);
        spawned.map_err(|error| StoreError::Io {
            place: "a new thread".into(),
            cause: error.to_string(),
        })?;
        Ok((Self(sender.clone()), WriterThread { writer: Self(sender), end }))
    }

    /// Runs `work` in its turn, and gives its answer once all that it saw and did is durable.
    pub async fn call<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Ledger) -> Result<T, Problem> + Send + 'static,
    ) -> Result<T, Problem> {
        let (context, (sender, answer)) = (Context::current(), oneshot::channel());
        let call: Call = Box::new(move |ledger| {
            ledger.context = context;
            // GPUs granted to a caller that has gone would never be released.
            let outcome = (!sender.is_closed()).then(|| work(ledger));
            Box::new(move || drop(outcome.map(|outcome| sender.send(outcome))))
        });
        self.send(Message::Call(Instant::now(), call), answer).await
    }

    /// Every entry of the store, as of one moment.
    pub async fn dump(&self) -> Result<Entries, Problem> {
        let (sender, answer) = oneshot::channel();
        self.send(Message::Dump(sender), answer).await
    }

    async fn send<T>(
        &self,
        message: Message,
        answer: oneshot::Receiver<Result<T, Problem>>,
    ) -> Result<T, Problem> {
        self.0.try_send(message).map_err(|error| match error {
            TrySendError::Full(_) => Problem::busy("the service has too many requests in hand"),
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
    /// Completes when the thread has ended, with the cause if it is known. Await it at most once to the end.
    pub async fn ended(&mut self) -> Option<StoreError> {
        (&mut self.end).await.ok()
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
    journal_bytes: usize,
    metrics: Arc<Metrics>,
    clock: Clock,
    /// With the term in which it was loaded. `None` while memory may differ from the store.
    ledger: Option<(i64, Ledger)>,
    has_loaded: bool,
    last_write_failed: bool,
    next_try: Instant,
}

impl State {
    /// Ends with an error only on a store that this version can never use.
    fn run(mut self, inbox: &mpsc::Receiver<Message>) -> Result<(), StoreError> {
        let (mut stopping, mut last_round) = (false, Instant::now());
        while !stopping {
            let deadline =
                self.ledger.as_ref().and_then(|(_, ledger)| ledger.cluster.poll_deadline());
            let wait = deadline
                .map_or(IDLE_TIME, |end| end.saturating_sub(self.clock.now()).min(IDLE_TIME));
            let first = match inbox.recv_timeout(wait) {
                Err(RecvTimeoutError::Disconnected) => return Ok(()),
                received => received.ok(),
            };
            if std::mem::replace(&mut last_round, Instant::now()).elapsed() > STALL_TIME {
                self.ledger.iter_mut().for_each(|(_, ledger)| ledger.resume(self.clock.now()));
            }
            let mut dumps = Vec::new();
            let mut calls =
                first.into_iter().chain(inbox.try_iter()).take(MAX_BATCH_CALLS).filter_map(
                    |message| {
                        match message {
                            Message::Call(queued, call) => return Some((queued, call)),
                            Message::Dump(sender) => dumps.push(sender),
                            Message::Stop => stopping = true,
                        }
                        None
                    },
                );
            let outcome = self.run_batch(&mut calls);

            match outcome.and(dumps.into_iter().try_for_each(|sender| self.dump(sender))) {
                Err(error @ StoreError::NewerFormat { .. }) => return Err(error),
                Err(error @ StoreError::Damaged(_)) if !self.has_loaded => return Err(error),
                Err(error) => {
                    self.metrics.store_failures.inc();
                    tracing::error!("{error}");
                }
                Ok(()) => {}
            }
        }
        Ok(())
    }

    /// The ledger, loaded afresh if need be; `None` if this replica does not lead, or has just failed to load.
    fn recover(&mut self) -> Result<Option<(i64, Ledger)>, StoreError> {
        let Lead::Own(term) = *self.store.lead().borrow() else {
            self.ledger = None;
            return Ok(None);
        };
        let kept = self.ledger.take().filter(|&(loaded_in, _)| loaded_in == term);
        if kept.is_some() || Instant::now() < self.next_try {
            return Ok(kept);
        }
        let (weights, metrics) = (self.weights.clone(), Arc::clone(&self.metrics));
        let snapshot = store::load_state(&mut *self.store);
        let ledger = snapshot.and_then(|snapshot| {
            Ledger::recover(snapshot, weights, self.journal_bytes, metrics, self.clock.now())
        });
        let ledger = ledger.inspect_err(|_| self.next_try = Instant::now() + RETRY_TIME)?;
        self.has_loaded = true;
        tracing::info!(allocations = ledger.cluster.live_from(0).count(), "the state is loaded");
        Ok(Some((term, ledger)))
    }

    /// After a failure the ledger is gone, so the next batch starts from what the store has.
    fn run_batch(
        &mut self,
        calls: &mut impl Iterator<Item = (Instant, Call)>,
    ) -> Result<(), StoreError> {
        let recovered = self.recover();
        let Ok(Some((term, mut ledger))) = recovered else {
            calls.for_each(drop);
            return recovered.map(drop);
        };
        let mut replies = Vec::new();
        while (replies.is_empty() || ledger.uncommitted_changes() < self.store.batch_changes())
            && let Some((queued, call)) = calls.next()
        {
            ledger.handle_time(self.clock.at(queued), self.clock.now());
            replies.push(call(&mut ledger));
        }
        if replies.is_empty() {
            ledger.handle_time(self.clock.now(), self.clock.now());
            if ledger.uncommitted_changes() == 0 {
                self.ledger = Some((term, ledger));
                return Ok(());
            }
        }
        self.commit(term, ledger)?;
        replies.into_iter().for_each(|reply| reply());
        self.ledger.iter_mut().for_each(|(_, ledger)| ledger.announce());
        Ok(())
    }

    fn commit(&mut self, term: i64, mut ledger: Ledger) -> Result<(), StoreError> {
        let (changes, start) = (ledger.poll_changes(), Instant::now());
        let outcome = self.store.commit(&changes);
        if !changes.is_empty() {
            self.metrics.commit_seconds.observe(start.elapsed().as_secs_f64());
            // On a full disk, each write would otherwise load the whole store again.
            if std::mem::replace(&mut self.last_write_failed, outcome.is_err()) && outcome.is_err()
            {
                self.next_try = Instant::now() + RETRY_TIME;
            }
        }
        outcome?;
        self.ledger = Some((term, ledger));
        Ok(())
    }

    fn dump(
        &mut self,
        sender: oneshot::Sender<Result<Entries, Problem>>,
    ) -> Result<(), StoreError> {
        // Loading claims the store anew, so the ledger must be of the term that it finds.
        let ledger = self.ledger.take();
        let _ = sender.send(Ok(self.store.load()?));
        self.ledger = ledger.filter(|&(term, _)| *self.store.lead().borrow() == Lead::Own(term));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU8, Ordering::SeqCst};

    use tightknit_scheduler::cluster::{Command, Demand, NodeName};
    use tightknit_topology::Topology;

    use super::*;
    use crate::ledger::Credentials;
    use crate::store::{Change, Redb};

    const FAILS_BEFORE_WRITING: u8 = 1;
    const FAILS_AFTER_WRITING: u8 = 2;

    struct Faulty(Redb, Arc<AtomicU8>);

    impl Store for Faulty {
        fn load(&mut self) -> Result<Entries, StoreError> {
            self.0.load()
        }

        fn lead(&self) -> tokio::sync::watch::Receiver<Lead> {
            self.0.lead()
        }

        fn commit(&mut self, batch: &[Change]) -> Result<(), StoreError> {
            let fault = if batch.is_empty() { 0 } else { self.1.load(SeqCst) };
            if fault != FAILS_BEFORE_WRITING {
                self.0.commit(batch)?;
            }
            if fault == 0 { Ok(()) } else { Err(StoreError::Damaged("by the test".into())) }
        }
    }

    fn start(store: impl Store + 'static) -> (Writer, WriterThread) {
        let config = Config::new(([127, 0, 0, 1], 0).into(), crate::Storage::Memory);
        Writer::start(Box::new(store), &config, Arc::new(Metrics::new())).unwrap()
    }

    #[tokio::test]
    async fn a_renewal_that_was_sent_in_time_counts_however_long_it_waits() {
        let (writer, _thread) = start(Redb::open(None).unwrap());

        let (queued, renewal_is_queued) = mpsc::channel();
        let grant_and_stall = writer.call(move |ledger| {
            renewal_is_queued.recv().unwrap();
            ledger.execute(Command::Register(
                NodeName::new("a")?,
                Arc::new(Topology::simulated_mesh()),
            ))?;
            let mut demand = Demand::new(1);
            demand.ttl_seconds = Some(2);
            ledger
                .allocate(demand, Credentials { secret: String::new(), idempotency_key: None })?;
            std::thread::sleep(Duration::from_millis(2100));
            Ok(())
        });
        let renew = writer.call(move |ledger| {
            let id = ledger.cluster.live_from(0).next().unwrap().id.clone();
            Ok(ledger.execute(Command::Renew(id))?)
        });
        let (granted, renewed, _) =
            tokio::join!(biased; grant_and_stall, renew, async { queued.send(()) });
        granted.and(renewed).unwrap();
    }

    #[tokio::test]
    async fn a_failed_commit_is_not_acknowledged_and_the_store_decides_what_happened() {
        let fault = Arc::new(AtomicU8::new(0));
        let (writer, _thread) = start(Faulty(Redb::open(None).unwrap(), fault.clone()));
        for (name, mode, stored) in [
            ("a", FAILS_BEFORE_WRITING, false),
            ("b", 0, true),
            ("c", FAILS_AFTER_WRITING, true),
            ("d", 0, true),
        ] {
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
