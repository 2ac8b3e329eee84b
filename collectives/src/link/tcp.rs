//! A link over TCP.

use std::io::{self, ErrorKind, IoSlice, Read};
use std::ops::Range;

use nix::libc::MSG_NOSIGNAL;

use super::{Closed, Socket};
use crate::Error;

/// The most that one call sends, so that receiving gets its turn while the data is in the cache.
const SEND_BYTES: usize = 1 << 20;
const SMALLEST_BUFFER_BYTES: usize = 4 << 10;
const LARGEST_BUFFER_BYTES: usize = 256 << 10;

pub(crate) struct TcpLink {
    pub socket: Socket,
    /// Grows when a read fills it, since most links of a large clique carry little.
    buffer: Vec<u8>,
    arrived: Range<usize>,
}

impl TcpLink {
    pub fn new(socket: Socket) -> Result<Self, Error> {
        socket.set_tcp_nodelay(true).map_err(Error::host("set up a socket"))?;
        Ok(Self { socket, buffer: Vec::new(), arrived: 0..0 })
    }

    pub fn send(&mut self, head: &[u8], body: &[u8]) -> Result<usize, Closed> {
        let parts = [IoSlice::new(head), IoSlice::new(&body[..body.len().min(SEND_BYTES)])];
        moved(self.socket.send_vectored_with_flags(&parts, MSG_NOSIGNAL))
    }

    pub fn peek(&mut self, unit: usize) -> Result<&[u8], Closed> {
        if self.arrived.len() < unit {
            if self.arrived.end == self.buffer.len() {
                let len =
                    (2 * self.buffer.len()).clamp(SMALLEST_BUFFER_BYTES, LARGEST_BUFFER_BYTES);
                self.buffer.resize(len, 0);
            }
            self.buffer.copy_within(self.arrived.clone(), 0);
            self.arrived = 0..self.arrived.len();
            self.arrived.end += moved((&*self.socket).read(&mut self.buffer[self.arrived.end..]))?;
        }
        Ok(&self.buffer[self.arrived.clone()])
    }

    pub fn consume(&mut self, bytes: usize) {
        self.arrived.start += bytes;
    }

    pub fn is_better_read_directly(&self, bytes: usize) -> bool {
        self.arrived.is_empty() && bytes >= SMALLEST_BUFFER_BYTES
    }

    pub fn read_directly(&mut self, into: &mut [u8]) -> Result<usize, Closed> {
        moved((&*self.socket).read(into))
    }
}

fn moved(outcome: io::Result<usize>) -> Result<usize, Closed> {
    match outcome.map_err(|error| error.kind()) {
        Ok(bytes @ 1..) => Ok(bytes),
        Err(ErrorKind::WouldBlock | ErrorKind::Interrupted) => Ok(0),
        _ => Err(Closed),
    }
}
