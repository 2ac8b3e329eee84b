//! Reads all keys that begin with a name and a slash, page by page.

use std::sync::Arc;
use std::time::Duration;

use super::gateway::{Gateway, Retry};
use super::messages::{Bytes, Int64, Range};
use super::writes::{DATA, ValueParts};
use crate::store::backend::{Entries, EntryVisitor, Snapshot};
use crate::store::error::StoreError;

const KEYS_PER_PAGE: usize = 5000;
const READ_TIMEOUT: Duration = Duration::from_secs(10);

/// The names and values of all keys in a directory, in order. Without a `revision`, each page shows
/// its keys as they are when it is read.
pub(super) fn read(
    gateway: &Gateway,
    directory: &str,
    revision: Option<Int64>,
) -> Result<Entries, StoreError> {
    let mut entries = Entries::new();
    let mut page_start = format!("{directory}/");
    loop {
        let range = Range {
            key: gateway.key(&page_start),
            range_end: Some(end(gateway, directory)),
            limit: Some(KEYS_PER_PAGE),
            revision,
        };
        let page = gateway.call(&range, Retry::Safe, READ_TIMEOUT)?;
        for pair in page.kvs {
            entries.push((gateway.name(&pair.key), pair.value.0));
        }
        match entries.last() {
            Some((last_name, _)) if page.more => page_start = format!("{last_name}\0"),
            _ => return Ok(entries),
        }
    }
}

/// The first key after all of a directory's: `0` follows `/` in ASCII.
pub(super) fn end(gateway: &Gateway, directory: &str) -> Bytes {
    gateway.key(&format!("{directory}0"))
}

/// The store's entries at a revision that lies between two batches. Reading them fails if etcd has
/// compacted that revision meanwhile.
pub(super) struct DataAtRevision {
    pub gateway: Arc<Gateway>,
    pub revision: Int64,
}

impl Snapshot for DataAtRevision {
    fn read(self: Box<Self>, visit: EntryVisitor) -> Result<(), StoreError> {
        let parts = read(&self.gateway, DATA, Some(self.revision))?;
        Box::new(ValueParts::default().join(parts)).read(visit)
    }
}
