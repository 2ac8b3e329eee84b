//! The two threads that talk to the service during a remote run. One prints the nodes' output, and
//! the other renews the lease and watches the allocation.

use std::io::{self, Write};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use tightknit_client::shared::retry_transient;
use tightknit_client::{Allocation, Chunk, Client, Error as CallError, Exit, State, Taken};

/// The count of a node's taken chunks that says that its exit has been taken too.
pub(crate) const EXIT_TAKEN: u64 = u64::MAX;

const RENEW_INTERVAL: Duration = Duration::from_secs(5);
/// How long the service may hold a request for output open.
const OUTPUT_LONG_POLL: Duration = Duration::from_secs(5);
/// A run outlives an outage of the service of up to this length.
const MAX_OUTAGE: Duration = Duration::from_secs(600);
const MAX_QUEUED_UPDATES: usize = 64;

/// What the threads tell the run.
pub(super) enum Update {
    /// A node's launcher has ended, and all its output has been printed.
    NodeExited { node: String, exit: Exit },
    /// The allocation's current state.
    Allocation(Box<Allocation>),
    /// One of the threads cannot go on.
    WatchFailed { cause: String },
}

/// Starts both threads. They run until they fail, or until an update has no receiver.
pub(super) fn start(client: &Client, allocation_id: &str) -> io::Result<Receiver<Update>> {
    let (sender, updates) = mpsc::sync_channel(MAX_QUEUED_UPDATES);
    for watch in [print_output, renew_lease] {
        let client = client.clone();
        let allocation_id = allocation_id.to_owned();
        let sender = sender.clone();
        thread::Builder::new().spawn(move || {
            if let Err(cause) = watch(&client, &allocation_id, &sender) {
                let _ = sender.send(Update::WatchFailed { cause });
            }
        })?;
    }
    Ok(updates)
}

fn renew_lease(client: &Client, id: &str, updates: &SyncSender<Update>) -> Result<(), String> {
    let mut allocation = retry_through_outage(|| client.allocation(id))?;
    loop {
        if updates.send(Update::Allocation(Box::new(allocation.clone()))).is_err() {
            return Ok(());
        }
        if allocation.state == State::Granted {
            // If the renewal fails, the allocation's next state says why.
            let _ = client.renew(id);
        }
        allocation = retry_through_outage(|| client.await_change(&allocation, RENEW_INTERVAL))?;
    }
}

fn print_output(client: &Client, id: &str, updates: &SyncSender<Update>) -> Result<(), String> {
    let mut taken = Taken::default();
    let mut stdout = SharedStream::new(io::stdout());
    let mut stderr = SharedStream::new(io::stderr());
    loop {
        let outputs = retry_through_outage(|| client.read_output(id, &taken, OUTPUT_LONG_POLL))?;
        for (node, output) in outputs.nodes {
            let taken_count = taken.taken.entry(node.clone()).or_default();
            // An agent offers a chunk again until it hears that the chunk was taken.
            let repeated = taken_count.saturating_sub(output.first);
            for chunk in output.chunks.iter().skip(repeated.try_into().unwrap_or(usize::MAX)) {
                let printed = if chunk.stderr {
                    stderr.print(&node, chunk)
                } else {
                    stdout.print(&node, chunk)
                };
                printed.map_err(|error| format!("cannot write the ranks' output: {error}"))?;
            }
            *taken_count = output.end().max(*taken_count);
            if let Some(exit) = output.exit {
                *taken_count = EXIT_TAKEN;
                if updates.send(Update::NodeExited { node, exit }).is_err() {
                    return Ok(());
                }
            }
        }
    }
}

/// An output stream that several nodes share.
struct SharedStream<W> {
    writer: W,
    /// The node whose line has begun and not ended.
    open_line: Option<String>,
}

impl<W: Write> SharedStream<W> {
    fn new(writer: W) -> Self {
        Self { writer, open_line: None }
    }

    /// Prints a node's chunk. Another node's open line is ended first.
    fn print(&mut self, node: &str, chunk: &Chunk) -> io::Result<()> {
        let mut bytes = BASE64_STANDARD.decode(&chunk.base64).unwrap_or_default();
        if self.open_line.as_deref().is_some_and(|owner| owner != node) {
            bytes.insert(0, b'\n');
        }
        self.open_line = if bytes.ends_with(b"\n") { None } else { Some(node.into()) };
        self.writer.write_all(&bytes)?;
        self.writer.flush()
    }
}

/// Repeats a call through an outage of the service, and warns the user once. The error says why
/// the run cannot go on.
fn retry_through_outage<T>(call: impl FnMut() -> Result<T, CallError>) -> Result<T, String> {
    let mut has_warned = false;
    let outcome = retry_transient(MAX_OUTAGE, call, |error| {
        if !has_warned {
            has_warned = true;
            let _ = writeln!(io::stderr(), "warning: {error}; the job goes on");
        }
        true
    });
    outcome.map_err(|error| match &error {
        CallError::Refused(problem) if problem.status == 404 => {
            "the allocation has been released, or is not in a backup that was restored".into()
        }
        CallError::Refused(problem) if !error.is_transient() => problem.detail.clone(),
        _ => format!("{error}; the job stops when its lease runs out"),
    })
}
