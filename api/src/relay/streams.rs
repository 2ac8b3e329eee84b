//! Streams of log batches, each from one node's agent to one reader.
//!
//! Opening a stream leaves an order for the agent, which gets it with its work. The agent then
//! delivers one batch after another. A stream holds one batch, so a slow reader slows only the
//! agent's sending, never the job, and costs the service no memory.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tightknit_client::{LogBatch, LogOrder};
use tightknit_scheduler::cluster::NodeName;
use tokio::sync::{Notify, mpsc};
use tokio::time::timeout;

use super::lock;
use crate::problem::Problem;

/// Twice the nodes of the largest gang.
const MAX_STREAMS: usize = 32_768;
/// How long a reader waits for a batch. An agent that has nothing to send says so every 3 s.
const ANSWER_TIME: Duration = Duration::from_secs(10);
/// How long an agent's batch waits for room.
const DELIVERY_TIME: Duration = Duration::from_secs(15);

#[derive(Clone, Default)]
pub(crate) struct LogStreams {
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    /// By the stream's node and its name.
    senders: BTreeMap<(NodeName, String), mpsc::Sender<LogBatch>>,
    /// The orders that no agent has taken yet, by their node and their stream's name.
    orders: BTreeMap<NodeName, BTreeMap<String, LogOrder>>,
    /// Wakes the agents that are waiting for orders.
    waiting: BTreeMap<NodeName, Arc<Notify>>,
}

impl LogStreams {
    /// Asks a node's agent for a task's log. The order's `stream` is filled in here.
    pub(super) fn open(&self, node: &NodeName, mut order: LogOrder) -> Result<LogStream, Problem> {
        let mut state = lock(&self.state);
        if state.senders.len() >= MAX_STREAMS {
            return Err(Problem::busy("too many logs are being read"));
        }
        // The name is random, so that a batch from before a restart reaches no new reader.
        order.stream = format!("{:032x}", fastrand::u128(..));
        let key = (node.clone(), order.stream.clone());
        let (sender, batches) = mpsc::channel(1);
        state.senders.insert(key.clone(), sender);
        let orders = state.orders.entry(node.clone()).or_default();
        orders.insert(order.stream.clone(), order.clone());
        if let Some(agent) = state.waiting.get(node) {
            agent.notify_one();
        }
        Ok(LogStream { streams: self.clone(), key, order, batches })
    }

    /// Waits until there are orders for a node, and takes them.
    pub async fn next_orders(&self, node: &NodeName) -> Vec<LogOrder> {
        let notify = Arc::clone(lock(&self.state).waiting.entry(node.clone()).or_default());
        let waiter = Waiter { streams: self, node, notify };
        loop {
            let orders = lock(&self.state).orders.remove(node);
            if let Some(orders) = orders {
                return orders.into_values().collect();
            }
            waiter.notify.notified().await;
        }
    }

    /// Passes an agent's batch to the reader, once there is room for it.
    pub async fn deliver(
        &self,
        node: &NodeName,
        name: &str,
        batch: LogBatch,
    ) -> Result<(), Problem> {
        let reader_has_gone = || Problem::not_found("nobody reads this log any more");
        let key = (node.clone(), name.to_owned());
        let sender = lock(&self.state).senders.get(&key).cloned().ok_or_else(reader_has_gone)?;
        match timeout(DELIVERY_TIME, sender.send(batch)).await {
            Ok(sent) => sent.map_err(|_| reader_has_gone()),
            Err(_elapsed) => Err(Problem::busy("the log's reader is slow")),
        }
    }
}

/// An agent's request while it waits for orders.
struct Waiter<'a> {
    streams: &'a LogStreams,
    node: &'a NodeName,
    notify: Arc<Notify>,
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        let mut state = lock(&self.streams.state);
        // The map and this waiter hold one reference each.
        if Arc::strong_count(&self.notify) <= 2 {
            state.waiting.remove(self.node);
        }
    }
}

/// The reader's end of a stream. Dropping it tells the agent to stop, at its next batch.
pub(super) struct LogStream {
    streams: LogStreams,
    key: (NodeName, String),
    order: LogOrder,
    batches: mpsc::Receiver<LogBatch>,
}

impl LogStream {
    /// The next batch; `None` if the agent does not answer.
    pub async fn next(&mut self) -> Option<LogBatch> {
        timeout(ANSWER_TIME, self.batches.recv()).await.ok()?
    }

    /// Replaces the stream with one from `offset` on, and gives that one's first batch.
    pub async fn ask_again(&mut self, offset: u64) -> Option<LogBatch> {
        let mut order = self.order.clone();
        order.offset = offset;
        *self = self.streams.open(&self.key.0, order).ok()?;
        self.next().await
    }
}

impl Drop for LogStream {
    fn drop(&mut self) {
        let (node, name) = &self.key;
        let mut state = lock(&self.streams.state);
        state.senders.remove(&self.key);
        if let Some(orders) = state.orders.get_mut(node) {
            orders.remove(name);
            if orders.is_empty() {
                state.orders.remove(node);
            }
        }
    }
}
