//! Messages that are matched by key, and wait in bounded memory until they are asked for.
//!
//! A message travels in pieces. A sender may have only a budget of pieces that the receiver's
//! program has not taken. So that a budget full of early pieces cannot block the one that is needed
//! now, a waiting receiver *wants* that key, which lets one piece past the budget.

use std::collections::{HashMap, HashSet, VecDeque};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::peer::Frame;
use super::state::State;
use super::{Post, Verdict};
use crate::Error;

pub(crate) const PIECE_BYTES: usize = 64 << 10;
/// What all senders together may have waiting at one rank, and the bounds on each one's share.
const WHOLE_BUDGET_BYTES: usize = 64 << 20;
const SHARE_BYTES: std::ops::RangeInclusive<usize> = 4 * PIECE_BYTES..=4 << 20;
/// What keeping a piece takes besides its bytes.
const OVERHEAD_BYTES: usize = 512;

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Key {
    pub context: String,
    pub name: String,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Piece {
    /// What the sender called, which the receiver must have called too.
    pub call: String,
    pub is_last: bool,
    /// Whether the message's first sender waits to hear that all have it.
    pub confirm: bool,
    #[serde(with = "serde_bytes")]
    pub bytes: Vec<u8>,
}

fn charge(key: &Key, piece: &Piece) -> usize {
    OVERHEAD_BYTES + key.context.len() + key.name.len() + piece.call.len() + piece.bytes.len()
}

/// Both directions between this rank and one other.
#[derive(Default)]
pub(super) struct Mailbox {
    spent_bytes: usize,
    wanted_by_peer: HashSet<Key>,
    arrived: HashMap<Key, VecDeque<Piece>>,
    held_bytes: usize,
    uncredited_bytes: usize,
    wanted: HashSet<Key>,
}

impl Mailbox {
    fn may_send(&mut self, key: &Key, piece: &Piece, budget: usize) -> bool {
        let spent = self.spent_bytes + charge(key, piece);
        let may = self.wanted_by_peer.remove(key) || spent <= budget;
        if may {
            self.spent_bytes = spent;
        }
        may
    }

    /// The next piece under `key`, and what to tell the sender.
    fn take(&mut self, key: &Key, budget: usize) -> (Option<Piece>, Option<Frame>) {
        let Some(queue) = self.arrived.get_mut(key) else {
            // A blocked sender has spent over half of its budget, and under a quarter is uncredited.
            let may_be_blocked = self.held_bytes >= budget / 4;
            let want =
                may_be_blocked && !self.wanted.contains(key) && self.wanted.insert(key.clone());
            return (None, want.then(|| Frame::Want(key.clone())));
        };
        let piece = queue.pop_front().expect("an empty queue is removed");
        if queue.is_empty() {
            self.arrived.remove(key);
        }
        self.held_bytes -= charge(key, &piece);
        self.uncredited_bytes += charge(key, &piece);
        let credit = self.uncredited_bytes >= budget / 4;
        (Some(piece), credit.then(|| Frame::Credit(std::mem::take(&mut self.uncredited_bytes))))
    }

    pub fn handle_piece(&mut self, key: Key, piece: Piece) -> Option<Frame> {
        // The piece may have crossed the want, which would then stay with the sender for ever.
        let answer = self.wanted.take(&key).map(Frame::Unwant);
        self.held_bytes += charge(&key, &piece);
        self.arrived.entry(key).or_default().push_back(piece);
        answer
    }

    pub fn handle_credit(&mut self, bytes: usize) {
        self.spent_bytes = self.spent_bytes.saturating_sub(bytes);
    }

    pub fn handle_want(&mut self, key: Key) {
        self.wanted_by_peer.insert(key);
    }

    pub fn handle_unwant(&mut self, key: &Key) {
        self.wanted_by_peer.remove(key);
    }
}

impl Post {
    /// Claims `key` for one operation. `false` means that another thread has it.
    pub fn claim(&self, key: &Key) -> bool {
        self.lock().in_flight.insert(key.clone())
    }

    pub fn unclaim(&self, key: &Key) {
        if !self.lineage.is_forked() {
            self.lock().in_flight.remove(key);
        }
    }

    pub fn send_piece(&self, to: usize, key: &Key, piece: &Piece) -> Result<(), Error> {
        self.check(&piece.call)?;
        let frame = Frame::Piece(key.clone(), piece.clone());
        let send = |state: &mut State| {
            let peer = &mut state.peers[to];
            (peer.is_here() && peer.mailbox.may_send(key, piece, self.budget()))
                .then(|| state.send(to, &frame))
        };
        self.wait_for(to, &piece.call, None, send).map(drop)
    }

    /// The next piece from `from`. `None` means that `patience` was given and has ended.
    pub fn receive_piece(
        &self,
        from: usize,
        key: &Key,
        call: &str,
        patience: Option<Duration>,
    ) -> Result<Option<Piece>, Error> {
        let take = |state: &mut State| {
            let (piece, answer) = state.peers[from].mailbox.take(key, self.budget());
            answer.iter().for_each(|answer| state.send(from, answer));
            piece
        };
        let piece = self.wait_for(from, &call, patience, take).or_else(|error| match error {
            Error::RankGone { rank } if rank == from => {
                self.wait_for_last_words(from, take).map(Some).ok_or(error)
            }
            error => Err(error),
        })?;
        match piece {
            Some(piece) if piece.call != call => {
                Err(self.declare(Verdict::mismatch(self.rank, call, from, piece.call), &call))
            }
            piece => Ok(piece),
        }
    }

    fn budget(&self) -> usize {
        (WHOLE_BUDGET_BYTES / self.size).clamp(*SHARE_BYTES.start(), *SHARE_BYTES.end())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const KEYS: usize = 3;
    const BUDGET: usize = *SHARE_BYTES.start();

    /// Two mailboxes, and the frames on their way between them.
    #[derive(Default)]
    struct Pair {
        sender: Mailbox,
        receiver: Mailbox,
        there: VecDeque<(Key, Piece)>,
        back: VecDeque<Frame>,
        sent: [u8; KEYS],
        taken: [u8; KEYS],
    }

    impl Pair {
        fn act(&mut self, action: u8, index: usize, len: usize) {
            let key = Key { context: String::new(), name: index.to_string() };
            match action {
                0 => {
                    let bytes = vec![self.sent[index]; len];
                    let piece = Piece { call: String::new(), is_last: true, confirm: false, bytes };
                    if self.sender.may_send(&key, &piece, BUDGET) {
                        self.sent[index] = self.sent[index].wrapping_add(1);
                        self.there.push_back((key, piece));
                    }
                }
                1 => {
                    let piece = self.there.pop_front();
                    self.back.extend(
                        piece.and_then(|(key, piece)| self.receiver.handle_piece(key, piece)),
                    );
                }
                2 => {
                    let (piece, answer) = self.receiver.take(&key, BUDGET);
                    self.back.extend(answer);
                    if let Some(piece) = piece {
                        assert_eq!(piece.bytes[0], self.taken[index], "in order, once each");
                        self.taken[index] = self.taken[index].wrapping_add(1);
                    }
                }
                _ => match self.back.pop_front() {
                    Some(Frame::Credit(bytes)) => self.sender.handle_credit(bytes),
                    Some(Frame::Want(key)) => self.sender.handle_want(key),
                    Some(Frame::Unwant(key)) => self.sender.handle_unwant(&key),
                    _ => {}
                },
            }
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn early_pieces_stay_bounded_and_never_block_the_one_awaited(
            steps in prop::collection::vec((prop::sample::select(&[0u8, 0, 0, 1, 1, 2, 3][..]), 0..KEYS, 1..=PIECE_BYTES), 0..200),
            awaited in 0..KEYS,
        ) {
            let mut pair = Pair::default();
            for (action, key, len) in steps {
                pair.act(action, key, len);
                prop_assert!(pair.receiver.held_bytes <= BUDGET + (2 * KEYS + 1) * PIECE_BYTES);
            }
            let goal = pair.sent[awaited] + 3;
            for action in (0..4).cycle().take(400) {
                if pair.taken[awaited] != goal {
                    pair.act(action, awaited, PIECE_BYTES);
                }
            }
            prop_assert_eq!(pair.taken[awaited], goal);
        }
    }
}
