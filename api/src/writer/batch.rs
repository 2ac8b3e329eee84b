//! The messages that the writer thread gets, and how a round takes them from the inbox.

use std::sync::mpsc::Receiver;
use std::time::Instant;

use tokio::sync::oneshot;

use crate::ledger::Ledger;
use crate::store::Snapshot;

const MAX_BATCH_MESSAGES: usize = 512;

pub(super) enum Message {
    Call(Call),
    /// Asks for a snapshot of the store.
    Snapshot(SnapshotSender),
    Stop,
}

/// A route's work on the ledger. Dropping a call, or its reply, answers the route with a 503.
pub(super) struct Call {
    pub queued_at: Instant,
    pub run: Box<dyn FnOnce(&mut Ledger) -> Reply + Send>,
}

/// Sends a call's result to its route. It runs only after the commit.
pub(super) type Reply = Box<dyn FnOnce()>;

pub(super) type SnapshotSender = oneshot::Sender<Box<dyn Snapshot>>;

/// The messages of one round. They are taken from the inbox one by one, so that those for which the
/// round has no room or time stay there for the next.
pub(super) struct Batch<'a> {
    /// The message that began the round, until it is taken.
    first: Option<Message>,
    inbox: &'a Receiver<Message>,
    messages_taken: usize,
    /// The requests for a snapshot among the messages. They are answered after the commit.
    pub snapshots: Vec<SnapshotSender>,
    pub has_stop: bool,
}

impl<'a> Batch<'a> {
    pub fn new(first: Option<Message>, inbox: &'a Receiver<Message>) -> Self {
        Self { first, inbox, messages_taken: 0, snapshots: Vec::new(), has_stop: false }
    }

    /// The next call, or `None` if the inbox is empty or the batch is full.
    pub fn next_call(&mut self) -> Option<Call> {
        while self.messages_taken < MAX_BATCH_MESSAGES {
            let message = match self.first.take() {
                Some(message) => message,
                None => self.inbox.try_recv().ok()?,
            };
            self.messages_taken += 1;
            match message {
                Message::Call(call) => return Some(call),
                Message::Snapshot(sender) => self.snapshots.push(sender),
                Message::Stop => self.has_stop = true,
            }
        }
        None
    }

    /// Fails the batch's calls without running them.
    pub fn drop_calls(&mut self) {
        while let Some(call) = self.next_call() {
            drop(call);
        }
    }
}
