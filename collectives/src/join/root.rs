//! The rendezvous hosted by rank 0: one request and one reply to a connection.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use tightknit_client::{JoinReply, JoinRequest};

use super::door::{self, Door};
use super::route;
use crate::link::{Lineage, Socket};
use crate::options::Venue;

use crate::{Error, JoinOptions, Rendezvous, frame};

const ROUND: Duration = Duration::from_millis(20);
const MAX_REPLY_BYTES: usize = 64 << 10;

/// A refusal is its code and its reason.
type Reply = Result<JoinReply, (String, String)>;

/// Serves until it is dropped, so that latecomers are refused and the next generation can form.
pub(crate) struct RootHost {
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
    lineage: Lineage,
}

impl RootHost {
    /// `None` unless this rank is the one to host.
    pub fn start(options: &JoinOptions) -> Result<Option<Self>, Error> {
        let (door, address) = match &options.venue {
            Venue::Root(address) if options.rank == 0 => {
                let own =
                    route::listening_address(address, options, Instant::now() + options.timeout)?;
                (Door::open(None, Some(own)), address)
            }
            Venue::LocalRoot(name) if options.rank == 0 => {
                (Door::open(Some(name.clone()), None), name)
            }
            _ => return Ok(None),
        };
        let door = door.map_err(|error| {
            let fix = match error.kind() {
                io::ErrorKind::AddrInUse => {
                    "stop the other rank 0 or program there, or choose another address"
                }
                _ => "give an address of the host that rank 0 runs on",
            };
            Error::host("host the clique as rank 0")(format!("{address}: {error}; {fix}"))
        })?;
        let rendezvous = Rendezvous::new(options.size, options.secret.clone(), None);
        let stop = Arc::new(AtomicBool::new(false));
        let stopped = Arc::clone(&stop);
        let thread = thread::Builder::new()
            .name("tightknit-root".into())
            .spawn(move || serve(door, rendezvous, &stopped));
        let thread = thread.map_err(Error::host("start the clique's thread"))?;
        Ok(Some(Self { stop, thread: Some(thread), lineage: Lineage::current() }))
    }
}

impl Drop for RootHost {
    fn drop(&mut self) {
        self.stop.store(true, Relaxed);
        match self.thread.take() {
            // Its address must be free for the next clique.
            Some(thread) if !self.lineage.is_forked() => _ = thread.join(),
            thread => std::mem::forget(thread),
        }
    }
}

fn serve(mut door: Door, mut rendezvous: Rendezvous, stop: &AtomicBool) {
    let epoch = Instant::now();
    let mut held: Vec<(Socket, Reply, u64, Duration)> = Vec::new();
    while !stop.load(Relaxed) {
        // Running out of descriptors passes, and the ranks ask again.
        let visits = door.poll::<JoinRequest>(ROUND).inspect_err(|_| thread::sleep(ROUND));
        for visit in visits.unwrap_or_default() {
            let hold = Rendezvous::hold_time(&visit.greeting);
            let reply = rendezvous.handle_join(visit.greeting, epoch.elapsed());
            let reply = reply.map_err(|refusal| (refusal.code().into(), refusal.to_string()));
            held.push((visit.socket, reply, rendezvous.changes(), epoch.elapsed() + hold));
        }
        held.retain(|(socket, reply, changes, until)| {
            let is_forming = reply.as_ref().is_ok_and(|reply| reply.generation.is_none());
            let stays = is_forming && *changes == rendezvous.changes() && epoch.elapsed() < *until;
            if !stays {
                let mut bytes = Vec::new();
                frame::append(&mut bytes, reply);
                // A reply fits an empty socket, and a rank that gets none asks again.
                let _ = socket.send_with(&bytes, None);
            }
            stays
        });
    }
}

pub(super) fn ask(
    venue: &Venue,
    request: &JoinRequest,
    patience: Duration,
) -> Result<JoinReply, Error> {
    let deadline = Instant::now() + patience;
    let (socket, address) = match venue {
        Venue::LocalRoot(name) => (door::dial_local(name, deadline), format!("@{name}")),
        Venue::Root(address) => (route::dial_named(address, deadline), address.clone()),
        Venue::Service { .. } => unreachable!("a service is asked over HTTP"),
    };
    let reply = socket.and_then(|socket| {
        door::tell(&socket, request, None, deadline)?;
        door::hear::<Reply>(&socket, MAX_REPLY_BYTES, deadline)
    });
    let reply = reply.map_err(|error| Error::NoRoot {
        address,
        cause: error.to_string(),
        missing: Vec::new(),
    })?;
    reply.map_err(|(code, reason)| Error::Refused { code, reason })
}
