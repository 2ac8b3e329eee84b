//! The stored format: which keys there are, and the JSON under each.
//!
//! Every later version must read what this one writes; `format-N.json` beside this file pins each
//! format down. `migrations` says which changes need a new format.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tightknit_client::{Event, Launch, TaskOptions};
use tightknit_collectives::Generation;
use tightknit_scheduler::cluster::{
    Allocation, AllocationId, Health, Measurement, NodeName, NodeSettings, Queues, RecentUsage,
};
use tightknit_scheduler::jobs::{Job, JobId, Submission};
use tightknit_topology::shared::tolerant;
use tightknit_topology::{Domains, Topology};

use super::backend::Change;
use super::error::StoreError;

/// The format that this version writes.
pub(super) const FORMAT: u32 = 3;

// Keys that hold one record each.
pub(super) const FORMAT_KEY: &str = "format";
pub(super) const QUEUES_KEY: &str = "settings/queues";
pub(super) const DOMAINS_KEY: &str = "settings/domains";
pub(super) const CLOCK_KEY: &str = "clock";

// Kinds of record. The key of a record is its kind, a slash, and a name or id.
pub(super) const NODE: &str = "node";
pub(super) const NODE_SETTINGS: &str = "node-settings";
pub(super) const NODE_HEALTH: &str = "node-health";
pub(super) const NODE_MEASUREMENT: &str = "node-measurement";
pub(super) const NODE_RETEST: &str = "node-retest";
pub(super) const QUEUE_USAGE: &str = "queue-usage";
pub(super) const USAGE_ACCOUNT: &str = "usage-account";
pub(super) const USAGE_WEEK: &str = "usage-week";
pub(super) const ALLOCATION: &str = "allocation";
pub(super) const LAUNCH: &str = "launch";
pub(super) const SUBMISSION: &str = "submission";
pub(super) const JOB_COMMAND: &str = "job-command";
pub(super) const JOB: &str = "job";
pub(super) const LOG_TAIL: &str = "log-tail";
pub(super) const CLIQUE: &str = "clique";
pub(super) const NAMED_CLIQUE: &str = "named-clique";
pub(super) const JOURNAL: &str = "journal";

/// An allocation, with the credentials that the service keeps beside the scheduler's core.
#[derive(Serialize, Deserialize)]
pub(crate) struct AllocationRecord {
    pub allocation: Allocation,
    /// What a rank must show to join the allocation's clique.
    pub secret: String,
    /// A key that belongs to a user begins with the user's name and a line break.
    pub idempotency_key: Option<Arc<str>>,
}

/// When the service last ran. It is kept up to date only while a notice runs.
#[derive(Serialize, Deserialize)]
pub(crate) struct ClockRecord {
    /// In milliseconds since 1970.
    pub alive_ms: u64,
}

/// A clique that has a name and no allocation.
#[derive(Serialize, Deserialize)]
pub(crate) struct NamedCliqueRecord {
    /// What a rank must show to join the clique.
    pub secret: String,
    pub latest: Generation,
}

/// A command that agents run on an allocation's GPUs.
#[derive(Serialize, Deserialize)]
pub(crate) struct LaunchRecord {
    pub launch: Launch,
    /// The user who launched the command.
    pub owner: Option<String>,
    /// For each node, the instance of its agent that is to start the command.
    pub instances: BTreeMap<NodeName, String>,
    /// The address of the node that has rank 0.
    pub first_address: String,
    /// Whether the ranks have been told to stop.
    pub stop: bool,
    /// Set once the ranks of all nodes have ended.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub exit_code: Option<u8>,
}

/// What the jobs of one submission run. The scheduler does not know it.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct JobCommandRecord {
    /// Its variables are erased once the submission has ended.
    pub launch: Launch,
    pub options: TaskOptions,
    /// The name of the token that made the submission.
    pub owner: Option<String>,
    /// The secrets of the attempts' cliques are made from this one.
    pub secret: String,
    /// A key that belongs to a user begins with the user's name and a line break.
    pub idempotency_key: Option<Arc<str>>,
    /// The request's SHA-256, which tells a repeat from another request with the same key.
    pub request_digest: String,
}

/// The last output of an attempt that failed, in case its node is lost.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct LogTailRecord {
    pub node: NodeName,
    pub text: String,
    /// When the attempt ended, in milliseconds since 1970.
    pub ended_ms: u64,
}

/// A segment of the journal: the events of one commit.
#[derive(Clone)]
pub(crate) struct Segment {
    /// The id of the first event.
    pub first: u64,
    /// The id of the last event.
    pub last: u64,
    /// The events as a JSON array. They stay encoded, since few are ever read.
    pub json: Arc<[u8]>,
}

impl Segment {
    /// The segment of these events, or `None` if there are no events.
    pub fn of(events: &[Event]) -> Option<Self> {
        Some(Self {
            first: events.first()?.id,
            last: events.last()?.id,
            json: encode(&events).into(),
        })
    }

    /// Reads a stored segment. `ids` is the part of its key after the slash.
    pub(super) fn from_entry(ids: &str, json: &[u8]) -> Option<Self> {
        let (first, last) = ids.split_once('-')?;
        Some(Self { first: first.parse().ok()?, last: last.parse().ok()?, json: json.into() })
    }

    /// The first id is padded with zeros, so that keys sort in the order of their events.
    fn key(&self) -> String {
        format!("{JOURNAL}/{:020}-{}", self.first, self.last)
    }
}

/// The change that stores each kind of record. A record of `None` removes the key.
impl Change {
    pub(super) fn format(format: u32) -> Self {
        Self::put(FORMAT_KEY.into(), &format)
    }

    pub fn node(name: &NodeName, topology: Option<&Topology>) -> Self {
        Self::put_or_remove(format!("{NODE}/{name}"), topology)
    }

    pub fn node_health(name: &NodeName, health: Option<&Health>) -> Self {
        Self::put_or_remove(format!("{NODE_HEALTH}/{name}"), health)
    }

    pub fn node_measurement(name: &NodeName, measurement: Option<&Measurement>) -> Self {
        Self::put_or_remove(format!("{NODE_MEASUREMENT}/{name}"), measurement)
    }

    /// The key alone says that the node is to be measured again.
    pub fn node_retest(name: &NodeName, is_due: bool) -> Self {
        Self::put_or_remove(format!("{NODE_RETEST}/{name}"), is_due.then_some(&true))
    }

    pub fn node_settings(name: &NodeName, settings: Option<&NodeSettings>) -> Self {
        Self::put_or_remove(format!("{NODE_SETTINGS}/{name}"), settings)
    }

    pub fn queues(queues: &Queues) -> Self {
        Self::put(QUEUES_KEY.into(), queues)
    }

    pub fn queue_usage(queue: &str, usage: Option<&RecentUsage>) -> Self {
        Self::put_or_remove(format!("{QUEUE_USAGE}/{queue}"), usage)
    }

    pub fn domains(domains: Option<&Domains>) -> Self {
        Self::put_or_remove(DOMAINS_KEY.into(), domains)
    }

    pub fn clock(record: &ClockRecord) -> Self {
        Self::put(CLOCK_KEY.into(), record)
    }

    pub fn allocation(id: &AllocationId, record: Option<&AllocationRecord>) -> Self {
        Self::put_or_remove(format!("{ALLOCATION}/{id}"), record)
    }

    pub fn launch(id: &AllocationId, record: Option<&LaunchRecord>) -> Self {
        Self::put_or_remove(format!("{LAUNCH}/{id}"), record)
    }

    pub fn submission(number: u64, record: Option<&Submission>) -> Self {
        Self::put_or_remove(format!("{SUBMISSION}/{number}"), record)
    }

    pub fn job_command(number: u64, record: Option<&JobCommandRecord>) -> Self {
        Self::put_or_remove(format!("{JOB_COMMAND}/{number}"), record)
    }

    pub fn job(id: JobId, record: Option<&Job>) -> Self {
        Self::put_or_remove(format!("{JOB}/{id}"), record)
    }

    pub fn log_tail(id: &AllocationId, record: Option<&LogTailRecord>) -> Self {
        Self::put_or_remove(format!("{LOG_TAIL}/{id}"), record)
    }

    pub fn segment(segment: &Segment) -> Self {
        Self { key: segment.key(), value: Some(segment.json.to_vec()) }
    }

    pub fn segment_removed(segment: &Segment) -> Self {
        Self::remove(segment.key())
    }

    pub fn clique(id: &AllocationId, latest: &Generation) -> Self {
        Self::put(format!("{CLIQUE}/{id}"), latest)
    }

    pub fn clique_removed(id: &AllocationId) -> Self {
        Self::remove(format!("{CLIQUE}/{id}"))
    }

    pub fn named_clique(name: &str, record: &NamedCliqueRecord) -> Self {
        Self::put(format!("{NAMED_CLIQUE}/{name}"), record)
    }

    pub fn named_clique_removed(name: &str) -> Self {
        Self::remove(format!("{NAMED_CLIQUE}/{name}"))
    }

    pub fn remove(key: String) -> Self {
        Self { key, value: None }
    }

    fn put(key: String, record: &impl Serialize) -> Self {
        Self { key, value: Some(encode(record)) }
    }

    pub(super) fn put_or_remove(key: String, record: Option<&impl Serialize>) -> Self {
        match record {
            Some(record) => Self::put(key, record),
            None => Self::remove(key),
        }
    }
}

pub(super) fn encode(record: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(record).expect("every map in a record has keys that JSON takes")
}

/// Reads the record under `key`, which only serves to name the record in an error.
///
/// Unknown fields are ignored, also in the types that refuse them in files that people write.
pub(super) fn decode<T: DeserializeOwned>(key: &str, json: &[u8]) -> Result<T, StoreError> {
    tolerant::from_json(json).map_err(|error| StoreError::Damaged(format!("{key}: {error}")))
}
