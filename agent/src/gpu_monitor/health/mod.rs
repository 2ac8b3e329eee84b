//! GPU health: NVML's events and probes in, changes of state out.

mod tracker;
mod watcher;
mod xid;

pub use tracker::{GpuHealth, HealthState};
pub use watcher::{HealthWatcher, WatchError};
pub use xid::{XidClass, XidClasses};
