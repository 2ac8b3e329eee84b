//! The one thread that reads and changes the state. It runs a batch of calls, commits their
//! changes, and then replies.
//!
//! Reads take the same way, so nothing is shown before it is durable, or by a leader that has been
//! replaced. This file has the handles that other threads use, and `scan` their long reads.
//! `worker` is the thread itself, which takes its calls from `batch`, and its time from `clock` and
//! `pauses`.

mod batch;
mod clock;
mod pauses;
mod scan;
#[cfg(test)]
mod tests;
mod worker;

use std::sync::Arc;
use std::sync::mpsc::{self, TrySendError};
use std::time::{Duration, Instant};

use tightknit_scheduler::cluster::Command;
use tokio::sync::{Semaphore, oneshot};

use crate::config::Config;
use crate::context::RequestContext;
use crate::ledger::{ClusterSettings, Ledger};
use crate::metrics::Metrics;
use crate::problem::Problem;
use crate::store::{Snapshot, Store, StoreError};
use batch::{Call, Message, Reply};
pub(crate) use scan::{Portion, Progress};
use worker::Worker;

const MAX_QUEUED_CALLS: usize = 16_384;
const CALL_DEADLINE: Duration = Duration::from_secs(30);
const STOP_DEADLINE: Duration = Duration::from_secs(5);

pub(crate) const FOLLOWER_IGNORES_SETTINGS: &str = "a follower does not apply --queues or \
    --domains; send the leader SIGHUP, or use `tightknit queues load`";

/// The handle with which routes call the writer thread.
#[derive(Clone)]
pub(crate) struct Writer {
    inbox: mpsc::SyncSender<Message>,
    portion_permits: Arc<Semaphore>,
}

/// The handle with which the server watches and stops the writer thread.
pub(crate) struct WriterThread {
    inbox: mpsc::SyncSender<Message>,
    /// Receives the error that ended the thread. It is closed if the thread ends in another way.
    failure: oneshot::Receiver<StoreError>,
}

impl Writer {
    /// Recovers the state if this replica leads, and starts the thread.
    pub fn start(
        store: Box<dyn Store>,
        config: &Config,
        metrics: Arc<Metrics>,
    ) -> Result<(Self, WriterThread), StoreError> {
        let mut worker = Worker::new(store, config, metrics).map_err(no_thread)?;
        let settings =
            ClusterSettings { queues: config.queues.clone(), domains: config.domains.clone() };
        let has_settings = !settings.is_empty();
        let is_leader = worker.recover_and_configure(settings)?;
        if has_settings && !is_leader {
            tracing::warn!("{FOLLOWER_IGNORES_SETTINGS}");
        }

        let (inbox, messages) = mpsc::sync_channel(MAX_QUEUED_CALLS);
        let (failure_sender, failure) = oneshot::channel();
        let run = move || {
            if let Err(error) = worker.run(&messages) {
                let _ = failure_sender.send(error);
            }
        };
        std::thread::Builder::new().name("writer".into()).spawn(run).map_err(no_thread)?;
        let portion_permits = Arc::new(Semaphore::new(scan::MAX_QUEUED_PORTIONS));
        Ok((Self { inbox: inbox.clone(), portion_permits }, WriterThread { inbox, failure }))
    }

    /// Runs `work` on the writer thread, and returns its result once all that it read and changed
    /// is durable.
    pub async fn call<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Ledger) -> Result<T, Problem> + Send + 'static,
    ) -> Result<T, Problem> {
        let context = RequestContext::current();
        let (sender, answer) = oneshot::channel();
        let run = move |ledger: &mut Ledger| -> Reply {
            // GPUs granted to a caller that has gone would never be released.
            if sender.is_closed() {
                return Box::new(|| {});
            }
            ledger.context = context;
            let outcome = work(ledger);
            Box::new(move || {
                let _ = sender.send(outcome);
            })
        };
        let call = Call { queued_at: Instant::now(), run: Box::new(run) };
        self.send(Message::Call(call), answer).await?
    }

    /// Runs one command of the core, and returns once its changes are durable.
    pub async fn execute(&self, command: Command) -> Result<(), Problem> {
        self.call(|ledger| Ok(ledger.execute(command)?)).await
    }

    /// The store as of one moment. Reading it blocks, but does not hold up the writer.
    pub async fn snapshot(&self) -> Result<Box<dyn Snapshot>, Problem> {
        let (sender, answer) = oneshot::channel();
        self.send(Message::Snapshot(sender), answer).await
    }

    /// Queues a message, and waits for its answer.
    async fn send<T>(&self, message: Message, answer: oneshot::Receiver<T>) -> Result<T, Problem> {
        self.inbox.try_send(message).map_err(|error| match error {
            TrySendError::Full(_) => Problem::busy("the service has too many requests in hand"),
            TrySendError::Disconnected(_) => Problem::unavailable("the service is stopping"),
        })?;
        match tokio::time::timeout(CALL_DEADLINE, answer).await {
            Ok(Ok(answer)) => Ok(answer),
            Ok(Err(_dropped)) => Err(Problem::unavailable(
                "the service could not use its store; its log has the cause",
            )),
            Err(_elapsed) => Err(Problem::unavailable("the store did not answer in time")),
        }
    }
}

fn no_thread(error: std::io::Error) -> StoreError {
    StoreError::Io { place: "a new thread".into(), cause: error.to_string() }
}

impl WriterThread {
    /// Completes when the thread has ended, with the cause if it is known. Do not await this again
    /// once it has completed.
    pub async fn ended(&mut self) -> Option<StoreError> {
        (&mut self.failure).await.ok()
    }

    /// Lets the thread finish its calls and close the store.
    pub async fn stop(mut self) {
        if self.inbox.try_send(Message::Stop).is_ok() {
            let _ = tokio::time::timeout(STOP_DEADLINE, self.ended()).await;
        }
    }
}
