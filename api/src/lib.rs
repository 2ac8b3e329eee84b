//! The Tightknit service: REST routes over the scheduler's core and a durable store.
//!
//! A request passes `http` (connections, TLS, forwarding to the leader) and `auth`, and its route
//! translates it. One `writer` thread owns the `ledger`: it takes the routes' calls in order, commits
//! the changes of a whole batch to the `store`, and only then replies. Deciding is left to
//! `tightknit-scheduler`. The page in `web` is one more caller of those routes.
//!
//! It serves the `tightknit` command; none of its items is part of the public interface.
#![doc(hidden)]

mod auth;
mod config;
mod demand;
mod demo;
mod grant;
mod http;
mod ledger;
mod metrics;
mod problem;
mod restore;
mod routes;
mod server;
mod store;
mod usage;
mod web;
mod writer;

pub use auth::{Role, issue_token};
pub use config::{Config, EtcdConfig, Storage, TlsConfig};
pub use restore::restore;
pub use server::{Error, Reloader, Server};

/// What the plugins and the demo need besides.
pub mod shared {
    pub use crate::auth::{Verdict, Voucher};
    pub use crate::demo::Demo;
    pub use crate::http::tls::server as tls_server;
}
