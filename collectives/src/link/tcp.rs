//! A link over TCP.

use std::io::{self, ErrorKind, IoSlice, Read};
use std::net::IpAddr;
use std::ops::Range;

use nix::libc::MSG_NOSIGNAL;
use socket2::SockAddr;

use super::{Closed, Socket};
use crate::Error;

/// The most that one call sends, so that receiving gets its turn while the data is in the cache.
const SEND_BYTES: usize = 1 << 20;
const PAGE_BYTES: usize = 4 << 10;
/// Where in a page data is received. AMD's Zen 3 copies 15 times more slowly from the start of one
/// page to just past the start of another, which is where an allocator puts a buffer.
const MID_PAGE: usize = 2112;
const SMALLEST_BUFFER_BYTES: usize = 2 * PAGE_BYTES;
const LARGEST_BUFFER_BYTES: usize = 256 << 10;

pub(crate) struct TcpLink {
    pub socket: Socket,
    /// Grows when a read fills it, since most links of a large clique carry little.
    buffer: Vec<u8>,
    /// The part of the buffer that is received and not consumed.
    arrived: Range<usize>,
}

impl TcpLink {
    pub fn new(socket: Socket) -> Result<Self, Error> {
        socket.set_tcp_nodelay(true).map_err(Error::host("set up a socket"))?;
        let own = ip_of(socket.local_addr());
        let peer = ip_of(socket.peer_addr());
        if own == peer || peer.is_some_and(|peer| peer.is_loopback()) {
            // Within a host nothing congests, and the pacing of BBR only costs time.
            let _ = socket.set_tcp_congestion(b"reno");
        }
        Ok(Self { socket, buffer: Vec::new(), arrived: 0..0 })
    }

    pub fn send(&mut self, head: &[u8], body: &[u8]) -> Result<usize, Closed> {
        let body = &body[..body.len().min(SEND_BYTES)];
        let parts = [IoSlice::new(head), IoSlice::new(body)];
        bytes_moved(self.socket.send_vectored_with_flags(&parts, MSG_NOSIGNAL))
    }

    pub fn peek(&mut self, unit: usize) -> Result<&[u8], Closed> {
        if self.arrived.len() < unit {
            self.fill_buffer()?;
        }
        Ok(&self.buffer[self.arrived.clone()])
    }

    /// Moves the few unconsumed bytes to `MID_PAGE` in the buffer's first page, and reads on after
    /// them.
    #[inline]
    fn fill_buffer(&mut self) -> Result<(), Closed> {
        if self.arrived.end == self.buffer.len() {
            let len = (2 * self.buffer.len()).clamp(SMALLEST_BUFFER_BYTES, LARGEST_BUFFER_BYTES);
            self.buffer.resize(len, 0);
        }
        let start = MID_PAGE.wrapping_sub(self.buffer.as_ptr().addr()) % PAGE_BYTES;
        self.buffer.copy_within(self.arrived.clone(), start);
        self.arrived = start..start + self.arrived.len();
        let free = &mut self.buffer[self.arrived.end..];
        self.arrived.end += bytes_moved((&*self.socket).read(free))?;
        Ok(())
    }

    pub fn consume(&mut self, bytes: usize) {
        self.arrived.start += bytes;
    }

    /// Whether a read of this many bytes should bypass the buffer.
    pub fn is_better_read_directly(&self, bytes: usize) -> bool {
        self.arrived.is_empty() && bytes >= SMALLEST_BUFFER_BYTES
    }

    pub fn read_directly(&mut self, into: &mut [u8]) -> Result<usize, Closed> {
        bytes_moved((&*self.socket).read(into))
    }
}

fn ip_of(address: io::Result<SockAddr>) -> Option<IpAddr> {
    Some(address.ok()?.as_socket()?.ip())
}

/// The bytes that a non-blocking read or write moved, which are 0 if it would have blocked.
fn bytes_moved(outcome: io::Result<usize>) -> Result<usize, Closed> {
    match outcome.map_err(|error| error.kind()) {
        Ok(bytes @ 1..) => Ok(bytes),
        Err(ErrorKind::WouldBlock | ErrorKind::Interrupted) => Ok(0),
        _ => Err(Closed),
    }
}
