//! `tightknit run`: allocates GPUs and runs a command once for each, here or on other nodes.
//!
//! The hidden subcommands `guard` and `task`, which a run starts, are here too.

mod remote;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use tightknit_agent::{Eligibility, Ending, GpuSource, LocalRun, VisibleGpus};
use tightknit_client::Container;
use tightknit_topology::{Reading, Topology};

use crate::args::{PlacementArgs, WeightsArg};
use crate::failure::Failure;
use crate::output::{self, counted, gpu_list, gpu_noun};
use crate::{input, process, service};
use remote::RemoteArgs;

#[derive(clap::Args)]
#[command(after_help = "Each rank gets torchrun's variables and those of its clique. \
                  The exit code is that of the rank that failed.")]
pub struct Args {
    /// How many GPUs each container has; a process starts for each
    #[arg(long, value_name = "K", allow_negative_numbers = true)]
    #[arg(aliases = ["nproc-per-node", "nproc_per_node"])]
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
    placement: PlacementArgs,
    /// Also take GPUs that other programs use, such as a desktop or an MPS server, if too few
    /// are idle
    #[arg(long, conflicts_with = "remote")]
    allow_busy: bool,
    /// The service to ask for the GPUs
    /// [default: $TIGHTKNIT_URL, or else none: they are locked on this machine]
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
    /// How long ranks that were told to stop may take
    /// [default: 30 after a signal, 5 after a failure]
    #[arg(long, value_name = "SECONDS")]
    #[arg(value_parser = clap::value_parser!(u64).range(..=86_400))]
    grace_seconds: Option<u64>,
    /// The program and its arguments
    #[arg(value_name = "COMMAND", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    remote: RemoteArgs,
}

pub fn run(args: Args) -> Result<(), Failure> {
    if args.remote.remote { run_on_nodes(args) } else { run_here(&args) }
}

/// Runs one node's part of a job, for its agent.
pub fn task() -> Result<(), Failure> {
    ending_to_result(tightknit_agent::run_task(process::this_program("guard"))?)
}

/// Cleans up the job of a `run` or a `task` that was killed.
pub fn guard() -> Result<(), Failure> {
    Ok(tightknit_agent::run_guard()?)
}

fn run_on_nodes(args: Args) -> Result<(), Failure> {
    let mut request =
        tightknit_agent::request_for(args.gpus, args.placement.policy(), args.placement.require());
    request.containers = Some(args.containers);
    request.node = args.node;
    request.user = service::default_user();
    request.queue = args.queue;
    request.priority = args.priority;

    let mut launch = args.remote.launch(args.command)?;
    launch.grace_seconds = args.grace_seconds.map(|seconds| seconds as u32);
    remote::run(&service::client(args.service.as_deref())?, request, &launch)
}

fn run_here(args: &Args) -> Result<(), Failure> {
    check_flags(args)?;
    let machine = read_machine(args)?;
    let mut eligibility = Eligibility::default();
    if let Some(machine) = &machine {
        output::warn_all(&VisibleGpus::inherited(&machine.topology).warnings);
        eligibility = Eligibility::of(machine);
    }
    eligibility.allow_busy = args.allow_busy;

    let source = gpu_source(args, machine.map(|machine| machine.topology))?;
    let mut run = LocalRun::new(source, args.gpus);
    run.eligibility = eligibility;
    run.containers = args.containers;
    run.grace = args.grace_seconds.map(Duration::from_secs);
    run.policy = args.placement.policy();
    run.require = args.placement.require();
    run.queue = args.queue.clone();
    run.priority = args.priority;
    run.user = service::default_user();

    let rank_command = || {
        let mut command = Command::new(&args.command[0]);
        command.args(&args.command[1..]);
        command
    };
    ending_to_result(run.run(rank_command, process::this_program("guard"), announce)?)
}

fn announce(container: &Container) {
    let ranks = counted(container.gpus.len(), "rank");
    let noun = gpu_noun(container.simulated);
    let gpus = gpu_list(&container.gpus);
    output::stderr_line("tightknit", format!("starting {ranks} on {noun} {gpus}"));
}

fn ending_to_result(ending: Ending) -> Result<(), Failure> {
    let message = match &ending {
        Ending::Succeeded => return Ok(()),
        Ending::Failed { rank, gpu, status, .. } => {
            format!("rank {rank} on GPU {gpu} ended with {status}")
        }
        _ => "a signal came before the ranks had started".into(),
    };
    Err(Failure::with_code(ending.code(), message))
}

/// Refuses the flags that are only for a run with a service, or only for one without.
fn check_flags(args: &Args) -> Result<(), Failure> {
    let has_service = args.service_url().is_some();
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

/// The simulated GPUs of `--topology`, or else this machine's. With a service there may be none.
fn read_machine(args: &Args) -> Result<Option<Reading>, Failure> {
    if let Some(path) = &args.topology {
        let topology = input::read_node(path)?.topology.into_simulated();
        return Ok(Some(topology.into()));
    }
    match tightknit_topology::discover() {
        Ok(reading) => {
            output::warn_all(&reading.warnings);
            Ok(Some(reading))
        }
        Err(_) if args.service_url().is_some() => Ok(None),
        Err(error) => Err(Failure::bad_input(error).with_hint(
            "to try it on simulated GPUs, pass any `nvidia-smi topo -m` output as --topology FILE",
        )),
    }
}

/// Who hands out the GPUs: the service if there is one, or else this machine's locks.
fn gpu_source(args: &Args, topology: Option<Topology>) -> Result<GpuSource, Failure> {
    let weights = args.weights.load()?;
    if let Some(url) = args.service_url() {
        if weights.is_some() {
            return Err(Failure::bad_input("the service has its own weights; leave --weights out"));
        }
        let node = args.node.clone().unwrap_or_else(process::host_name);
        return Ok(GpuSource::Service { url, node, topology });
    }
    let Some(mut topology) = topology else {
        return Err(Failure::bad_input("this machine has no GPU; pass --topology FILE"));
    };
    if let Some(weights) = weights {
        topology = topology.with_weights(&weights);
    }
    Ok(GpuSource::Machine(topology))
}

impl Args {
    fn service_url(&self) -> Option<String> {
        service::url(self.service.as_deref())
    }
}
