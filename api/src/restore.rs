//! Restores a backup into the store of a stopped service.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use tightknit_client::Event;
use tightknit_client::shared::EventKind;
use tightknit_scheduler::cluster::{Cluster, Health};

use crate::ledger::Ledger;
use crate::metrics::Metrics;
use crate::store::{
    self, Backup, BackupError, Change, Entries, Lead, Redb, Segment, Store, StoreError, StoredState,
};
use crate::{Error, Storage};

/// Event ids jump this far, so that no id from after the backup is given out again.
const EVENT_ID_GAP: u64 = 1 << 40;
/// How long a restore waits to be elected: long enough for a killed leader's lease to run out.
const ELECTION_TIMEOUT: Duration = Duration::from_secs(6);
const ELECTION_POLL_INTERVAL: Duration = Duration::from_millis(100);
/// A restore serves no requests, so it gives the replicas no URL to forward to.
const NO_URL: &str = "";

/// Puts a backup into a store that no service is using, and returns the number of its nodes.
///
/// Jobs that were granted after the backup may still run, so each node takes no job until its
/// agent or an operator confirms it. A store that has state is only written over with `replace`;
/// a damaged file is then kept beside the new one.
pub fn restore(storage: &Storage, backup: &[u8], replace: bool) -> Result<usize, Error> {
    let unusable = |error: BackupError| Error::Settings(error.to_string());
    let backup = Backup::read(backup).map_err(unusable)?;
    let node_count = backup.state.nodes.len();
    let changes = changes_to_restore(backup).map_err(unusable)?;
    overwrite(storage, changes, replace).map_err(|error| Error::Store(error.to_string()))?;
    Ok(node_count)
}

/// The backup's entries, followed by the records that a restore changes or adds.
fn changes_to_restore(backup: Backup) -> Result<Vec<Change>, BackupError> {
    let Backup { entries, mut state } = backup;
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();

    let mut changes = Vec::new();
    for (key, json) in entries {
        changes.push(Change { key, value: Some(json) });
    }
    changes.extend(detach_launches_from_agents(&mut state));
    changes.extend(mark_nodes_unconfirmed(&state));
    changes.extend(record_restored_event(&state, now));

    // A backup on which the service could not start must not replace a store.
    Ledger::recover(state, Cluster::default(), usize::MAX, Arc::new(Metrics::new()), now)?;
    Ok(changes)
}

/// Addresses each launch to no agent. An agent may have run and forgotten the launch since the
/// backup, and must not start it again.
fn detach_launches_from_agents(state: &mut StoredState) -> Vec<Change> {
    let mut changes = Vec::new();
    for (id, record) in &mut state.launches {
        for instance in record.instances.values_mut() {
            instance.clear();
        }
        changes.push(Change::launch(id, Some(record)));
    }
    changes
}

fn mark_nodes_unconfirmed(state: &StoredState) -> Vec<Change> {
    let mut health_by_node = BTreeMap::from_iter(state.node_health.iter().cloned());
    for (name, _) in &state.nodes {
        health_by_node.entry(name.clone()).or_insert_with(Health::default);
    }
    let mut changes = Vec::new();
    for (name, mut health) in health_by_node {
        health.unconfirmed = true;
        changes.push(Change::node_health(&name, Some(&health)));
    }
    changes
}

fn record_restored_event(state: &StoredState, now: Duration) -> Option<Change> {
    let last_id = state.journal.iter().map(|segment| segment.last).max().unwrap_or(0);
    let mut event = Event::default();
    event.id = last_id.saturating_add(EVENT_ID_GAP);
    event.time_ms = now.as_millis() as u64;
    event.kind = EventKind::Restored.as_str().into();
    Segment::of(&[event]).as_ref().map(Change::segment)
}

/// Removes all that the store holds and makes the changes, in one batch.
///
/// The old entries are neither migrated nor decoded, so a backup can replace a store of any format.
fn overwrite(storage: &Storage, changes: Vec<Change>, replace: bool) -> Result<(), StoreError> {
    let mut store = store::open(storage, NO_URL)?;
    wait_to_be_elected(&*store)?;

    let old_entries = match (load_unless_damaged(&mut *store)?, storage) {
        // A new store has one entry, its format number.
        (Some(entries), _) if replace || entries.len() <= 1 => entries,
        (None, Storage::Folder(folder)) if replace => {
            drop(store);
            store = Box::new(Redb::replace_damaged(folder)?);
            store.load()?
        }
        _ => {
            let advice = "the store is not empty; add --replace to write over it";
            return Err(StoreError::Settings(advice.into()));
        }
    };

    let mut batch: Vec<_> = old_entries.into_iter().map(|(key, _)| Change::remove(key)).collect();
    batch.extend(changes);
    store.commit(&batch)
}

fn wait_to_be_elected(store: &dyn Store) -> Result<(), StoreError> {
    let start = Instant::now();
    while !matches!(*store.lead().borrow(), Lead::Own(_)) {
        if start.elapsed() > ELECTION_TIMEOUT {
            let advice = "a replica is running on this store; stop all of them first";
            return Err(StoreError::Settings(advice.into()));
        }
        std::thread::sleep(ELECTION_POLL_INTERVAL);
    }
    Ok(())
}

/// The store's entries, or `None` if the store is damaged.
fn load_unless_damaged(store: &mut dyn Store) -> Result<Option<Entries>, StoreError> {
    // redb may panic on a file that is damaged badly enough.
    match catch_unwind(AssertUnwindSafe(|| store.load())) {
        Ok(Ok(entries)) => Ok(Some(entries)),
        Ok(Err(StoreError::Damaged(_))) | Err(_) => Ok(None),
        Ok(Err(error)) => Err(error),
    }
}
