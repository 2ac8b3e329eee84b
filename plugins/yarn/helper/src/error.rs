//! The crate's error type.

/// Why the helper or the follower cannot go on.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// An argument or a request makes no sense.
    #[error("{0}")]
    BadInput(String),
    /// Neither NVML nor `nvidia-smi` shows the GPUs.
    #[error("{0}")]
    NoGpus(String),
    /// The agent's code has failed, as when the service refuses the node for good.
    #[error(transparent)]
    Agent(#[from] tightknit_agent::AgentError),
    /// A pipe or a thread failed.
    #[error(transparent)]
    Io(#[from] std::io::Error),
}
