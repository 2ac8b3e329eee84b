//! What runs on each GPU node, beside its kubelet: the device plugin, or else the audit.

mod audit;
mod device_plugin;
mod devices;
mod kubelet;

pub use audit::{Audit, Finding, Findings};
pub use device_plugin::{DevicePlugin, Exposure};
pub use kubelet::Kubelet;
