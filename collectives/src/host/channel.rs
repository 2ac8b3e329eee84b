//! All that an algorithm knows of a transport: it takes [`Step`]s on a [`Channel`].

use std::ops::Range;

use crate::Error;
use crate::reduce::{Counts, Reducer};
use crate::tensor::Call;

/// What an algorithm works on at a time. It is small enough to be still in the cache when it is
/// passed on, and it is all the memory that an operation needs of its own.
pub(super) const CHUNK_BYTES: usize = 128 << 10;

/// Ordered bytes between the ranks of a clique, during one call.
pub(crate) trait Channel {
    fn rank(&self) -> usize;
    fn size(&self) -> usize;
    fn call(&self) -> Call;
    /// Sends and receives at once, until both are done.
    fn step(&mut self, step: Step<'_>) -> Result<(), Error>;

    /// The rank before this one in the ring.
    fn previous(&self) -> usize {
        (self.rank() + self.size() - 1) % self.size()
    }

    /// The rank after this one in the ring.
    fn next(&self) -> usize {
        (self.rank() + 1) % self.size()
    }

    /// Where the block of `rank` lies in an array.
    fn block(&self, rank: usize) -> Range<usize> {
        let bytes = self.call().block_bytes();
        rank * bytes..(rank + 1) * bytes
    }
}

/// A send to one rank, a receive from one rank, or both at once.
#[derive(Default)]
pub(crate) struct Step<'a> {
    pub to: Option<usize>,
    /// The bytes to send. `None` sends what `into` holds, each byte before it is overwritten.
    pub outgoing: Option<&'a [u8]>,
    pub from: Option<usize>,
    pub into: &'a mut [u8],
    /// How the bytes that arrive are combined with this rank's. With `None` they are copied.
    pub merge: Option<Merge<'a>>,
    /// A call to send ahead of the data.
    pub header: Option<Call>,
    /// If set, a header arrives ahead of the data, and must fit this call.
    pub expected_header: Option<Call>,
}

#[derive(Clone, Copy)]
pub(crate) struct Merge<'a> {
    pub reducer: Reducer,
    /// This rank's operand. `None` stands for what `into` holds.
    pub own: Option<&'a [u8]>,
    pub counts: Counts,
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

    /// Combines what arrives with `own`, in place of copying it.
    pub fn merging(self, reducer: Reducer, own: Option<&'a [u8]>, counts: Counts) -> Self {
        Self { merge: Some(Merge { reducer, own, counts }), ..self }
    }

    /// Puts `call` ahead of what is sent, and expects it ahead of what arrives.
    pub fn with_header(self, call: Call) -> Self {
        Self { header: Some(call), expected_header: Some(call), ..self }
    }
}

/// Cuts `len` bytes into chunks.
pub(super) fn chunks(len: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len).step_by(CHUNK_BYTES).map(move |start| start..len.min(start + CHUNK_BYTES))
}

/// Borrows one range of `bytes` to read, and another to write.
pub(super) fn split_read_write(
    bytes: &mut [u8],
    read: Range<usize>,
    write: Range<usize>,
) -> (&[u8], &mut [u8]) {
    let [read, write] = bytes.get_disjoint_mut([read, write]).expect("two blocks do not overlap");
    (read, write)
}
