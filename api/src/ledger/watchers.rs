//! Those who wait for something to change. One that is woken asks the writer again.

use std::collections::HashMap;

use tightknit_scheduler::cluster::{AllocationId, NodeName};
use tokio::sync::watch;

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Topic {
    Events,
    Allocation(AllocationId),
    /// Its agent's work.
    Node(NodeName),
    /// Output that has come for the reader.
    Output(AllocationId),
    /// The reader has taken output of this node.
    Taken(AllocationId, NodeName),
}

/// Its `changed` completes when the topic is woken, or the ledger is dropped.
pub(crate) type Wakeup = watch::Receiver<()>;

#[derive(Default)]
pub(crate) struct Watchers(HashMap<Topic, watch::Sender<()>>);

impl Watchers {
    pub fn watch(&mut self, topic: Topic) -> Wakeup {
        if self.0.len() == self.0.capacity() {
            self.0.retain(|_, sender| !sender.is_closed());
        }
        self.0.entry(topic).or_default().subscribe()
    }

    pub fn wake(&mut self, topic: &Topic) {
        self.0.remove(topic);
    }
}
