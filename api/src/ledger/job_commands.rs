//! What each submission runs, and its idempotency key. The scheduler knows neither.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::outbox::Outbox;
use crate::problem::Problem;
use crate::store::{Change, JobCommandRecord};

/// The commands and variables of all submissions that have not ended.
const MAX_LIVE_BYTES: usize = 512 << 20;
/// How much of an ended submission's command is kept.
const MAX_KEPT_COMMAND_BYTES: usize = 4096;
/// Stands for the arguments that were not kept.
const CUT_MARK: &str = "…";

/// Has a record for every submission that the jobs remember.
#[derive(Default)]
pub(super) struct JobCommands {
    by_number: BTreeMap<u64, JobCommandRecord>,
    by_idempotency_key: BTreeMap<Arc<str>, u64>,
    /// The size of each submission's command, until it has been seen to end.
    live_sizes: BTreeMap<u64, usize>,
    live_bytes: usize,
}

impl JobCommands {
    pub fn recover(records: Vec<(u64, JobCommandRecord)>) -> Self {
        let mut commands = Self::default();
        for (number, record) in records {
            commands.insert(number, record);
        }
        commands
    }

    pub fn get(&self, number: u64) -> Option<&JobCommandRecord> {
        self.by_number.get(&number)
    }

    /// The submissions that are tests of a measurement.
    pub fn tests(&self) -> impl Iterator<Item = u64> {
        let tests = self.by_number.iter().filter(|(_, record)| record.options.is_test);
        tests.map(|(&number, _)| number)
    }

    /// The submission that an earlier request with the same key made, if there is one.
    pub fn find_repeated(&self, new: &JobCommandRecord) -> Result<Option<u64>, Problem> {
        let key = new.idempotency_key.as_ref();
        let Some(&number) = key.and_then(|key| self.by_idempotency_key.get(key)) else {
            return Ok(None);
        };
        if self.by_number[&number].request_digest != new.request_digest {
            return Err(Problem::key_reused());
        }
        Ok(Some(number))
    }

    pub fn check_room_for(&self, record: &JobCommandRecord) -> Result<(), Problem> {
        if self.live_bytes + size_of_command(record) <= MAX_LIVE_BYTES {
            return Ok(());
        }
        Err(Problem::full(format!(
            "the commands and variables of the jobs that have not ended take {} MiB, which is the \
             limit; submit an array in place of many jobs, or try again later",
            MAX_LIVE_BYTES >> 20
        )))
    }

    pub fn insert(&mut self, number: u64, record: JobCommandRecord) {
        if let Some(key) = &record.idempotency_key {
            self.by_idempotency_key.insert(Arc::clone(key), number);
        }
        let size = size_of_command(&record);
        self.live_sizes.insert(number, size);
        self.live_bytes += size;
        self.by_number.insert(number, record);
    }

    /// Erases the variables of a submission that has ended, and cuts a long command short.
    pub fn retire(&mut self, number: u64, outbox: &mut Outbox) {
        let Some(size) = self.live_sizes.remove(&number) else { return };
        self.live_bytes -= size;
        let Some(record) = self.by_number.get_mut(&number) else { return };
        record.launch.env.clear();
        cut_short(&mut record.launch.command);
        if size_of_command(record) != size {
            outbox.store(Change::job_command(number, Some(record)));
        }
    }

    pub fn remove(&mut self, number: u64) {
        self.live_bytes -= self.live_sizes.remove(&number).unwrap_or(0);
        if let Some(record) = self.by_number.remove(&number)
            && let Some(key) = record.idempotency_key
        {
            self.by_idempotency_key.remove(&key);
        }
    }
}

fn size_of_command(record: &JobCommandRecord) -> usize {
    let launch = &record.launch;
    let texts = launch.command.iter().chain(launch.env.keys()).chain(launch.env.values());
    texts.map(|text| size_of::<String>() + text.len()).sum()
}

fn cut_short(command: &mut Vec<String>) {
    let mut bytes = 0;
    let first_cut = command.iter().position(|word| {
        bytes += word.len() + 1;
        bytes > MAX_KEPT_COMMAND_BYTES
    });
    if let Some(first_cut) = first_cut {
        command.truncate(first_cut);
        command.push(CUT_MARK.into());
    }
}
