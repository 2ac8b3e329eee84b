//! All that the courier and the program's threads share, and what each frame does to it.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fmt::Display;
use std::time::Duration;

use super::inquiry::{Report, Wait};
use super::peer::{Break, Frame, Peer};
use super::{Key, Progress, Verdict};
use crate::Error;
use crate::link::Link;

pub(super) struct State {
    rank: usize,
    pub timeout: Duration,
    pub peers: Vec<Peer>,
    /// The peers whose links may have something to move.
    pub due: BTreeSet<usize>,
    pub verdict: Option<Verdict>,
    /// The error that this rank has given for the verdict, and so gives from then on.
    pub told: Option<Error>,
    /// The first rank to go without a goodbye. That is no failure until someone needs it.
    pub first_crash: Option<usize>,
    /// This rank's long waits, by a number of their own.
    pub waits: BTreeMap<u64, Wait>,
    /// Those whose time starts afresh.
    pub renewed: BTreeSet<u64>,
    pub in_flight: HashSet<Key>,
    pub progress: Progress,
    pub closed: bool,
}

impl State {
    pub fn new(rank: usize, links: Vec<Option<Link>>, timeout: Duration) -> Self {
        Self {
            rank,
            timeout,
            due: (0..links.len()).collect(),
            peers: links.into_iter().map(Peer::new).collect(),
            verdict: None,
            told: None,
            first_crash: None,
            waits: BTreeMap::new(),
            renewed: BTreeSet::new(),
            in_flight: HashSet::new(),
            progress: Progress::default(),
            closed: false,
        }
    }

    pub fn send(&mut self, to: usize, frame: &Frame) {
        self.peers[to].queue(frame);
        self.due.insert(to);
    }

    pub fn send_to_all(&mut self, frame: &Frame) {
        (0..self.peers.len()).for_each(|peer| self.send(peer, frame));
    }

    /// Every rank passes the verdict on, so that none hears of its leaving before the cause.
    pub fn adopt(&mut self, verdict: Verdict) {
        if self.verdict.is_none() {
            self.send_to_all(&Frame::Verdict(verdict.clone()));
            self.verdict = Some(verdict);
        }
    }

    pub fn error(&mut self, call: &dyn Display) -> Option<Error> {
        let verdict = self.verdict.as_ref()?;
        Some(
            self.told.get_or_insert_with(|| verdict.to_error(self.rank, &call.to_string())).clone(),
        )
    }

    pub fn close(&mut self) {
        self.peers.fill_with(Peer::default);
        self.closed = true;
        if self.verdict.is_none() {
            (self.verdict, self.told) = (Some(Verdict::Gone(self.rank)), Some(Error::Left));
        }
    }

    pub fn serve_due(&mut self) {
        let mut arrived = Vec::new();
        while let Some(peer) = self.due.pop_first() {
            let outcome = self.peers[peer].serve(&mut arrived);
            arrived.drain(..).for_each(|frame| self.handle_frame(peer, frame));
            if let Err(cause) = outcome
                && self.peers[peer].link.take().is_some()
            {
                match cause {
                    Break::Closed => _ = self.first_crash.get_or_insert(peer),
                    Break::Garbled => self.adopt(Verdict::Garbled(peer)),
                }
            }
        }
    }

    fn handle_frame(&mut self, from: usize, frame: Frame) {
        let peer = &mut self.peers[from];
        match frame {
            Frame::Piece(key, piece) => {
                if let Some(answer) = peer.mailbox.handle_piece(key, piece) {
                    self.send(from, &answer);
                }
            }
            Frame::Credit(bytes) => peer.mailbox.handle_credit(bytes),
            Frame::Want(key) => peer.mailbox.handle_want(key),
            Frame::Unwant(key) => peer.mailbox.handle_unwant(&key),
            Frame::Calls(calls) => peer.ledger.handle_calls(calls),
            Frame::NoMoreCalls => peer.ledger.is_closed = true,
            Frame::GpuIdle(collectives) => peer.ledger.idle_after = Some(collectives),
            Frame::AtWork(call) => {
                self.renewed.extend(
                    self.waits
                        .iter()
                        .filter(|(_, wait)| wait.call == call)
                        .map(|(&number, _)| number),
                );
            }
            Frame::Probe => {
                let report = Report::new(self.waits.values(), self.progress);
                self.send(from, &Frame::Report(report));
            }
            Frame::Report(report) => peer.report = Some(report),
            Frame::Verdict(verdict) => self.adopt(verdict),
            Frame::Goodbye => peer.link = None,
        }
    }
}
