//! Reads a store's entries back into records.

use tightknit_collectives::Generation;
use tightknit_scheduler::cluster::{
    AllocationId, Health, Measurement, NodeName, NodeSettings, Queues, RecentUsage,
};
use tightknit_scheduler::jobs::{Job, Submission};
use tightknit_topology::{Domains, Topology};

use super::backend::Entries;
use super::error::StoreError;
use super::records::{
    self, AllocationRecord, ClockRecord, JobCommandRecord, LaunchRecord, LogTailRecord,
    NamedCliqueRecord, Segment, decode,
};
use super::usage_records::{AccountNumber, AccountRecord, WeekRecord, parse_week_name};

/// Every record of a store.
#[derive(Default)]
pub(crate) struct StoredState {
    pub nodes: Vec<(NodeName, Topology)>,
    pub node_settings: Vec<(NodeName, NodeSettings)>,
    pub node_health: Vec<(NodeName, Health)>,
    pub node_measurements: Vec<(NodeName, Measurement)>,
    pub node_retests: Vec<NodeName>,
    pub launches: Vec<(AllocationId, LaunchRecord)>,
    pub submissions: Vec<Submission>,
    /// By the number of their submission.
    pub job_commands: Vec<(u64, JobCommandRecord)>,
    pub jobs: Vec<Job>,
    pub log_tails: Vec<(AllocationId, LogTailRecord)>,
    pub journal: Vec<Segment>,
    pub queues: Option<Queues>,
    /// By the name of the queue.
    pub queue_usage: Vec<(String, RecentUsage)>,
    pub usage_accounts: Vec<(AccountNumber, AccountRecord)>,
    pub usage_weeks: Vec<WeekRecord>,
    pub domains: Option<Domains>,
    pub clock: Option<ClockRecord>,
    pub allocations: Vec<AllocationRecord>,
    /// The latest generation of each allocation's clique.
    pub cliques: Vec<(AllocationId, Generation)>,
    pub named_cliques: Vec<(String, NamedCliqueRecord)>,
}

impl StoredState {
    /// Decodes entries that have been migrated to the current format.
    pub(super) fn decode(entries: Entries) -> Result<Self, StoreError> {
        let mut state = Self::default();
        for (key, json) in entries {
            match key.as_str() {
                records::FORMAT_KEY => {}
                records::QUEUES_KEY => state.queues = Some(decode(&key, &json)?),
                records::DOMAINS_KEY => state.domains = Some(decode(&key, &json)?),
                records::CLOCK_KEY => state.clock = Some(decode(&key, &json)?),
                _ => state.add_named_record(&key, &json)?,
            }
        }
        Ok(state)
    }

    /// Adds a record whose key is `KIND/NAME`.
    ///
    /// An unknown kind is damage. A version that adds a kind raises the format, and a store of a
    /// newer format is refused before its records are read.
    fn add_named_record(&mut self, key: &str, json: &[u8]) -> Result<(), StoreError> {
        let (kind, name) = key.split_once('/').ok_or_else(|| unknown_key(key))?;
        let node_name = || NodeName::new(name).map_err(|_| unknown_key(key));
        let allocation_id = || AllocationId::from(name.to_owned());
        match kind {
            records::NODE => self.nodes.push((node_name()?, decode(key, json)?)),
            records::NODE_SETTINGS => self.node_settings.push((node_name()?, decode(key, json)?)),
            records::NODE_HEALTH => self.node_health.push((node_name()?, decode(key, json)?)),
            records::NODE_MEASUREMENT => {
                self.node_measurements.push((node_name()?, decode(key, json)?))
            }
            records::NODE_RETEST => self.node_retests.push(node_name()?),
            records::QUEUE_USAGE => self.queue_usage.push((name.into(), decode(key, json)?)),
            records::USAGE_ACCOUNT => {
                let number = name.parse().map_err(|_| unknown_key(key))?;
                self.usage_accounts.push((number, decode(key, json)?));
            }
            records::USAGE_WEEK => {
                let (account, week) = parse_week_name(name).ok_or_else(|| unknown_key(key))?;
                self.usage_weeks.push(WeekRecord { account, week, spans: decode(key, json)? });
            }
            records::ALLOCATION => self.allocations.push(decode(key, json)?),
            records::LAUNCH => self.launches.push((allocation_id(), decode(key, json)?)),
            records::SUBMISSION => self.submissions.push(decode(key, json)?),
            records::JOB_COMMAND => {
                let number = name.parse().map_err(|_| unknown_key(key))?;
                self.job_commands.push((number, decode(key, json)?));
            }
            records::JOB => self.jobs.push(decode(key, json)?),
            records::LOG_TAIL => self.log_tails.push((allocation_id(), decode(key, json)?)),
            records::CLIQUE => self.cliques.push((allocation_id(), decode(key, json)?)),
            records::NAMED_CLIQUE => self.named_cliques.push((name.into(), decode(key, json)?)),
            records::JOURNAL => {
                let segment = Segment::from_entry(name, json).ok_or_else(|| unknown_key(key))?;
                self.journal.push(segment);
            }
            _ => return Err(unknown_key(key)),
        }
        Ok(())
    }
}

fn unknown_key(key: &str) -> StoreError {
    StoreError::Damaged(format!("it has the unknown key {key:?}"))
}

#[cfg(test)]
mod tests {
    use serde_json::{Map, Value, json};

    use super::*;
    use crate::store::backend::Change;
    use crate::store::migrations::{MIGRATIONS, migrate};

    type Records = Map<String, Value>;

    fn format_1() -> Records {
        serde_json::from_str(include_str!("format-1.json")).unwrap()
    }

    /// A store of the current format. A format's file has only the records that are new in it.
    fn fixture() -> Records {
        let mut records = format_1();
        for file in [include_str!("format-2.json"), include_str!("format-3.json")] {
            records.extend(serde_json::from_str::<Records>(file).unwrap());
        }
        records
    }

    fn read(records: Records) -> Result<StoredState, StoreError> {
        let entries = records.into_iter().map(|(key, json)| (key, records::encode(&json)));
        StoredState::decode(migrate(entries.collect(), MIGRATIONS)?.entries)
    }

    fn write(state: &StoredState) -> Records {
        let mut changes = vec![Change::format(records::FORMAT)];
        changes.push(Change::domains(state.domains.as_ref()));
        changes.extend(state.queues.iter().map(Change::queues));
        changes.extend(state.clock.iter().map(Change::clock));
        changes.extend(state.journal.iter().map(Change::segment));
        for (name, topology) in &state.nodes {
            changes.push(Change::node(name, Some(topology)));
        }
        for (name, health) in &state.node_health {
            changes.push(Change::node_health(name, Some(health)));
        }
        for (name, measurement) in &state.node_measurements {
            changes.push(Change::node_measurement(name, Some(measurement)));
        }
        changes.extend(state.node_retests.iter().map(|name| Change::node_retest(name, true)));
        for (name, settings) in &state.node_settings {
            changes.push(Change::node_settings(name, Some(settings)));
        }
        for (queue, usage) in &state.queue_usage {
            changes.push(Change::queue_usage(queue, Some(usage)));
        }
        for (number, record) in &state.usage_accounts {
            changes.push(Change::usage_account(*number, Some(record)));
        }
        for WeekRecord { account, week, spans } in &state.usage_weeks {
            changes.push(Change::usage_week(*account, *week, Some(spans)));
        }
        for record in &state.allocations {
            changes.push(Change::allocation(&record.allocation.id, Some(record)));
        }
        for (id, record) in &state.launches {
            changes.push(Change::launch(id, Some(record)));
        }
        for submission in &state.submissions {
            changes.push(Change::submission(submission.number, Some(submission)));
        }
        for (number, record) in &state.job_commands {
            changes.push(Change::job_command(*number, Some(record)));
        }
        for job in &state.jobs {
            changes.push(Change::job(job.id, Some(job)));
        }
        for (id, record) in &state.log_tails {
            changes.push(Change::log_tail(id, Some(record)));
        }
        for (id, latest) in &state.cliques {
            changes.push(Change::clique(id, latest));
        }
        for (name, record) in &state.named_cliques {
            changes.push(Change::named_clique(name, record));
        }

        let mut records = Records::new();
        for Change { key, value } in changes {
            records.insert(key, serde_json::from_slice(&value.unwrap()).unwrap());
        }
        records
    }

    #[test]
    fn format_1_reads_whole_and_only_its_number_changes() {
        let mut migrated = format_1();
        migrated.insert(records::FORMAT_KEY.into(), json!(records::FORMAT));
        assert_eq!(write(&read(format_1()).unwrap()), migrated);
    }

    #[test]
    fn the_current_format_reads_whole_and_is_written_unchanged() {
        assert_eq!(write(&read(fixture()).unwrap()), fixture());
    }

    /// Adds a field to each struct under `json`. Objects that are maps or enums get none.
    fn add_unknown_fields(json: &mut Value) {
        const NOT_STRUCTS: &[&str] = &[
            "admission",
            "cause",
            "env",
            "faults",
            "held_back",
            "instances",
            "interruption",
            "labels",
            "model_limits",
            "offer",
            "phase",
            "slice",
            "stopping",
            "users",
        ];
        match json {
            Value::Array(items) => {
                for item in items {
                    add_unknown_fields(item);
                }
            }
            Value::Object(fields) => {
                for (name, field) in fields.iter_mut() {
                    if !NOT_STRUCTS.contains(&name.as_str()) {
                        add_unknown_fields(field);
                    }
                }
                fields.insert("from_a_newer_version".into(), json!({"a": [1]}));
            }
            _ => {}
        }
    }

    #[test]
    fn every_record_ignores_unknown_fields() {
        let mut records = fixture();
        for (key, json) in &mut records {
            // The journal is not decoded, so its fields would be written back.
            if !key.starts_with(records::JOURNAL) {
                add_unknown_fields(json);
            }
        }
        assert_ne!(records, fixture());
        assert_eq!(write(&read(records).unwrap()), fixture());
    }

    #[test]
    fn a_newer_or_damaged_store_is_refused() {
        for (key, value, message) in [
            ("format", json!(records::FORMAT + 1), "run a newer Tightknit"),
            ("format", json!(0), "damaged (format"),
            ("node/a", json!({"links": []}), "damaged (node/a"),
            ("queue-usage/a", json!({"as_of_ms": 1, "gpu_ms": -1}), "damaged (queue-usage/a"),
            ("queue/a", json!({}), "unknown key"),
        ] {
            let mut records = fixture();
            records.insert(key.into(), value);
            let error = read(records).err().unwrap().to_string();
            assert!(error.contains(message), "{error}");
        }
    }
}
