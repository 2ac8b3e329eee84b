//! Merges the logs of an attempt's nodes for one reader.
//!
//! Each node has one batch on its way at a time, and the batches are passed on in the order in which
//! they come. So the nodes take turns, however much one of them writes.

use std::future::ready;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use futures_util::{Stream, StreamExt, stream};
use tightknit_client::{Chunk, LogBatch, LogEvent, LogOrder, LogRequest};
use tightknit_scheduler::cluster::NodeName;

use super::streams::{LogStream, LogStreams};
use crate::problem::Problem;

/// How often an agent that does not answer is asked again, before a note stands in for its log.
const RETRIES: u32 = 1;
/// The same for a reader that follows a job which has ended meanwhile. It outwaits the time after
/// which an agent counts as silent.
const RETRIES_FOR_FOLLOWER: u32 = 3;

/// Where the log of one attempt is.
#[derive(Default)]
pub(crate) struct AttemptLog {
    pub allocation: String,
    pub is_running: bool,
    pub nodes: Vec<NodeLog>,
}

pub(crate) struct NodeLog {
    pub node: NodeName,
    /// Whether the node has an agent that could answer.
    pub is_reachable: bool,
    /// The end of the log, if the service has kept that.
    pub tail: Option<String>,
}

impl LogStreams {
    /// An attempt's output. The events end when every node has finished. They also end if a node
    /// that is being followed does not answer, so that the reader asks again.
    pub fn read(
        &self,
        log: AttemptLog,
        request: &LogRequest,
    ) -> Result<impl Stream<Item = LogEvent> + use<>, Problem> {
        let follow = request.follow && log.is_running;
        let is_running = log.is_running;
        let retries = match (request.follow, is_running) {
            // The reader itself asks again.
            (true, true) => 0,
            (true, false) => RETRIES_FOR_FOLLOWER,
            (false, _) => RETRIES,
        };
        let mut readers = Vec::new();
        for source in log.nodes {
            let name = source.node.to_string();
            if request.finished.contains(&name) {
                continue;
            }
            let offset = request.offsets.get(&name).copied().unwrap_or(0);
            let mut order = LogOrder::default();
            order.allocation = log.allocation.clone();
            order.offset = offset;
            order.follow = follow;
            let stream = source.is_reachable.then(|| self.open(&source.node, order)).transpose()?;
            let reader = NodeReader { source, stream, offset, follow, is_running, retries };
            readers.push(Box::pin(stream::unfold(Some(reader), next_event)));
        }
        Ok(stream::select_all(readers).take_while(|event| ready(event.is_some())).filter_map(ready))
    }
}

/// One step of a node's events. An event of `None` ends those of all nodes.
async fn next_event(reader: Option<NodeReader>) -> Option<(Option<LogEvent>, Option<NodeReader>)> {
    let mut reader = reader?;
    let Some(batch) = reader.next_batch().await else { return Some((None, None)) };
    let mut event = LogEvent::default();
    event.node = reader.source.node.to_string();
    event.batch = batch;
    let rest = if event.batch.finished { None } else { Some(reader) };
    Some((Some(event), rest))
}

struct NodeReader {
    source: NodeLog,
    /// `None` if the node cannot be reached.
    stream: Option<LogStream>,
    offset: u64,
    follow: bool,
    is_running: bool,
    retries: u32,
}

impl NodeReader {
    /// `None` if the reader should ask again, as while the node's agent restarts.
    async fn next_batch(&mut self) -> Option<LogBatch> {
        let Some(stream) = &mut self.stream else {
            return Some(self.stand_in("its agent is silent"));
        };
        let mut batch = stream.next().await;
        // An agent that has restarted knows nothing of the orders that the one before it took.
        for _ in 0..self.retries {
            if batch.is_some() {
                break;
            }
            batch = stream.ask_again(self.offset).await;
        }
        match batch {
            Some(mut batch) if !batch.missing => {
                // An agent sends a batch again if the reply to it was lost.
                if batch.next_offset <= self.offset {
                    batch.chunks.clear();
                }
                self.offset = self.offset.max(batch.next_offset);
                Some(batch)
            }
            _ if self.follow => None,
            // The task is about to start.
            Some(_) if self.is_running => Some(self.last_batch(None)),
            Some(_) => Some(self.stand_in("the node has not kept it, or never started the task")),
            None => Some(self.stand_in("its agent does not answer")),
        }
    }

    /// What is shown in place of a log that cannot be had.
    fn stand_in(&self, why: &str) -> LogBatch {
        let node = &self.source.node;
        let text = match &self.source.tail {
            Some(tail) if self.offset == 0 => {
                format!(
                    "tightknit: only the end of the log of node {node} is at hand: {why}\n{tail}"
                )
            }
            _ if self.offset == 0 => {
                format!("tightknit: the log of node {node} is missing: {why}\n")
            }
            _ => format!("tightknit: the rest of the log of node {node} is missing: {why}\n"),
        };
        self.last_batch(Some(text))
    }

    fn last_batch(&self, note: Option<String>) -> LogBatch {
        let mut batch = LogBatch::default();
        batch.next_offset = self.offset;
        batch.finished = true;
        if let Some(note) = note {
            let mut chunk = Chunk::default();
            chunk.stderr = true;
            chunk.base64 = BASE64_STANDARD.encode(note);
            batch.chunks.push(chunk);
            batch.missing = true;
        }
        batch
    }
}
