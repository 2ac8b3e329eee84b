use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use tightknit_client::{Allocation, AllocationRequest, Client, Conditions, Policy, State};

use super::text;
use crate::failure::Failure;
use crate::output;
use crate::service::{self, Remote};

/// A signal is noticed between two long polls.
const POLL_TIME: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
#[command(after_help = "\
A CONDITION is one of these. Repeat the flag, or part them with commas.
  nvlink, socket      each container's GPUs are connected over NVLink, or share a socket (--require only)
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
    /// Whose it is [default: the token's name, or else $USER]
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// Within a queue, a higher priority is served first [default: 0]
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    priority: Option<i32>,
    /// Refuse any place without this
    #[arg(long, value_name = "CONDITION", value_delimiter = ',')]
    require: Vec<String>,
    /// Take this if it can be had
    #[arg(long, value_name = "CONDITION", value_delimiter = ',')]
    prefer: Vec<String>,
    /// Let a gang have GPUs of several models
    #[arg(long)]
    mix_models: bool,
    /// The one node that will do
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// Which end of the cost scale to take within each node
    #[arg(long, ignore_case = true, value_parser = ["pack", "spread"], default_value = "pack")]
    policy: String,
    /// Join the line if nothing fits now, and return at once
    #[arg(long)]
    wait: bool,
    /// Join the line and stay until granted; after this long, or on Ctrl-C, leave it and fail
    #[arg(long, value_name = "SECONDS", conflicts_with = "dry_run")]
    until_granted: Option<u32>,
    /// Join the line, and wait this long for an ideal set before taking the best there is
    #[arg(long, value_name = "SECONDS")]
    hold_out_seconds: Option<u32>,
    /// Expire this long after the grant; only such a job can backfill
    #[arg(long, value_name = "SECONDS")]
    max_run_seconds: Option<u32>,
    /// Expire unless renewed this often
    #[arg(long, value_name = "SECONDS")]
    ttl_seconds: Option<u32>,
    /// Repeating the command with the same key gives the same allocation
    #[arg(long, value_name = "TEXT", conflicts_with = "dry_run")]
    key: Option<String>,
    /// Say what would happen, and allocate nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    remote: Remote,
}

pub fn run(args: Args) -> Result<(), Failure> {
    let (client, request) = (args.remote.client()?, request(&args)?);
    let allocation = match args.until_granted {
        _ if args.dry_run => client.dry_run(&request)?,
        Some(seconds) => {
            let is_interrupted = crate::commands::catch_signals(&[SIGINT, SIGTERM, SIGHUP])?;
            until_granted(
                &client,
                client.allocate(&request, args.key.as_deref())?,
                seconds,
                &is_interrupted,
            )?
        }
        None => client.allocate(&request, args.key.as_deref())?,
    };
    text::show(&allocation, args.remote.format)?;
    match allocation.state {
        State::Granted | State::Queued => Ok(()),
        state => Err(Failure::failed(format!(
            "allocation {} is {}; ask again, with a new --key if you gave one",
            allocation.id,
            output::word(state)
        ))),
    }
}

fn request(args: &Args) -> Result<AllocationRequest, Failure> {
    let mut request = AllocationRequest::new(args.gpus);
    (request.containers, request.node) = (Some(args.containers), args.node.clone());
    (request.queue, request.priority) = (args.queue.clone(), args.priority);
    request.user = args.user.clone().or_else(service::user);
    request.require = conditions("--require", &args.require)?;
    request.prefer = conditions("--prefer", &args.prefer)?;
    if request.prefer.as_ref().is_some_and(|prefer| prefer.links.is_some()) {
        return Err(Failure::bad_input(
            "the best links are always preferred; to prefer one NVLink domain, give level=nvlink",
        ));
    }
    request.mix_models = Some(args.mix_models);
    request.policy = args.policy.eq_ignore_ascii_case("spread").then_some(Policy::Spread);
    request.wait = Some(args.wait || args.until_granted.or(args.hold_out_seconds).is_some());
    (request.hold_out_seconds, request.max_run_seconds) =
        (args.hold_out_seconds, args.max_run_seconds);
    request.ttl_seconds = args.ttl_seconds;
    Ok(request)
}

fn conditions(flag: &str, words: &[String]) -> Result<Option<Conditions>, Failure> {
    let conditions = tightknit_client::shared::conditions(words.iter().map(String::as_str));
    let conditions =
        conditions.map_err(|problem| Failure::bad_input(format!("{flag} {problem}")))?;
    Ok((!words.is_empty()).then_some(conditions))
}

/// A request that is given up is released, so that it is never granted to nobody.
fn until_granted(
    client: &Client,
    mut allocation: Allocation,
    seconds: u32,
    is_interrupted: &AtomicBool,
) -> Result<Allocation, Failure> {
    let (start, mut told) = (Instant::now(), None);
    while allocation.state == State::Queued {
        if std::mem::replace(&mut told, allocation.position) != allocation.position {
            output::remark(
                "waiting",
                format!("{}, {}", allocation.id, text::place_in_line(&allocation)),
            );
        }
        if is_interrupted.load(Relaxed) || start.elapsed().as_secs() >= seconds.into() {
            let Allocation { id, reason, .. } = allocation;
            client.release(&id).map_err(|error| {
                Failure::from(error).about(format!("allocation {id} may still be in line"))
            })?;
            let waited = start.elapsed().as_secs();
            return Err(Failure::failed(format!(
                "left the line after {waited} s: {}",
                reason.unwrap_or_default()
            )));
        }
        // A service that restarts keeps the line.
        let changed = client.await_change(&allocation, POLL_TIME);
        allocation = changed.inspect_err(|_| std::thread::sleep(POLL_TIME)).unwrap_or(allocation);
    }
    Ok(allocation)
}
