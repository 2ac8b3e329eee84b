//! One keyed operation in flight: whole messages between two ranks, and along a tree.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;

use super::encoding::decode;
use crate::Error;
use crate::control::{ControlPlane, Failure, Key, PIECE_BYTES, Piece};
use crate::tree::{Child, TreeNode};

const MAX_KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(10);

/// Holds its key until it is dropped.
pub(super) struct Operation {
    pub control: Arc<ControlPlane>,
    key: Key,
    /// The operation in words, which must be the same on every rank.
    call: String,
}

struct Message {
    bytes: Vec<u8>,
    /// Whether the first sender waits to hear that all ranks have the message.
    confirm: bool,
}

impl Operation {
    pub fn begin(control: &Arc<ControlPlane>, key: Key, call: String) -> Result<Self, Error> {
        control.check_not_forked()?;
        if !control.claim_key(&key) {
            return Err(Error::Argument(format!(
                "{call}: this rank has that name in use; give each one in flight its own"
            )));
        }
        Ok(Self { control: Arc::clone(control), key, call })
    }

    /// Fails if the clique has failed.
    pub fn check(&self) -> Result<(), Error> {
        self.control.check(&self.call)
    }

    pub fn send(&self, to: usize, message: &[u8]) -> Result<(), Error> {
        for piece in self.pieces(message, false) {
            self.control.send_piece(to, &self.key, &piece)?;
        }
        Ok(())
    }

    pub fn receive(&self, from: usize) -> Result<Vec<u8>, Error> {
        Ok(self.receive_and_forward(from, &[])?.bytes)
    }

    /// `None` means that the message had not begun when `patience` ended.
    pub fn receive_within(
        &self,
        from: usize,
        patience: Duration,
    ) -> Result<Option<Vec<u8>>, Error> {
        match self.control.receive_piece(from, &self.key, &self.call, Some(patience))? {
            Some(first) => Ok(Some(self.receive_rest(first, from, &[])?.bytes)),
            None => Ok(None),
        }
    }

    /// The root's part of a broadcast. With `confirm`, it returns once every rank has the message.
    pub fn send_broadcast(
        &self,
        node: &TreeNode,
        message: &[u8],
        confirm: bool,
    ) -> Result<(), Error> {
        self.check()?;
        for piece in self.pieces(message, confirm) {
            self.forward(&piece, &node.children)?;
        }
        if confirm {
            self.confirm_receipt(node)?;
        }
        Ok(())
    }

    /// Any other rank's part of a broadcast. Each piece moves on as it arrives.
    pub fn receive_broadcast(&self, node: &TreeNode) -> Result<Vec<u8>, Error> {
        let parent = node.parent.expect("only the root has no parent");
        let message = self.receive_and_forward(parent, &node.children)?;
        if message.confirm {
            self.confirm_receipt(node)?;
        }
        Ok(message.bytes)
    }

    /// Merges all ranks' messages on their way up the tree, and gives every rank the root's result.
    pub fn allreduce(
        &self,
        node: &TreeNode,
        own: Vec<u8>,
        mut merge: impl FnMut(Vec<u8>, Vec<u8>) -> Result<Vec<u8>, Error>,
    ) -> Result<Vec<u8>, Error> {
        let mut merged = own;
        for child in &node.children {
            merged = merge(merged, self.receive(child.rank)?)?;
        }
        let Some(parent) = node.parent else {
            self.send_broadcast(node, &merged, false)?;
            return Ok(merged);
        };
        self.send(parent, &merged)?;
        // The message can be large, and the result is about to need as much memory.
        drop(merged);
        self.receive_broadcast(node)
    }

    /// Decodes what `sender` encoded. An error ends the clique, since the others may have
    /// succeeded.
    pub fn decode_list<T: DeserializeOwned>(
        &self,
        bytes: &[u8],
        sender: usize,
    ) -> Result<Vec<T>, Error> {
        decode(bytes, sender).map_err(|error| self.control.fail(error))
    }

    /// As `decode_list`, for a message of one object.
    pub fn decode_one<T: DeserializeOwned>(&self, bytes: &[u8], sender: usize) -> Result<T, Error> {
        self.decode_list(bytes, sender)?.pop().ok_or_else(|| self.fail_as_garbled(sender))
    }

    /// Ends the clique because a message from `sender` does not parse.
    pub fn fail_as_garbled(&self, sender: usize) -> Error {
        self.control.declare(Failure::Garbled(sender), &self.call)
    }

    pub fn keep_alive(&self) -> KeepAlive {
        KeepAlive {
            control: Arc::clone(&self.control),
            call: self.call.clone(),
            interval: (self.control.timeout() / 4).min(MAX_KEEP_ALIVE_INTERVAL),
            last_sent: Instant::now(),
        }
    }

    fn receive_and_forward(&self, from: usize, children: &[Child]) -> Result<Message, Error> {
        self.receive_rest(self.receive_piece(from)?, from, children)
    }

    /// Receives the message that starts with the piece `first`, and forwards each of its pieces.
    fn receive_rest(
        &self,
        first: Piece,
        from: usize,
        children: &[Child],
    ) -> Result<Message, Error> {
        let mut bytes = Vec::new();
        let mut piece = first;
        loop {
            self.forward(&piece, children)?;
            bytes.extend_from_slice(&piece.bytes);
            if piece.is_last {
                return Ok(Message { bytes, confirm: piece.confirm });
            }
            piece = self.receive_piece(from)?;
        }
    }

    fn receive_piece(&self, from: usize) -> Result<Piece, Error> {
        let piece = self.control.receive_piece(from, &self.key, &self.call, None)?;
        Ok(piece.expect("a wait without patience ends with a piece or an error"))
    }

    fn forward(&self, piece: &Piece, children: &[Child]) -> Result<(), Error> {
        for child in children {
            self.control.send_piece(child.rank, &self.key, piece)?;
        }
        Ok(())
    }

    /// Waits for an empty message from each child, and then sends one to the parent.
    fn confirm_receipt(&self, node: &TreeNode) -> Result<(), Error> {
        for child in &node.children {
            self.receive(child.rank)?;
        }
        if let Some(parent) = node.parent {
            self.send(parent, &[])?;
        }
        Ok(())
    }

    /// Cuts a message into pieces. An empty message has one.
    fn pieces(&self, message: &[u8], confirm: bool) -> impl Iterator<Item = Piece> {
        let count = message.len().div_ceil(PIECE_BYTES).max(1);
        (0..count).map(move |index| {
            let start = index * PIECE_BYTES;
            let end = message.len().min(start + PIECE_BYTES);
            Piece {
                call: self.call.clone(),
                is_last: index + 1 == count,
                confirm,
                bytes: message[start..end].to_vec(),
            }
        })
    }
}

impl Drop for Operation {
    fn drop(&mut self) {
        self.control.release_key(&self.key);
    }
}

/// Tells the other ranks, a few times in each timeout, that this rank still works on an operation.
pub(super) struct KeepAlive {
    control: Arc<ControlPlane>,
    call: String,
    interval: Duration,
    last_sent: Instant,
}

impl KeepAlive {
    pub fn send_if_due(&mut self) {
        if self.last_sent.elapsed() >= self.interval {
            self.last_sent = Instant::now();
            self.control.send_keep_alive(&self.call);
        }
    }
}
