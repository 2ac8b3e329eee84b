//! One keyed operation in flight: whole messages between two ranks, and along a tree.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;

use super::decode;
use crate::Error;
use crate::post::{Key, PIECE_BYTES, Piece, Post, Verdict};
use crate::tree::Branch;

const LONGEST_PULSE: Duration = Duration::from_secs(10);

pub(super) struct Operation {
    pub post: Arc<Post>,
    key: Key,
    /// In words, which must be the same on every rank.
    call: String,
}

impl Operation {
    pub fn begin(post: &Arc<Post>, key: Key, call: String) -> Result<Self, Error> {
        post.check_lineage()?;
        if !post.claim(&key) {
            return Err(Error::Argument(format!(
                "{call}: this rank has that name in use; give each one in flight its own"
            )));
        }
        Ok(Self { post: Arc::clone(post), key, call })
    }

    pub fn send(&self, to: usize, message: &[u8]) -> Result<(), Error> {
        self.pieces(message, false)
            .try_for_each(|piece| self.post.send_piece(to, &self.key, &piece))
    }

    pub fn receive(&self, from: usize) -> Result<Vec<u8>, Error> {
        Ok(self.receive_within(from, None)?.expect("only patience ends without an error"))
    }

    /// `None` means that the message had not begun when `patience` ended.
    pub fn receive_within(
        &self,
        from: usize,
        patience: Option<Duration>,
    ) -> Result<Option<Vec<u8>>, Error> {
        Ok(self.relay(from, patience, &[])?.map(|(message, _)| message))
    }

    /// The root's part of a broadcast. With `confirm` it returns only once every rank has the message.
    pub fn spread(&self, branch: &Branch, message: &[u8], confirm: bool) -> Result<(), Error> {
        self.post.check(&self.call)?;
        self.pieces(message, confirm)
            .try_for_each(|piece| self.pass_on(&branch.children, &piece))?;
        self.confirm(branch, confirm)
    }

    /// Any other rank's part. Each piece moves on as it arrives.
    pub fn follow(&self, branch: &Branch) -> Result<Vec<u8>, Error> {
        let parent = branch.parent.expect("only the root has no parent");
        let (message, confirm) = self
            .relay(parent, None, &branch.children)?
            .expect("only patience ends without an error");
        self.confirm(branch, confirm).map(|()| message)
    }

    /// Reads what `sender` encoded. Failing to ends the clique, since the others may have succeeded.
    pub fn objects<T: DeserializeOwned>(
        &self,
        bytes: &[u8],
        sender: usize,
    ) -> Result<Vec<T>, Error> {
        decode(bytes, sender).collect::<Result<_, _>>().map_err(|error| self.post.fail(error))
    }

    pub fn object<T: DeserializeOwned>(&self, bytes: &[u8], sender: usize) -> Result<T, Error> {
        self.objects(bytes, sender)?.pop().ok_or_else(|| self.garbled(sender))
    }

    pub fn garbled(&self, sender: usize) -> Error {
        self.post.declare(Verdict::Garbled(sender), &self.call)
    }

    /// Gives a pulse that tells the other ranks, a few times a timeout, that this one is still at work.
    pub fn pulse(&self) -> impl FnMut() + Send + use<> {
        let (post, call, mut last) = (Arc::clone(&self.post), self.call.clone(), Instant::now());
        let interval = (post.timeout() / 4).min(LONGEST_PULSE);
        move || {
            if last.elapsed() >= interval {
                last = Instant::now();
                post.tell_at_work(&call);
            }
        }
    }

    pub fn check(&self) -> Result<(), Error> {
        self.post.check(&self.call)
    }

    fn relay(
        &self,
        from: usize,
        mut patience: Option<Duration>,
        children: &[(usize, usize)],
    ) -> Result<Option<(Vec<u8>, bool)>, Error> {
        let mut message = Vec::new();
        while let Some(piece) =
            self.post.receive_piece(from, &self.key, &self.call, patience.take())?
        {
            self.pass_on(children, &piece)?;
            message.extend_from_slice(&piece.bytes);
            if piece.is_last {
                return Ok(Some((message, piece.confirm)));
            }
        }
        Ok(None)
    }

    fn pass_on(&self, children: &[(usize, usize)], piece: &Piece) -> Result<(), Error> {
        children.iter().try_for_each(|&(child, _)| self.post.send_piece(child, &self.key, piece))
    }

    fn confirm(&self, branch: &Branch, wanted: bool) -> Result<(), Error> {
        if wanted {
            branch.children.iter().try_for_each(|&(child, _)| self.receive(child).map(drop))?;
            branch.parent.map_or(Ok(()), |parent| self.send(parent, &[]))?;
        }
        Ok(())
    }

    fn pieces(&self, message: &[u8], confirm: bool) -> impl Iterator<Item = Piece> {
        let count = message.len().div_ceil(PIECE_BYTES).max(1);
        (0..count).map(move |index| Piece {
            call: self.call.clone(),
            is_last: index + 1 == count,
            confirm,
            bytes: message[index * PIECE_BYTES..message.len().min((index + 1) * PIECE_BYTES)]
                .to_vec(),
        })
    }
}

impl Drop for Operation {
    fn drop(&mut self) {
        self.post.unclaim(&self.key);
    }
}
