//! The state that the I/O thread and the program's threads share, and what each frame does to it.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fmt::Display;
use std::time::Duration;

use super::failure::Failure;
use super::frames::{Frame, Key, Progress, Wait, WaitReport};
use super::peer::{LinkError, Peer};
use crate::Error;
use crate::link::Link;

pub(super) struct State {
    pub rank: usize,
    /// How long a wait may last in which nothing moves.
    pub timeout: Duration,
    /// By rank. This rank's own entry has no link.
    pub peers: Vec<Peer>,
    /// The peers whose links may have something to send or to receive.
    pub ready_peers: BTreeSet<usize>,
    /// What ended the clique. The first failure stands.
    pub failure: Option<Failure>,
    /// The error that this rank has returned for `failure`, and returns from then on.
    pub returned_error: Option<Error>,
    /// The first rank whose link closed without a goodbye. That is a failure only once another
    /// rank needs it.
    pub first_crash: Option<usize>,
    /// This rank's long waits, by the id of their watchdog.
    pub waits: BTreeMap<u64, Wait>,
    /// The ids of the waits whose time starts again because of a `KeepAlive`.
    pub renewed_waits: BTreeSet<u64>,
    /// The keys of this rank's keyed operations that have not returned.
    pub keys_in_use: HashSet<Key>,
    pub progress: Progress,
    /// Whether this rank has left the clique.
    pub has_left: bool,
}

impl State {
    pub fn new(rank: usize, links: Vec<Option<Link>>, timeout: Duration) -> Self {
        Self {
            rank,
            timeout,
            ready_peers: (0..links.len()).collect(),
            peers: links.into_iter().map(Peer::new).collect(),
            failure: None,
            returned_error: None,
            first_crash: None,
            waits: BTreeMap::new(),
            renewed_waits: BTreeSet::new(),
            keys_in_use: HashSet::new(),
            progress: Progress::default(),
            has_left: false,
        }
    }

    /// Queues a frame for the next `serve_ready_peers`.
    pub fn send(&mut self, to: usize, frame: &Frame) {
        self.peers[to].queue(frame);
        self.ready_peers.insert(to);
    }

    pub fn send_to_all(&mut self, frame: &Frame) {
        for peer in 0..self.peers.len() {
            self.send(peer, frame);
        }
    }

    /// Ends the clique with `failure`, unless it has ended. Every rank forwards the failure, so
    /// that no rank sees another leave before it knows the cause.
    pub fn adopt(&mut self, failure: Failure) {
        if self.failure.is_none() {
            self.send_to_all(&Frame::Failure(failure.clone()));
            self.failure = Some(failure);
        }
    }

    /// The error for a thread that is making `call`, if the clique has ended.
    pub fn error(&mut self, call: &dyn Display) -> Option<Error> {
        let failure = self.failure.as_ref()?;
        if self.returned_error.is_none() {
            self.returned_error = Some(failure.to_error(self.rank, &call.to_string()));
        }
        self.returned_error.clone()
    }

    /// Closes every link. Later calls get `Error::Left`, unless the clique had failed.
    pub fn leave(&mut self) {
        self.peers.fill_with(Peer::default);
        self.has_left = true;
        if self.failure.is_none() {
            self.failure = Some(Failure::Gone(self.rank));
            self.returned_error = Some(Error::Left);
        }
    }

    /// Sends and receives on the links of `ready_peers`, and handles the frames that arrive.
    pub fn serve_ready_peers(&mut self) {
        let mut arrived = Vec::new();
        while let Some(peer) = self.ready_peers.pop_first() {
            let outcome = self.peers[peer].serve(&mut arrived);
            for frame in arrived.drain(..) {
                self.handle_frame(peer, frame);
            }
            if let Err(error) = outcome {
                self.handle_link_error(peer, error);
            }
        }
    }

    fn handle_link_error(&mut self, peer: usize, error: LinkError) {
        if !self.peers[peer].is_connected() {
            // The peer said goodbye before it closed.
            return;
        }
        self.peers[peer].disconnect();
        match error {
            LinkError::Closed => {
                self.first_crash.get_or_insert(peer);
            }
            LinkError::Garbled => self.adopt(Failure::Garbled(peer)),
        }
    }

    fn handle_frame(&mut self, from: usize, frame: Frame) {
        let peer = &mut self.peers[from];
        match frame {
            Frame::Piece(key, piece) => {
                if let Some(reply) = peer.mailbox.handle_piece(key, piece) {
                    self.send(from, &reply);
                }
            }
            Frame::Credit(bytes) => peer.mailbox.handle_credit(bytes),
            Frame::Want(key) => peer.mailbox.handle_want(key),
            Frame::Unwant(key) => peer.mailbox.handle_unwant(&key),
            Frame::Calls(calls) => peer.calls.handle_calls(calls),
            Frame::NoMoreCalls => peer.calls.peer_is_leaving = true,
            Frame::GpuIdle(collectives) => peer.calls.peer_idle_after = Some(collectives),
            Frame::KeepAlive(call) => self.renew_waits_in(&call),
            Frame::Probe => {
                let report = WaitReport::new(self.waits.values(), self.progress);
                self.send(from, &Frame::Report(report));
            }
            Frame::Report(report) => peer.report = Some(report),
            Frame::Failure(failure) => self.adopt(failure),
            Frame::Goodbye => peer.disconnect(),
        }
    }

    fn renew_waits_in(&mut self, call: &str) {
        for (&id, wait) in &self.waits {
            if wait.call == call {
                self.renewed_waits.insert(id);
            }
        }
    }
}
