//! Reads the output of a job's attempt from the service's relay, through any outage.

use std::io::{self, Write};
use std::thread;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use tightknit_client::shared::OpenLine;
use tightknit_client::{Client, Job, LogRequest};

use crate::failure::Failure;
use crate::service::through_outage;

/// The pause before asking again, after a stream that brought nothing.
const RECONNECT_PAUSE: Duration = Duration::from_millis(250);

/// Some output of one node.
pub(super) struct Piece<'a> {
    pub node: &'a str,
    pub is_stderr: bool,
    pub bytes: Vec<u8>,
}

pub(super) enum ReadError {
    Service(Failure),
    Write(io::Error),
}

impl From<ReadError> for Failure {
    fn from(error: ReadError) -> Self {
        match error {
            ReadError::Service(failure) => failure,
            ReadError::Write(error) => {
                Self::failed(format!("cannot write the job's output: {error}"))
            }
        }
    }
}

/// Gives `write` the output of one attempt so far, or with `follow`, until its tasks have ended.
pub(super) fn read_attempt(
    client: &Client,
    job: &Job,
    attempt: usize,
    follow: bool,
    mut write: impl FnMut(Piece) -> io::Result<()>,
) -> Result<(), ReadError> {
    let node_count = job.attempts.get(attempt).map_or(0, |attempt| attempt.nodes.len());
    let mut request = LogRequest::default();
    request.attempt = Some(attempt);
    request.follow = follow;
    loop {
        let events = through_outage(|| client.stream_output(&job.id, &request));
        let mut has_heard = false;
        for event in events.map_err(|error| ReadError::Service(error.into()))? {
            has_heard = true;
            for chunk in event.batch.chunks {
                let bytes = BASE64_STANDARD.decode(chunk.base64).unwrap_or_default();
                let piece = Piece { node: &event.node, is_stderr: chunk.stderr, bytes };
                write(piece).map_err(ReadError::Write)?;
            }
            request.offsets.insert(event.node.clone(), event.batch.next_offset);
            if event.batch.finished {
                request.finished.insert(event.node);
            }
        }
        if request.finished.len() >= node_count {
            return Ok(());
        }
        if !has_heard {
            thread::sleep(RECONNECT_PAUSE);
        }
    }
}

/// An output that several nodes share.
pub(super) struct SharedStream<W> {
    writer: W,
    open_line: OpenLine,
}

impl<W: Write> SharedStream<W> {
    pub fn new(writer: W) -> Self {
        Self { writer, open_line: OpenLine::default() }
    }

    pub fn write(&mut self, piece: Piece) -> io::Result<()> {
        self.writer.write_all(&self.open_line.continued_by(piece.node, piece.bytes))?;
        self.writer.flush()
    }

    pub fn into_writer(self) -> W {
        self.writer
    }
}
