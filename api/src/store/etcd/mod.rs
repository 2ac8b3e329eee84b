//! The store of several replicas, in etcd. Under the store's prefix:
//!
//! - `leader` is the election's key, and the fence. Loading writes the key again, and each later
//!   transaction succeeds only while that write is the key's last. So neither a replaced leader nor
//!   a delayed write of this leader can change what has been loaded.
//! - `data/KEY` has an entry. A long value goes on in `data/KEY\0` and a number.
//! - `redo/N` and `redo/ready` are the redo log: a batch that is too large for one transaction. The
//!   batch counts as committed once `redo/ready` exists, and whoever loads next finishes it.

mod directory;
mod election;
mod gateway;
mod messages;
mod url;
mod writes;

use std::sync::Arc;
use std::time::Duration;

use prometheus_client::metrics::gauge::Gauge;
use tokio::sync::watch;

use super::backend::{Change, Entries, Lead, Snapshot, Store};
use super::error::StoreError;
use super::records::{self, FORMAT, FORMAT_KEY};
use crate::EtcdConfig;
use directory::DataAtRevision;
use election::{Election, LEADER_KEY};
use gateway::{Gateway, Retry};
use messages::{Condition, Int64, Operation, Put, Range, Transaction};
use writes::{DATA, MAX_OPERATIONS, MAX_VALUE_BYTES, ValueParts, Write, split_into_transactions};

const WRITE_TIMEOUT: Duration = Duration::from_secs(3);
/// The directory of the redo log.
const REDO: &str = "redo";
/// Marks the redo log as whole. The key sorts after the log's numbered parts.
const REDO_READY: &str = "redo/ready";
/// The room in a transaction that is left for the changes of a batch's last call, and the journal.
const SPARE_OPERATIONS: usize = 28;

pub(super) struct Etcd {
    gateway: Arc<Gateway>,
    election: Election,
    /// The revision at which the last load wrote the leader's key.
    fence: Option<Int64>,
    value_parts: ValueParts,
    /// Whether a load has succeeded. From then on, a store with no keys is damaged and not new.
    has_loaded: bool,
}

impl Etcd {
    pub fn open(config: &EtcdConfig, own_url: &str) -> Result<Self, StoreError> {
        let gateway = Arc::new(Gateway::new(config)?);
        let election = Election::start(Arc::clone(&gateway), own_url, config.compact_every)?;
        let value_parts = ValueParts::default();
        Ok(Self { gateway, election, fence: None, value_parts, has_loaded: false })
    }

    /// Writes the leader's key again, unchanged, which makes all earlier transactions fail.
    fn renew_fence(&mut self) -> Result<(), StoreError> {
        self.fence = None;
        let Lead::Own(term) = *self.election.lead.borrow() else {
            return Err(StoreError::Fenced);
        };
        let key = self.gateway.key(LEADER_KEY);
        let is_our_term = Condition::CreatedAt { key: key.clone(), create_revision: Int64(term) };
        let rewrite = Put { key, ignore_value: true, ignore_lease: true, ..Put::default() };
        let revision = self.transact(is_our_term, vec![Operation::Put(rewrite)], Retry::Safe)?;
        self.fence = Some(revision);
        Ok(())
    }

    /// Succeeds only if nobody has loaded the store since we did. Returns etcd's revision.
    fn check_fence(&self) -> Result<Int64, StoreError> {
        // etcd would answer a transaction with no read from one member's copy, which may be stale.
        let read = Operation::Read(Range::one_key(self.gateway.key(LEADER_KEY)));
        self.transact_fenced(vec![read], Retry::Safe)
    }

    fn transact_fenced(
        &self,
        operations: Vec<Operation>,
        retry: Retry,
    ) -> Result<Int64, StoreError> {
        let fence = self.fence.ok_or(StoreError::Fenced)?;
        let key = self.gateway.key(LEADER_KEY);
        let fence_holds = Condition::LastWrittenAt { key, mod_revision: fence };
        self.transact(fence_holds, operations, retry)
    }

    /// Runs the operations if the condition holds, and returns etcd's revision after them.
    fn transact(
        &self,
        condition: Condition,
        operations: Vec<Operation>,
        retry: Retry,
    ) -> Result<Int64, StoreError> {
        let transaction = Transaction { compare: [condition], success: operations };
        let reply = self.gateway.call(&transaction, retry, WRITE_TIMEOUT)?;
        if !reply.succeeded {
            return Err(StoreError::Fenced);
        }
        Ok(reply.header.revision)
    }

    /// Makes the writes in order, in as many transactions as they need.
    fn write(&self, writes: &[Write]) -> Result<(), StoreError> {
        for run in split_into_transactions(writes) {
            let operations = run.iter().map(|write| self.operation_for(write)).collect();
            self.transact_fenced(operations, Retry::Unsafe)?;
        }
        Ok(())
    }

    fn operation_for(&self, write: &Write) -> Operation {
        let key = self.gateway.key(&write.name);
        match &write.base64 {
            Some(value) => {
                Operation::Put(Put { key, value: Some(value.clone()), ..Put::default() })
            }
            None => Operation::Delete { key, range_end: None },
        }
    }

    /// Makes writes atomic that need several transactions: logs them all, and then makes them.
    fn write_through_redo_log(&self, writes: &[Write]) -> Result<(), StoreError> {
        let json = records::encode(&writes);
        let mut log = Vec::new();
        for (index, part) in json.chunks(MAX_VALUE_BYTES).enumerate() {
            log.push(Write::put(format!("{REDO}/{index:06}"), part));
        }
        log.push(Write::put(REDO_READY.into(), b"1"));
        self.write(&log)?;
        self.write(writes)?;
        self.delete_redo_log()
    }

    /// Finishes the batch in the redo log if the log is whole, and otherwise discards the batch.
    fn settle_redo_log(&self) -> Result<(), StoreError> {
        let mut parts = self.read_directory(REDO)?;
        let Some((last_name, _)) = parts.pop() else {
            return Ok(());
        };
        if last_name == REDO_READY {
            let json: Vec<u8> = parts.into_iter().flat_map(|(_, part)| part).collect();
            let writes: Vec<Write> = records::decode("an unfinished batch", &json)?;
            self.write(&writes)?;
        }
        self.delete_redo_log()
    }

    fn delete_redo_log(&self) -> Result<(), StoreError> {
        let key = self.gateway.key(&format!("{REDO}/"));
        let range_end = Some(directory::end(&self.gateway, REDO));
        self.transact_fenced(vec![Operation::Delete { key, range_end }], Retry::Unsafe)?;
        Ok(())
    }

    /// The names and values of all keys in a directory, in order.
    fn read_directory(&self, name: &str) -> Result<Entries, StoreError> {
        let entries = directory::read(&self.gateway, name, None)?;
        // Only the leader writes, so the pages agree with each other if we still lead.
        self.check_fence()?;
        Ok(entries)
    }
}

impl Store for Etcd {
    fn load(&mut self) -> Result<Entries, StoreError> {
        self.renew_fence()?;
        self.settle_redo_log()?;
        let parts = self.read_directory(DATA)?;
        let mut entries = self.value_parts.join(parts);
        if entries.is_empty() {
            if self.has_loaded {
                return Err(StoreError::Damaged("its keys have vanished from etcd".into()));
            }
            self.commit(&[Change::format(FORMAT)])?;
            entries.push((FORMAT_KEY.into(), records::encode(&FORMAT)));
        }
        self.has_loaded = true;
        Ok(entries)
    }

    fn commit(&mut self, batch: &[Change]) -> Result<(), StoreError> {
        let writes = self.value_parts.split(batch);
        match split_into_transactions(&writes).len() {
            0 => self.check_fence().map(drop),
            1 => self.write(&writes),
            _ => self.write_through_redo_log(&writes),
        }
    }

    fn snapshot(&mut self) -> Result<Box<dyn Snapshot>, StoreError> {
        let revision = self.check_fence()?;
        Ok(Box::new(DataAtRevision { gateway: Arc::clone(&self.gateway), revision }))
    }

    fn lead(&self) -> watch::Receiver<Lead> {
        self.election.lead.clone()
    }

    fn report_compaction_to(&self, failing: Gauge) {
        self.election.compaction_failing.get_or_init(|| failing);
    }

    fn batch_changes(&self) -> usize {
        MAX_OPERATIONS - SPARE_OPERATIONS
    }
}
