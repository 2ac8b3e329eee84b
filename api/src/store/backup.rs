//! The file format of a backup.
//!
//! Each entry of the store is a line `["KEY",VALUE]`. The last line, the trailer, has the version
//! of this layout and the SHA-256 of all the lines before it.

use aws_lc_rs::digest::{SHA256, digest};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::backend::Entries;
use super::error::StoreError;
use super::migrations::{MIGRATIONS, Migration, migrate};
use super::state::StoredState;

/// The version of the file's layout. The format of the records is one of the entries.
const LAYOUT: u32 = 1;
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

/// The bytes of a backup of these entries.
pub(crate) fn encode_backup(entries: Entries) -> Vec<u8> {
    let mut file = Vec::new();
    for (key, json) in entries {
        let quoted_key = serde_json::Value::String(key);
        file.extend(format!("[{quoted_key},").bytes());
        file.extend(json);
        file.extend(b"]\n");
    }
    let trailer = trailer_of(&file);
    file.extend(trailer.bytes());
    file.push(b'\n');
    file
}

fn trailer_of(lines: &[u8]) -> String {
    let checksum = hex::encode(digest(&SHA256, lines));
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

    if trailer == trailer_of(lines.as_bytes()) {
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
