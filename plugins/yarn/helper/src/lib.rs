//! What runs beside a YARN NodeManager: the helper that its plugin asks for GPUs, and the follower
//! that shows its assignments in the service.
//!
//! The plugin is the jar built from the folder above. Choosing is left to `tightknit-scheduler`.
//!
//! It serves the `tightknit` command; none of its items is part of the public interface.
#![doc(hidden)]

mod choose;
mod device;
mod follow;
mod machine;
mod node_manager;
mod smi;

pub use choose::choose;
pub use device::Device;
pub use follow::follow;
pub use machine::Machine;
pub use node_manager::NodeManager;

/// Why the helper or the follower cannot go on.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument or a request makes no sense.
    #[error("{0}")]
    BadInput(String),
    /// Neither NVML nor `nvidia-smi` shows the GPUs.
    #[error("{0}")]
    NoGpus(String),
    /// The service refuses the node for good.
    #[error(transparent)]
    Service(#[from] tightknit_agent::JobError),
    /// A pipe or a thread failed.
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(7450), failure_persistence: None, ..Config::default() }
}
