//! Frames to and from one other rank.

use serde::{Deserialize, Serialize};

use super::Verdict;
use super::audit::Ledger;
use super::inquiry::Report;
use super::mail::{Key, Mailbox, PIECE_BYTES, Piece};
use crate::frame::{self, Garbled};
use crate::link::{Closed, Interest, Link};
use crate::tensor::Call;

const MAX_FRAME_BYTES: usize = 4 * PIECE_BYTES;

#[derive(Serialize, Deserialize)]
pub(super) enum Frame {
    Piece(Key, Piece),
    /// So many bytes of the sender's budget are free again.
    Credit(usize),
    /// The next piece under this key may come even if the budget is spent.
    Want(Key),
    Unwant(Key),
    /// What the sender has called on its GPU since the last such frame.
    Calls(Vec<Call>),
    NoMoreCalls,
    /// The sender's part in this call is still moving.
    AtWork(String),
    Probe,
    Report(Report),
    Verdict(Verdict),
    Goodbye,
    /// To a rank that is leaving: the sender's GPU has done all of its calls, this many
    /// collectives among them.
    GpuIdle(u64),
}

/// Why a link cannot go on.
pub(super) enum Break {
    Closed,
    Garbled,
}

#[derive(Default)]
pub(super) struct Peer {
    /// `None` once the peer has gone, and for this rank itself.
    pub link: Option<Link>,
    outbox: Vec<u8>,
    /// How much of the outbox is sent.
    sent: usize,
    /// The start of a frame.
    inbox: Vec<u8>,
    pub mailbox: Mailbox,
    pub ledger: Ledger,
    /// Its answer to the last probe.
    pub report: Option<Report>,
}

impl Peer {
    pub fn new(link: Option<Link>) -> Self {
        Self { link, ..Self::default() }
    }

    pub fn is_here(&self) -> bool {
        self.link.is_some()
    }

    pub fn queue(&mut self, frame: &Frame) {
        if self.is_here() {
            frame::append(&mut self.outbox, frame);
        }
    }

    /// Moves what can be moved both ways, and leaves the link set to announce the rest.
    pub fn serve(&mut self, arrived: &mut Vec<Frame>) -> Result<(), Break> {
        let Self { link: Some(link), outbox, sent, inbox, .. } = self else { return Ok(()) };
        loop {
            while *sent < outbox.len() {
                match link.send(&[], &outbox[*sent..]) {
                    Ok(0) => break,
                    Ok(bytes) => *sent += bytes,
                    // Reading will find that too, after the peer's last words.
                    Err(Closed) => *sent = outbox.len(),
                }
            }
            if *sent >= outbox.len() / 2 {
                outbox.drain(..std::mem::take(sent));
            }
            link.wake_peer();
            link.disarm(true);
            while let bytes @ [_, ..] = link.peek(1).map_err(|Closed| Break::Closed)? {
                inbox.extend_from_slice(bytes);
                let len = bytes.len();
                link.consume(len);
                let mut rest = &inbox[..];
                while let Some(frame) =
                    frame::take(&mut rest, MAX_FRAME_BYTES).map_err(|Garbled| Break::Garbled)?
                {
                    arrived.push(frame);
                }
                inbox.drain(..inbox.len() - rest.len());
            }
            link.wake_peer();
            if link.arm(Interest { data: true, room: *sent < outbox.len() }) {
                return Ok(());
            }
        }
    }
}
