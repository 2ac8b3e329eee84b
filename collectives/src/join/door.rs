//! Listening for callers, and calling.
//!
//! Anyone may reach a door. A caller gets a short time to send one short frame, and never holds up
//! another; one that sends anything else is dropped.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use socket2::{Domain, SockAddr, Type};

use super::{random_token, time_left};
use crate::frame::{self, Garbled};
use crate::link::Socket;
use crate::{Error, Transport};

const MAX_GREETING_BYTES: usize = 16 << 10;
const GREETING_TIME: Duration = Duration::from_secs(10);
/// Past this, the one that has dawdled longest makes way. A rank greets as soon as it connects.
const MAX_CALLERS: usize = 256;
const BACKLOG: i32 = 4096;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct Address {
    /// An abstract Unix socket, which only ranks in the same network namespace can reach.
    pub local: Option<String>,
    pub tcp: Option<SocketAddr>,
}

pub(crate) struct Door {
    address: Address,
    listeners: Vec<Socket>,
    callers: VecDeque<Caller>,
}

struct Caller {
    socket: Socket,
    since: Instant,
    bytes: Vec<u8>,
    file: Option<File>,
}

pub(super) struct Visit<T> {
    pub socket: Socket,
    pub greeting: T,
    pub file: Option<File>,
}

impl Door {
    /// A door for the transports that this rank allows.
    pub fn for_ranks(
        transport: Option<Transport>,
        ip: impl FnOnce() -> Result<IpAddr, Error>,
    ) -> Result<Self, Error> {
        let local = (transport != Some(Transport::Tcp)).then(random_token).transpose()?;
        let ip = (transport != Some(Transport::Shm)).then(ip).transpose()?;
        Self::open(local.map(|token| format!("tightknit-{token}")), ip.map(|ip| (ip, 0).into()))
            .map_err(|error| {
                let place = ip.map(|ip| format!("{ip}: ")).unwrap_or_default();
                Error::host("listen for the other ranks")(format!("{place}{error}"))
            })
    }

    pub fn open(local: Option<String>, tcp: Option<SocketAddr>) -> io::Result<Self> {
        let listen = |address: SockAddr| {
            let listener = stream_socket(address.domain())?;
            listener.set_reuse_address(true)?;
            listener.set_nonblocking(true)?;
            listener.bind(&address)?;
            listener.listen(BACKLOG).map(|()| listener)
        };
        let local_listener =
            local.as_deref().map(|name| listen(abstract_address(name)?)).transpose()?;
        let tcp_listener = tcp.map(|address| listen(address.into())).transpose()?;
        let tcp = tcp_listener.as_ref().map(|listener| listener.local_addr()).transpose()?;
        Ok(Self {
            address: Address { local, tcp: tcp.and_then(|address| address.as_socket()) },
            listeners: local_listener.into_iter().chain(tcp_listener).collect(),
            callers: VecDeque::new(),
        })
    }

    pub fn address(&self) -> Address {
        self.address.clone()
    }

    /// The callers whose greetings are complete, after at most `patience`.
    pub(super) fn poll<T: DeserializeOwned>(
        &mut self,
        patience: Duration,
    ) -> io::Result<Vec<Visit<T>>> {
        let sockets = self.listeners.iter().chain(self.callers.iter().map(|caller| &caller.socket));
        let mut sockets =
            Vec::from_iter(sockets.map(|socket| PollFd::new(socket.as_fd(), PollFlags::POLLIN)));
        // A signal only ends the wait early.
        let _ = poll(&mut sockets, PollTimeout::from(patience.as_millis() as u16));
        for listener in &self.listeners {
            for _ in 0..MAX_CALLERS / 8 {
                match listener.accept() {
                    Ok((socket, _)) => {
                        socket.set_nonblocking(true)?;
                        let since = Instant::now();
                        self.callers.push_back(Caller {
                            socket: socket.into(),
                            since,
                            bytes: Vec::new(),
                            file: None,
                        });
                    }
                    Err(error) if error.raw_os_error() == Some(Errno::EMFILE as i32) => {
                        self.callers.pop_front().ok_or(error)?;
                        break;
                    }
                    Err(_) => break,
                }
            }
        }
        let mut visits = Vec::new();
        for mut caller in std::mem::take(&mut self.callers) {
            match caller.greeting() {
                Ok(Some(greeting)) => {
                    visits.push(Visit { socket: caller.socket, greeting, file: caller.file })
                }
                Ok(None) if caller.since.elapsed() < GREETING_TIME => {
                    self.callers.push_back(caller)
                }
                _ => {}
            }
        }
        self.callers.drain(..self.callers.len().saturating_sub(MAX_CALLERS));
        Ok(visits)
    }
}

impl Caller {
    /// Reads no further than the greeting, since a link's data may follow it.
    fn greeting<T: DeserializeOwned>(&mut self) -> Result<Option<T>, Garbled> {
        loop {
            let held = self.bytes.len();
            let mut more = vec![0; frame::needed_bytes(&self.bytes, MAX_GREETING_BYTES)? - held];
            if more.is_empty() {
                return frame::take(&mut &self.bytes[..], MAX_GREETING_BYTES);
            }
            match self.socket.receive_with(&mut more) {
                Ok((len @ 1.., file)) => {
                    self.bytes.extend(&more[..len]);
                    self.file = self.file.take().or(file);
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(None),
                _ => return Err(Garbled),
            }
        }
    }
}

fn abstract_address(name: &str) -> io::Result<SockAddr> {
    SockAddr::unix(format!("\0{name}"))
}

fn stream_socket(domain: Domain) -> io::Result<Socket> {
    socket2::Socket::new(domain, Type::STREAM, None).map(Socket::from)
}

pub(super) fn dial_local(name: &str, deadline: Instant) -> io::Result<Socket> {
    let (socket, address) = (stream_socket(Domain::UNIX)?, abstract_address(name)?);
    // A Unix socket's `connect` waits for room in the backlog as long as a write would.
    socket.set_write_timeout(Some(time_left(deadline)))?;
    unless_interrupted(|| socket.connect(&address)).map(|()| socket)
}

pub(super) fn dial_tcp(address: SocketAddr, deadline: Instant) -> io::Result<Socket> {
    let socket = stream_socket(Domain::for_address(address))?;
    socket.connect_timeout(&address.into(), time_left(deadline)).map(|()| socket)
}

/// Sends one frame, and with it a file over a Unix socket.
pub(super) fn tell(
    socket: &Socket,
    value: &impl Serialize,
    mut file: Option<&File>,
    deadline: Instant,
) -> io::Result<()> {
    let mut bytes = Vec::new();
    frame::append(&mut bytes, value);
    socket.set_nonblocking(false)?;
    let mut rest = &bytes[..];
    while !rest.is_empty() {
        socket.set_write_timeout(Some(time_left(deadline)))?;
        match unless_interrupted(|| socket.send_with(rest, file)) {
            Ok(sent) => (rest, file) = (&rest[sent..], None),
            // A user may have only so many descriptors on their way at once.
            Err(error)
                if error.raw_os_error() == Some(Errno::ETOOMANYREFS as i32)
                    && Instant::now() < deadline =>
            {
                std::thread::sleep(Duration::from_millis(5));
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// Receives one frame.
pub(super) fn hear<T: DeserializeOwned>(
    socket: &Socket,
    limit: usize,
    deadline: Instant,
) -> io::Result<T> {
    let garbled =
        |Garbled| io::Error::other("what answers there is no Tightknit rank of this version");
    let (mut bytes, mut more) = (Vec::new(), vec![0; MAX_GREETING_BYTES]);
    loop {
        if let Some(value) = frame::take(&mut &bytes[..], limit).map_err(garbled)? {
            return Ok(value);
        }
        socket.set_read_timeout(Some(time_left(deadline)))?;
        match (&**socket).read(&mut more).map_err(|error| (error.kind(), error)) {
            Ok(0) => return Err(ErrorKind::ConnectionReset.into()),
            Ok(len) if Instant::now() < deadline => bytes.extend(&more[..len]),
            Err((ErrorKind::Interrupted, _)) if Instant::now() < deadline => {}
            Ok(_) | Err((ErrorKind::WouldBlock | ErrorKind::Interrupted, _)) => {
                return Err(ErrorKind::TimedOut.into());
            }
            Err((_, error)) => return Err(error),
        }
    }
}

fn unless_interrupted<T>(mut call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    loop {
        match call() {
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            outcome => return outcome,
        }
    }
}
