use std::fmt::Display;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Error;

/// What ended a clique, as every rank hears it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Verdict {
    Gone(usize),
    Stalled(usize),
    Failed(usize),
    Garbled(usize),
    /// Two ranks and what each called. Neither can know which is the odd one, but the others can.
    Mismatch([(usize, String); 2]),
    Unfinished(Duration),
}

impl Verdict {
    pub fn mismatch(
        rank: usize,
        call: impl Display,
        other: usize,
        other_call: impl Display,
    ) -> Self {
        Self::Mismatch([(rank, call.to_string()), (other, other_call.to_string())])
    }

    pub(super) fn tell_launcher(&self, socket_name: &str) {
        let (Self::Gone(rank) | Self::Failed(rank)) = self else { return };
        // Untold, it blames the first rank to exit.
        let _ = UnixDatagram::unbound().and_then(|socket| {
            socket.set_nonblocking(true)?;
            socket.send_to_addr(
                rank.to_string().as_bytes(),
                &SocketAddr::from_abstract_name(socket_name)?,
            )
        });
    }

    /// The error for `own_rank`, which is making `call`.
    pub(super) fn to_error(&self, own_rank: usize, call: &str) -> Error {
        match self.clone() {
            Self::Gone(rank) => Error::RankGone { rank },
            Self::Stalled(rank) => Error::RankStalled { rank },
            Self::Failed(rank) => Error::RankFailed { rank },
            Self::Garbled(rank) => Error::Garbled { rank },
            Self::Unfinished(timeout) => Error::Unfinished(timeout),
            Self::Mismatch(sides) => {
                let own_side = (sides.iter().position(|(rank, _)| *rank == own_rank))
                    .or_else(|| sides.iter().position(|(_, side)| side == call));
                match (own_side, sides) {
                    (Some(0), [(_, ours), (rank, theirs)])
                    | (Some(_), [(rank, theirs), (_, ours)]) => {
                        Error::Mismatch { rank, theirs, ours }
                    }
                    (None, [(a, first), (b, second)]) => {
                        Error::Disagreement { ranks: [a, b], calls: [first, second] }
                    }
                }
            }
        }
    }
}
