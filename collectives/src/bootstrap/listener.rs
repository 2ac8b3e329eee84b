//! Accepts connections, and reads the first frame of each: its *greeting*.
//!
//! Anyone may reach a listener. A connection gets a short time to send one short frame, and never
//! holds up another. A connection that sends anything else is dropped.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use socket2::SockAddr;

use super::stream::{abstract_address, new_socket};
use super::token::random_token;
use crate::Error;
use crate::framing::{self, Garbled};
use crate::link::Socket;
use crate::options::Transport;

pub(super) const MAX_GREETING_BYTES: usize = 16 << 10;
const GREETING_TIME: Duration = Duration::from_secs(10);
/// Past this many connections without a greeting, the oldest are dropped. A rank greets as soon as
/// it connects.
const MAX_PENDING: usize = 256;
const ACCEPTS_PER_POLL: usize = MAX_PENDING / 8;
const BACKLOG: i32 = 4096;

/// Where a listener can be reached. Ranks send it to each other, so its serde names are fixed.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(super) struct ListenAddress {
    /// An abstract Unix socket, which only ranks in the same network namespace can reach.
    pub local: Option<String>,
    pub tcp: Option<SocketAddr>,
}

/// Listens on an abstract Unix socket, a TCP socket, or both.
pub(super) struct Listener {
    address: ListenAddress,
    sockets: Vec<Socket>,
    /// Oldest first.
    pending: VecDeque<PendingConnection>,
}

/// A connection whose greeting is not complete.
struct PendingConnection {
    socket: Socket,
    accepted_at: Instant,
    received: Vec<u8>,
    file: Option<File>,
}

/// A connection whose greeting has arrived.
pub(super) struct Connection<T> {
    pub socket: Socket,
    pub greeting: T,
    /// The file that came with the greeting, over a Unix socket.
    pub file: Option<File>,
}

impl Listener {
    /// A listener for the transports that this rank allows. `find_ip` is called only for TCP.
    pub fn for_ranks(
        transport: Option<Transport>,
        find_ip: impl FnOnce() -> Result<IpAddr, Error>,
    ) -> Result<Self, Error> {
        let mut address = ListenAddress::default();
        if transport != Some(Transport::Tcp) {
            address.local = Some(format!("tightknit-{}", random_token()?));
        }
        if transport != Some(Transport::Shm) {
            address.tcp = Some(SocketAddr::new(find_ip()?, 0));
        }
        let tcp = address.tcp;
        Self::open(address).map_err(|error| {
            let problem = match tcp {
                Some(tcp) => format!("{}: {error}", tcp.ip()),
                None => error.to_string(),
            };
            Error::host("listen for the other ranks")(problem)
        })
    }

    /// Listens at `address`. With port 0, the kernel picks the port.
    pub fn open(mut address: ListenAddress) -> io::Result<Self> {
        let mut sockets = Vec::new();
        if let Some(name) = &address.local {
            sockets.push(listen(&abstract_address(name)?)?);
        }
        if let Some(tcp) = address.tcp {
            let socket = listen(&tcp.into())?;
            address.tcp = socket.local_addr()?.as_socket();
            sockets.push(socket);
        }
        Ok(Self { address, sockets, pending: VecDeque::new() })
    }

    pub fn address(&self) -> ListenAddress {
        self.address.clone()
    }

    /// Waits for activity for at most `time_limit`, and returns the connections whose greetings are
    /// then complete.
    pub fn poll<T: DeserializeOwned>(
        &mut self,
        time_limit: Duration,
    ) -> io::Result<Vec<Connection<T>>> {
        self.wait_until_readable(time_limit);
        for socket in &self.sockets {
            accept_some(socket, &mut self.pending)?;
        }
        let connections = self.read_greetings();
        let excess = self.pending.len().saturating_sub(MAX_PENDING);
        self.pending.drain(..excess);
        Ok(connections)
    }

    fn wait_until_readable(&self, time_limit: Duration) {
        let pending = self.pending.iter().map(|connection| &connection.socket);
        let mut descriptors = Vec::new();
        for socket in self.sockets.iter().chain(pending) {
            descriptors.push(PollFd::new(socket.as_fd(), PollFlags::POLLIN));
        }
        // A signal only ends the wait early.
        let _ = poll(&mut descriptors, PollTimeout::from(time_limit.as_millis() as u16));
    }

    fn read_greetings<T: DeserializeOwned>(&mut self) -> Vec<Connection<T>> {
        let mut connections = Vec::new();
        for mut pending in std::mem::take(&mut self.pending) {
            match pending.read_greeting() {
                Ok(Some(greeting)) => {
                    let PendingConnection { socket, file, .. } = pending;
                    connections.push(Connection { socket, greeting, file });
                }
                Ok(None) if pending.accepted_at.elapsed() < GREETING_TIME => {
                    self.pending.push_back(pending);
                }
                Ok(None) | Err(Garbled) => {}
            }
        }
        connections
    }
}

fn listen(address: &SockAddr) -> io::Result<Socket> {
    let socket = new_socket(address.domain())?;
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)?;
    Ok(socket)
}

fn accept_some(listening: &Socket, pending: &mut VecDeque<PendingConnection>) -> io::Result<()> {
    for _ in 0..ACCEPTS_PER_POLL {
        match listening.accept() {
            Ok((socket, _)) => {
                socket.set_nonblocking(true)?;
                pending.push_back(PendingConnection {
                    socket: socket.into(),
                    accepted_at: Instant::now(),
                    received: Vec::new(),
                    file: None,
                });
            }
            Err(error) => {
                // Out of descriptors, the oldest pending connection makes way for the next poll.
                let is_out_of_files = error.raw_os_error() == Some(Errno::EMFILE as i32);
                if is_out_of_files && pending.pop_front().is_none() {
                    return Err(error);
                }
                break;
            }
        }
    }
    Ok(())
}

impl PendingConnection {
    /// Reads no further than the greeting, since a link's data may follow it.
    fn read_greeting<T: DeserializeOwned>(&mut self) -> Result<Option<T>, Garbled> {
        loop {
            let needed = framing::needed_bytes(&self.received, MAX_GREETING_BYTES)?;
            let missing = needed - self.received.len();
            if missing == 0 {
                return framing::take(&mut &self.received[..], MAX_GREETING_BYTES);
            }
            let mut buffer = vec![0; missing];
            match self.socket.receive_with_file(&mut buffer) {
                Ok((len, file)) if len > 0 => {
                    self.received.extend(&buffer[..len]);
                    if self.file.is_none() {
                        self.file = file;
                    }
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
                _ => return Err(Garbled),
            }
        }
    }
}
