//! The Tightknit service: REST routes over the scheduler's core and a durable store.
//!
//! The way of a request:
//!
//! 1. `http` accepts the connection, has `auth` identify the caller, and forwards the request if
//!    another replica leads.
//! 2. A handler in `routes` checks the caller's rights, and has `convert` turn the request into the
//!    core's types.
//! 3. The `writer` thread runs the handler's closure against the `ledger`, which holds the state in
//!    memory. `tightknit-scheduler` makes the decisions.
//! 4. The writer commits the changes of a whole batch to the `store`, and only then replies.
//!
//! Logs and terminals pass the writer by, through `relay`. The page in `web` is one more caller of the routes.
//!
//! This crate serves the `tightknit` command; none of its items is part of the public interface.
#![doc(hidden)]

mod auth;
mod config;
mod context;
mod convert;
mod demo;
mod error;
mod http;
mod ledger;
mod measure;
mod metrics;
mod problem;
mod relay;
mod restore;
mod routes;
mod server;
mod shutdown;
mod store;
mod usage;
mod web;
mod writer;

pub use auth::{Role, issue_token};
pub use config::{AutomaticMeasuring, Config, EtcdConfig, Storage, TlsConfig};
pub use error::Error;
pub use restore::restore;
pub use server::{Reloader, Server};

/// What the plugins and the demo need besides.
pub mod shared {
    pub use crate::auth::{Authenticator, Identification};
    pub use crate::demo::Demo;
    pub use crate::http::BufferedBody;
    pub use crate::http::tls::server_config as tls_server;
    pub use crate::problem::Problem;
}
