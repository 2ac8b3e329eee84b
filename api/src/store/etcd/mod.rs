//! The store of several replicas. Under its prefix:
//!
//! - `leader` is the election's key. Loading writes it again, and each later transaction succeeds only
//!   while that is its last write. So neither a replaced leader nor a straggling write of this one
//!   can change what has been loaded.
//! - `data/KEY` has an entry. A long value goes on in `data/KEY\0` and a number.
//! - `redo/N` and `redo/ready` have a batch that is too large for one transaction. It counts as
//!   committed once it is ready, and whoever loads next finishes it.

mod election;
mod gateway;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::sync::watch;

use super::{Change, Entries, Lead, Store, StoreError};
use crate::EtcdConfig;
use election::{Election, LEADER_KEY};
use gateway::{Gateway, Repeat, decoded, encoded, number};

/// etcd's defaults are 128 operations and 1.5 MiB.
const MAX_OPERATIONS: usize = 128;
const MAX_TRANSACTION_BYTES: usize = 1 << 20;
const MAX_VALUE_BYTES: usize = 512 << 10;
const KEYS_PER_PAGE: usize = 5000;
const WRITE_TIME: Duration = Duration::from_secs(3);
const READ_TIME: Duration = Duration::from_secs(10);
const REDO_READY: &str = "redo/ready";

/// A name, and its value in base64 or `None` to delete it.
type Write = (String, Option<String>);

pub(crate) struct Etcd {
    gateway: Arc<Gateway>,
    election: Election,
    /// The revision at which `load` wrote the leader's key.
    fence: Option<i64>,
    /// How many keys each long value has.
    parts: HashMap<String, usize>,
    has_had_state: bool,
}

impl Etcd {
    pub fn open(config: &EtcdConfig, own_url: &str) -> Result<Self, StoreError> {
        let gateway = Arc::new(Gateway::new(config)?);
        let election = Election::start(Arc::clone(&gateway), own_url, config.compact_every)?;
        Ok(Self { gateway, election, fence: None, parts: HashMap::new(), has_had_state: false })
    }

    fn transact(
        &self,
        condition: Value,
        operations: Vec<Value>,
        repeat: Repeat,
    ) -> Result<i64, StoreError> {
        let reply = self.gateway.call(
            "kv/txn",
            &json!({"compare": [condition], "success": operations}),
            repeat,
            WRITE_TIME,
        )?;
        if reply["succeeded"] == true {
            Ok(number(&reply["header"]["revision"]))
        } else {
            Err(StoreError::Fenced)
        }
    }

    fn fenced(&self, operations: Vec<Value>) -> Result<(), StoreError> {
        let fence = self.fence.ok_or(StoreError::Fenced)?.to_string();
        let still_leads =
            json!({"key": self.gateway.key(LEADER_KEY), "target": "MOD", "mod_revision": fence});
        match operations.is_empty() {
            // etcd would answer a transaction with no read from one member's own copy, which may be stale.
            true => self.transact(
                still_leads,
                vec![json!({"request_range": {"key": self.gateway.key(LEADER_KEY)}})],
                Repeat::Safe,
            ),
            false => self.transact(still_leads, operations, Repeat::Unsafe),
        }
        .map(drop)
    }

    fn write(&self, writes: &[Write]) -> Result<(), StoreError> {
        let operation = |(name, value): &Write| match value {
            Some(value) => json!({"request_put": {"key": self.gateway.key(name), "value": value}}),
            None => json!({"request_delete_range": {"key": self.gateway.key(name)}}),
        };
        transactions(writes)
            .try_for_each(|writes| self.fenced(writes.iter().map(operation).collect()))
    }

    fn finish_redo(&self, writes: &[Write]) -> Result<(), StoreError> {
        self.write(writes)?;
        self.fenced(vec![json!({"request_delete_range": {"key": self.gateway.key("redo/"), "range_end": self.gateway.key("redo0")}})])
    }

    /// All in a folder, in order. Only the leader writes, so the pages agree if it still leads afterwards.
    fn read(&self, folder: &str) -> Result<Entries, StoreError> {
        let (mut entries, mut from) = (Entries::new(), format!("{folder}/"));
        loop {
            let range = json!({"key": self.gateway.key(&from), "range_end": self.gateway.key(&format!("{folder}0")), "limit": KEYS_PER_PAGE});
            let page = self.gateway.call("kv/range", &range, Repeat::Safe, READ_TIME)?;
            let pairs = page["kvs"].as_array().into_iter().flatten();
            entries.extend(
                pairs.map(|pair| (self.gateway.name(&pair["key"]), decoded(&pair["value"]))),
            );
            match entries.last() {
                Some((last, _)) if page["more"] == true => from = format!("{last}\0"),
                _ => return self.fenced(Vec::new()).map(|()| entries),
            }
        }
    }

    /// etcd takes one write to a key in a transaction, so only the last counts.
    fn writes_for(&mut self, batch: &[Change]) -> Vec<Write> {
        let name = |key: &str, part: usize| {
            if part == 0 { format!("data/{key}") } else { format!("data/{key}\0{part:06}") }
        };
        let mut writes = Vec::new();
        for (key, value) in
            batch.iter().map(|change| (&change.key, &change.value)).collect::<BTreeMap<_, _>>()
        {
            let parts =
                Vec::from_iter(value.iter().flat_map(|value| value.chunks(MAX_VALUE_BYTES)));
            let before = self.parts.remove(key).unwrap_or(1);
            self.parts.extend((parts.len() > 1).then(|| (key.clone(), parts.len())));
            writes.extend(
                (0..before.max(parts.len()))
                    .map(|part| (name(key, part), parts.get(part).map(encoded))),
            );
        }
        writes
    }
}

/// Cuts writes into runs that each fit one transaction.
fn transactions(mut writes: &[Write]) -> impl Iterator<Item = &[Write]> {
    std::iter::from_fn(move || {
        let mut bytes = 0;
        let fitting = writes.iter().take(MAX_OPERATIONS).take_while(|(name, value)| {
            bytes += name.len() + value.as_ref().map_or(0, String::len);
            bytes <= MAX_TRANSACTION_BYTES
        });
        writes.split_off(..fitting.count().max(1))
    })
}

impl Store for Etcd {
    fn load(&mut self) -> Result<Entries, StoreError> {
        self.fence = None;
        let Lead::Own(term) = *self.election.lead.borrow() else { return Err(StoreError::Fenced) };
        let key = self.gateway.key(LEADER_KEY);
        let is_own = json!({"key": key, "target": "CREATE", "create_revision": term.to_string()});
        let touch =
            json!({"request_put": {"key": key, "ignore_value": true, "ignore_lease": true}});
        self.fence = Some(self.transact(is_own, vec![touch], Repeat::Safe)?);

        let mut redo = self.read("redo")?;
        if redo.pop_if(|(name, _)| name == REDO_READY).is_some() {
            let writes = serde_json::from_slice::<Vec<Write>>(&Vec::from_iter(
                redo.into_iter().flat_map(|(_, part)| part),
            ));
            self.finish_redo(
                &writes.map_err(|error| {
                    StoreError::Damaged(format!("an unfinished batch: {error}"))
                })?,
            )?;
        } else if !redo.is_empty() {
            self.finish_redo(&[])?;
        }

        let mut entries = Entries::new();
        self.parts.clear();
        for (name, value) in self.read("data")? {
            match (name["data/".len()..].split_once('\0'), entries.last_mut()) {
                (Some((key, _)), Some((last, whole))) if key == last => {
                    whole.extend(value);
                    *self.parts.entry(key.into()).or_insert(1) += 1;
                }
                _ => entries.push((name["data/".len()..].into(), value)),
            }
        }
        if entries.is_empty() && self.has_had_state {
            return Err(StoreError::Damaged("its keys have vanished from etcd".into()));
        } else if entries.is_empty() {
            let format = Change::format(super::records::FORMAT);
            self.commit(std::slice::from_ref(&format))?;
            entries.extend(format.value.map(|value| (format.key, value)));
        }
        self.has_had_state = true;
        Ok(entries)
    }

    fn commit(&mut self, batch: &[Change]) -> Result<(), StoreError> {
        let writes = self.writes_for(batch);
        match transactions(&writes).count() {
            0 => self.fenced(Vec::new()),
            1 => self.write(&writes),
            _ => {
                let redo = serde_json::to_vec(&writes).expect("it has no maps");
                let parts = redo
                    .chunks(MAX_VALUE_BYTES)
                    .enumerate()
                    .map(|(at, part)| (format!("redo/{at:06}"), Some(encoded(part))));
                self.write(&Vec::from_iter(
                    parts.chain([(REDO_READY.into(), Some(encoded("1")))]),
                ))?;
                self.finish_redo(&writes)
            }
        }
    }

    fn lead(&self) -> watch::Receiver<Lead> {
        self.election.lead.clone()
    }

    fn batch_changes(&self) -> usize {
        // The last call and the journal add some more.
        MAX_OPERATIONS - 28
    }
}
