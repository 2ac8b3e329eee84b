//! The crate's error type, with the wording of each error.

use std::time::Duration;

/// An error names this many ranks, and counts the rest.
const MAX_NAMED_RANKS: usize = 32;

/// Why joining or an operation failed.
///
/// After [`Error::Argument`] nothing was sent and the clique goes on. Any other error from an
/// operation ends the clique on every rank; [`Clique::rejoin`](crate::Clique::rejoin) forms the
/// next.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages explain the variants and their fields")]
pub enum Error {
    #[error("{variable} {problem}")]
    #[non_exhaustive]
    Environment { variable: &'static str, problem: String },
    #[error("{0}")]
    Argument(String),
    #[error("cannot join the clique: {0}")]
    Service(tightknit_client::Error),
    /// `code` is a stable word, such as `wrong_secret`.
    #[error("cannot join the clique: {reason}")]
    #[non_exhaustive]
    Refused { code: String, reason: String },
    /// Rank 0 also stops answering when it gives up on the `missing`.
    #[error("no answer from rank 0 at {address}: {cause}{}", last_missing(.missing))]
    #[non_exhaustive]
    NoRoot { address: String, cause: String, missing: Vec<usize> },
    #[error("the clique did not form within {timeout:?}: {} did not join", list_ranks(.missing))]
    #[non_exhaustive]
    Missing { missing: Vec<usize>, timeout: Duration },
    #[error("cannot reach rank {rank}: {problem}")]
    #[non_exhaustive]
    Unreachable { rank: usize, problem: String },
    #[error("rank {rank} exited or left the clique")]
    #[non_exhaustive]
    RankGone { rank: usize },
    #[error("rank {rank} did not take part before the deadline")]
    #[non_exhaustive]
    RankStalled { rank: usize },
    #[error("rank {rank} failed; its own error has the cause")]
    #[non_exhaustive]
    RankFailed { rank: usize },
    #[error("rank {rank} sent what is not a message; run the same Tightknit version on every rank")]
    #[non_exhaustive]
    Garbled { rank: usize },
    #[error("rank {rank} called {theirs}, but this rank called {ours}")]
    #[non_exhaustive]
    Mismatch { rank: usize, theirs: String, ours: String },
    /// Two ranks made different calls, and this rank is in neither of them.
    #[error("rank {} called {}, but rank {} called {}", .ranks[0], .calls[0], .ranks[1], .calls[1])]
    #[non_exhaustive]
    Disagreement { ranks: [usize; 2], calls: [String; 2] },
    #[error(
        "every rank made the call and still answers, but nothing moved for {0:?}; \
         check the network and the GPUs"
    )]
    Unfinished(Duration),
    #[error("cannot read what rank {rank} sent as {expected}: {problem}")]
    #[non_exhaustive]
    Decode { rank: usize, expected: &'static str, problem: String },
    #[error("the program interrupted the wait")]
    Interrupted,
    #[error("this process is a fork of the one that joined the clique, and cannot use it")]
    Forked,
    #[error("this rank has left the clique")]
    Left,
    #[error("cannot load {library}: {problem}")]
    #[non_exhaustive]
    Library { library: &'static str, problem: String },
    #[error("{call} failed: {problem}")]
    #[non_exhaustive]
    Gpu { call: &'static str, problem: String },
    #[error("cannot {action}: {problem}")]
    #[non_exhaustive]
    Host { action: &'static str, problem: String },
}

impl Error {
    /// The rank that the error blames, if it blames one.
    pub fn culprit(&self) -> Option<usize> {
        match *self {
            Self::RankGone { rank }
            | Self::RankStalled { rank }
            | Self::RankFailed { rank }
            | Self::Garbled { rank }
            | Self::Mismatch { rank, .. }
            | Self::Unreachable { rank, .. } => Some(rank),
            Self::Missing { ref missing, .. } => missing.first().copied(),
            Self::NoRoot { ref missing, .. } => missing.first().copied().or(Some(0)),
            _ => None,
        }
    }

    /// Makes a [`Self::Host`] of a problem. It suits `map_err` on a call to the operating system.
    pub(crate) fn host<E: ToString>(action: &'static str) -> impl Fn(E) -> Self {
        move |error| Self::Host { action, problem: error.to_string() }
    }
}

/// Refuses a `role`, such as the root, that is no rank of a clique of `size`.
#[inline]
pub(crate) fn check_rank(role: &str, rank: usize, size: usize) -> Result<(), Error> {
    if rank < size {
        return Ok(());
    }
    Err(Error::Argument(format!("the {role} is {rank}; it must be a rank from 0 to {}", size - 1)))
}

fn last_missing(missing: &[usize]) -> String {
    if missing.is_empty() {
        String::new()
    } else {
        format!("; when it last answered, {} had not joined", list_ranks(missing))
    }
}

fn list_ranks(ranks: &[usize]) -> String {
    let mut parts: Vec<String> =
        ranks.iter().take(MAX_NAMED_RANKS).map(|rank| format!("rank {rank}")).collect();
    if ranks.len() > MAX_NAMED_RANKS {
        parts.push(format!("and {} more", ranks.len() - MAX_NAMED_RANKS));
    }
    parts.join(", ")
}
