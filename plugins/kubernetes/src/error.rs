/// Why a part of the plugin stopped.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting is wrong.
    #[error("{0}")]
    Settings(String),
    /// Something that it needs has failed or refused.
    #[error("{0}")]
    Failed(String),
    /// The GPUs cannot be read.
    #[error(transparent)]
    Gpus(#[from] tightknit_agent::JobError),
}
