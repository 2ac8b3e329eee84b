//! Tests the mechanism with two made-up migrations, from format 1 to 2 and from 2 to 3.

mod on_etcd;
mod on_redb;

use serde_json::{Value, json};

use super::*;
use crate::store::{Backup, Redb, encode_backup};

const MADE_UP: &[Migration] = &[rename_rings_to_named_cliques, append_to_secrets];
/// Enough records for several of etcd's transactions.
const CLIQUE_COUNT: usize = 150;
/// Long enough for two of etcd's keys.
const LONG_SECRET_BYTES: usize = 600 << 10;

fn rename_rings_to_named_cliques(entries: &mut EntryMap) -> Result<(), StoreError> {
    for (key, json) in std::mem::take(entries) {
        entries.insert(key.replace("ring/", "named-clique/"), json);
    }
    Ok(())
}

/// Running this twice on a record would show.
fn append_to_secrets(entries: &mut EntryMap) -> Result<(), StoreError> {
    for (key, json) in entries {
        if key.starts_with("named-clique/") {
            let mut record: Value = records::decode(key, json)?;
            record["secret"] = format!("{}!", record["secret"].as_str().unwrap()).into();
            *json = records::encode(&record);
        }
    }
    Ok(())
}

/// The same store as each of the made-up formats has it.
fn entries_in_format(format: u32) -> Entries {
    let kind = if format == 1 { "ring" } else { "named-clique" };
    let suffix = if format >= 3 { "!" } else { "" };
    let mut entries = EntryMap::new();
    entries.insert("format".into(), records::encode(&format));
    entries.insert("journal/00000000000000000001-1".into(), b"[]".to_vec());
    for number in 0..CLIQUE_COUNT {
        let secret_bytes = if number == 0 { LONG_SECRET_BYTES } else { number };
        let record = json!({
            "secret": "s".repeat(secret_bytes) + suffix,
            "latest": {"number": 1, "members": ["only"], "offer": {}},
        });
        entries.insert(format!("{kind}/{number}"), records::encode(&record));
    }
    Entries::from_iter(entries)
}

fn fill(store: &mut dyn Store, entries: Entries) {
    store.load().unwrap();
    let changes = entries.into_iter().map(|(key, json)| Change { key, value: Some(json) });
    store.commit(&Vec::from_iter(changes)).unwrap();
}

fn store_in_format(format: u32) -> Redb {
    let mut store = Redb::open(None).unwrap();
    fill(&mut store, entries_in_format(format));
    store
}

/// Returns the store's format, and fails unless every entry is as that format has it.
fn format_of_whole_store(store: &mut dyn Store) -> u32 {
    let entries = store.load().unwrap();
    let format = format_of(&entries).unwrap();
    assert!(entries == entries_in_format(format), "not all entries have format {format}");
    format
}

/// Loads a store as a service does when it starts, and checks the outcome.
fn assert_migrates(store: &mut dyn Store) {
    let state = load_with(store, MADE_UP).unwrap();
    assert_eq!(state.named_cliques.len(), CLIQUE_COUNT);
    assert_eq!(format_of_whole_store(store), 3);
}

/// Checks the formats in which interruptions left a store, from the earliest interruption to the
/// latest: the old format up to one step, and the new from then on.
fn assert_one_commit_point(formats: &[u32]) {
    let mut distinct = formats.to_vec();
    distinct.dedup();
    assert_eq!(distinct, [1, 3], "{formats:?}");
}

#[test]
fn a_store_gets_each_migration_that_it_lacks_once() {
    for format in [1, 2, 3] {
        assert_migrates(&mut store_in_format(format));
    }
}

#[test]
fn only_what_has_changed_is_written() {
    let changes = |format| migrate(entries_in_format(format), MADE_UP).unwrap().changes;
    assert_eq!(changes(3).len(), 0);
    // The format number changes too, and the journal does not.
    assert_eq!(changes(2).len(), CLIQUE_COUNT + 1);
}

#[test]
fn a_migration_that_fails_or_makes_bad_records_writes_nothing() {
    let fails: Migration = |_| Err(StoreError::Damaged("by the test".into()));
    let spoils: Migration = |entries| {
        entries.insert("node/a".into(), b"7".to_vec());
        Ok(())
    };
    for last in [fails, spoils] {
        let mut store = store_in_format(1);
        let outcome = load_with(&mut store, &[rename_rings_to_named_cliques, last]);
        assert!(matches!(outcome, Err(StoreError::Damaged(_))));
        assert_eq!(format_of_whole_store(&mut store), 1);
    }
}

#[test]
fn an_older_version_calls_a_migrated_store_newer_and_leaves_it_alone() {
    let mut store = store_in_format(1);
    assert_migrates(&mut store);
    let outcome = load_with(&mut store, &MADE_UP[..1]);
    assert!(matches!(outcome, Err(StoreError::NewerFormat { found: 3, supported: 2 })));
    assert_eq!(format_of_whole_store(&mut store), 3);
}

#[test]
fn a_backup_of_an_older_format_is_migrated_when_it_is_read() {
    let backup = Backup::read_with(&encode_backup(entries_in_format(1)), MADE_UP).unwrap();
    assert!(backup.entries == entries_in_format(3));
    assert_eq!(backup.state.named_cliques.len(), CLIQUE_COUNT);
}
