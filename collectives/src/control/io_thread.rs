//! The thread that serves the control links whenever their sockets are ready.

use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token, Waker};

use super::plane::ControlPlane;
use crate::Error;
use crate::link::Link;
use crate::options::JoinOptions;

/// The token of the waker. A link's token is the rank of its peer.
const WAKER: Token = Token(usize::MAX);
const EVENTS_PER_POLL: usize = 256;

/// Starts a control plane and its I/O thread, which runs until [`ControlPlane::leave`].
/// `links` is by rank, with `None` for this rank itself.
pub(crate) fn start(
    options: &JoinOptions,
    links: Vec<Option<Link>>,
) -> Result<Arc<ControlPlane>, Error> {
    spawn(options, links).map_err(Error::host("start the clique's thread"))
}

fn spawn(options: &JoinOptions, links: Vec<Option<Link>>) -> io::Result<Arc<ControlPlane>> {
    let poll = Poll::new()?;
    for (peer, link) in links.iter().enumerate() {
        let Some(link) = link else { continue };
        let interest = match link {
            // A peer announces room in shared memory by sending a byte.
            Link::Shm(_) => Interest::READABLE,
            Link::Tcp(_) => Interest::READABLE | Interest::WRITABLE,
        };
        let socket = link.socket().as_raw_fd();
        poll.registry().register(&mut SourceFd(&socket), Token(peer), interest)?;
    }
    let waker = Waker::new(poll.registry(), WAKER)?;
    let control = Arc::new(ControlPlane::new(options, links, waker));
    let shared = Arc::clone(&control);
    std::thread::Builder::new().name("tightknit-io".into()).spawn(move || run(&shared, poll))?;
    Ok(control)
}

fn run(control: &ControlPlane, mut poll: Poll) {
    let mut events = Events::with_capacity(EVENTS_PER_POLL);
    loop {
        let has_left = control.update(|state| {
            for event in &events {
                if event.token() != WAKER {
                    let Token(peer) = event.token();
                    state.ready_peers.insert(peer);
                }
            }
            state.has_left
        });
        if has_left {
            return;
        }
        // This wait needs no deadline, since `leave` ends it through the waker.
        if let Err(error) = poll.poll(&mut events, None)
            && error.kind() != io::ErrorKind::Interrupted
        {
            control.fail(Error::host("watch the other ranks")(error));
            return;
        }
    }
}
