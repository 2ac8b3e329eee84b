//! Sends a launcher's output to its reader, through a service that may restart at any time.
//!
//! A chunk is kept until the reader has taken it. So a slow reader slows the ranks, as a pipe would.

use std::io::Read;
use std::os::fd::AsFd;
use std::process::{ChildStderr, ChildStdout};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use nix::poll::{PollFd, PollFlags, poll};
use tightknit_client::{Chunk, Client, Error, Exit, Output};

use crate::backoff::LoggingBackoff;
use crate::launch::LINE_PATIENCE_MS;

const CHUNK_BYTES: usize = 16 << 10;
/// How much of a line waits for its end, and for how long.
const MAX_HELD_BYTES: usize = 64 << 10;
const MAX_OFFERED_BYTES: usize = 256 << 10;
const MAX_OFFERED_CHUNKS: usize = 1024;
/// With the pipes' own buffers, what the ranks can write during an outage before they must wait.
const MAX_WAITING_CHUNKS: usize = 2048;
const NOTHING_TAKEN_PAUSE: Duration = Duration::from_millis(100);
const TAKE_WAIT: Duration = Duration::from_secs(5);

/// Returns once the reader has had the exit, or the allocation is gone and the pipes have ended.
pub(super) fn upload(
    client: &Client,
    node: &str,
    id: &str,
    pipes: Option<(ChildStdout, ChildStderr)>,
    exits: &Receiver<Exit>,
) {
    let (sender, chunks) = mpsc::sync_channel(MAX_WAITING_CHUNKS);
    if let Some((stdout, stderr)) = pipes {
        read_into(sender.clone(), stdout, false);
        read_into(sender.clone(), stderr, true);
    }
    drop(sender);
    let (mut output, mut backoff) = (Output::default(), LoggingBackoff::new());
    loop {
        if output.chunks.is_empty() && output.exit.is_none() {
            match chunks.recv() {
                Ok(chunk) => output.chunks.push(chunk),
                Err(_) => output.exit = Some(exits.recv().unwrap_or_default()),
            }
        }
        let mut bytes: usize = output.chunks.iter().map(|chunk| chunk.base64.len()).sum();
        while bytes < MAX_OFFERED_BYTES
            && output.chunks.len() < MAX_OFFERED_CHUNKS
            && let Ok(chunk) = chunks.try_recv()
        {
            bytes += chunk.base64.len();
            output.chunks.push(chunk);
        }
        match client.offer_output(node, id, &output, TAKE_WAIT) {
            Ok(reply) => {
                let taken = reply.taken.get(node).copied().unwrap_or(0);
                if output.exit.is_some() && taken == u64::MAX {
                    return;
                }
                let count = taken.saturating_sub(output.first).min(output.chunks.len() as u64);
                output.chunks.drain(..count as usize);
                (output.first, backoff) = (output.first + count, LoggingBackoff::new());
                if count == 0 {
                    thread::sleep(NOTHING_TAKEN_PAUSE);
                }
            }
            Err(Error::Refused(problem)) if problem.status == 404 => {
                return chunks.iter().for_each(drop);
            }
            Err(error) => thread::sleep(backoff.pause_after("send output", &error)),
        }
    }
}

/// Chunks end with a line where they can, so that the lines of several nodes stay whole.
fn read_into(chunks: SyncSender<Chunk>, mut pipe: impl Read + AsFd + Send + 'static, stderr: bool) {
    let read = move || {
        let (mut held, mut buffer) = (Vec::new(), [0; CHUNK_BYTES]);
        loop {
            let count = pipe.read(&mut buffer).unwrap_or(0);
            held.extend(&buffer[..count]);
            let goes_on = |_: &usize| {
                count > 0
                    && poll(&mut [PollFd::new(pipe.as_fd(), PollFlags::POLLIN)], LINE_PATIENCE_MS)
                        == Ok(1)
            };
            let lines = held.iter().rposition(|&byte| byte == b'\n').map_or(0, |last| last + 1);
            let lines = Some(lines)
                .filter(|&lines| (1..MAX_HELD_BYTES).contains(&(held.len() - lines)))
                .filter(goes_on);
            let mut chunk = Chunk::default();
            (chunk.stderr, chunk.base64) =
                (stderr, BASE64_STANDARD.encode(held.drain(..lines.unwrap_or(held.len()))));
            if !chunk.base64.is_empty() && chunks.send(chunk).is_err() || count == 0 {
                return;
            }
        }
    };
    let _ = thread::Builder::new().spawn(read);
}
