use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use tightknit_agent::{Ending, Job, Venue};
use tightknit_client::Container;
use tightknit_topology::Topology;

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
    let mut job = Job::new(venue(&args)?, args.gpus);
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

fn venue(args: &Args) -> Result<Venue, Failure> {
    let simulated = args.topology.as_deref().map(input::read_node).transpose()?;
    let simulated = simulated.map(|reading| reading.topology.into_simulated());
    let weights = args.weights.load()?;
    let Some(url) = service::url(args.service.as_deref()) else {
        if args.node.is_some() {
            return Err(Failure::bad_input(
                "--node is this machine's name at a service; add --service",
            ));
        }
        if args.queue.is_some() || args.priority.is_some() {
            return Err(Failure::bad_input(
                "only a service has queues and priorities; add --service",
            ));
        }
        let topology = simulated.map_or_else(discover, Ok)?;
        return Ok(Venue::Machine(weights.iter().fold(topology, Topology::with_weights)));
    };
    if weights.is_some() {
        return Err(Failure::bad_input("the service has its own weights; leave --weights out"));
    }

    let topology = simulated.or_else(|| Some(tightknit_topology::discover().ok()?.topology));
    Ok(Venue::Service(url, args.node.clone().unwrap_or_else(super::host_name), topology))
}

fn discover() -> Result<Topology, Failure> {
    let hint =
        "to try it on simulated GPUs, pass any `nvidia-smi topo -m` output as --topology FILE";
    let reading = tightknit_topology::discover()
        .map_err(|error| Failure::bad_input(format!("{error}; {hint}")))?;
    input::warn(&reading.warnings);
    Ok(reading.topology)
}
