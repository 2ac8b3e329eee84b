//! `tightknit allocate`: asks the service for GPUs, and may wait for the grant.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use tightknit_client::{Allocation, AllocationRequest, Client, Conditions, Policy, State};

use super::text;
use crate::args::ServiceArgs;
use crate::failure::Failure;
use crate::{output, process, service};

/// The length of each long poll. It is short, since a signal is noticed only between two polls.
const POLL_TIME: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
#[command(after_help = "\
A CONDITION is one of these. Repeat the flag, or give a comma-separated list.
  nvlink, socket      each container's GPUs are connected over NVLink, or share a socket
                      (--require only)
  node, rack, spine   all GPUs lie within this level, or a tighter one; also level=nvlink
  model=H100          the model's name has these words
  memory-mib=80000    each GPU has at least this much memory
  near-nic            each GPU reaches a NIC through PCIe switches alone
  label:NAME=VALUE    the nodes have this label")]
pub struct Args {
    /// How many GPUs each container has
    #[arg(long, value_name = "K", allow_negative_numbers = true)]
    gpus: usize,
    /// How many containers, all or nothing
    #[arg(long, value_name = "N", default_value_t = 1, allow_negative_numbers = true)]
    containers: usize,
    /// The queue [default: default]
    #[arg(long, value_name = "NAME")]
    queue: Option<String>,
    /// Who owns the allocation [default: the token's name, or else $USER]
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// Within a queue, a higher priority is served first [default: 0]
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    priority: Option<i32>,
    /// Refuse any placement that does not meet this condition
    #[arg(long, value_name = "CONDITION", value_delimiter = ',')]
    require: Vec<String>,
    /// Prefer a placement that meets this condition
    #[arg(long, value_name = "CONDITION", value_delimiter = ',')]
    prefer: Vec<String>,
    /// Let a gang have GPUs of several models
    #[arg(long)]
    mix_models: bool,
    /// Let a gang have nodes of several zones, if no one zone holds it
    #[arg(long)]
    span_zones: bool,
    /// Use only this node
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// Whether to take the cheapest set or the costliest within each node
    #[arg(long, ignore_case = true, value_parser = ["pack", "spread"], default_value = "pack")]
    policy: String,
    /// Wait in the queue if nothing fits now, and return at once
    #[arg(long)]
    wait: bool,
    /// Wait in the queue and return when granted; after this long, or on Ctrl-C, leave it and fail
    #[arg(long, value_name = "SECONDS", conflicts_with = "dry_run")]
    until_granted: Option<u32>,
    /// Wait in the queue this long for an ideal set, and then take the best there is
    #[arg(long, value_name = "SECONDS")]
    hold_out_seconds: Option<u32>,
    /// Expire this long after the grant; only such a job can backfill [default: the queue's limit]
    #[arg(long, value_name = "SECONDS")]
    max_run_seconds: Option<u32>,
    /// Expire unless renewed this often
    #[arg(long, value_name = "SECONDS")]
    ttl_seconds: Option<u32>,
    /// Repeating the command with the same key gives the same allocation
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
    let request = build_request(&args)?;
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

fn build_request(args: &Args) -> Result<AllocationRequest, Failure> {
    let mut request = AllocationRequest::new(args.gpus);
    request.containers = Some(args.containers);
    request.node = args.node.clone();
    request.queue = args.queue.clone();
    request.priority = args.priority;
    request.user = args.user.clone().or_else(service::default_user);
    request.require = parse_conditions("--require", &args.require)?;
    request.prefer = parse_conditions("--prefer", &args.prefer)?;
    if request.prefer.as_ref().is_some_and(|prefer| prefer.links.is_some()) {
        return Err(Failure::bad_input(
            "the best links are always preferred; to prefer one NVLink domain, give level=nvlink",
        ));
    }
    request.mix_models = Some(args.mix_models);
    request.span_zones = args.span_zones.then_some(true);
    if args.policy.eq_ignore_ascii_case("spread") {
        request.policy = Some(Policy::Spread);
    }
    request.wait =
        Some(args.wait || args.until_granted.is_some() || args.hold_out_seconds.is_some());
    request.hold_out_seconds = args.hold_out_seconds;
    request.max_run_seconds = args.max_run_seconds;
    request.ttl_seconds = args.ttl_seconds;
    Ok(request)
}

fn parse_conditions(flag: &str, words: &[String]) -> Result<Option<Conditions>, Failure> {
    if words.is_empty() {
        return Ok(None);
    }
    match tightknit_client::shared::conditions(words.iter().map(String::as_str)) {
        Ok(conditions) => Ok(Some(conditions)),
        Err(problem) => Err(Failure::bad_input(format!("{flag} {problem}"))),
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
