//! Durable keys and values, changed in atomic batches.

mod records;
mod redb;

pub(crate) use self::redb::Redb;
pub(crate) use records::{AllocationRecord, Change, NamedCliqueRecord, Snapshot};

pub(crate) type Entries = Vec<(String, Vec<u8>)>;

pub(crate) trait Store: Send {
    /// Every committed entry. After a failed commit this tells what became of it.
    fn load(&mut self) -> Result<Entries, StoreError>;

    /// Makes all of the changes durable, or none. After an error, which of the two is unknown.
    fn commit(&mut self, batch: &[Change]) -> Result<(), StoreError>;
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
    #[error("the store is damaged ({0}); restore the data folder from a backup")]
    Damaged(String),
}
