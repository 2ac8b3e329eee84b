//! The file format of a backup.
//!
//! Each entry of the store is a line `["KEY",VALUE]`. The last line, the trailer, has the version
//! of this layout and the SHA-256 of all the lines before it.

use aws_lc_rs::digest::{Context, Digest, SHA256, digest};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::backend::{Entries, Snapshot};
use super::error::StoreError;
use super::migrations::{MIGRATIONS, Migration, migrate};
use super::state::StoredState;

/// The version of the file's layout. The format of the records is one of the entries.
const LAYOUT: u32 = 1;
/// The size at which a part of a file that is being encoded is closed.
const PART_BYTES: usize = 1 << 20;
const BYTE_ORDER_MARK: char = '\u{FEFF}';

/// The contents of a backup, migrated to the current format.
pub(crate) struct Backup {
    pub entries: Entries,
    /// The same entries, decoded.
    pub state: StoredState,
}

/// Why a backup cannot be restored.
#[derive(Debug, thiserror::Error)]
pub(crate) enum BackupError {
    #[error("this is not a whole backup: it is cut off, changed, or another kind of file")]
    NotWhole,
    #[error(
        "the backup is from a newer version: it has format {found} and this version reads up to \
         {supported}; restore it with a newer Tightknit"
    )]
    NewerFormat { found: u32, supported: u32 },
    #[error("in the backup, {0}")]
    BadRecords(StoreError),
}

impl From<StoreError> for BackupError {
    fn from(error: StoreError) -> Self {
        match error {
            StoreError::NewerFormat { found, supported } => Self::NewerFormat { found, supported },
            other => Self::BadRecords(other),
        }
    }
}

impl Backup {
    /// Checks, migrates and decodes the bytes of a backup.
    pub fn read(file: &[u8]) -> Result<Self, BackupError> {
        Self::read_with(file, MIGRATIONS)
    }

    pub(super) fn read_with(file: &[u8], migrations: &[Migration]) -> Result<Self, BackupError> {
        let entries = migrate(decode_backup(file)?, migrations)?.entries;
        let state = StoredState::decode(entries.clone())?;
        Ok(Self { entries, state })
    }
}

/// The bytes of a backup, in parts, so that none is copied to grow and each is freed once sent.
pub(crate) fn encode_snapshot(snapshot: Box<dyn Snapshot>) -> Result<Vec<Vec<u8>>, StoreError> {
    let mut parts = Vec::new();
    let mut part = Vec::new();
    let mut checksum = Context::new(&SHA256);
    snapshot.read(&mut |key, json| {
        let start = format!("[{},", serde_json::Value::from(key));
        let line = [start.as_bytes(), json, b"]\n"].concat();
        checksum.update(&line);
        if part.len() + line.len() > PART_BYTES {
            parts.push(std::mem::replace(&mut part, Vec::with_capacity(PART_BYTES)));
        }
        part.extend(line);
    })?;
    parts.push(part);
    parts.push(format!("{}\n", trailer_of(checksum.finish())).into_bytes());
    Ok(parts)
}

/// The bytes of a backup of these entries.
#[cfg(test)]
pub(crate) fn encode_backup(entries: Entries) -> Vec<u8> {
    encode_snapshot(Box::new(entries)).unwrap().concat()
}

/// `checksum` is that of all lines before the trailer.
fn trailer_of(checksum: Digest) -> String {
    let checksum = hex::encode(checksum);
    format!(r#"{{"tightknit_backup":{LAYOUT},"sha256":"{checksum}"}}"#)
}

fn decode_backup(file: &[u8]) -> Result<Entries, BackupError> {
    // A backup may have been through a Windows editor or shell.
    let text = str::from_utf8(file).map_err(|_| BackupError::NotWhole)?;
    let text = text.trim_start_matches(BYTE_ORDER_MARK).trim_end().replace("\r\n", "\n");

    let last_break = text.rfind('\n').ok_or(BackupError::NotWhole)?;
    let (lines, trailer) = text.split_at(last_break + 1);
    check_trailer(trailer, lines)?;

    let mut entries = Entries::new();
    for line in lines.lines() {
        let (key, json): (String, &RawValue) =
            serde_json::from_str(line).map_err(|_| BackupError::NotWhole)?;
        entries.push((key, json.get().into()));
    }
    Ok(entries)
}

fn check_trailer(trailer: &str, lines: &str) -> Result<(), BackupError> {
    /// The one field that the trailer of every layout has.
    #[derive(Deserialize)]
    struct Versioned {
        tightknit_backup: u32,
    }

    if trailer == trailer_of(digest(&SHA256, lines.as_bytes())) {
        return Ok(());
    }
    match serde_json::from_str(trailer) {
        Ok(Versioned { tightknit_backup: found }) if found > LAYOUT => {
            Err(BackupError::NewerFormat { found, supported: LAYOUT })
        }
        _ => Err(BackupError::NotWhole),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_backup_reads_back_whole_or_not_at_all() {
        let entries =
            vec![("format".into(), b"1".to_vec()), ("a/\"b".into(), br#"{"c":["\n"]}"#.to_vec())];
        let backup = encode_backup(entries.clone());
        let with_windows_lines = String::from_utf8_lossy(&backup).replace('\n', "\r\n");
        assert_eq!(decode_backup(with_windows_lines.as_bytes()).ok(), Some(entries));
        for at in 0..backup.len() - 1 {
            let mut changed = backup.clone();
            changed[at] ^= 1;
            assert_eq!(decode_backup(&backup[..at]).ok(), None);
            assert_eq!(decode_backup(&changed).ok(), None);
        }
    }

    #[test]
    fn a_backup_of_several_parts_reads_back() {
        let long_text = format!("\"{}\"", "a".repeat(PART_BYTES / 2));
        let entries =
            Vec::from_iter(["a", "b", "c"].map(|key| (key.into(), long_text.clone().into())));
        let parts = encode_snapshot(Box::new(entries.clone())).unwrap();
        assert_eq!(parts.len(), 4);
        assert!(decode_backup(&parts.concat()).ok() == Some(entries));
    }

    #[test]
    fn a_backup_from_a_newer_version_is_called_newer() {
        let newer_records = encode_backup(vec![
            ("format".into(), b"99".to_vec()),
            ("new-kind/1".into(), b"{}".to_vec()),
        ]);
        let newer_layout = b"other lines\n{\"tightknit_backup\":99,\"blake3\":\"00\"}\n";
        for file in [&newer_records[..], newer_layout] {
            let message = Backup::read(file).err().unwrap().to_string();
            assert!(message.contains("it has format 99"), "{message}");
            assert!(message.ends_with("restore it with a newer Tightknit"), "{message}");
        }
    }
}
