//! What ends a clique, and the error that each rank makes of it.

use std::fmt::Display;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Error;

/// What ended a clique, in the form that every rank receives. A `usize` is the rank that is blamed.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Failure {
    /// The rank exited or left while another needed it.
    Gone(usize),
    /// The rank did not take part before the deadline.
    Stalled(usize),
    /// The rank had an error of its own.
    Failed(usize),
    /// The rank sent bytes that do not parse.
    Garbled(usize),
    /// Two ranks, each with what it called. Neither knows which call is wrong, but the other ranks
    /// can tell by comparing their own.
    Mismatch([(usize, String); 2]),
    /// Nothing moved for this long, and no rank is to blame.
    Unfinished(Duration),
}

impl Failure {
    pub fn mismatch(
        rank: usize,
        call: impl Display,
        other_rank: usize,
        other_call: impl Display,
    ) -> Self {
        Self::Mismatch([(rank, call.to_string()), (other_rank, other_call.to_string())])
    }

    /// The error for `own_rank`, which is making `own_call`.
    pub(super) fn to_error(&self, own_rank: usize, own_call: &str) -> Error {
        match self.clone() {
            Self::Gone(rank) => Error::RankGone { rank },
            Self::Stalled(rank) => Error::RankStalled { rank },
            Self::Failed(rank) => Error::RankFailed { rank },
            Self::Garbled(rank) => Error::Garbled { rank },
            Self::Unfinished(timeout) => Error::Unfinished(timeout),
            Self::Mismatch(sides) => mismatch_error(sides, own_rank, own_call),
        }
    }
}

/// Blames the side that differs from this rank. A rank is on the side that names it, or else on the
/// side that made the same call.
fn mismatch_error(sides: [(usize, String); 2], own_rank: usize, own_call: &str) -> Error {
    let side_by_rank = sides.iter().position(|(rank, _)| *rank == own_rank);
    let side_by_call = sides.iter().position(|(_, call)| call == own_call);
    let [(first_rank, first_call), (second_rank, second_call)] = sides;
    match side_by_rank.or(side_by_call) {
        Some(0) => Error::Mismatch { rank: second_rank, theirs: second_call, ours: first_call },
        Some(_) => Error::Mismatch { rank: first_rank, theirs: first_call, ours: second_call },
        None => Error::Disagreement {
            ranks: [first_rank, second_rank],
            calls: [first_call, second_call],
        },
    }
}
