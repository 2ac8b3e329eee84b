//! `tightknit logs`: prints a job's output, and may follow it through its attempts.

use std::io::{self, ErrorKind};
use std::time::Duration;

use serde_json::json;
use tightknit_client::{Client, Job};

use super::output::{Piece, ReadError, SharedStream, read_attempt};
use crate::args::ServiceArgs;
use crate::failure::Failure;
use crate::output::{self, Format, counted};
use crate::service::through_outage;

const POLL_TIME: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Args {
    /// A job such as 17, or a job of an array such as 17_3
    id: String,
    /// Keep printing new output, through later attempts too, until the job has ended
    #[arg(long, short)]
    follow: bool,
    /// The attempt, from 0 [default: the last]
    #[arg(long, value_name = "N")]
    attempt: Option<usize>,
    #[command(flatten)]
    service: ServiceArgs,
}

pub fn run(args: Args) -> Result<(), Failure> {
    let client = args.service.client()?;
    let job = client.job(&args.id)?;
    let count = job.attempts.len();
    // The service says what is wrong with an array's id, or with the number of an attempt.
    if job.array.is_some() || args.attempt.is_some_and(|attempt| attempt >= count) {
        client.logs(&job.id, args.attempt)?;
    }
    let first = args.attempt.unwrap_or(count.saturating_sub(1));
    let outcome = if args.follow {
        follow(&client, job, first, args.service.format)
    } else {
        print_so_far(&client, &job, first, args.service.format)
    };
    match outcome {
        // A reader such as `head` may leave once it has enough.
        Err(ReadError::Write(error)) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        outcome => Ok(outcome?),
    }
}

fn print_so_far(
    client: &Client,
    job: &Job,
    attempt: usize,
    format: Format,
) -> Result<(), ReadError> {
    let has_started = !job.attempts.is_empty();
    if !has_started {
        output::stderr_line("tightknit", not_started(job));
    }
    match format {
        Format::Table if has_started => {
            let mut stdout = SharedStream::new(io::stdout());
            read_attempt(client, job, attempt, false, |piece| stdout.write(piece))
        }
        Format::Table => Ok(()),
        Format::Json => {
            let mut text = SharedStream::new(Vec::new());
            if has_started {
                read_attempt(client, job, attempt, false, |piece| text.write(piece))?;
            }
            print_json(job, attempt, &text.into_writer()).map_err(ReadError::Write)
        }
    }
}

fn follow(client: &Client, mut job: Job, first: usize, format: Format) -> Result<(), ReadError> {
    let mut stdout = SharedStream::new(io::stdout());
    for attempt in first.. {
        if job.attempts.is_empty() {
            output::stderr_line("tightknit", not_started(&job));
        }
        while job.attempts.len() <= attempt && job.ended_ms.is_none() {
            let changed = through_outage(|| client.await_job_change(&job, POLL_TIME));
            job = changed.map_err(|error| ReadError::Service(error.into()))?;
        }
        if job.attempts.len() <= attempt {
            break;
        }
        if attempt > first {
            let reason = job.attempts[attempt - 1].reason.as_deref().unwrap_or_default();
            let ended = counted(attempt, "attempt");
            output::stderr_line("tightknit", format!("running again after {ended}: {reason}"));
        }
        let write = |piece: Piece| match format {
            Format::Table => stdout.write(piece),
            Format::Json => print_json(&job, attempt, &piece.bytes),
        };
        read_attempt(client, &job, attempt, true, write)?;
    }
    Ok(())
}

fn not_started(job: &Job) -> String {
    format!("job {} has not started: {}", job.id, job.reason.as_deref().unwrap_or("it is queued"))
}

fn print_json(job: &Job, attempt: usize, bytes: &[u8]) -> io::Result<()> {
    let text = String::from_utf8_lossy(bytes);
    output::stream_json(&json!({"id": job.id, "attempt": attempt, "text": text}))
}
