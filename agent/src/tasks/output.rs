//! Uploads a launcher's output for the `tightknit run --remote` that reads it.
//!
//! The service stores no output and may restart at any time, so a chunk is offered until the reader
//! has taken it. A slow reader thus slows the ranks, as a pipe would.

use std::io::Read;
use std::os::fd::AsFd;
use std::process::{Child, ChildStderr, ChildStdout};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use nix::poll::{PollFd, PollFlags, poll};
use tightknit_client::{Chunk, Client, Error as CallError, Exit, Output};

use crate::backoff::LoggingBackoff;
use crate::launch::{EXIT_TAKEN, PARTIAL_LINE_TIMEOUT_MS};

const READ_BYTES: usize = 16 << 10;
/// The start of a line is held back for its end only while it is shorter than this.
const MAX_PARTIAL_LINE_BYTES: usize = 64 << 10;
/// The limits of one offer to the service.
const MAX_OFFERED_BYTES: usize = 256 << 10;
const MAX_OFFERED_CHUNKS: usize = 1024;
/// With the pipes' own buffers, what the ranks can write during an outage before they block.
const MAX_QUEUED_CHUNKS: usize = 2048;
/// How long the service may hold an offer open for the reader.
const OFFER_LONG_POLL: Duration = Duration::from_secs(5);
/// The pause after an offer of which nothing was taken.
const NOTHING_TAKEN_PAUSE: Duration = Duration::from_millis(100);

pub(super) struct OutputPipes {
    stdout: ChildStdout,
    stderr: ChildStderr,
}

impl OutputPipes {
    pub fn take_from(launcher: &mut Child) -> Option<Self> {
        Some(Self { stdout: launcher.stdout.take()?, stderr: launcher.stderr.take()? })
    }
}

/// Uploads the output of one task.
pub(super) struct Uploader {
    pub client: Client,
    pub node: String,
    pub allocation: String,
}

impl Uploader {
    /// Returns once the reader has taken the exit, or the allocation is gone and the pipes have
    /// ended. A launcher that did not start has no `pipes`.
    pub fn run(&self, pipes: Option<OutputPipes>, exit: &Receiver<Exit>) {
        let chunks = start_reading(pipes);
        let mut offer = Output::default();
        let mut backoff = LoggingBackoff::new();
        loop {
            fill_offer(&mut offer, &chunks, exit);
            match self.client.offer_output(&self.node, &self.allocation, &offer, OFFER_LONG_POLL) {
                Ok(reply) => {
                    backoff.reset();
                    let taken = reply.taken.get(&self.node).copied().unwrap_or(0);
                    if offer.exit.is_some() && taken == EXIT_TAKEN {
                        return;
                    }
                    if remove_taken_chunks(&mut offer, taken) == 0 {
                        thread::sleep(NOTHING_TAKEN_PAUSE);
                    }
                }
                Err(CallError::Refused(problem)) if problem.status == 404 => {
                    // The rest is read and discarded, so that the ranks do not block.
                    while chunks.recv().is_ok() {}
                    return;
                }
                Err(error) => thread::sleep(backoff.pause_after("send output", &error)),
            }
        }
    }
}

/// Waits until there is something to offer, and adds as many queued chunks as an offer holds. The
/// exit comes after the last chunk.
fn fill_offer(offer: &mut Output, chunks: &Receiver<Chunk>, exit: &Receiver<Exit>) {
    if offer.chunks.is_empty() && offer.exit.is_none() {
        match chunks.recv() {
            Ok(chunk) => offer.chunks.push(chunk),
            Err(_) => offer.exit = Some(exit.recv().unwrap_or_default()),
        }
    }
    let mut bytes: usize = offer.chunks.iter().map(|chunk| chunk.base64.len()).sum();
    while bytes < MAX_OFFERED_BYTES && offer.chunks.len() < MAX_OFFERED_CHUNKS {
        let Ok(chunk) = chunks.try_recv() else { break };
        bytes += chunk.base64.len();
        offer.chunks.push(chunk);
    }
}

/// Removes the chunks whose numbers are below `taken`, and returns how many those were.
fn remove_taken_chunks(offer: &mut Output, taken: u64) -> u64 {
    let count = taken.saturating_sub(offer.first).min(offer.chunks.len() as u64);
    offer.chunks.drain(..count as usize);
    offer.first += count;
    count
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stream {
    Stdout,
    Stderr,
}

/// Reads each pipe on a thread of its own. The channel closes when both pipes have ended.
fn start_reading(pipes: Option<OutputPipes>) -> Receiver<Chunk> {
    let (sender, chunks) = mpsc::sync_channel(MAX_QUEUED_CHUNKS);
    if let Some(OutputPipes { stdout, stderr }) = pipes {
        let stderr_sender = sender.clone();
        // If a thread does not start, its pipe is closed.
        let _ = thread::Builder::new().spawn(move || read_chunks(stdout, Stream::Stdout, &sender));
        let _ = thread::Builder::new()
            .spawn(move || read_chunks(stderr, Stream::Stderr, &stderr_sender));
    }
    chunks
}

fn read_chunks(mut pipe: impl Read + AsFd, stream: Stream, chunks: &SyncSender<Chunk>) {
    let mut pending = Vec::new();
    let mut buffer = [0; READ_BYTES];
    loop {
        let count = pipe.read(&mut buffer).unwrap_or(0);
        pending.extend(&buffer[..count]);
        let has_ended = count == 0;
        let length = if has_ended { pending.len() } else { chunk_length(&pending, &pipe) };
        if length > 0 {
            let mut chunk = Chunk::default();
            chunk.stderr = stream == Stream::Stderr;
            chunk.base64 = BASE64_STANDARD.encode(pending.drain(..length));
            if chunks.send(chunk).is_err() {
                return;
            }
        }
        if has_ended {
            return;
        }
    }
}

/// How many of the `pending` bytes to send now.
///
/// A chunk ends with a line where it can, so that the lines of several nodes stay whole. So the
/// start of a line is held back if it is short and more output follows soon.
fn chunk_length(pending: &[u8], pipe: &impl AsFd) -> usize {
    let last_newline = pending.iter().rposition(|&byte| byte == b'\n');
    let whole_lines = last_newline.map_or(0, |position| position + 1);
    let partial_line = pending.len() - whole_lines;
    if (1..MAX_PARTIAL_LINE_BYTES).contains(&partial_line) && becomes_readable(pipe) {
        whole_lines
    } else {
        pending.len()
    }
}

fn becomes_readable(pipe: &impl AsFd) -> bool {
    let mut descriptors = [PollFd::new(pipe.as_fd(), PollFlags::POLLIN)];
    poll(&mut descriptors, PARTIAL_LINE_TIMEOUT_MS) == Ok(1)
}
