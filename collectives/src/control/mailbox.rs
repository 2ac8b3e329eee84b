//! Flow control for keyed messages, which wait in bounded memory until the program asks for them.
//!
//! A message travels in pieces. A sender has a *budget*: the bytes that it may have sent and the
//! receiver's program has not taken. The receiver *credits* the bytes back as they are taken. A
//! budget full of early pieces must not block the piece that is needed first, so a waiting receiver
//! *wants* that key, which lets one piece past the budget.

use std::collections::{HashMap, HashSet, VecDeque};

use super::frames::{Frame, Key, PIECE_BYTES, Piece};

/// What all senders together may have waiting at one rank.
const ALL_BUDGETS_BYTES: usize = 64 << 20;
const MIN_BUDGET_BYTES: usize = 4 * PIECE_BYTES;
const MAX_BUDGET_BYTES: usize = 4 << 20;
/// The memory that a waiting piece takes besides its strings and bytes.
const OVERHEAD_BYTES: usize = 512;

/// Each sender's budget in a clique of `size` ranks.
pub(super) fn budget_bytes(size: usize) -> usize {
    (ALL_BUDGETS_BYTES / size).clamp(MIN_BUDGET_BYTES, MAX_BUDGET_BYTES)
}

/// What a piece costs of the budget.
fn cost(key: &Key, piece: &Piece) -> usize {
    OVERHEAD_BYTES + key.context.len() + key.name.len() + piece.call.len() + piece.bytes.len()
}

/// The keyed messages between this rank and one peer, in both directions.
#[derive(Default)]
pub(super) struct Mailbox {
    /// Sending: the cost of the pieces that the peer has not credited.
    spent_bytes: usize,
    /// Sending: the keys whose next piece may pass the budget.
    wanted_by_peer: HashSet<Key>,
    /// Receiving: the pieces that the program has not taken. No queue here is empty.
    arrived: HashMap<Key, VecDeque<Piece>>,
    /// Receiving: the cost of `arrived`.
    held_bytes: usize,
    /// Receiving: the cost of the pieces that are taken and not yet credited.
    uncredited_bytes: usize,
    /// Receiving: the keys for which a `Want` has gone to the peer.
    wanted: HashSet<Key>,
}

/// The outcome of asking a mailbox for a piece.
pub(super) struct Taken {
    pub piece: Option<Piece>,
    /// A frame that the peer must be sent.
    pub reply: Option<Frame>,
}

impl Mailbox {
    /// Charges `piece` to the budget if it may be sent, and says whether it may.
    pub fn try_spend(&mut self, key: &Key, piece: &Piece, budget: usize) -> bool {
        let is_wanted = self.wanted_by_peer.remove(key);
        let spent_bytes = self.spent_bytes + cost(key, piece);
        if !is_wanted && spent_bytes > budget {
            return false;
        }
        self.spent_bytes = spent_bytes;
        true
    }

    /// Takes the next piece under `key`, if one has arrived.
    pub fn take(&mut self, key: &Key, budget: usize) -> Taken {
        let Some(piece) = self.pop(key) else {
            return Taken { piece: None, reply: self.want(key, budget) };
        };
        let cost = cost(key, &piece);
        self.held_bytes -= cost;
        self.uncredited_bytes += cost;
        let mut reply = None;
        if self.uncredited_bytes >= budget / 4 {
            reply = Some(Frame::Credit(self.uncredited_bytes));
            self.uncredited_bytes = 0;
        }
        Taken { piece: Some(piece), reply }
    }

    fn pop(&mut self, key: &Key) -> Option<Piece> {
        let queue = self.arrived.get_mut(key)?;
        let piece = queue.pop_front();
        if queue.is_empty() {
            self.arrived.remove(key);
        }
        piece
    }

    /// A `Want` for `key`, if the peer may be blocked and has not been sent one.
    fn want(&mut self, key: &Key, budget: usize) -> Option<Frame> {
        // A blocked sender has spent over half of its budget, and under a quarter is uncredited.
        let peer_may_be_blocked = self.held_bytes >= budget / 4;
        if !peer_may_be_blocked || self.wanted.contains(key) {
            return None;
        }
        self.wanted.insert(key.clone());
        Some(Frame::Want(key.clone()))
    }

    /// Keeps a piece that has arrived. Returns a frame that the peer must be sent, if any.
    pub fn handle_piece(&mut self, key: Key, piece: Piece) -> Option<Frame> {
        // The piece may have crossed the `Want`, which would then stay with the sender for ever.
        let reply = self.wanted.take(&key).map(Frame::Unwant);
        self.held_bytes += cost(&key, &piece);
        self.arrived.entry(key).or_default().push_back(piece);
        reply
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

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const KEYS: usize = 3;
    const BUDGET: usize = MIN_BUDGET_BYTES;

    #[derive(Debug, Clone, Copy)]
    enum Action {
        Send,
        DeliverPiece,
        Take,
        DeliverReply,
    }
    use Action::{DeliverPiece, DeliverReply, Send, Take};

    /// Two mailboxes, and the frames on their way between them.
    #[derive(Default)]
    struct Pair {
        sender: Mailbox,
        receiver: Mailbox,
        pieces: VecDeque<(Key, Piece)>,
        replies: VecDeque<Frame>,
        sent: [u8; KEYS],
        taken: [u8; KEYS],
    }

    impl Pair {
        fn act(&mut self, action: Action, index: usize, len: usize) {
            let key = Key { context: String::new(), name: index.to_string() };
            match action {
                Send => {
                    let bytes = vec![self.sent[index]; len];
                    let piece = Piece { call: String::new(), is_last: true, confirm: false, bytes };
                    if self.sender.try_spend(&key, &piece, BUDGET) {
                        self.sent[index] = self.sent[index].wrapping_add(1);
                        self.pieces.push_back((key, piece));
                    }
                }
                DeliverPiece => {
                    if let Some((key, piece)) = self.pieces.pop_front() {
                        self.replies.extend(self.receiver.handle_piece(key, piece));
                    }
                }
                Take => {
                    let Taken { piece, reply } = self.receiver.take(&key, BUDGET);
                    self.replies.extend(reply);
                    if let Some(piece) = piece {
                        assert_eq!(piece.bytes[0], self.taken[index], "in order, once each");
                        self.taken[index] = self.taken[index].wrapping_add(1);
                    }
                }
                DeliverReply => match self.replies.pop_front() {
                    Some(Frame::Credit(bytes)) => self.sender.handle_credit(bytes),
                    Some(Frame::Want(key)) => self.sender.handle_want(key),
                    Some(Frame::Unwant(key)) => self.sender.handle_unwant(&key),
                    _ => {}
                },
            }
        }
    }

    /// Mostly sending, so that the budget fills up.
    fn any_action() -> impl Strategy<Value = Action> {
        let actions = vec![Send, Send, Send, DeliverPiece, DeliverPiece, Take, DeliverReply];
        prop::sample::select(actions)
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn early_pieces_stay_bounded_and_never_block_the_one_awaited(
            steps in prop::collection::vec((any_action(), 0..KEYS, 1..=PIECE_BYTES), 0..200),
            awaited in 0..KEYS,
        ) {
            let mut pair = Pair::default();
            for (action, key, len) in steps {
                pair.act(action, key, len);
                prop_assert!(pair.receiver.held_bytes <= BUDGET + (2 * KEYS + 1) * PIECE_BYTES);
            }
            let goal = pair.sent[awaited] + 3;
            for action in [Send, DeliverPiece, Take, DeliverReply].into_iter().cycle().take(400) {
                if pair.taken[awaited] != goal {
                    pair.act(action, awaited, PIECE_BYTES);
                }
            }
            prop_assert_eq!(pair.taken[awaited], goal);
        }
    }
}
