use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use tightknit_agent::{Eligibility, Ending, Job, Venue};
use tightknit_client::Container;
use tightknit_topology::{Reading, Topology};

use super::run_remote::RemoteArgs;
use crate::failure::Failure;
use crate::input::{self, WeightsArg};
use crate::output::{self, counted, gpu_list};
use crate::service;
use crate::wishes::Wishes;

#[derive(clap::Args)]
#[command(
    after_help = "Each rank gets torchrun's variables and those of its clique. The exit code is that of the rank that failed."
)]
pub struct Args {
    /// How many GPUs each container has; a process starts for each
    #[arg(long, value_name = "K", allow_negative_numbers = true, aliases = ["nproc-per-node", "nproc_per_node"])]
    gpus: usize,
    /// How many containers, all on this machine unless --remote; each sees only its own GPUs
    #[arg(long, value_name = "N", default_value_t = 1, allow_negative_numbers = true)]
    containers: usize,
    /// Simulated GPUs to stand in for this machine's: any file that `topo` reads
    #[arg(long, value_name = "FILE")]
    topology: Option<PathBuf>,
    #[command(flatten)]
    weights: WeightsArg,
    #[command(flatten)]
    wishes: Wishes,
    /// Also take GPUs that other programs use, such as a desktop or an MPS server, if too few are idle
    #[arg(long, conflicts_with = "remote")]
    allow_busy: bool,
    /// The service to ask for the GPUs [default: $TIGHTKNIT_URL, or else none: they are locked on this machine]
    #[arg(long, value_name = "URL")]
    service: Option<String>,
    /// This machine's name at the service [default: its host name]
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// The queue at the service [default: default]
    #[arg(long, value_name = "NAME")]
    queue: Option<String>,
    /// The priority within that queue [default: 0]
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    priority: Option<i32>,
    /// How long ranks that were told to stop may take [default: 30 after a signal, 5 after a failure]
    #[arg(long, value_name = "SECONDS", value_parser = clap::value_parser!(u64).range(..=86_400))]
    grace_seconds: Option<u64>,
    /// The program and its arguments
    #[arg(value_name = "COMMAND", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    remote: RemoteArgs,
}

pub fn run(args: Args) -> Result<(), Failure> {
    if args.remote.remote {
        let mut request =
            tightknit_agent::request_for(args.gpus, args.wishes.policy(), args.wishes.require());
        (request.containers, request.node, request.user) =
            (Some(args.containers), args.node, service::user());
        (request.queue, request.priority) = (args.queue, args.priority);
        return args.remote.run(args.service.as_deref(), request, args.command, args.grace_seconds);
    }
    check_options(&args)?;
    let machine = read_machine(&args)?;
    let mut eligibility = Eligibility::default();
    if let Some(machine) = &machine {
        input::warn_of_visible_gpus(&machine.topology);
        eligibility = Eligibility::of(machine);
    }
    eligibility.allow_busy = args.allow_busy;
    let mut job = Job::new(venue(&args, machine.map(|machine| machine.topology))?, args.gpus);
    job.eligibility = eligibility;
    (job.containers, job.grace) = (args.containers, args.grace_seconds.map(Duration::from_secs));
    (job.policy, job.require) = (args.wishes.policy(), args.wishes.require());
    (job.queue, job.priority, job.user) = (args.queue.clone(), args.priority, service::user());
    let command = || {
        let mut command = Command::new(&args.command[0]);
        command.args(&args.command[1..]);
        command
    };
    let announce = |Container { gpus, simulated, .. }: &Container| {
        let list = gpu_list(gpus);
        let kind = if *simulated { "simulated GPU" } else { "GPU" };
        output::remark(
            "tightknit",
            format!("starting {} on {kind} {list}", counted(gpus.len(), "rank")),
        );
    };
    verdict(job.run(command, super::this_program("guard"), announce)?)
}

/// Runs one node's part of a job, for its agent.
pub fn task() -> Result<(), Failure> {
    verdict(tightknit_agent::run_task(super::this_program("guard"))?)
}

fn verdict(ending: Ending) -> Result<(), Failure> {
    match ending {
        Ending::Succeeded => Ok(()),
        ending @ Ending::Failed { rank, gpu, status, .. } => Err(Failure::with_code(
            ending.code(),
            format!("rank {rank} on GPU {gpu} ended with {status}"),
        )),
        ending => {
            Err(Failure::with_code(ending.code(), "a signal came before the ranks had started"))
        }
    }
}

/// The simulated GPUs of `--topology`, or else this machine's. With a service there may be none.
fn read_machine(args: &Args) -> Result<Option<Reading>, Failure> {
    if let Some(path) = &args.topology {
        return Ok(Some(input::read_node(path)?.topology.into_simulated().into()));
    }
    let has_service = service::url(args.service.as_deref()).is_some();
    match tightknit_topology::discover() {
        Ok(reading) => {
            input::warn(&reading.warnings);
            Ok(Some(reading))
        }
        Err(_) if has_service => Ok(None),
        Err(error) => Err(Failure::bad_input(format!(
            "{error}; to try it on simulated GPUs, pass any `nvidia-smi topo -m` output as \
             --topology FILE"
        ))),
    }
}

/// Refuses the options that are only for a run with a service, or only for one without.
fn check_options(args: &Args) -> Result<(), Failure> {
    let has_service = service::url(args.service.as_deref()).is_some();
    let problem = if has_service && args.allow_busy {
        "a service never grants a busy GPU; leave --allow-busy out, or run without the service"
    } else if !has_service && args.node.is_some() {
        "--node is this machine's name at a service; add --service"
    } else if !has_service && (args.queue.is_some() || args.priority.is_some()) {
        "only a service has queues and priorities; add --service"
    } else {
        return Ok(());
    };
    Err(Failure::bad_input(problem))
}

fn venue(args: &Args, topology: Option<Topology>) -> Result<Venue, Failure> {
    let weights = args.weights.load()?;
    match (service::url(args.service.as_deref()), topology, weights) {
        (Some(_), _, Some(_)) => {
            Err(Failure::bad_input("the service has its own weights; leave --weights out"))
        }
        (Some(url), topology, None) => {
            Ok(Venue::Service(url, args.node.clone().unwrap_or_else(super::host_name), topology))
        }
        (None, Some(topology), Some(weights)) => {
            Ok(Venue::Machine(topology.with_weights(&weights)))
        }
        (None, Some(topology), None) => Ok(Venue::Machine(topology)),
        (None, None, _) => Err(Failure::bad_input("this machine has no GPU; pass --topology FILE")),
    }
}
