//! Tightknit in Kubernetes. It translates, and leaves each choice to `tightknit-scheduler`.
//!
//! On a node, [`DevicePlugin`] answers the kubelet and [`Audit`] only reads from it. Once in a cluster,
//! [`Controller`] extends kube-scheduler and starts gangs. This crate serves the `tightknit` command,
//! whose flags are its interface; none of its items is part of the public one.
#![doc(hidden)]

mod api_server;
mod audit;
mod controller;
mod device_plugin;
mod devices;
mod error;
mod http;
mod kubelet;
mod voucher;

pub use audit::{Audit, Finding, Findings};
pub use controller::{Controller, ungate_all};
pub use device_plugin::{DevicePlugin, Exposure};
pub use error::Error;
pub use kubelet::Kubelet;
pub use voucher::ServiceAccounts;
