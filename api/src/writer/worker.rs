//! The writer thread's loop. Each round runs a batch of calls, commits, and then replies.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use tightknit_scheduler::cluster::{Cluster, TimeLeft};
use tightknit_topology::Weights;
use tightknit_topology::shared::DomainLabels;
use tokio::sync::watch;

use super::batch::{Batch, Message, Reply, SnapshotSender};
use super::clock::Clock;
use super::pauses::PauseWatch;
use crate::config::Config;
use crate::ledger::{ClusterSettings, Ledger};
use crate::metrics::Metrics;
use crate::store::{self, Lead, Snapshot, Store, StoreError};

/// A batch takes no more calls once they have run for as long as the last write took, within these
/// bounds. So a fast store gives quick replies, and a slow one still gets large batches.
const MIN_BATCH_TIME: Duration = Duration::from_millis(2);
pub(super) const MAX_BATCH_TIME: Duration = Duration::from_millis(20);
/// The longest wait for a message, and so how soon an idle writer notices a change of leader.
const IDLE_TIME: Duration = Duration::from_millis(100);
/// The pause between attempts to load a store that keeps failing.
const RELOAD_PAUSE: Duration = Duration::from_secs(1);

/// The state in memory, and the leader's term in which it was loaded.
struct LoadedState {
    term: i64,
    ledger: Ledger,
}

/// What is kept of a state that had to be dropped. In the same term no other replica has taken a
/// renewal or a report, so the next state can go on from here.
struct InterruptedTimers {
    term: i64,
    time_left: TimeLeft,
}

pub(super) struct Worker {
    store: Box<dyn Store>,
    lead: watch::Receiver<Lead>,
    weights: Option<Weights>,
    domain_labels: DomainLabels,
    journal_bytes: usize,
    metrics: Arc<Metrics>,
    clock: Clock,
    pauses: PauseWatch,
    /// For how long the calls of a batch may run.
    batch_time: Duration,
    /// `None` whenever memory may differ from the store: on a follower, and after a failure.
    state: Option<LoadedState>,
    interrupted_timers: Option<InterruptedTimers>,
    has_ever_loaded: bool,
    last_write_failed: bool,
    /// The store is not loaded again before this time.
    next_load: Instant,
}

impl Worker {
    pub fn new(store: Box<dyn Store>, config: &Config, metrics: Arc<Metrics>) -> io::Result<Self> {
        Ok(Self {
            lead: store.lead(),
            store,
            weights: config.weights.clone(),
            domain_labels: config.domain_labels.clone(),
            journal_bytes: config.journal_bytes,
            metrics,
            clock: Clock::start(),
            pauses: PauseWatch::start()?,
            batch_time: MIN_BATCH_TIME,
            state: None,
            interrupted_timers: None,
            has_ever_loaded: false,
            last_write_failed: false,
            next_load: Instant::now(),
        })
    }

    /// If this replica leads, loads the state, applies the settings, and returns true.
    ///
    /// A replica that comes to lead later never applies its settings, because its files may be
    /// older than what the previous leader has stored.
    pub fn recover_and_configure(&mut self, settings: ClusterSettings) -> Result<bool, StoreError> {
        let Some(mut state) = self.take_state()? else { return Ok(false) };
        let configured = state.ledger.configure(settings);
        configured.map_err(|refusal| StoreError::Settings(refusal.to_string()))?;
        self.commit(&mut state.ledger)?;
        self.state = Some(state);
        Ok(true)
    }

    /// Runs until told to stop. Fails only on a store that this version can never use.
    pub fn run(mut self, inbox: &Receiver<Message>) -> Result<(), StoreError> {
        loop {
            let first = match inbox.recv_timeout(self.time_to_wait()) {
                Ok(message) => Some(message),
                Err(RecvTimeoutError::Timeout) => None,
                Err(RecvTimeoutError::Disconnected) => return Ok(()),
            };
            let mut batch = Batch::new(first, inbox);
            let calls_outcome = self.run_batch(&mut batch);
            let snapshots_outcome = self.send_snapshots(batch.snapshots);
            if let Err(error) = calls_outcome.and(snapshots_outcome) {
                if self.is_fatal(&error) {
                    return Err(error);
                }
                self.metrics.store_failures.inc();
                tracing::error!("{error}");
            }
            if batch.has_stop {
                return Ok(());
            }
        }
    }

    /// How long to wait for a message: until the ledger's next deadline, and at most [`IDLE_TIME`].
    fn time_to_wait(&self) -> Duration {
        let Some(state) = &self.state else { return IDLE_TIME };
        match state.ledger.poll_deadline() {
            Some(deadline) => deadline.saturating_sub(self.clock.now()).min(IDLE_TIME),
            None => IDLE_TIME,
        }
    }

    fn is_fatal(&self, error: &StoreError) -> bool {
        match error {
            StoreError::NewerFormat { .. } => true,
            StoreError::Damaged(_) => !self.has_ever_loaded,
            _ => false,
        }
    }

    /// Runs a batch's calls, commits their changes, and replies. After a failure the state is
    /// dropped, so that the next batch starts from what the store has.
    fn run_batch(&mut self, batch: &mut Batch) -> Result<(), StoreError> {
        let mut state = match self.take_state() {
            Ok(Some(state)) => state,
            Ok(None) => {
                batch.drop_calls();
                return Ok(());
            }
            Err(error) => {
                batch.drop_calls();
                return Err(error);
            }
        };
        let outcome = self.run_and_commit(batch, &mut state);
        self.state = Some(state);
        if outcome.is_err() {
            self.drop_state();
        }
        outcome
    }

    fn run_and_commit(
        &mut self,
        batch: &mut Batch,
        state: &mut LoadedState,
    ) -> Result<(), StoreError> {
        let start = Instant::now();
        let replies = self.run_calls(batch, &mut state.ledger);
        if replies.is_empty() {
            self.set_time(&mut state.ledger);
            state.ledger.tick(state.ledger.now);
        }
        state.ledger.note_alive();
        self.metrics.batch_seconds.observe(start.elapsed().as_secs_f64());

        // Reads commit too. An empty commit proves that no other leader has written.
        if !replies.is_empty() || state.ledger.uncommitted_changes() > 0 {
            self.commit(&mut state.ledger)?;
            send_replies(replies);
            // The log blocks if its reader does not read.
            self.pauses.during(|| state.ledger.log_committed());
        }
        Ok(())
    }

    /// Runs calls until the batch has no more, its time is up, or it has enough for one commit.
    ///
    /// A batch has at most one tick, which does not use up the calls' time. So neither ticks that
    /// are always due nor a steady flow of calls can starve the other.
    fn run_calls(&self, batch: &mut Batch, ledger: &mut Ledger) -> Vec<Reply> {
        let mut replies = Vec::new();
        let mut has_ticked = false;
        let mut time_used = Duration::ZERO;
        while let Some(call) = batch.next_call() {
            self.set_time(ledger);
            if !has_ticked {
                has_ticked = ledger.tick(self.clock.at(call.queued_at));
            }
            let start = Instant::now();
            replies.push((call.run)(ledger));
            time_used += start.elapsed();
            let is_full = ledger.uncommitted_changes() >= self.store.batch_changes();
            if is_full || time_used >= self.batch_time {
                break;
            }
        }
        replies
    }

    /// Moves the ledger's time on to the present, and its deadlines by any pause up to then.
    fn set_time(&self, ledger: &mut Ledger) {
        let (instant, pause) = self.pauses.take();
        ledger.now = self.clock.at(instant);
        if !pause.is_zero() {
            ledger.postpone(pause);
            let seconds = pause.as_secs_f64();
            tracing::warn!(seconds, "the service or its store was paused, so deadlines move on");
        }
    }

    /// Drops the state, which may differ from the store.
    fn drop_state(&mut self) {
        if let Some(LoadedState { term, ledger }) = self.state.take() {
            let time_left = ledger.cluster.time_left(ledger.now);
            self.interrupted_timers = Some(InterruptedTimers { term, time_left });
        }
    }

    /// Takes the state out of `self`, and loads it first if it is missing or of an earlier term.
    /// `None` if this replica does not lead, or if a load has just failed.
    fn take_state(&mut self) -> Result<Option<LoadedState>, StoreError> {
        let Some(term) = self.own_term() else {
            self.drop_state();
            return Ok(None);
        };
        if let Some(state) = self.state.take()
            && state.term == term
        {
            return Ok(Some(state));
        }
        if Instant::now() < self.next_load {
            return Ok(None);
        }
        let mut ledger = match self.load_ledger() {
            Ok(ledger) => ledger,
            Err(error) => {
                self.next_load = Instant::now() + RELOAD_PAUSE;
                return Err(error);
            }
        };
        self.has_ever_loaded = true;
        tracing::info!(allocations = ledger.cluster.live_from(0).count(), "the state is loaded");

        // All time up to here is downtime, which includes any pause.
        let (instant, _pause) = self.pauses.take();
        ledger.now = self.clock.at(instant);
        // The term may have changed during the load.
        let interrupted = self.interrupted_timers.take();
        let interrupted = interrupted.filter(|timers| Some(timers.term) == self.own_term());
        ledger.resume(interrupted.map(|timers| timers.time_left));
        Ok(Some(LoadedState { term, ledger }))
    }

    /// The term in which this replica leads, if it does.
    fn own_term(&self) -> Option<i64> {
        match *self.lead.borrow() {
            Lead::Own(term) => Some(term),
            Lead::Other(_) | Lead::Unknown(_) => None,
        }
    }

    fn load_ledger(&mut self) -> Result<Ledger, StoreError> {
        let stored = store::load_state(&mut *self.store)?;
        let metrics = Arc::clone(&self.metrics);
        let cluster =
            Cluster::new(self.weights.clone()).with_domain_labels(self.domain_labels.clone());
        Ledger::recover(stored, cluster, self.journal_bytes, metrics, self.clock.now())
    }

    fn commit(&mut self, ledger: &mut Ledger) -> Result<(), StoreError> {
        let changes = ledger.take_changes();
        let start = Instant::now();
        let outcome = self.pauses.during(|| self.store.commit(&changes));
        if !changes.is_empty() {
            let commit_time = start.elapsed();
            self.metrics.commit_seconds.observe(commit_time.as_secs_f64());
            self.batch_time = commit_time.clamp(MIN_BATCH_TIME, MAX_BATCH_TIME);
            // Pause after two failed writes in a row. On a full disk, each write would otherwise
            // load the whole store again.
            if outcome.is_err() && self.last_write_failed {
                self.next_load = Instant::now() + RELOAD_PAUSE;
            }
            self.last_write_failed = outcome.is_err();
        }
        outcome
    }

    fn send_snapshots(&mut self, senders: Vec<SnapshotSender>) -> Result<(), StoreError> {
        for sender in senders {
            let _ = sender.send(self.snapshot().inspect_err(|_| self.drop_state())?);
        }
        Ok(())
    }

    fn snapshot(&mut self) -> Result<Box<dyn Snapshot>, StoreError> {
        if self.state.is_some() {
            return self.pauses.during(|| self.store.snapshot());
        }
        // After a failure, only a load settles what the store holds. No call is served meanwhile
        // anyway, and a backup is most wanted when the disk is full.
        Ok(Box::new(self.store.load()?))
    }
}

fn send_replies(replies: Vec<Reply>) {
    for reply in replies {
        reply();
    }
}
