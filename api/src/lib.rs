//! The Tightknit service: REST routes over the scheduler's core and a durable store.
//!
//! Routes translate. One writer thread owns the state: it takes their calls in order, commits the
//! changes of a whole batch, and only then replies. Deciding is left to `tightknit-scheduler`.

mod cliques;
mod config;
mod demand;
mod grant;
mod ledger;
mod problem;
mod routes;
mod server;
mod store;
mod writer;

pub use config::Config;
pub use server::{Error, Reloader, Server};
