//! The error of every client call.

use crate::Problem;

/// Why a call failed.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The call could not be made as given.
    #[error("{0}")]
    BadCall(String),
    /// No answer came. The service may or may not have acted.
    #[error("no answer from {url}: {cause}")]
    #[non_exhaustive]
    Unreachable {
        /// The service's address.
        url: String,
        /// What the network said.
        cause: String,
    },
    /// The service refused the call.
    #[error("{} (HTTP {})", .0.detail, .0.status)]
    Refused(Problem),
    /// Something answered, but not as a Tightknit service does.
    #[error("{url} does not answer like a Tightknit service: {cause}")]
    #[non_exhaustive]
    BadReply {
        /// The service's address.
        url: String,
        /// What was wrong with the reply.
        cause: String,
    },
}
