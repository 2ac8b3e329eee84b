//! Tightknit in Kubernetes. This crate translates, and leaves each choice to `tightknit-scheduler`.
//!
//! - `node` runs on each GPU node. [`DevicePlugin`] answers the kubelet. [`Audit`] and [`DraNode`]
//!   only read from the kubelet.
//! - `controller` runs once in a cluster. [`Controller`] extends kube-scheduler, starts gangs, and
//!   chooses the GPUs of claims.
//! - `token_review` runs inside the service. [`ServiceAccounts`] authenticates the other two.
//! - `check` runs on an admin's machine. [`Check`] names what will not work on a cluster.
//!
//! The crate serves the `tightknit` command, whose flags are its interface. None of its items is
//! public API.
#![doc(hidden)]

mod api_server;
mod check;
mod controller;
mod error;
mod http;
mod node;
mod resource_api;
mod token_review;

pub use check::{Check, CheckReport, Problem, Severity, parse_assignments};
pub use controller::{Controller, DraFallback, ungate_all};
pub use error::Error;
pub use node::{
    Audit, DevicePlugin, DraNode, Exposure, Finding, Findings, Kubelet, MigStrategy, Sharing,
};
pub use token_review::ServiceAccounts;

/// Has a property test run the same cases each time.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { cases, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() }
}
