//! The control link to one other rank, with what this rank keeps about that rank.

use std::time::Instant;

use super::call_matcher::CallMatcher;
use super::frames::{Frame, MAX_FRAME_BYTES, WaitReport};
use super::mailbox::Mailbox;
use crate::framing::{self, Garbled};
use crate::link::{Closed, Interest, Link};

/// Why a control link cannot go on.
pub(super) enum LinkError {
    Closed,
    Garbled,
}

#[derive(Default)]
pub(super) struct Peer {
    /// `None` once the peer has gone, and for this rank itself.
    link: Option<Link>,
    outgoing: SendBuffer,
    /// The start of a frame whose rest has not arrived.
    incoming: Vec<u8>,
    pub mailbox: Mailbox,
    pub calls: CallMatcher,
    /// The peer's answer to the last probe.
    pub report: Option<WaitReport>,
    /// Since when this rank has waited for the last frames of the peer, which is reported gone.
    pub draining_since: Option<Instant>,
}

impl Peer {
    pub fn new(link: Option<Link>) -> Self {
        Self { link, ..Self::default() }
    }

    pub fn is_connected(&self) -> bool {
        self.link.is_some()
    }

    /// Closes the link. The pieces that have arrived can still be taken.
    pub fn disconnect(&mut self) {
        self.link = None;
    }

    /// Queues a frame for the next `serve`.
    pub fn queue(&mut self, frame: &Frame) {
        if self.is_connected() {
            framing::append(&mut self.outgoing.bytes, frame);
        }
    }

    /// Sends and receives all that the link takes or has without blocking. Leaves the link armed,
    /// so that its socket wakes the I/O thread when more can move.
    pub fn serve(&mut self, arrived: &mut Vec<Frame>) -> Result<(), LinkError> {
        let Some(link) = &mut self.link else { return Ok(()) };
        loop {
            self.outgoing.flush(link);
            link.wake_peer();
            link.disarm(true);
            read_frames(link, &mut self.incoming, arrived)?;
            link.wake_peer();
            if link.arm(Interest { data: true, room: self.outgoing.has_unsent() }) {
                return Ok(());
            }
        }
    }
}

/// Encoded frames on their way to a link.
#[derive(Default)]
struct SendBuffer {
    bytes: Vec<u8>,
    /// How many of the bytes are sent.
    sent: usize,
}

impl SendBuffer {
    fn has_unsent(&self) -> bool {
        self.sent < self.bytes.len()
    }

    fn flush(&mut self, link: &mut Link) {
        while self.has_unsent() {
            match link.send(&[], &self.bytes[self.sent..]) {
                Ok(0) => break,
                Ok(bytes) => self.sent += bytes,
                // Reading reports the closed link, after the peer's last frames.
                Err(Closed) => self.sent = self.bytes.len(),
            }
        }
        if self.sent >= self.bytes.len() / 2 {
            self.bytes.drain(..self.sent);
            self.sent = 0;
        }
    }
}

/// Moves the bytes that have arrived to `incoming`, and the whole frames there to `arrived`.
fn read_frames(
    link: &mut Link,
    incoming: &mut Vec<u8>,
    arrived: &mut Vec<Frame>,
) -> Result<(), LinkError> {
    loop {
        let bytes = link.peek(1).map_err(|Closed| LinkError::Closed)?;
        let len = bytes.len();
        if len == 0 {
            return Ok(());
        }
        incoming.extend_from_slice(bytes);
        link.consume(len);

        let mut rest = &incoming[..];
        while let Some(frame) =
            framing::take(&mut rest, MAX_FRAME_BYTES).map_err(|Garbled| LinkError::Garbled)?
        {
            arrived.push(frame);
        }
        let parsed = incoming.len() - rest.len();
        incoming.drain(..parsed);
    }
}
