//! The service's durable state: keys with JSON values, changed in atomic batches.
//!
//! - `backend` has the [`Store`] trait, which `redb` and `etcd` implement.
//! - `records` says which keys there are and what each holds, and `state` reads them all back.
//!   `usage_records` has those of usage.
//! - `migrations` brings the entries of an older format up to date.
//! - `backup` is the file format of a backup.

mod backend;
mod backup;
mod error;
mod etcd;
mod migrations;
mod records;
mod redb;
mod state;
mod usage_records;

pub(crate) use self::redb::Redb;
pub(crate) use backend::{Change, Entries, Lead, Snapshot, Store};
#[cfg(test)]
pub(crate) use backup::encode_backup;
pub(crate) use backup::{Backup, BackupError, encode_snapshot};
pub(crate) use error::StoreError;
pub(crate) use migrations::load_state;
pub(crate) use records::{
    AllocationRecord, ClockRecord, JobCommandRecord, LaunchRecord, LogTailRecord,
    NamedCliqueRecord, Segment,
};
pub(crate) use state::StoredState;
pub(crate) use usage_records::{
    AccountKey, AccountNumber, AccountRecord, Amounts, Span, WeekRecord,
};

use crate::Storage;

/// Opens a store, which is created if it does not exist. `own_url` is where the other replicas
/// reach this one.
pub(crate) fn open(storage: &Storage, own_url: &str) -> Result<Box<dyn Store>, StoreError> {
    Ok(match storage {
        Storage::Memory => Box::new(Redb::open(None)?),
        Storage::Folder(folder) => Box::new(Redb::open(Some(folder))?),
        Storage::Etcd(config) => Box::new(etcd::Etcd::open(config, own_url)?),
    })
}
