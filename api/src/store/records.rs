//! The stored format: which keys there are, and the JSON under each.
//!
//! Every later version must read this. `format-1.json` beside this file pins it down.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tightknit_client::{Event, Launch};
use tightknit_collectives::Generation;
use tightknit_scheduler::cluster::{
    Allocation, AllocationId, Health, NodeName, NodeSettings, Queues,
};
use tightknit_topology::{Domains, Topology};

use super::{Entries, StoreError};

const FORMAT: u32 = 1;
const FORMAT_KEY: &str = "format";
const NODE: &str = "node";
const NODE_SETTINGS: &str = "node-settings";
const NODE_HEALTH: &str = "node-health";
const LAUNCH: &str = "launch";
const JOURNAL: &str = "journal";
const QUEUES_KEY: &str = "settings/queues";
const DOMAINS_KEY: &str = "settings/domains";
const ALLOCATION: &str = "allocation";
const CLIQUE: &str = "clique";
const NAMED_CLIQUE: &str = "named-clique";

/// Sets a key, or with no value removes it.
pub(crate) struct Change {
    pub key: String,
    pub value: Option<Vec<u8>>,
}

/// An allocation with what only the service knows of it.
#[derive(Serialize, Deserialize)]
pub(crate) struct AllocationRecord {
    pub allocation: Allocation,
    pub secret: String,
    /// A user's own keys begin with their name and a line break.
    pub idempotency_key: Option<Arc<str>>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct NamedCliqueRecord {
    pub secret: String,
    pub latest: Generation,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct LaunchRecord {
    pub launch: Launch,
    pub owner: Option<String>,
    /// The agent of each node that is to start it.
    pub instances: BTreeMap<NodeName, String>,
    pub first_address: String,
    pub stop: bool,
}

/// The events of one commit. They stay JSON, since few are ever read.
#[derive(Clone)]
pub(crate) struct Segment {
    pub first: u64,
    pub last: u64,
    pub json: Arc<[u8]>,
}

impl Segment {
    /// `None` if there are no events.
    pub fn of(events: &[Event]) -> Option<Self> {
        Some(Self {
            first: events.first()?.id,
            last: events.last()?.id,
            json: encode(&events).into(),
        })
    }

    fn key(&self) -> String {
        format!("{JOURNAL}/{:020}-{}", self.first, self.last)
    }
}

fn encode(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("records have only keys that JSON takes")
}

impl Change {
    pub fn format() -> Self {
        Self::put(FORMAT_KEY.into(), &FORMAT)
    }

    pub fn node(name: &NodeName, topology: Option<&Topology>) -> Self {
        Self::put_or_remove(format!("{NODE}/{name}"), topology)
    }

    pub fn node_health(name: &NodeName, health: Option<&Health>) -> Self {
        Self::put_or_remove(format!("{NODE_HEALTH}/{name}"), health)
    }

    pub fn node_settings(name: &NodeName, settings: Option<&NodeSettings>) -> Self {
        Self::put_or_remove(format!("{NODE_SETTINGS}/{name}"), settings)
    }

    pub fn queues(queues: &Queues) -> Self {
        Self::put(QUEUES_KEY.into(), queues)
    }

    pub fn domains(domains: Option<&Domains>) -> Self {
        Self::put_or_remove(DOMAINS_KEY.into(), domains)
    }

    pub fn allocation(id: &AllocationId, record: Option<&AllocationRecord>) -> Self {
        Self::put_or_remove(format!("{ALLOCATION}/{id}"), record)
    }

    pub fn launch(id: &AllocationId, record: Option<&LaunchRecord>) -> Self {
        Self::put_or_remove(format!("{LAUNCH}/{id}"), record)
    }

    pub fn segment(segment: &Segment) -> Self {
        Self { key: segment.key(), value: Some(segment.json.to_vec()) }
    }

    pub fn segment_removed(segment: &Segment) -> Self {
        Self { key: segment.key(), value: None }
    }

    pub fn clique(id: &AllocationId, latest: &Generation) -> Self {
        Self::put(format!("{CLIQUE}/{id}"), latest)
    }

    pub fn clique_removed(id: &AllocationId) -> Self {
        Self { key: format!("{CLIQUE}/{id}"), value: None }
    }

    pub fn named_clique(name: &str, record: &NamedCliqueRecord) -> Self {
        Self::put(format!("{NAMED_CLIQUE}/{name}"), record)
    }

    pub fn named_clique_removed(name: &str) -> Self {
        Self { key: format!("{NAMED_CLIQUE}/{name}"), value: None }
    }

    fn put_or_remove(key: String, value: Option<&impl Serialize>) -> Self {
        match value {
            Some(value) => Self::put(key, value),
            None => Self { key, value: None },
        }
    }

    fn put(key: String, value: &impl Serialize) -> Self {
        Self { key, value: Some(encode(value)) }
    }
}

/// All that a store holds.
#[derive(Default)]
pub(crate) struct Snapshot {
    pub nodes: Vec<(NodeName, Topology)>,
    pub node_settings: Vec<(NodeName, NodeSettings)>,
    pub node_health: Vec<(NodeName, Health)>,
    pub launches: Vec<(AllocationId, LaunchRecord)>,
    pub journal: Vec<Segment>,
    pub queues: Option<Queues>,
    pub domains: Option<Domains>,
    pub allocations: Vec<AllocationRecord>,
    pub cliques: Vec<(AllocationId, Generation)>,
    pub named_cliques: Vec<(String, NamedCliqueRecord)>,
}

impl Snapshot {
    pub fn decode(entries: Entries) -> Result<Self, StoreError> {
        let format = entries.iter().find(|(key, _)| key == FORMAT_KEY);
        let (key, value) =
            format.ok_or_else(|| StoreError::Damaged("it has no format version".into()))?;
        let found = decode(key, value)?;
        if found > FORMAT {
            return Err(StoreError::NewerFormat { found, supported: FORMAT });
        }
        let mut snapshot = Self::default();
        for (key, value) in entries.into_iter().filter(|(key, _)| key != FORMAT_KEY) {
            let (key, value) = (&key, &value);
            let unknown = || StoreError::Damaged(format!("it has the unknown key {key:?}"));
            match key.split_once('/').ok_or_else(unknown)? {
                (NODE, name) => snapshot
                    .nodes
                    .push((NodeName::new(name).map_err(|_| unknown())?, decode(key, value)?)),
                (NODE_SETTINGS, name) => snapshot
                    .node_settings
                    .push((NodeName::new(name).map_err(|_| unknown())?, decode(key, value)?)),
                (NODE_HEALTH, name) => snapshot
                    .node_health
                    .push((NodeName::new(name).map_err(|_| unknown())?, decode(key, value)?)),
                (LAUNCH, id) => snapshot.launches.push((id.to_owned().into(), decode(key, value)?)),
                (JOURNAL, ids) => {
                    let ids = ids
                        .split_once('-')
                        .and_then(|(first, last)| first.parse().ok().zip(last.parse().ok()));
                    let (first, last) = ids.ok_or_else(unknown)?;
                    snapshot.journal.push(Segment { first, last, json: value.as_slice().into() });
                }
                _ if key == QUEUES_KEY => snapshot.queues = Some(decode(key, value)?),
                _ if key == DOMAINS_KEY => snapshot.domains = Some(decode(key, value)?),
                (ALLOCATION, _) => snapshot.allocations.push(decode(key, value)?),
                (CLIQUE, id) => snapshot.cliques.push((id.to_owned().into(), decode(key, value)?)),
                (NAMED_CLIQUE, name) => {
                    snapshot.named_cliques.push((name.into(), decode(key, value)?))
                }
                _ => return Err(unknown()),
            }
        }
        Ok(snapshot)
    }
}

fn decode<T: DeserializeOwned>(key: &str, value: &[u8]) -> Result<T, StoreError> {
    serde_json::from_slice(value).map_err(|error| StoreError::Damaged(format!("{key}: {error}")))
}

#[cfg(test)]
mod tests {
    use serde_json::{Map, Value, json};

    use super::*;

    fn fixture() -> Map<String, Value> {
        serde_json::from_str(include_str!("format-1.json")).unwrap()
    }

    fn decoded(records: Map<String, Value>) -> Result<Snapshot, StoreError> {
        Snapshot::decode(
            records.into_iter().map(|(key, value)| (key, value.to_string().into_bytes())).collect(),
        )
    }

    #[test]
    fn format_1_reads_whole_and_is_written_unchanged() {
        let snapshot = decoded(fixture()).unwrap();
        let changes = (snapshot
            .nodes
            .iter()
            .map(|(name, topology)| Change::node(name, Some(topology))))
        .chain(
            snapshot
                .allocations
                .iter()
                .map(|record| Change::allocation(&record.allocation.id, Some(record))),
        )
        .chain(
            snapshot
                .node_health
                .iter()
                .map(|(name, health)| Change::node_health(name, Some(health))),
        )
        .chain(snapshot.launches.iter().map(|(id, record)| Change::launch(id, Some(record))))
        .chain(snapshot.journal.iter().map(Change::segment))
        .chain(snapshot.cliques.iter().map(|(id, latest)| Change::clique(id, latest)))
        .chain(
            snapshot.named_cliques.iter().map(|(name, record)| Change::named_clique(name, record)),
        )
        .chain(
            snapshot
                .node_settings
                .iter()
                .map(|(name, settings)| Change::node_settings(name, Some(settings))),
        )
        .chain(snapshot.queues.iter().map(Change::queues))
        .chain([Change::domains(snapshot.domains.as_ref()), Change::format()]);
        let written: Map<_, _> = changes
            .map(|change| (change.key, serde_json::from_slice(&change.value.unwrap()).unwrap()))
            .collect();
        assert_eq!(written, fixture());
    }

    #[test]
    fn a_newer_or_damaged_store_is_refused() {
        for (key, value, message) in [
            ("format", json!(2), "run a newer Tightknit"),
            ("node/a", json!({"links": []}), "damaged (node/a"),
            ("queue/a", json!({}), "unknown key"),
        ] {
            let mut records = fixture();
            records.insert(key.into(), value);
            let error = decoded(records).err().unwrap().to_string();
            assert!(error.contains(message), "{error}");
        }
    }
}
