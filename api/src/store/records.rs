//! The stored format: which keys there are, and the JSON under each.
//!
//! Every later version must read this. `format-1.json` beside this file pins it down.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tightknit_collectives::Generation;
use tightknit_scheduler::cluster::{Allocation, AllocationId, NodeName, NodeSettings, Queues};
use tightknit_topology::{Domains, Topology};

use super::{Entries, StoreError};

const FORMAT: u32 = 1;
const FORMAT_KEY: &str = "format";
const NODE: &str = "node";
const NODE_SETTINGS: &str = "node-settings";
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
    pub idempotency_key: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct NamedCliqueRecord {
    pub secret: String,
    pub latest: Generation,
}

impl Change {
    pub fn format() -> Self {
        Self::put(FORMAT_KEY.into(), &FORMAT)
    }

    pub fn node(name: &NodeName, topology: &Topology) -> Self {
        Self::put(format!("{NODE}/{name}"), topology)
    }

    pub fn node_removed(name: &NodeName) -> Self {
        Self { key: format!("{NODE}/{name}"), value: None }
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

    pub fn allocation(record: &AllocationRecord) -> Self {
        Self::put(format!("{ALLOCATION}/{}", record.allocation.id), record)
    }

    pub fn allocation_removed(id: &AllocationId) -> Self {
        Self { key: format!("{ALLOCATION}/{id}"), value: None }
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
        Self { key, value: Some(serde_json::to_vec(value).expect("records have only string keys")) }
    }
}

/// All that a store holds.
#[derive(Default)]
pub(crate) struct Snapshot {
    pub nodes: Vec<(NodeName, Topology)>,
    pub node_settings: Vec<(NodeName, NodeSettings)>,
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
        for (key, value) in entries.iter().filter(|(key, _)| key != FORMAT_KEY) {
            let unknown = || StoreError::Damaged(format!("it has the unknown key {key:?}"));
            match key.split_once('/').ok_or_else(unknown)? {
                (NODE, name) => snapshot
                    .nodes
                    .push((NodeName::new(name).map_err(|_| unknown())?, decode(key, value)?)),
                (NODE_SETTINGS, name) => snapshot
                    .node_settings
                    .push((NodeName::new(name).map_err(|_| unknown())?, decode(key, value)?)),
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
        let changes = (snapshot.nodes.iter().map(|(name, topology)| Change::node(name, topology)))
            .chain(snapshot.allocations.iter().map(Change::allocation))
            .chain(snapshot.cliques.iter().map(|(id, latest)| Change::clique(id, latest)))
            .chain(
                snapshot
                    .named_cliques
                    .iter()
                    .map(|(name, record)| Change::named_clique(name, record)),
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
