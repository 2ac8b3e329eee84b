//! From a connection to a route: limits, TLS, the caller's identity, and the way to the leader.

mod forward;
mod front;
mod listener;
pub(crate) mod tls;

pub(crate) use front::{Context, Credentials, front};
pub(crate) use listener::{connection_limit, serve};
