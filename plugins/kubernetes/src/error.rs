//! The crate's error type.

/// Why the device plugin, the audit or the controller stopped.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A setting is wrong.
    #[error("{0}")]
    Settings(String),
    /// The kubelet, the API server or the operating system has failed or refused a call.
    #[error("{0}")]
    Failed(String),
    /// The GPUs cannot be read.
    #[error(transparent)]
    Gpus(#[from] tightknit_agent::AgentError),
}
