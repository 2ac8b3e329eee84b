//! `tightknit allocate`: asks the service for GPUs, and may wait for the grant.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use tightknit_client::{Allocation, Client, State};

use super::text;
use crate::args::{CONDITION_HELP, RequestArgs, ServiceArgs};
use crate::failure::Failure;
use crate::{output, process};

/// The length of each long poll. It is short, since a signal is noticed only between two polls.
const POLL_TIME: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
#[command(after_help = CONDITION_HELP)]
pub struct Args {
    #[command(flatten)]
    request: RequestArgs,
    /// Wait in the queue if nothing fits now, and return at once
    #[arg(long)]
    wait: bool,
    /// Wait in the queue and return when granted; after this long, or on Ctrl-C, leave it and fail
    #[arg(long, value_name = "SECONDS", conflicts_with = "dry_run")]
    until_granted: Option<u32>,
    /// An idempotency key: repeating the command with it gives the same allocation
    #[arg(long, value_name = "TEXT", conflicts_with = "dry_run")]
    key: Option<String>,
    /// Say what would happen, and allocate nothing; with --wait, also whom it would preempt
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    service: ServiceArgs,
}

pub fn run(args: Args) -> Result<(), Failure> {
    let client = args.service.client()?;
    let mut request = args.request.request()?;
    if args.wait || args.until_granted.is_some() {
        request.wait = Some(true);
    }
    let allocation = if args.dry_run {
        client.dry_run(&request)?
    } else if let Some(seconds) = args.until_granted {
        let is_interrupted = process::catch_signals(&[SIGINT, SIGTERM, SIGHUP])?;
        let allocation = client.allocate(&request, args.key.as_deref())?;
        wait_for_grant(&client, allocation, Duration::from_secs(seconds.into()), &is_interrupted)?
    } else {
        client.allocate(&request, args.key.as_deref())?
    };
    text::print(&allocation, args.service.format)?;
    match allocation.state {
        State::Granted | State::Queued => Ok(()),
        state => Err(Failure::failed(format!(
            "allocation {} is {}; ask again, with a new --key if you gave one",
            allocation.id,
            output::json_name(state)
        ))),
    }
}

/// Polls until the allocation has left the queue, and prints each change of its position.
fn wait_for_grant(
    client: &Client,
    mut allocation: Allocation,
    time_limit: Duration,
    is_interrupted: &AtomicBool,
) -> Result<Allocation, Failure> {
    let start = Instant::now();
    let mut printed_position = None;
    while allocation.state == State::Queued {
        if allocation.position != printed_position {
            let position = text::location(&allocation);
            let reason = allocation.reason.as_deref().unwrap_or_default();
            output::stderr_line("waiting", format!("{}, {position}: {reason}", allocation.id));
            printed_position = allocation.position;
        }
        if is_interrupted.load(Relaxed) || start.elapsed() >= time_limit {
            return Err(give_up(client, allocation, start));
        }
        match client.await_change(&allocation, POLL_TIME) {
            Ok(changed) => allocation = changed,
            // The service may be restarting, and keeps its queue if so.
            Err(_) => std::thread::sleep(POLL_TIME),
        }
    }
    Ok(allocation)
}

/// Releases a queued allocation, which would otherwise be granted with nobody to use it.
fn give_up(client: &Client, allocation: Allocation, start: Instant) -> Failure {
    let id = allocation.id;
    if let Err(error) = client.release(&id) {
        return Failure::from(error).with_context(format!("allocation {id} may still be in line"));
    }
    let seconds = start.elapsed().as_secs();
    let reason = allocation.reason.unwrap_or_default();
    Failure::failed(format!("left the line after {seconds} s: {reason}"))
}
