//! Offers the log of a launch to its reader at `POST /v1/allocations/{id}/output`.
//!
//! That route counts chunks, and each record of the log is one chunk. A chunk is offered until the
//! reader has taken it. After a restart the agent offers from the start, and skips what was taken.

use std::thread;
use std::time::Duration;

use tightknit_client::{Error as CallError, Exit, Output};

use super::reader::{LogReader, Record};
use crate::backoff::LoggingBackoff;
use crate::tasks::NodeClient;
use crate::tasks::state_folder::TaskFiles;
use crate::tasks::tracked::ExitSlot;

/// The count of a node's taken chunks that says that its exit has been taken too.
const EXIT_TAKEN: u64 = u64::MAX;
/// How long the service may hold an offer open for the reader.
const OFFER_LONG_POLL: Duration = Duration::from_secs(5);
/// The pause while there is nothing to offer, or nothing was taken.
const PAUSE: Duration = Duration::from_millis(50);

/// Returns once the reader has taken the exit, or the allocation is gone. A task that did not start
/// has no `files`.
pub(in crate::tasks) fn offer(
    service: &NodeClient,
    allocation: &str,
    files: Option<TaskFiles>,
    exit: &ExitSlot,
) {
    let NodeClient { client, node } = service;
    let mut reader = files.and_then(|files| LogReader::open(&files.log, 0).ok());
    let mut offer = Output::default();
    let mut backoff = LoggingBackoff::new();
    loop {
        while offer.chunks.is_empty() && offer.exit.is_none() {
            fill(&mut offer, reader.as_mut(), exit);
        }
        match client.offer_output(node, allocation, &offer, OFFER_LONG_POLL) {
            Ok(reply) => {
                backoff.reset();
                let taken = reply.taken.get(node).copied().unwrap_or(0);
                if taken == EXIT_TAKEN {
                    return;
                }
                let count = taken.saturating_sub(offer.first).min(offer.chunks.len() as u64);
                offer.chunks.drain(..count as usize);
                offer.first += count;
                if count == 0 {
                    thread::sleep(PAUSE);
                }
            }
            Err(CallError::Refused(problem)) if problem.status == 404 => return,
            Err(error) => thread::sleep(backoff.pause_after("send output", &error)),
        }
    }
}

/// Puts the next chunks in an empty offer, or the exit after the last, or else pauses.
fn fill(offer: &mut Output, reader: Option<&mut LogReader>, exit: &ExitSlot) {
    // A task that has ended before the read has written all that it will.
    let ended = exit.get();
    let records = reader.and_then(|reader| reader.read().ok()).unwrap_or_default();
    offer.chunks.extend(records.into_iter().map(Record::into_chunk));
    match ended {
        _ if !offer.chunks.is_empty() => {}
        Some(ended) => {
            let mut exit = Exit::default();
            exit.code = ended.code;
            exit.problem = ended.problem.clone();
            offer.exit = Some(exit);
        }
        None => thread::sleep(PAUSE),
    }
}
