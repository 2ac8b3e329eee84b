//! The sending end of a batch.

use std::fmt;
use std::marker::PhantomData;
use std::sync::mpsc::{SyncSender, TrySendError};

use super::batch_combiner::Event;
use crate::tensor::{Place, Tensor};
use crate::{Element, Error};

/// A sender of messages. It can move to a thread of its own.
pub struct Source<T> {
    number: usize,
    /// The values in each message.
    len: usize,
    queue: SyncSender<Event>,
    is_finished: bool,
    element: PhantomData<T>,
}

impl<T: Element> Source<T> {
    pub(super) fn new(number: usize, len: usize, queue: SyncSender<Event>) -> Self {
        Self { number, len, queue, is_finished: false, element: PhantomData }
    }

    /// Its number in the plan.
    pub fn number(&self) -> usize {
        self.number
    }

    /// Sends a message, waiting while the queue is full. The queue never waits for another rank.
    pub fn send(&mut self, message: &(impl Tensor + ?Sized)) -> Result<(), Error> {
        let event = self.event_for(message)?;
        self.queue.send(event).map_err(|_| batch_is_over())
    }

    /// Sends a message unless the queue is full, and says whether it did.
    pub fn try_send(&mut self, message: &(impl Tensor + ?Sized)) -> Result<bool, Error> {
        let event = self.event_for(message)?;
        match self.queue.try_send(event) {
            Ok(()) => Ok(true),
            Err(TrySendError::Full(_)) => Ok(false),
            Err(TrySendError::Disconnected(_)) => Err(batch_is_over()),
        }
    }

    /// Says that this source has sent all. One that is dropped without it fails the batch.
    pub fn finish(mut self) {
        // Dropping `self` sends the event.
        self.is_finished = true;
    }

    /// Checks `message` against the plan, and copies it.
    fn event_for(&self, message: &(impl Tensor + ?Sized)) -> Result<Event, Error> {
        let message = message.view();
        let Place::Host(bytes) = message.place else {
            let problem = "a batch works on host memory; read the message from the GPU first";
            return Err(Error::Argument(problem.into()));
        };
        if message.len != self.len || message.data_type != T::DATA_TYPE {
            return Err(Error::Argument(format!(
                "the message has {} {} values; the plan says {} {}",
                message.len,
                message.data_type,
                self.len,
                T::DATA_TYPE
            )));
        }
        Ok(Event::Message { source: self.number, values: bytes.to_vec() })
    }
}

fn batch_is_over() -> Error {
    Error::host("send to the batch")("another of its sources was dropped before it finished")
}

impl<T> Drop for Source<T> {
    fn drop(&mut self) {
        let source = self.number;
        let event =
            if self.is_finished { Event::Finished { source } } else { Event::Abandoned { source } };
        // The queue is closed only if the batch has failed, which `Batch::results` reports.
        let _ = self.queue.send(event);
    }
}

impl<T> fmt::Debug for Source<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Source({})", self.number)
    }
}
