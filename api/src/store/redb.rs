use std::fmt::Display;
use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use redb::backends::InMemoryBackend;
use redb::{Database, ReadableDatabase, ReadableTable, TableDefinition};

use tokio::sync::watch;

use super::{Change, Entries, Lead, Store, StoreError};

const FILE_NAME: &str = "tightknit.redb";
const TABLE: TableDefinition<&str, &[u8]> = TableDefinition::new("state");
/// The state is read once and then lives in memory, so the cache only serves writes.
const CACHE_BYTES: usize = 32 << 20;

/// The store of a single service: one redb file.
pub(crate) struct Redb {
    /// `None` after a failure, which redb survives only by being opened again.
    database: Option<Database>,
    /// The file, and a lock on its folder that also holds while the file is closed.
    place: Option<(PathBuf, File)>,
}

impl Redb {
    /// Opens or creates the store in `folder`, or in memory.
    pub fn open(folder: Option<&Path>) -> Result<Self, StoreError> {
        let Some(folder) = folder else {
            let database =
                initialised(Database::builder().create_with_backend(InMemoryBackend::new()));
            return Ok(Self {
                database: Some(database.map_err(|error| failure("memory", error))?),
                place: None,
            });
        };
        let io = |error| io_failure(folder.display(), error);
        DirBuilder::new().recursive(true).mode(0o700).create(folder).map_err(io)?;
        let lock = File::open(folder).map_err(io)?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => StoreError::InUse(folder.display().to_string()),
            TryLockError::Error(error) => io(error),
        })?;
        let path = folder.join(FILE_NAME);
        if !path.try_exists().map_err(io)? {
            create(&path)
                .and_then(|()| Ok(lock.sync_all()?))
                .map_err(|error| failure(path.display(), error))?;
        }
        Ok(Self { database: None, place: Some((path, lock)) })
    }

    /// Opens a new store in `folder`, and keeps the old file under another name.
    pub fn open_afresh(folder: &Path) -> Result<Self, StoreError> {
        let (store, path) = (Self::open(Some(folder))?, folder.join(FILE_NAME));
        let seconds = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        fs::hard_link(&path, path.with_extension(format!("damaged-{seconds}")))
            .map_err(|error| io_failure(path.display(), error))?;
        create(&path)
            .and_then(|()| Ok(File::open(folder)?.sync_all()?))
            .map_err(|error| failure(path.display(), error))?;
        Ok(store)
    }

    fn with_database<T>(
        &mut self,
        work: impl FnOnce(&Database) -> Result<T, redb::Error>,
    ) -> Result<T, StoreError> {
        let path = self.place.as_ref().map_or(Path::new("memory"), |(path, _)| path);
        // Without the check, a flipped bit could move a grant and give its GPU a second owner.
        let reopen = || {
            Database::builder()
                .set_cache_size(CACHE_BYTES)
                .set_check_integrity_on_open(true)
                .open(path)
        };
        let database = self
            .database
            .take()
            .map_or_else(reopen, Ok)
            .map_err(|error| failure(path.display(), error.into()))?;
        let outcome = work(&database);
        if outcome.is_ok() || self.place.is_none() {
            self.database = Some(database);
        }
        outcome.map_err(|error| failure(path.display(), error))
    }
}

impl Store for Redb {
    fn load(&mut self) -> Result<Entries, StoreError> {
        self.with_database(|database| {
            let table = database.begin_read()?.open_table(TABLE)?;
            let entry = |entry: Result<(redb::AccessGuard<&str>, redb::AccessGuard<&[u8]>), _>| {
                entry.map(|(key, value)| (key.value().to_owned(), value.value().to_vec()))
            };
            Ok(table.iter()?.map(entry).collect::<Result<_, redb::StorageError>>()?)
        })
    }

    fn commit(&mut self, batch: &[Change]) -> Result<(), StoreError> {
        if batch.is_empty() {
            Ok(())
        } else {
            self.with_database(|database| write(database, batch))
        }
    }

    /// The lock on the folder keeps every other process out.
    fn lead(&self) -> watch::Receiver<Lead> {
        watch::channel(Lead::Own(0)).1
    }
}

/// The file gets its name only when it is whole, so an empty one is damage and not a new store.
fn create(path: &Path) -> Result<(), redb::Error> {
    let draft = path.with_extension("new");
    // It will hold the cliques' secrets.
    File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
    initialised(Database::create(&draft))?.close()?;
    Ok(fs::rename(draft, path)?)
}

fn initialised(database: Result<Database, redb::DatabaseError>) -> Result<Database, redb::Error> {
    let database = database?;
    write(&database, &[Change::format()])?;
    Ok(database)
}

fn write(database: &Database, batch: &[Change]) -> Result<(), redb::Error> {
    let transaction = database.begin_write()?;
    let mut table = transaction.open_table(TABLE)?;
    for Change { key, value } in batch {
        match value {
            Some(value) => drop(table.insert(key.as_str(), value.as_slice())?),
            None => drop(table.remove(key.as_str())?),
        }
    }
    drop(table);
    Ok(transaction.commit()?)
}

fn failure(place: impl Display, error: redb::Error) -> StoreError {
    match error {
        redb::Error::DatabaseAlreadyOpen => StoreError::InUse(place.to_string()),
        redb::Error::Io(error)
            if !matches!(error.kind(), ErrorKind::InvalidData | ErrorKind::UnexpectedEof) =>
        {
            io_failure(place, error)
        }
        other => StoreError::Damaged(format!("{place}: {other}")),
    }
}

fn io_failure(place: impl Display, error: std::io::Error) -> StoreError {
    StoreError::Io { place: place.to_string(), cause: error.to_string() }
}
