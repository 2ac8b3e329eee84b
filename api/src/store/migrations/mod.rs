//! Brings a store of an older format up to the format that this version writes.
//!
//! A record ignores fields that it does not know, and an older version drops such fields when it
//! writes the record again. So a new field needs only a default, if losing its value is harmless.
//! Any other change raises the format, which makes older versions refuse the store: a new kind of
//! record, a new enum value, a field that must not be lost, or a change of meaning.
//!
//! To raise the format:
//!
//! 1. Add one to [`FORMAT`], and append a function to [`MIGRATIONS`]. For a new kind of record, the
//!    function has nothing to change.
//! 2. Add `format-N.json` beside `records.rs`, with the records that are new or different, and a
//!    real store in `tests/stores`.
//!
//! Migrations run in memory. Their result is decoded, and only then committed, in one batch with
//! the new format number. A batch is atomic on every backend, so an interruption leaves the store
//! wholly in the old format or wholly in the new.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use super::backend::{Change, Entries, Store};
use super::error::StoreError;
use super::records::{self, FORMAT, FORMAT_KEY};
use super::state::StoredState;

/// A store's JSON values by key.
type EntryMap = BTreeMap<String, Vec<u8>>;

/// Turns the entries of one format into those of the next, except for the format number.
///
/// A migration edits JSON and uses none of the record types, which go on changing after it has
/// been written.
pub(super) type Migration = fn(&mut EntryMap) -> Result<(), StoreError>;

/// The first migration leads from format 1 to 2, the second from 2 to 3, and so on.
pub(super) const MIGRATIONS: &[Migration; FORMAT as usize - 1] = &[to_format_2, to_format_3];

/// Format 2 adds the records `queue-usage/NAME` and `clock`, and the queues' limits on requests.
/// A store of format 1 is right without any of them.
#[allow(clippy::unnecessary_wraps, reason = "it is a `Migration`")]
fn to_format_2(_: &mut EntryMap) -> Result<(), StoreError> {
    Ok(())
}

/// Format 3 adds the following, and a store of format 2 is right without any of it:
///
/// - The records `usage-account/NUMBER` and `usage-week/NUMBER-WEEK`. What is held at the migration
///   counts from its grant.
/// - The records `node-measurement/NAME` and `node-retest/NAME`, the condition `not_slow`, and a
///   job's `check_nodes`.
/// - A queue's `max_idle_seconds`, the notice with the cause `idle`, and an allocation's
///   `interruption`.
/// - The records `submission/NUMBER`, `job-command/NUMBER`, `job/ID` and `log-tail/ALLOCATION`, and
///   the fields that the allocation of a job has.
/// - Cores, host memory and slices of GPUs: in requests, containers, the queues' defaults, and the
///   settings and health of nodes. Topologies have MIG instances, and GPUs that are withheld as
///   `time_sliced`.
/// - A queue's `stop_overuse`, an attempt's `overuse`, and the cause of that name.
#[allow(clippy::unnecessary_wraps, reason = "it is a `Migration`")]
fn to_format_3(_: &mut EntryMap) -> Result<(), StoreError> {
    Ok(())
}

/// A store's entries in the latest format.
pub(super) struct Migrated {
    pub entries: Entries,
    /// The batch that makes the store hold these entries. It is empty if the store already does.
    pub changes: Vec<Change>,
}

/// Loads and decodes all of a store, and first migrates the store if its format is older.
pub(crate) fn load_state(store: &mut dyn Store) -> Result<StoredState, StoreError> {
    load_with(store, MIGRATIONS)
}

fn load_with(store: &mut dyn Store, migrations: &[Migration]) -> Result<StoredState, StoreError> {
    let Migrated { entries, changes } = migrate(store.load()?, migrations)?;
    let state = StoredState::decode(entries)?;
    if !changes.is_empty() {
        store.commit(&changes)?;
        let format = latest_format(migrations);
        tracing::info!(format, changes = changes.len(), "the store is migrated");
    }
    Ok(state)
}

/// Runs the migrations that these entries have not had yet. Nothing is written.
pub(super) fn migrate(entries: Entries, migrations: &[Migration]) -> Result<Migrated, StoreError> {
    let found = format_of(&entries)?;
    let latest = latest_format(migrations);
    if found > latest {
        return Err(StoreError::NewerFormat { found, supported: latest });
    }
    if found == latest {
        return Ok(Migrated { entries, changes: Vec::new() });
    }

    let before = EntryMap::from_iter(entries);
    let mut after = before.clone();
    for migration in &migrations[found as usize - 1..] {
        migration(&mut after)?;
    }
    after.insert(FORMAT_KEY.into(), records::encode(&latest));
    let changes = changes_between(&before, &after);
    Ok(Migrated { entries: Entries::from_iter(after), changes })
}

fn latest_format(migrations: &[Migration]) -> u32 {
    migrations.len() as u32 + 1
}

/// The format number among the entries, which is at least 1.
fn format_of(entries: &Entries) -> Result<u32, StoreError> {
    let Some((key, json)) = entries.iter().find(|(key, _)| key == FORMAT_KEY) else {
        return Err(StoreError::Damaged("it has no format version".into()));
    };
    let format: std::num::NonZeroU32 = records::decode(key, json)?;
    Ok(format.get())
}

fn changes_between(before: &EntryMap, after: &EntryMap) -> Vec<Change> {
    let mut changes = Vec::new();
    for key in before.keys() {
        if !after.contains_key(key) {
            changes.push(Change::remove(key.clone()));
        }
    }
    for (key, json) in after {
        if before.get(key) != Some(json) {
            changes.push(Change { key: key.clone(), value: Some(json.clone()) });
        }
    }
    changes
}
