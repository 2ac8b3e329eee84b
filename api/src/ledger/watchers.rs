//! The long polls that wait for a change. A poll that is woken asks the writer again.

use std::collections::BTreeMap;
use std::ops::Bound;

use tightknit_scheduler::cluster::{AllocationId, NodeName};
use tightknit_scheduler::jobs::JobId;
use tokio::sync::watch;

/// More than the one topic that a poll adds, so that abandoned topics cannot pile up.
const TOPICS_SWEPT_PER_POLL: usize = 2;

/// What a long poll waits for.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Topic {
    /// A new event.
    Events,
    /// A change to an allocation.
    Allocation(AllocationId),
    /// A change to a job, or to any job of an array.
    Job(JobId),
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
    senders: BTreeMap<Topic, watch::Sender<()>>,
    /// The topic that the sweep saw last. `None` starts the sweep at the first topic.
    last_swept: Option<Topic>,
}

impl Watchers {
    pub fn watch(&mut self, topic: Topic) -> Wakeup {
        for _ in 0..TOPICS_SWEPT_PER_POLL {
            self.sweep_next();
        }
        self.senders.entry(topic).or_default().subscribe()
    }

    /// Looks at the next topic in turn, and drops it if its polls have all ended.
    fn sweep_next(&mut self) {
        let start = self.last_swept.take().map_or(Bound::Unbounded, Bound::Excluded);
        let Some((topic, sender)) = self.senders.range((start, Bound::Unbounded)).next() else {
            return;
        };
        let topic = topic.clone();
        if sender.is_closed() {
            self.senders.remove(&topic);
        }
        self.last_swept = Some(topic);
    }

    /// Wakes all polls on a submission and on each of its jobs.
    pub fn wake_submission(&mut self, number: u64) {
        let topics = Topic::Job(JobId::whole(number))..Topic::Job(JobId::whole(number + 1));
        self.senders.extract_if(topics, |_, _| true).for_each(drop);
    }

    /// Wakes all polls on a topic, by dropping the sender that they listen to.
    pub fn wake(&mut self, topic: &Topic) {
        self.senders.remove(topic);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn abandoned_topics_are_dropped_and_watched_ones_stay() {
        let topic = |number: usize| Topic::Allocation(format!("{number:05}").into());
        let mut watchers = Watchers::default();
        let waiting = Vec::from_iter((0..100).map(|number| watchers.watch(topic(number))));
        for number in 100..10_000 {
            drop(watchers.watch(topic(number)));
            assert!(watchers.senders.len() <= 3 * waiting.len());
        }

        watchers.wake(&topic(7));
        let woken = (0..100).filter(|&number| waiting[number].has_changed().is_err());
        assert_eq!(Vec::from_iter(woken), [7]);
    }
}
