//! Why a store cannot be used.

/// Each message says what the operator can do about the failure.
#[derive(Debug, thiserror::Error)]
pub(crate) enum StoreError {
    #[error("another service is using {0}; stop it or choose another --data-dir")]
    InUse(String),
    #[error("cannot use {place}: {cause}; check the folder's path, permissions and free space")]
    Io { place: String, cause: String },
    #[error(
        "the store has format {found} and this version reads up to {supported}; \
         run a newer Tightknit"
    )]
    NewerFormat { found: u32, supported: u32 },
    #[error("the store is damaged ({0}); restore a backup with `tightknit restore`")]
    Damaged(String),
    #[error("cannot reach etcd: {0}")]
    EtcdUnreachable(String),
    #[error("etcd refused: {0}")]
    EtcdRefused(String),
    #[error("this replica no longer leads, so nothing was written")]
    Fenced,
    #[error("{0}")]
    Settings(String),
}
