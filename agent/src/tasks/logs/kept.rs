//! The logs of tasks that have ended, of which the oldest are removed.

use std::collections::VecDeque;
use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use nix::sys::statvfs::statvfs;

/// As long as the service keeps a job.
const KEPT_FOR: Duration = Duration::from_secs(30 * 24 * 3600);
const MAX_LOGS: usize = 100_000;
/// So that the agent's loop never stalls.
const MAX_REMOVED_AT_ONCE: usize = 64;
/// The unit of [`MetadataExt::blocks`].
const BLOCK_BYTES: u64 = 512;

pub(in crate::tasks) struct KeptLogs {
    /// Oldest first.
    logs: VecDeque<KeptLog>,
    bytes: u64,
    max_bytes: u64,
}

struct KeptLog {
    path: PathBuf,
    /// What the file takes on disk, which its hole does not.
    bytes: u64,
    kept_since: SystemTime,
}

impl KeptLog {
    fn new(path: PathBuf, metadata: &Metadata, kept_since: SystemTime) -> Self {
        Self { path, bytes: metadata.blocks() * BLOCK_BYTES, kept_since }
    }
}

impl KeptLogs {
    /// Finds the logs in a folder, but for those whose name `is_in_use`. They may take
    /// `max_bytes`, but never more than half of their disk, which running tasks need too.
    pub fn find(
        folder: &Path,
        max_bytes: u64,
        is_in_use: impl Fn(&str) -> bool,
    ) -> io::Result<Self> {
        let mut logs = Vec::new();
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            if !is_in_use(&entry.file_name().to_string_lossy()) {
                let metadata = entry.metadata()?;
                logs.push(KeptLog::new(entry.path(), &metadata, metadata.modified()?));
            }
        }
        logs.sort_by_key(|log| log.kept_since);
        let bytes = logs.iter().map(|log| log.bytes).sum();
        let max_bytes = size_of_disk(folder).map_or(max_bytes, |size| max_bytes.min(size / 2));
        Ok(Self { logs: logs.into(), bytes, max_bytes })
    }

    pub fn add(&mut self, path: PathBuf) {
        let Ok(metadata) = fs::metadata(&path) else { return };
        let log = KeptLog::new(path, &metadata, SystemTime::now());
        self.bytes += log.bytes;
        self.logs.push_back(log);
    }

    pub fn remove_excess(&mut self) {
        for _ in 0..MAX_REMOVED_AT_ONCE {
            let is_over_limit = self.bytes > self.max_bytes || self.logs.len() > MAX_LOGS;
            let is_due = |log: &mut KeptLog| {
                is_over_limit || log.kept_since.elapsed().is_ok_and(|age| age > KEPT_FOR)
            };
            let Some(oldest) = self.logs.pop_front_if(is_due) else { return };
            self.bytes -= oldest.bytes;
            let _ = fs::remove_file(oldest.path);
        }
    }
}

/// `None` if the file system states no size.
fn size_of_disk(path: &Path) -> Option<u64> {
    let disk = statvfs(path).ok()?;
    Some(disk.blocks().saturating_mul(disk.fragment_size())).filter(|&size| size > 0)
}
