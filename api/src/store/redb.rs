//! The store of a single service: one redb file in the data folder.

use std::fmt::Display;
use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use redb::backends::InMemoryBackend;
use redb::{
    Database, ReadTransaction, ReadableDatabase, ReadableTable, StorageBackend, TableDefinition,
};
use tokio::sync::watch;

use super::backend::{Change, Entries, EntryVisitor, Lead, Snapshot, Store};
use super::error::StoreError;
use super::records::FORMAT;

pub(super) const FILE_NAME: &str = "tightknit.redb";
const TABLE: TableDefinition<&str, &[u8]> = TableDefinition::new("state");
/// The state is read once and then lives in memory, so the cache only serves writes.
const CACHE_BYTES: usize = 16 << 20;

/// A store in a redb database.
pub(crate) enum Redb {
    OnDisk(DatabaseFile),
    InMemory(Database),
}

/// A database in a data folder that this process has locked.
pub(crate) struct DatabaseFile {
    /// `None` before the first use, and after a failure: redb must then be opened again.
    database: Option<Database>,
    path: PathBuf,
    /// The folder, held open for its lock. Unlike redb's own, that lasts while the file is closed.
    locked_folder: File,
}

impl Redb {
    /// Opens or creates the store in `folder`. Without a folder, creates a store in memory.
    pub fn open(folder: Option<&Path>) -> Result<Self, StoreError> {
        match folder {
            Some(folder) => Ok(Self::OnDisk(DatabaseFile::open(folder)?)),
            None => Self::in_memory(InMemoryBackend::new()),
        }
    }

    pub(super) fn in_memory(memory: impl StorageBackend) -> Result<Self, StoreError> {
        let database = Database::builder()
            .create_with_backend(memory)
            .map_err(|error| redb_error("memory", error.into()))?;
        let mut store = Self::InMemory(database);
        store.commit(&[Change::format(FORMAT)])?;
        Ok(store)
    }

    /// Opens a new store in `folder`, and keeps the damaged file there under another name.
    pub fn replace_damaged(folder: &Path) -> Result<Self, StoreError> {
        let file = DatabaseFile::open(folder)?;
        let seconds = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let kept_path = file.path.with_extension(format!("damaged-{seconds}"));
        fs::hard_link(&file.path, kept_path)
            .map_err(|error| io_error(file.path.display(), error))?;
        file.create().map_err(|error| redb_error(file.path.display(), error))?;
        Ok(Self::OnDisk(file))
    }

    fn with_database<T>(
        &mut self,
        work: impl FnOnce(&Database) -> Result<T, redb::Error>,
    ) -> Result<T, StoreError> {
        match self {
            Self::OnDisk(file) => {
                file.with_database(work).map_err(|error| redb_error(file.path.display(), error))
            }
            Self::InMemory(database) => work(database).map_err(|error| redb_error("memory", error)),
        }
    }
}

impl Store for Redb {
    fn load(&mut self) -> Result<Entries, StoreError> {
        self.with_database(read_all)
    }

    fn commit(&mut self, batch: &[Change]) -> Result<(), StoreError> {
        if batch.is_empty() {
            return Ok(());
        }
        self.with_database(|database| write(database, batch))
    }

    fn snapshot(&mut self) -> Result<Box<dyn Snapshot>, StoreError> {
        let transaction = self.with_database(|database| Ok(database.begin_read()?))?;
        Ok(Box::new(transaction))
    }

    /// This process always leads, because the lock on the folder keeps every other process out.
    fn lead(&self) -> watch::Receiver<Lead> {
        let (_, receiver) = watch::channel(Lead::Own(0));
        receiver
    }
}

impl Snapshot for ReadTransaction {
    fn read(self: Box<Self>, visit: EntryVisitor) -> Result<(), StoreError> {
        visit_all(&self, visit).map_err(|error| redb_error(FILE_NAME, error))
    }
}

impl DatabaseFile {
    /// Locks the folder, and creates the folder and the file if they are missing.
    fn open(folder: &Path) -> Result<Self, StoreError> {
        let folder_error = |error| io_error(folder.display(), error);
        DirBuilder::new().recursive(true).mode(0o700).create(folder).map_err(folder_error)?;
        let locked_folder = File::open(folder).map_err(folder_error)?;
        locked_folder.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => StoreError::InUse(folder.display().to_string()),
            TryLockError::Error(error) => folder_error(error),
        })?;

        let file = Self { database: None, path: folder.join(FILE_NAME), locked_folder };
        if !file.path.try_exists().map_err(folder_error)? {
            file.create().map_err(|error| redb_error(file.path.display(), error))?;
        }
        Ok(file)
    }

    /// Writes a new database that holds only the format number.
    ///
    /// The file gets its name only once it is whole. So an empty file of that name is damage, and
    /// is never taken for a new store.
    fn create(&self) -> Result<(), redb::Error> {
        let draft = self.path.with_extension("new");
        // Only the owner may read the file, which will hold the cliques' secrets.
        File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
        let database = Database::create(&draft)?;
        write(&database, &[Change::format(FORMAT)])?;
        database.close()?;
        fs::rename(draft, &self.path)?;
        self.locked_folder.sync_all()?;
        Ok(())
    }

    /// Opens the database if it is closed, and closes it if `work` fails.
    fn with_database<T>(
        &mut self,
        work: impl FnOnce(&Database) -> Result<T, redb::Error>,
    ) -> Result<T, redb::Error> {
        let database = match self.database.take() {
            Some(database) => database,
            // Without the check, a flipped bit could move a grant and give its GPU a second owner.
            None => Database::builder()
                .set_cache_size(CACHE_BYTES)
                .set_check_integrity_on_open(true)
                .open(&self.path)?,
        };
        let result = work(&database)?;
        self.database = Some(database);
        Ok(result)
    }
}

fn read_all(database: &Database) -> Result<Entries, redb::Error> {
    let mut entries = Entries::new();
    let mut keep = |key: &str, json: &[u8]| entries.push((key.to_owned(), json.to_vec()));
    visit_all(&database.begin_read()?, &mut keep)?;
    Ok(entries)
}

fn visit_all(transaction: &ReadTransaction, visit: EntryVisitor) -> Result<(), redb::Error> {
    let table = transaction.open_table(TABLE)?;
    for entry in table.iter()? {
        let (key, json) = entry?;
        visit(key.value(), json.value());
    }
    Ok(())
}

fn write(database: &Database, batch: &[Change]) -> Result<(), redb::Error> {
    let transaction = database.begin_write()?;
    let mut table = transaction.open_table(TABLE)?;
    for Change { key, value } in batch {
        match value {
            Some(json) => table.insert(key.as_str(), json.as_slice())?,
            None => table.remove(key.as_str())?,
        };
    }
    drop(table);
    transaction.commit()?;
    Ok(())
}

/// Tells a failure of the disk from damage to the file. redb reports a file that is cut short or
/// is no database as an I/O error too.
fn redb_error(place: impl Display, error: redb::Error) -> StoreError {
    match error {
        redb::Error::DatabaseAlreadyOpen => StoreError::InUse(place.to_string()),
        redb::Error::Io(error)
            if !matches!(error.kind(), ErrorKind::InvalidData | ErrorKind::UnexpectedEof) =>
        {
            io_error(place, error)
        }
        other => StoreError::Damaged(format!("{place}: {other}")),
    }
}

fn io_error(place: impl Display, error: io::Error) -> StoreError {
    StoreError::Io { place: place.to_string(), cause: error.to_string() }
}
