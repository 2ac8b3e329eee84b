//! The one thread that reads and changes the state. It runs a batch of calls, commits their
//! changes, and then replies.
//!
//! Reads take the same way, so nothing is shown before it is durable, or by a leader that has been
//! replaced. This file has the handles that other threads use; `worker` is the thread itself.

mod clock;
mod worker;

use std::sync::Arc;
use std::sync::mpsc::{self, TrySendError};
use std::time::{Duration, Instant};

use tightknit_scheduler::cluster::Command;
use tokio::sync::oneshot;

use crate::config::Config;
use crate::context::RequestContext;
use crate::ledger::{ClusterSettings, Ledger};
use crate::metrics::Metrics;
use crate::problem::Problem;
use crate::store::{Entries, Store, StoreError};
use worker::{Call, Message, Reply, Worker};

const MAX_QUEUED_CALLS: usize = 16_384;
const CALL_DEADLINE: Duration = Duration::from_secs(30);
const STOP_DEADLINE: Duration = Duration::from_secs(5);

pub(crate) const FOLLOWER_IGNORES_SETTINGS: &str = "a follower does not apply --queues or \
    --domains; send the leader SIGHUP, or use `tightknit queues load`";

/// The handle with which routes call the writer thread.
#[derive(Clone)]
pub(crate) struct Writer {
    inbox: mpsc::SyncSender<Message>,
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
        let mut worker = Worker::new(store, config, metrics);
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
        if let Err(error) = std::thread::Builder::new().name("writer".into()).spawn(run) {
            return Err(StoreError::Io { place: "a new thread".into(), cause: error.to_string() });
        }
        Ok((Self { inbox: inbox.clone() }, WriterThread { inbox, failure }))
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

    /// Every entry of the store, as of one moment.
    pub async fn dump(&self) -> Result<Entries, Problem> {
        let (sender, answer) = oneshot::channel();
        self.send(Message::Dump(sender), answer).await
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

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU8, Ordering::SeqCst};

    use tightknit_scheduler::cluster::{AllocationSpec, NodeName};
    use tightknit_topology::Topology;

    use super::*;
    use crate::ledger::AllocationKeys;
    use crate::store::{Change, Lead, Redb};

    const FAILS_BEFORE_WRITING: u8 = 1;
    const FAILS_AFTER_WRITING: u8 = 2;

    /// A store whose commits fail in the way that `fault` says.
    struct Faulty {
        inner: Redb,
        fault: Arc<AtomicU8>,
    }

    impl Store for Faulty {
        fn load(&mut self) -> Result<Entries, StoreError> {
            self.inner.load()
        }

        fn lead(&self) -> tokio::sync::watch::Receiver<Lead> {
            self.inner.lead()
        }

        fn commit(&mut self, batch: &[Change]) -> Result<(), StoreError> {
            let fault = if batch.is_empty() { 0 } else { self.fault.load(SeqCst) };
            if fault != FAILS_BEFORE_WRITING {
                self.inner.commit(batch)?;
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
            let mut spec = AllocationSpec::new(1);
            spec.ttl_seconds = Some(2);
            let keys = AllocationKeys { secret: String::new(), idempotency_key: None };
            ledger.allocate(spec, keys)?;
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
        let (writer, _thread) =
            start(Faulty { inner: Redb::open(None).unwrap(), fault: fault.clone() });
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
