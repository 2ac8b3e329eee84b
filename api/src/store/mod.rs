//! Durable keys and values, changed in atomic batches.

mod backup;
mod etcd;
mod records;
mod redb;

use std::sync::Arc;

use tokio::sync::watch;

pub(crate) use self::redb::Redb;
use crate::Storage;
pub(crate) use backup::encode_backup;
pub use backup::restore;
pub(crate) use records::{
    AllocationRecord, Change, LaunchRecord, NamedCliqueRecord, Segment, Snapshot,
};

pub(crate) type Entries = Vec<(String, Vec<u8>)>;

/// Who may write.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Lead {
    /// This process. The term differs if another may have written since.
    Own(i64),
    /// The replica at this URL.
    Other(Arc<str>),
    /// Nobody that is known, for this reason.
    Unknown(Arc<str>),
}

pub(crate) trait Store: Send {
    /// Every committed entry. After a failed commit this tells what became of it, for good.
    fn load(&mut self) -> Result<Entries, StoreError>;

    /// Makes all of the changes durable, or none. After an error, which of the two is unknown.
    /// With no changes too, it succeeds only if nobody else has written since [`Self::load`].
    fn commit(&mut self, batch: &[Change]) -> Result<(), StoreError>;

    fn lead(&self) -> watch::Receiver<Lead>;

    /// Past this many changes a commit gets slower, so a batch takes no more calls.
    fn batch_changes(&self) -> usize {
        usize::MAX
    }
}

pub(crate) fn open(storage: &Storage, own_url: &str) -> Result<Box<dyn Store>, StoreError> {
    Ok(match storage {
        Storage::Memory => Box::new(Redb::open(None)?),
        Storage::Folder(folder) => Box::new(Redb::open(Some(folder))?),
        Storage::Etcd(config) => Box::new(etcd::Etcd::open(config, own_url)?),
    })
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum StoreError {
    #[error("another service is using {0}; stop it or choose another --data-dir")]
    InUse(String),
    #[error("cannot use {place}: {cause}; check the folder's path, permissions and free space")]
    Io { place: String, cause: String },
    #[error(
        "the store has format {found} and this version reads up to {supported}; run a newer Tightknit"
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
