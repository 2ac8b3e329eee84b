//! Sends a task's log to one reader, through the service's relay.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use tightknit_client::{Error as CallError, LogBatch, LogOrder};

use super::reader::{LogReader, Record};
use crate::tasks::NodeClient;
use crate::tasks::state_file::is_supervised;
use crate::tasks::state_folder::TaskFiles;

/// The most logs that an agent sends at once. A further reader gets no answer.
const MAX_SENDERS: usize = 256;
/// How soon new output is seen. It is short, since a terminal's echo comes this way.
const POLL_INTERVAL: Duration = Duration::from_millis(15);
/// How often a reader hears from a task that is quiet. That is also how its leaving is noticed.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(3);
/// How long a reader that follows a task waits for the task to start.
const START_TIME: Duration = Duration::from_secs(3);

/// The threads that send logs.
#[derive(Default)]
pub(in crate::tasks) struct LogSenders {
    /// Each thread holds a reference.
    count: Arc<()>,
}

impl LogSenders {
    pub fn start(&self, service: NodeClient, order: LogOrder, files: Option<TaskFiles>) {
        if Arc::strong_count(&self.count) > MAX_SENDERS {
            tracing::warn!("a log is not sent, since {MAX_SENDERS} are being sent already");
            return;
        }
        let counted = Arc::clone(&self.count);
        let send = move || {
            let _counted = counted;
            // A reader that is cut off asks again, from where it has got to.
            let _ = Sender { service, order }.run(files.as_ref());
        };
        let _ = thread::Builder::new().name("log".into()).spawn(send);
    }
}

struct Sender {
    service: NodeClient,
    order: LogOrder,
}

impl Sender {
    fn run(&self, files: Option<&TaskFiles>) -> Result<(), Box<dyn std::error::Error>> {
        let Some((files, mut reader)) = files.and_then(|files| Some((files, self.open(files)?)))
        else {
            let mut batch = LogBatch::default();
            batch.missing = true;
            batch.finished = true;
            return Ok(self.send(&batch)?);
        };
        let end_at_first = reader.end()?;
        let mut last_sent = Instant::now();
        loop {
            // A task that has ended before the read has written all that it will.
            let may_grow = self.order.follow && is_supervised(&files.state);
            let records = reader.read()?;
            let is_quiet = records.is_empty();
            if is_quiet && may_grow && last_sent.elapsed() < KEEPALIVE_INTERVAL {
                thread::sleep(POLL_INTERVAL);
                continue;
            }
            let mut batch = LogBatch::default();
            batch.chunks = merged(records).into_iter().map(Record::into_chunk).collect();
            batch.next_offset = reader.offset();
            let has_all_so_far = !self.order.follow && reader.offset() >= end_at_first;
            batch.finished = (is_quiet && !may_grow) || has_all_so_far;
            self.send(&batch)?;
            if batch.finished {
                return Ok(());
            }
            last_sent = Instant::now();
        }
    }

    fn open(&self, files: &TaskFiles) -> Option<LogReader> {
        let start = Instant::now();
        loop {
            let reader = LogReader::open(&files.log, self.order.offset).ok();
            if reader.is_some() || !self.order.follow || start.elapsed() >= START_TIME {
                return reader;
            }
            thread::sleep(POLL_INTERVAL);
        }
    }

    /// Sends a batch, and again for as long as the reader is there but slow.
    fn send(&self, batch: &LogBatch) -> Result<(), CallError> {
        let NodeClient { client, node } = &self.service;
        loop {
            match client.send_log(node, &self.order.stream, batch) {
                Err(CallError::Refused(problem)) if problem.code == "busy" => {
                    thread::sleep(POLL_INTERVAL);
                }
                outcome => return outcome,
            }
        }
    }
}

/// Joins neighbouring records of one stream.
fn merged(records: Vec<Record>) -> Vec<Record> {
    let mut merged: Vec<Record> = Vec::new();
    for record in records {
        match merged.last_mut() {
            Some(last) if last.stream == record.stream => last.bytes.extend(record.bytes),
            _ => merged.push(record),
        }
    }
    merged
}
