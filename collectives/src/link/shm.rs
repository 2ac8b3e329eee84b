//! A link over shared memory. Its Unix socket carries no data: it wakes a sleeping peer, and
//! closes when the peer exits.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;

use nix::libc::MSG_NOSIGNAL;

use super::ring::Rings;
use super::{Closed, Interest, Socket};
use crate::Error;

// The events that an end can sleep for, as bits of a word in the shared memory.
const DATA: u64 = 1;
const ROOM: u64 = 2;

pub(crate) struct ShmLink {
    pub socket: Socket,
    rings: Rings,
    /// How much of the oldest slot is consumed.
    offset: usize,
    /// The events that this end has caused for the peer since the last `wake_peer`.
    events: u64,
    is_closed: bool,
}

impl ShmLink {
    pub fn new(socket: Socket, memory: &File, is_initiator: bool) -> Result<Self, Error> {
        let rings = Rings::map(memory, is_initiator)?;
        Ok(Self { socket, rings, offset: 0, events: 0, is_closed: false })
    }

    #[inline]
    pub fn send(&mut self, head: &[u8], body: &[u8]) -> Result<usize, Closed> {
        if self.is_closed {
            return Err(Closed);
        }
        let sent = self.rings.write(head, body);
        if sent > 0 {
            self.events |= DATA;
        }
        Ok(sent)
    }

    #[inline]
    pub fn peek(&self) -> Result<&[u8], Closed> {
        match self.rings.oldest() {
            [] if self.is_closed => Err(Closed),
            slot => Ok(slot.get(self.offset..).unwrap_or_default()),
        }
    }

    #[inline]
    pub fn consume(&mut self, bytes: usize) {
        self.offset += bytes;
        if bytes > 0 && self.offset == self.rings.oldest().len() {
            self.offset = 0;
            self.rings.release();
            self.events |= ROOM;
        }
    }

    #[inline]
    pub fn wake_peer(&mut self) {
        let events = std::mem::take(&mut self.events);
        if events == 0 {
            return;
        }
        // This pairs with the fence in `arm`: either the peer sees the events, or this end sees
        // the peer asleep.
        fence(SeqCst);
        let sleeps_for = self.rings.peer_sleeps_for();
        if sleeps_for.load(Relaxed) & events != 0 && sleeps_for.swap(0, Relaxed) != 0 {
            // A full socket will wake the peer anyway, and a closed one is noticed when polled.
            let _ = self.socket.send_with_flags(&[0], MSG_NOSIGNAL);
        }
    }

    pub fn arm(&mut self, interest: Interest) -> bool {
        let mut awaited = 0;
        if interest.data {
            awaited |= DATA;
        }
        if interest.room {
            awaited |= ROOM;
        }
        self.rings.own_sleeps_for().store(awaited, Relaxed);
        fence(SeqCst);
        let is_met = self.is_closed
            || (interest.data && !self.rings.oldest().is_empty())
            || (interest.room && self.rings.has_room());
        !is_met
    }

    pub fn disarm(&mut self, has_event: bool) {
        self.rings.own_sleeps_for().store(0, Relaxed);
        if has_event {
            self.drain_socket();
        }
    }

    /// Drops the bytes that woke this end, and notices if the peer has closed.
    fn drain_socket(&mut self) {
        while !self.is_closed {
            match (&*self.socket).read(&mut [0; 64]).map_err(|error| error.kind()) {
                Ok(1..) | Err(ErrorKind::Interrupted) => {}
                Err(ErrorKind::WouldBlock) => break,
                Ok(0) | Err(_) => self.is_closed = true,
            }
        }
    }
}
