//! Hosts the rendezvous on rank 0, for a clique without a service.
//!
//! Each connection carries one `JoinRequest` and one [`RootReply`].

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use tightknit_client::{JoinReply, JoinRequest};

use super::address;
use super::listener::{Connection, ListenAddress, Listener};
use super::rendezvous::Rendezvous;
use crate::link::{ForkDetector, Socket};
use crate::options::{JoinOptions, RendezvousHost, RootAddress};
use crate::{Error, framing};

const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// The reply, or a refusal as `(code, reason)`. Ranks of other releases read this shape.
pub(super) type RootReply = Result<JoinReply, (String, String)>;

/// Serves until it is dropped, so that latecomers are refused and the next generation can form.
pub(crate) struct RootServer {
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
    fork_detector: ForkDetector,
}

impl RootServer {
    /// Starts the server if this rank is the one to host the rendezvous.
    pub fn start_if_host(options: &JoinOptions) -> Result<Option<Self>, Error> {
        let RendezvousHost::Root(root) = &options.host else { return Ok(None) };
        if options.rank != 0 {
            return Ok(None);
        }
        let listener = listen(root, options)?;
        let rendezvous = Rendezvous::new(options.size, options.secret.clone(), None);
        let stop = Arc::new(AtomicBool::new(false));
        let stop_request = Arc::clone(&stop);
        let thread = thread::Builder::new()
            .name("tightknit-root".into())
            .spawn(move || serve(listener, rendezvous, &stop_request))
            .map_err(Error::host("start the clique's thread"))?;
        Ok(Some(Self { stop, thread: Some(thread), fork_detector: ForkDetector::new() }))
    }
}

impl Drop for RootServer {
    fn drop(&mut self) {
        self.stop.store(true, Relaxed);
        let Some(thread) = self.thread.take() else { return };
        if self.fork_detector.is_forked() {
            // The thread is the parent's.
            std::mem::forget(thread);
        } else {
            // The address must be free for the next clique.
            let _ = thread.join();
        }
    }
}

fn listen(root: &RootAddress, options: &JoinOptions) -> Result<Listener, Error> {
    let mut address = ListenAddress::default();
    match root {
        RootAddress::Tcp(host_and_port) => {
            let deadline = Instant::now() + options.timeout;
            address.tcp = Some(address::bind_address(host_and_port, options, deadline)?);
        }
        RootAddress::Local(name) => address.local = Some(name.clone()),
    }
    Listener::open(address).map_err(|error| {
        let fix = if error.kind() == io::ErrorKind::AddrInUse {
            "stop the other rank 0 or program there, or choose another address"
        } else {
            "give an address of the host that rank 0 runs on"
        };
        Error::host("host the clique as rank 0")(format!("{}: {error}; {fix}", root.name()))
    })
}

/// A reply that is held back while the clique is forming, as in a long poll.
struct HeldReply {
    socket: Socket,
    reply: RootReply,
    /// `Rendezvous::changes` when the reply was made.
    changes: u64,
    hold_until: Instant,
}

impl HeldReply {
    fn is_due(&self, rendezvous: &Rendezvous) -> bool {
        let is_forming = self.reply.as_ref().is_ok_and(|reply| reply.generation.is_none());
        !is_forming || self.changes != rendezvous.changes() || Instant::now() >= self.hold_until
    }

    fn send(self) {
        // A reply fits an empty socket, and a rank that gets none asks again.
        let _ = self.socket.send_with_file(&framing::encode(&self.reply), None);
    }
}

fn serve(mut listener: Listener, mut rendezvous: Rendezvous, stop: &AtomicBool) {
    let start = Instant::now();
    let mut held_replies = Vec::new();
    while !stop.load(Relaxed) {
        match listener.poll::<JoinRequest>(POLL_INTERVAL) {
            Ok(connections) => {
                for connection in connections {
                    held_replies.push(answer(&mut rendezvous, connection, start.elapsed()));
                }
            }
            // A shortage of descriptors passes, and the ranks ask again.
            Err(_) => thread::sleep(POLL_INTERVAL),
        }
        for reply in held_replies.extract_if(.., |reply| reply.is_due(&rendezvous)) {
            reply.send();
        }
    }
}

fn answer(
    rendezvous: &mut Rendezvous,
    connection: Connection<JoinRequest>,
    now: Duration,
) -> HeldReply {
    let Connection { socket, greeting: request, .. } = connection;
    let hold_until = Instant::now() + Rendezvous::hold_time(&request);
    let reply = rendezvous
        .handle_join(request, now)
        .map_err(|refusal| (refusal.code().into(), refusal.to_string()));
    HeldReply { socket, reply, changes: rendezvous.changes(), hold_until }
}
