//! The errors that keep the service from starting, or stop it.

use std::io;
use std::net::SocketAddr;

/// Why the service could not start, or stopped by itself.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages explain the variants and their fields")]
pub enum Error {
    #[error(
        "cannot listen on {address}: {cause}; stop what uses it or choose another with --listen"
    )]
    #[non_exhaustive]
    Listen { address: SocketAddr, cause: io::Error },
    #[error(
        "{0} is not a loopback address and the service has no authentication; add --tokens FILE, \
         or --allow-unauthenticated if all who can reach it may book and release GPUs"
    )]
    Exposed(SocketAddr),
    #[error("cannot advertise this address: {0}")]
    AdvertiseUrl(tightknit_client::Error),
    #[error("{0}")]
    Store(String),
    #[error("{0}")]
    Settings(String),
    #[error(
        "the service stopped because its writer failed; what it acknowledged is stored, so start \
         it again"
    )]
    WriterFailed,
}
