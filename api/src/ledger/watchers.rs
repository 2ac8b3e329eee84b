//! The long polls that wait for a change. A poll that is woken asks the writer again.

use std::collections::HashMap;

use tightknit_scheduler::cluster::{AllocationId, NodeName};
use tokio::sync::watch;

/// What a long poll waits for.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Topic {
    /// A new event.
    Events,
    /// A change to an allocation.
    Allocation(AllocationId),
    /// A change to the work of a node's agent.
    Work(NodeName),
    /// New output from a launch.
    OutputOffered(AllocationId),
    /// The reader of a launch has taken output of this node.
    OutputTaken(AllocationId, NodeName),
}

/// A receiver whose `changed` completes when the topic is woken, or the ledger is dropped.
pub(crate) type Wakeup = watch::Receiver<()>;

#[derive(Default)]
pub(super) struct Watchers {
    senders: HashMap<Topic, watch::Sender<()>>,
}

impl Watchers {
    pub fn watch(&mut self, topic: Topic) -> Wakeup {
        // Before the map would grow, drop the topics whose polls have all ended.
        if self.senders.len() == self.senders.capacity() {
            self.senders.retain(|_, sender| !sender.is_closed());
        }
        self.senders.entry(topic).or_default().subscribe()
    }

    /// Wakes all polls on a topic, by dropping the sender that they listen to.
    pub fn wake(&mut self, topic: &Topic) {
        self.senders.remove(topic);
    }
}
