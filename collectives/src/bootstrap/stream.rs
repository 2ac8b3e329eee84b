//! Blocking calls on stream sockets, each with a deadline: connect, send a frame, receive a frame.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use serde::Serialize;
use serde::de::DeserializeOwned;
use socket2::{Domain, SockAddr, Type};

use crate::framing::{self, Garbled};
use crate::link::Socket;

const READ_BYTES: usize = 16 << 10;
/// The pause before a file is sent again that the kernel would not take.
const SEND_FILE_PAUSE: Duration = Duration::from_millis(5);

/// The address of the abstract Unix socket with this name.
pub(super) fn abstract_address(name: &str) -> io::Result<SockAddr> {
    SockAddr::unix(format!("\0{name}"))
}

pub(super) fn new_socket(domain: Domain) -> io::Result<Socket> {
    socket2::Socket::new(domain, Type::STREAM, None).map(Socket::from)
}

/// Connects to an abstract Unix socket.
pub(super) fn connect_local(name: &str, deadline: Instant) -> io::Result<Socket> {
    let socket = new_socket(Domain::UNIX)?;
    let address = abstract_address(name)?;
    // A Unix socket's `connect` waits for room in the backlog as long as a write would wait.
    socket.set_write_timeout(Some(time_left(deadline)))?;
    retry_after_signals(|| socket.connect(&address))?;
    Ok(socket)
}

pub(super) fn connect_tcp(address: SocketAddr, deadline: Instant) -> io::Result<Socket> {
    let socket = new_socket(Domain::for_address(address))?;
    socket.connect_timeout(&address.into(), time_left(deadline))?;
    Ok(socket)
}

/// Sends one frame. Over a Unix socket, a `file` can go with it.
pub(super) fn send_frame(
    socket: &Socket,
    value: &impl Serialize,
    mut file: Option<&File>,
    deadline: Instant,
) -> io::Result<()> {
    let bytes = framing::encode(value);
    socket.set_nonblocking(false)?;
    let mut unsent = &bytes[..];
    while !unsent.is_empty() {
        socket.set_write_timeout(Some(time_left(deadline)))?;
        match retry_after_signals(|| socket.send_with_file(unsent, file)) {
            Ok(sent) => {
                unsent = &unsent[sent..];
                file = None;
            }
            Err(error) => {
                // A user may have only so many descriptors in flight at once.
                let too_many_files = error.raw_os_error() == Some(Errno::ETOOMANYREFS as i32);
                if !too_many_files || Instant::now() >= deadline {
                    return Err(error);
                }
                std::thread::sleep(SEND_FILE_PAUSE);
            }
        }
    }
    Ok(())
}

/// Receives one frame of at most `max_bytes`, and drops any bytes that follow it.
pub(super) fn receive_frame<T: DeserializeOwned>(
    socket: &Socket,
    max_bytes: usize,
    deadline: Instant,
) -> io::Result<T> {
    let mut received = Vec::new();
    let mut buffer = vec![0; READ_BYTES];
    loop {
        match framing::take(&mut &received[..], max_bytes) {
            Ok(Some(value)) => return Ok(value),
            Ok(None) => {}
            Err(Garbled) => {
                let problem = "what answers there is no Tightknit rank of this version";
                return Err(io::Error::other(problem));
            }
        }
        socket.set_read_timeout(Some(time_left(deadline)))?;
        match (&**socket).read(&mut buffer) {
            Ok(0) => return Err(ErrorKind::ConnectionReset.into()),
            Ok(len) => received.extend(&buffer[..len]),
            Err(error) => match error.kind() {
                ErrorKind::Interrupted => {}
                ErrorKind::WouldBlock => return Err(ErrorKind::TimedOut.into()),
                _ => return Err(error),
            },
        }
        if Instant::now() >= deadline {
            return Err(ErrorKind::TimedOut.into());
        }
    }
}

/// The time until `deadline`, but never zero, which a socket takes for no limit.
fn time_left(deadline: Instant) -> Duration {
    deadline.saturating_duration_since(Instant::now()).max(Duration::from_millis(1))
}

fn retry_after_signals<T>(mut call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    loop {
        match call() {
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            outcome => return outcome,
        }
    }
}
