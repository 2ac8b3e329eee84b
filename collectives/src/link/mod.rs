//! An ordered stream of bytes to one other rank, over shared memory or TCP.
//!
//! No call here blocks. To wait, [`Link::arm`] the link, poll its socket, and [`Link::disarm`] it.
//! Both kinds have a socket, so one `poll` covers any mix, and both close when the peer exits.

mod fork;
mod ring;
mod shm;
mod socket;
mod tcp;

pub(crate) use fork::ForkDetector;
pub(crate) use ring::create_memory;
pub(crate) use socket::{Socket, allow_open_files};

use std::fs::File;

use crate::Error;
use crate::options::Transport;
use shm::ShmLink;
use tcp::TcpLink;

/// The peer has closed its end, and all that it sent has been taken.
#[derive(Debug)]
pub(crate) struct Closed;

/// What a rank waits for on a link.
#[derive(Clone, Copy)]
pub(crate) struct Interest {
    /// Bytes to receive.
    pub data: bool,
    /// Room to send.
    pub room: bool,
}

pub(crate) enum Link {
    Shm(ShmLink),
    Tcp(TcpLink),
}

impl Link {
    /// A link over `memory`, which comes from [`create_memory`], or without it over TCP. Exactly
    /// one of the two ends is the initiator.
    pub fn new(socket: Socket, memory: Option<&File>, is_initiator: bool) -> Result<Self, Error> {
        socket.set_nonblocking(true).map_err(Error::host("set up a socket"))?;
        match memory {
            Some(memory) => ShmLink::new(socket, memory, is_initiator).map(Self::Shm),
            None => TcpLink::new(socket).map(Self::Tcp),
        }
    }

    pub fn transport(&self) -> Transport {
        match self {
            Self::Shm(_) => Transport::Shm,
            Self::Tcp(_) => Transport::Tcp,
        }
    }

    pub fn socket(&self) -> &Socket {
        match self {
            Self::Shm(link) => &link.socket,
            Self::Tcp(link) => &link.socket,
        }
    }

    /// Sends as much of `head` followed by `body` as the link takes, and says how many bytes.
    #[inline]
    pub fn send(&mut self, head: &[u8], body: &[u8]) -> Result<usize, Closed> {
        match self {
            Self::Shm(link) => link.send(head, body),
            Self::Tcp(link) => link.send(head, body),
        }
    }

    /// The next bytes that have arrived. They may be fewer than `unit`, which is at most 16, but
    /// later calls show a whole unit in one slice once it has arrived.
    #[inline]
    pub fn peek(&mut self, unit: usize) -> Result<&[u8], Closed> {
        match self {
            Self::Shm(link) => link.peek(),
            Self::Tcp(link) => link.peek(unit),
        }
    }

    /// Drops bytes that `peek` showed.
    #[inline]
    pub fn consume(&mut self, bytes: usize) {
        match self {
            Self::Shm(link) => link.consume(bytes),
            Self::Tcp(link) => link.consume(bytes),
        }
    }

    /// Moves bytes that have arrived to the start of `into`, and says how many.
    pub fn receive(&mut self, into: &mut [u8]) -> Result<usize, Closed> {
        if let Self::Tcp(link) = self
            && link.is_better_read_directly(into.len())
        {
            return link.read_directly(into);
        }
        let arrived = self.peek(1)?;
        let bytes = arrived.len().min(into.len());
        into[..bytes].copy_from_slice(&arrived[..bytes]);
        self.consume(bytes);
        Ok(bytes)
    }

    /// Wakes the peer if it sleeps for what was sent or consumed. Call it before waiting.
    #[inline]
    pub fn wake_peer(&mut self) {
        if let Self::Shm(link) = self {
            link.wake_peer();
        }
    }

    /// Makes the socket signal when `interest` is met. `false` means that it is met already.
    pub fn arm(&mut self, interest: Interest) -> bool {
        match self {
            Self::Shm(link) => link.arm(interest),
            Self::Tcp(_) => true,
        }
    }

    /// Ends a wait. `has_event` says whether the socket may have signalled anything.
    pub fn disarm(&mut self, has_event: bool) {
        if let Self::Shm(link) = self {
            link.disarm(has_event);
        }
    }
}
