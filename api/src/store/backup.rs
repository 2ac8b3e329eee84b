//! A backup: a line of JSON for each entry of the store, and a last line with their checksum.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use aws_lc_rs::digest::{SHA256, digest};
use serde_json::value::RawValue;
use tightknit_client::Event;
use tightknit_scheduler::cluster::Health;

use super::{Change, Entries, Lead, Redb, Segment, Snapshot, Store, StoreError};
use crate::ledger::Ledger;
use crate::metrics::Metrics;
use crate::{Error, Storage};

/// Ids of events jump this far, so that no id from after the backup is given out again.
const EVENT_GAP: u64 = 1 << 40;
/// Long enough for the lease of a leader that was killed to run out.
const LEAD_TIME: Duration = Duration::from_secs(6);
/// What a restore calls itself to the other replicas.
const NO_URL: &str = "";

pub(crate) fn encode_backup(entries: Entries) -> Vec<u8> {
    let mut backup = Vec::new();
    for (key, value) in entries {
        backup.extend(
            [b"[", serde_json::json!(key).to_string().as_bytes(), b",", &value, b"]\n"].concat(),
        );
    }
    let trailer = trailer(&backup);
    backup.extend(trailer.bytes().chain([b'\n']));
    backup
}

fn trailer(lines: &[u8]) -> String {
    format!(r#"{{"tightknit_backup":1,"sha256":"{}"}}"#, hex::encode(digest(&SHA256, lines)))
}

fn decode_backup(backup: &[u8]) -> Option<Entries> {
    let backup = str::from_utf8(backup)
        .ok()?
        .trim_start_matches('\u{FEFF}')
        .trim_end()
        .replace("\r\n", "\n");
    let (lines, last) = backup.split_at(backup.rfind('\n')? + 1);
    let entry = |line| {
        serde_json::from_str::<(String, &RawValue)>(line)
            .ok()
            .map(|(key, value)| (key, value.get().into()))
    };
    (last == trailer(lines.as_bytes())).then(|| lines.lines().map(entry).collect())?
}

/// Puts a backup into a store that no service is using, and gives the number of its nodes.
///
/// Jobs that were granted after the backup may still run, so each node takes no job until its agent
/// or an operator confirms it. A store that has state is only written over with `replace`; a damaged
/// file is then kept beside the new one.
pub fn restore(storage: &Storage, backup: &[u8], replace: bool) -> Result<usize, Error> {
    let cut_off = || {
        Error::Settings(
            "this is not a whole backup: it is cut off, changed, or another kind of file".into(),
        )
    };
    let entries = decode_backup(backup).ok_or_else(cut_off)?;
    let (changes, nodes) =
        restored(entries).map_err(|error| Error::Settings(format!("in the backup, {error}")))?;
    write(storage, changes, replace).map_err(|error| Error::Store(error.to_string()))?;
    Ok(nodes)
}

fn restored(entries: Entries) -> Result<(Vec<Change>, usize), StoreError> {
    let (now, mut snapshot) =
        (SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(), Snapshot::decode(entries.clone())?);
    let mut health = BTreeMap::from_iter(
        snapshot.nodes.iter().map(|(name, _)| (name.clone(), Health::default())),
    );
    health.extend(snapshot.node_health.iter().cloned());
    // An agent that has since forgotten a launch must not start it again.
    let launches = snapshot.launches.iter_mut().map(|(id, record)| {
        record.instances.values_mut().for_each(String::clear);
        Change::launch(id, Some(record))
    });
    let launches = Vec::from_iter(launches);
    let mut event = Event::default();
    (event.kind, event.time_ms) = ("restored".into(), now.as_millis() as u64);
    event.id = snapshot.journal.iter().map(|segment| segment.last).max().unwrap_or(0) + EVENT_GAP;
    Ledger::recover(snapshot, None, usize::MAX, Arc::new(Metrics::new()), now)?;

    let mut changes =
        Vec::from_iter(entries.into_iter().map(|(key, value)| Change { key, value: Some(value) }));
    changes.extend(launches);
    changes.extend(Segment::of(&[event]).as_ref().map(Change::segment));
    for (name, health) in &mut health {
        health.unconfirmed = true;
        changes.push(Change::node_health(name, Some(health)));
    }
    Ok((changes, health.len()))
}

fn write(storage: &Storage, changes: Vec<Change>, replace: bool) -> Result<(), StoreError> {
    let (mut store, start) = (super::open(storage, NO_URL)?, Instant::now());
    while !matches!(*store.lead().borrow(), Lead::Own(_)) {
        if start.elapsed() > LEAD_TIME {
            return Err(StoreError::Settings(
                "a replica is running on this store; stop all of them first".into(),
            ));
        }
        std::thread::sleep(Duration::from_millis(100));
    }
    // redb may panic on a file that is damaged badly enough.
    let loaded = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| store.load()));
    let old = match (loaded, storage) {
        (Ok(Ok(old)), _) if replace || old.len() <= 1 => old,
        (Ok(Err(StoreError::Damaged(_))) | Err(_), Storage::Folder(folder)) if replace => {
            drop(store);
            store = Box::new(Redb::open_afresh(folder)?) as Box<dyn Store>;
            store.load()?
        }
        (Ok(Ok(_) | Err(StoreError::Damaged(_))) | Err(_), _) => {
            return Err(StoreError::Settings(
                "the store is not empty; add --replace to write over it".into(),
            ));
        }
        (Ok(Err(error)), _) => return Err(error),
    };
    let removals = old.into_iter().map(|(key, _)| Change { key, value: None });
    store.commit(&Vec::from_iter(removals.chain(changes)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_backup_reads_back_whole_or_not_at_all() {
        let entries =
            vec![("format".into(), b"1".to_vec()), ("a/\"b".into(), br#"{"c":["\n"]}"#.to_vec())];
        let backup = encode_backup(entries.clone());
        assert_eq!(
            decode_backup(String::from_utf8_lossy(&backup).replace('\n', "\r\n").as_bytes()),
            Some(entries)
        );
        for at in 0..backup.len() - 1 {
            let mut changed = backup.clone();
            changed[at] ^= 1;
            assert_eq!([decode_backup(&backup[..at]), decode_backup(&changed)], [None, None]);
        }
    }
}
