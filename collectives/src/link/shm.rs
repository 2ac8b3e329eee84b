//! A link over shared memory. Its Unix socket carries no data: it wakes a sleeper, and tells of death.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;

use nix::libc::MSG_NOSIGNAL;

use super::ring::Rings;
use super::{Closed, Interest, Socket};
use crate::Error;

const DATA: u64 = 1;
const ROOM: u64 = 2;

pub(crate) struct ShmLink {
    pub socket: Socket,
    rings: Rings,
    /// How much of the oldest slot is consumed.
    offset: usize,
    /// What has come about for the peer since it was last checked for sleep.
    news: u64,
    closed: bool,
}

impl ShmLink {
    pub fn new(socket: Socket, memory: &File, dialled: bool) -> Result<Self, Error> {
        Ok(Self { socket, rings: Rings::map(memory, dialled)?, offset: 0, news: 0, closed: false })
    }

    #[inline]
    pub fn send(&mut self, head: &[u8], body: &[u8]) -> Result<usize, Closed> {
        if self.closed {
            return Err(Closed);
        }
        let sent = self.rings.write(head, body);
        self.news |= if sent > 0 { DATA } else { 0 };
        Ok(sent)
    }

    #[inline]
    pub fn peek(&self) -> Result<&[u8], Closed> {
        match self.rings.oldest() {
            [] if self.closed => Err(Closed),
            slot => Ok(slot.get(self.offset..).unwrap_or_default()),
        }
    }

    #[inline]
    pub fn consume(&mut self, bytes: usize) {
        self.offset += bytes;
        if bytes > 0 && self.offset == self.rings.oldest().len() {
            self.offset = 0;
            self.rings.release();
            self.news |= ROOM;
        }
    }

    #[inline]
    pub fn wake_peer(&mut self) {
        let news = std::mem::take(&mut self.news);
        if news == 0 {
            return;
        }
        // With the fence in `arm`: either the peer sees the news, or this end sees it asleep.
        fence(SeqCst);
        let sleep = self.rings.peer_sleep();
        if sleep.load(Relaxed) & news != 0 && sleep.swap(0, Relaxed) != 0 {
            // A full socket will wake the peer anyway, and a closed one is noticed when polled.
            let _ = self.socket.send_with_flags(&[0], MSG_NOSIGNAL);
        }
    }

    pub fn arm(&mut self, Interest { data, room }: Interest) -> bool {
        self.rings.own_sleep().store(u64::from(data) * DATA + u64::from(room) * ROOM, Relaxed);
        fence(SeqCst);
        !(self.closed || data && !self.rings.oldest().is_empty() || room && self.rings.has_room())
    }

    pub fn disarm(&mut self, polled: bool) {
        self.rings.own_sleep().store(0, Relaxed);
        while polled && !self.closed {
            match (&*self.socket).read(&mut [0; 64]).map_err(|error| error.kind()) {
                Ok(1..) | Err(ErrorKind::Interrupted) => {}
                Err(ErrorKind::WouldBlock) => break,
                _ => self.closed = true,
            }
        }
    }
}
