//! Interrupts a migration after each of redb's writes to its file.

use std::sync::{Arc, Mutex};

use redb::backends::InMemoryBackend;
use redb::{BackendError, StorageBackend};

use super::*;
use crate::store::redb::FILE_NAME;

#[derive(Debug, Clone)]
enum FileChange {
    Resize { length: usize },
    Write { offset: usize, bytes: Vec<u8> },
}

impl FileChange {
    fn apply(&self, file: &mut Vec<u8>) {
        match self {
            Self::Resize { length } => file.resize(*length, 0),
            Self::Write { offset, bytes } => file[*offset..][..bytes.len()].copy_from_slice(bytes),
        }
    }
}

/// A file in memory that logs every change.
#[derive(Debug)]
struct LoggedFile {
    memory: InMemoryBackend,
    log: Arc<Mutex<Vec<FileChange>>>,
}

impl StorageBackend for LoggedFile {
    fn len(&self) -> Result<u64, BackendError> {
        self.memory.len()
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        self.memory.read(offset, out)
    }

    fn set_len(&self, length: u64) -> Result<(), BackendError> {
        self.log.lock().unwrap().push(FileChange::Resize { length: length as usize });
        self.memory.set_len(length)
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        Ok(())
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> Result<(), BackendError> {
        let change = FileChange::Write { offset: offset as usize, bytes: bytes.to_vec() };
        self.log.lock().unwrap().push(change);
        self.memory.write(offset, bytes)
    }
}

/// Opens the file that a killed service left, and migrates it. Returns the format that it had.
fn restart_on(file: &[u8]) -> u32 {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join(FILE_NAME), file).unwrap();
    let mut store = Redb::open(Some(folder.path())).unwrap();
    let format = format_of_whole_store(&mut store);
    assert_migrates(&mut store);
    format
}

#[test]
fn a_migration_may_be_killed_after_any_write() {
    let log = Arc::default();
    let logged_file = LoggedFile { memory: InMemoryBackend::new(), log: Arc::clone(&log) };
    let take_log = || std::mem::take(&mut *log.lock().unwrap());

    let mut store = Redb::in_memory(logged_file).unwrap();
    fill(&mut store, entries_in_format(1));
    let mut file = Vec::new();
    for change in take_log() {
        change.apply(&mut file);
    }

    assert_migrates(&mut store);
    let mut formats = vec![restart_on(&file)];
    for change in take_log() {
        change.apply(&mut file);
        formats.push(restart_on(&file));
    }
    assert_one_commit_point(&formats);
}
