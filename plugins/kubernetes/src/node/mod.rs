//! What runs on each GPU node, beside its kubelet: the device plugin, the audit, or the
//! reporter of a node with NVIDIA's DRA driver.

mod admin_access;
mod audit;
mod device_plugin;
mod devices;
mod dra;
mod kubelet;
mod tenants;

pub use audit::{Audit, Finding, Findings};
pub use device_plugin::{DevicePlugin, Exposure, MigStrategy, Sharing};
pub use dra::DraNode;
pub use kubelet::Kubelet;
