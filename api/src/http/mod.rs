//! From a connection to a route: limits, TLS, the caller's identity, and forwarding to the leader.

mod buffer;
mod forward;
mod listener;
mod middleware;
mod state;
pub(crate) mod tls;

pub use buffer::BufferedBody;
pub(crate) use buffer::SMALL_BODY_BYTES;
pub(crate) use listener::{connection_limit, serve};
pub(crate) use middleware::middleware;
pub(crate) use state::{HttpState, Security};
