//! What runs beside a YARN NodeManager.
//!
//! - [`choose()`] is the helper process that the plugin asks for GPUs. The plugin is the jar built
//!   from the folder above. The choice itself is left to `tightknit-scheduler`.
//! - [`follow()`] shows the NodeManager's assignments in the service.
//!
//! The crate serves the `tightknit` command. None of its items is public API.
#![doc(hidden)]

mod choose;
mod chooser;
mod device;
mod error;
mod follow;
mod gpu_state;
mod gpu_watcher;
mod node_manager;
mod smi;

pub use choose::choose;
pub use device::Device;
pub use error::Error;
pub use follow::follow;
pub use gpu_watcher::GpuWatcher;
pub use node_manager::NodeManager;

/// Has a property test run the same cases each time.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(7450), failure_persistence: None, ..Config::default() }
}
