//! All that an algorithm knows of a transport.

use std::ops::Range;

use crate::Error;
use crate::reduce::{Reducer, Shares};
use crate::tensor::Call;

/// Ordered bytes between the ranks of a clique, during one call.
pub(crate) trait Channel {
    fn rank(&self) -> usize;
    fn size(&self) -> usize;
    fn call(&self) -> Call;
    /// Sends and receives at once, until both are done.
    fn step(&mut self, step: Step<'_>) -> Result<(), Error>;

    /// The ranks before and after this one in the ring.
    fn neighbours(&self) -> (usize, usize) {
        ((self.rank() + self.size() - 1) % self.size(), (self.rank() + 1) % self.size())
    }

    /// Where the block of `rank` lies in an array.
    fn block(&self, rank: usize) -> Range<usize> {
        let bytes = self.call().block_bytes();
        rank * bytes..(rank + 1) * bytes
    }
}

#[derive(Default)]
pub(crate) struct Step<'a> {
    pub to: Option<usize>,
    /// `None` sends what `into` holds, each byte before it is overwritten.
    pub outgoing: Option<&'a [u8]>,
    pub from: Option<usize>,
    pub into: &'a mut [u8],
    /// Without it, what arrives is copied.
    pub merge: Option<Merge<'a>>,
    /// Goes ahead of what is sent.
    pub told: Option<Call>,
    /// Must fit the call that is ahead of what arrives.
    pub expected: Option<Call>,
}

#[derive(Clone, Copy)]
pub(crate) struct Merge<'a> {
    pub reducer: Reducer,
    /// This rank's operand; `None` is what `into` holds.
    pub own: Option<&'a [u8]>,
    pub shares: Shares,
}

impl<'a> Step<'a> {
    pub fn send(to: usize, bytes: &'a [u8]) -> Self {
        Self { to: Some(to), outgoing: Some(bytes), ..Self::default() }
    }

    pub fn receive(from: usize, into: &'a mut [u8]) -> Self {
        Self { from: Some(from), into, ..Self::default() }
    }

    pub fn exchange(
        to: usize,
        outgoing: Option<&'a [u8]>,
        from: usize,
        into: &'a mut [u8],
    ) -> Self {
        Self { to: Some(to), outgoing, ..Self::receive(from, into) }
    }

    /// Combines what arrives, which holds `their_share` ranks' values, with `own`.
    pub fn merging(
        self,
        reducer: Reducer,
        own: Option<&'a [u8]>,
        own_share: usize,
        their_share: usize,
    ) -> Self {
        let shares = Shares { own: own_share, theirs: their_share };
        Self { merge: Some(Merge { reducer, own, shares }), ..self }
    }

    pub fn headed(self, call: Call) -> Self {
        Self { told: Some(call), expected: Some(call), ..self }
    }
}

/// Cuts `len` bytes into chunks.
pub(super) fn chunks(len: usize, chunk: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len).step_by(chunk).map(move |start| start..len.min(start + chunk))
}

/// One range of `bytes` to read, and another to write.
pub(super) fn apart(
    bytes: &mut [u8],
    read: Range<usize>,
    write: Range<usize>,
) -> (&[u8], &mut [u8]) {
    let [read, write] = bytes.get_disjoint_mut([read, write]).expect("two blocks do not overlap");
    (read, write)
}
