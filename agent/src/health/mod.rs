//! GPU health: NVML's events and probes in, changes of state out.

mod monitor;
mod processes;
mod watcher;
mod xid;

pub use monitor::{GpuHealth, HealthState};
pub(crate) use processes::ProcessScan;
pub use watcher::{WatchError, Watcher};
pub use xid::{XidClass, XidClasses};
