//! The writer thread's loop. Each round runs a batch of calls, commits, and then replies.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use tightknit_topology::Weights;
use tokio::sync::oneshot;

use super::clock::Clock;
use crate::config::Config;
use crate::ledger::{ClusterSettings, Ledger};
use crate::metrics::Metrics;
use crate::store::{self, Entries, Lead, Store, StoreError};

const MAX_BATCH_MESSAGES: usize = 512;
/// The longest wait for a message, and so how soon an idle writer notices a change of leader.
const IDLE_TIME: Duration = Duration::from_millis(100);
/// A longer gap between two rounds means that the process or its store was paused.
const STALL_TIME: Duration = Duration::from_secs(2);
/// The pause between attempts to load a store that keeps failing.
const RELOAD_PAUSE: Duration = Duration::from_secs(1);

pub(super) enum Message {
    Call(Call),
    /// Asks for every entry of the store.
    Dump(oneshot::Sender<Entries>),
    Stop,
}

/// A route's work on the ledger. Dropping a call, or its reply, answers the route with a 503.
pub(super) struct Call {
    pub queued_at: Instant,
    pub run: Box<dyn FnOnce(&mut Ledger) -> Reply + Send>,
}

/// Sends a call's result to its route. It runs only after the commit.
pub(super) type Reply = Box<dyn FnOnce()>;

/// The state in memory, and the leader's term in which it was loaded.
struct LoadedState {
    term: i64,
    ledger: Ledger,
}

pub(super) struct Worker {
    store: Box<dyn Store>,
    weights: Option<Weights>,
    journal_bytes: usize,
    metrics: Arc<Metrics>,
    clock: Clock,
    /// `None` whenever memory may differ from the store: on a follower, and after a failure.
    state: Option<LoadedState>,
    has_ever_loaded: bool,
    last_write_failed: bool,
    /// The store is not loaded again before this time.
    next_load: Instant,
}

impl Worker {
    pub fn new(store: Box<dyn Store>, config: &Config, metrics: Arc<Metrics>) -> Self {
        Self {
            store,
            weights: config.weights.clone(),
            journal_bytes: config.journal_bytes,
            metrics,
            clock: Clock::start(),
            state: None,
            has_ever_loaded: false,
            last_write_failed: false,
            next_load: Instant::now(),
        }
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
        let mut last_round = Instant::now();
        loop {
            let first = match inbox.recv_timeout(self.time_to_wait()) {
                Ok(message) => Some(message),
                Err(RecvTimeoutError::Timeout) => None,
                Err(RecvTimeoutError::Disconnected) => return Ok(()),
            };
            let has_stalled = last_round.elapsed() > STALL_TIME;
            last_round = Instant::now();
            if has_stalled && let Some(state) = &mut self.state {
                state.ledger.resume(self.clock.now());
            }

            let mut batch = Batch::new(first, inbox);
            let calls_outcome = self.run_batch(&mut batch);
            let dumps_outcome = self.answer_dumps(batch.dumps);
            if let Err(error) = calls_outcome.and(dumps_outcome) {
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

    /// How long to wait for a message: until the core's next deadline, and at most [`IDLE_TIME`].
    fn time_to_wait(&self) -> Duration {
        let Some(state) = &self.state else { return IDLE_TIME };
        match state.ledger.cluster.poll_deadline() {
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
        let replies = self.run_calls(batch, &mut state.ledger);
        if replies.is_empty() {
            let now = self.clock.now();
            state.ledger.advance_time(now, now);
        }
        // Reads commit too. An empty commit proves that no other leader has written.
        if !replies.is_empty() || state.ledger.uncommitted_changes() > 0 {
            self.commit(&mut state.ledger)?;
            send_replies(replies);
            state.ledger.log_committed();
        }
        self.state = Some(state);
        Ok(())
    }

    /// Runs calls until the batch has no more, or their changes are enough for one commit.
    fn run_calls(&self, batch: &mut Batch, ledger: &mut Ledger) -> Vec<Reply> {
        let mut replies = Vec::new();
        while let Some(call) = batch.next_call() {
            ledger.advance_time(self.clock.at(call.queued_at), self.clock.now());
            replies.push((call.run)(ledger));
            if ledger.uncommitted_changes() >= self.store.batch_changes() {
                break;
            }
        }
        replies
    }

    /// Takes the state out of `self`, and loads it first if it is missing or of an earlier term.
    /// `None` if this replica does not lead, or if a load has just failed.
    fn take_state(&mut self) -> Result<Option<LoadedState>, StoreError> {
        let Lead::Own(term) = *self.store.lead().borrow() else {
            self.state = None;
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
        let ledger = match self.load_ledger() {
            Ok(ledger) => ledger,
            Err(error) => {
                self.next_load = Instant::now() + RELOAD_PAUSE;
                return Err(error);
            }
        };
        self.has_ever_loaded = true;
        tracing::info!(allocations = ledger.cluster.live_from(0).count(), "the state is loaded");
        Ok(Some(LoadedState { term, ledger }))
    }

    fn load_ledger(&mut self) -> Result<Ledger, StoreError> {
        let stored = store::load_state(&mut *self.store)?;
        let metrics = Arc::clone(&self.metrics);
        Ledger::recover(stored, self.weights.clone(), self.journal_bytes, metrics, self.clock.now())
    }

    fn commit(&mut self, ledger: &mut Ledger) -> Result<(), StoreError> {
        let changes = ledger.take_changes();
        let start = Instant::now();
        let outcome = self.store.commit(&changes);
        if !changes.is_empty() {
            self.metrics.commit_seconds.observe(start.elapsed().as_secs_f64());
            // Pause after two failed writes in a row. On a full disk, each write would otherwise
            // load the whole store again.
            if outcome.is_err() && self.last_write_failed {
                self.next_load = Instant::now() + RELOAD_PAUSE;
            }
            self.last_write_failed = outcome.is_err();
        }
        outcome
    }

    fn answer_dumps(&mut self, dumps: Vec<oneshot::Sender<Entries>>) -> Result<(), StoreError> {
        for sender in dumps {
            let state = self.state.take();
            let _ = sender.send(self.store.load()?);
            // Loading claims the store anew, so the state stays valid only if the term is the same.
            if let Some(state) = state
                && *self.store.lead().borrow() == Lead::Own(state.term)
            {
                self.state = Some(state);
            }
        }
        Ok(())
    }
}

fn send_replies(replies: Vec<Reply>) {
    for reply in replies {
        reply();
    }
}

/// The messages of one round. They are taken from the inbox one by one, so that those for which the
/// commit has no room stay there for the next round.
struct Batch<'a> {
    /// The message that began the round, until it is taken.
    first: Option<Message>,
    inbox: &'a Receiver<Message>,
    messages_taken: usize,
    /// The requests for a dump that were among the messages. They are answered after the commit.
    dumps: Vec<oneshot::Sender<Entries>>,
    has_stop: bool,
}

impl<'a> Batch<'a> {
    fn new(first: Option<Message>, inbox: &'a Receiver<Message>) -> Self {
        Self { first, inbox, messages_taken: 0, dumps: Vec::new(), has_stop: false }
    }

    /// The next call, or `None` if the inbox is empty or the batch is full.
    fn next_call(&mut self) -> Option<Call> {
        while self.messages_taken < MAX_BATCH_MESSAGES {
            let message = match self.first.take() {
                Some(message) => message,
                None => self.inbox.try_recv().ok()?,
            };
            self.messages_taken += 1;
            match message {
                Message::Call(call) => return Some(call),
                Message::Dump(sender) => self.dumps.push(sender),
                Message::Stop => self.has_stop = true,
            }
        }
        None
    }

    /// Fails the batch's calls without running them.
    fn drop_calls(&mut self) {
        while let Some(call) = self.next_call() {
            drop(call);
        }
    }
}
