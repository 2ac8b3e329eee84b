//! The collectives, and the lengths of their inputs and outputs.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::ReduceOp;

/// An operation in which every rank takes part. A `usize` is the root's rank.
///
/// Those that gather or scatter see an array as one *block* for each rank, all of one length.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Collective {
    /// Every rank gets all ranks' values combined.
    Allreduce(ReduceOp),
    /// The root gets all ranks' values combined.
    Reduce(ReduceOp, usize),
    /// Every rank gets the root's values.
    Broadcast(usize),
    /// Every rank gets each rank's block.
    Allgather,
    /// The root gets each rank's block.
    Gather(usize),
    /// Each rank gets its block of the root's array.
    Scatter(usize),
    /// Each rank gets its block of all ranks' arrays combined.
    ReduceScatter(ReduceOp),
    /// Block `j` of rank `i` becomes block `i` of rank `j`.
    AllToAll,
}

impl Collective {
    /// How many blocks the input and the output have on `rank` of `size`; 0 if it is not used.
    #[doc(hidden)]
    pub fn blocks(self, rank: usize, size: usize) -> (usize, usize) {
        let only_on = |root: usize, blocks: usize| if rank == root { blocks } else { 0 };
        match self {
            Self::Allreduce(_) => (1, 1),
            Self::Reduce(_, root) => (1, only_on(root, 1)),
            Self::Broadcast(root) => (only_on(root, 1), 1),
            Self::Allgather => (1, size),
            Self::Gather(root) => (1, only_on(root, size)),
            Self::Scatter(root) => (only_on(root, size), 1),
            Self::ReduceScatter(_) => (size, 1),
            Self::AllToAll => (size, size),
        }
    }

    /// How many blocks the one array has when the operation is done in place.
    #[doc(hidden)]
    pub fn blocks_in_place(self, size: usize) -> usize {
        if self.has_block_for_each_rank() { size } else { 1 }
    }

    pub(crate) fn has_block_for_each_rank(self) -> bool {
        !matches!(self, Self::Allreduce(_) | Self::Reduce(..) | Self::Broadcast(_))
    }

    pub(crate) fn root(self) -> Option<usize> {
        match self {
            Self::Reduce(_, root)
            | Self::Broadcast(root)
            | Self::Gather(root)
            | Self::Scatter(root) => Some(root),
            _ => None,
        }
    }
}

impl fmt::Display for Collective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Allreduce(op) => write!(f, "allreduce ({op})"),
            Self::Reduce(op, root) => write!(f, "reduce ({op}) to rank {root}"),
            Self::Broadcast(root) => write!(f, "broadcast from rank {root}"),
            Self::Allgather => f.write_str("allgather"),
            Self::Gather(root) => write!(f, "gather to rank {root}"),
            Self::Scatter(root) => write!(f, "scatter from rank {root}"),
            Self::ReduceScatter(op) => write!(f, "reduce-scatter ({op})"),
            Self::AllToAll => f.write_str("all-to-all"),
        }
    }
}
