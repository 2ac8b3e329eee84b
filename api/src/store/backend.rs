//! What the service needs of a key-value store.

use std::sync::Arc;

use prometheus_client::metrics::gauge::Gauge;
use tokio::sync::watch;

use super::error::StoreError;

/// Keys with their values, which are JSON, in the order of the keys.
pub(crate) type Entries = Vec<(String, Vec<u8>)>;

/// Takes one key with its value.
pub(crate) type EntryVisitor<'a> = &'a mut dyn FnMut(&str, &[u8]);

/// The entries of a store as of one moment. Any thread can read them while the store goes on.
pub(crate) trait Snapshot: Send {
    /// Gives `visit` every entry, in the order of the keys.
    fn read(self: Box<Self>, visit: EntryVisitor) -> Result<(), StoreError>;
}

impl Snapshot for Entries {
    fn read(self: Box<Self>, visit: EntryVisitor) -> Result<(), StoreError> {
        for (key, json) in *self {
            visit(&key, &json);
        }
        Ok(())
    }
}

/// Sets a key, or with no value removes the key.
#[derive(Clone)]
pub(crate) struct Change {
    pub key: String,
    pub value: Option<Vec<u8>>,
}

/// Which replica is the leader. Only the leader may load and commit.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Lead {
    /// This replica, in this term. The term changes whenever another replica may have written.
    Own(i64),
    /// The replica at this URL.
    Other(Arc<str>),
    /// No leader is known, for this reason.
    Unknown(Arc<str>),
}

/// A durable map from keys to values, with one writer at a time.
pub(crate) trait Store: Send {
    /// Reads every committed entry. This also settles a commit that failed: if the entries lack
    /// its changes, those changes never appear later.
    fn load(&mut self) -> Result<Entries, StoreError>;

    /// Makes all of the changes durable, or none, however many there are. After an error, which of
    /// the two happened is unknown until the next [`Self::load`].
    ///
    /// A commit succeeds only if nobody else has written since [`Self::load`]. That holds for an
    /// empty batch too, so an empty commit proves that what the caller has in memory is current.
    fn commit(&mut self, batch: &[Change]) -> Result<(), StoreError>;

    /// Marks what has been committed so far, without reading it. The last load or commit must have
    /// succeeded.
    fn snapshot(&mut self) -> Result<Box<dyn Snapshot>, StoreError>;

    /// Follows who the leader is.
    fn lead(&self) -> watch::Receiver<Lead>;

    /// Has a store that compacts its history keep the gauge at 1 for as long as that fails.
    fn report_compaction_to(&self, _failing: Gauge) {}

    /// The number of changes at which the writer should close a batch, because a larger one is
    /// slower to commit.
    fn batch_changes(&self) -> usize {
        usize::MAX
    }
}
