//! `tightknit run`: allocates GPUs and runs a command once for each, here or on other nodes.
//!
//! The hidden subcommand `guard`, which a run starts, is here too.

mod remote;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use tightknit_agent::{Eligibility, Ending, GpuSource, LocalRun, VisibleGpus};
use tightknit_client::{self as wire, Container, Per};
use tightknit_scheduler::{Policy, Require};
use tightknit_topology::{Reading, Topology};

use crate::args::{CONDITION_HELP, PerArg, RequestArgs, WeightsArg};
use crate::failure::Failure;
use crate::output::{self, counted, gpu_list, gpu_noun};
use crate::{input, process, service};
use remote::RemoteArgs;

#[derive(clap::Args)]
#[command(after_help = format!(
    "Each rank gets torchrun's variables and those of its clique. The exit code is that of the rank \
     that failed. Without --remote, all containers are on this machine, and --node is its name at \
     the service [default: its host name].\n\n{CONDITION_HELP}"
))]
pub struct Args {
    #[command(flatten)]
    request: RequestArgs,
    /// Wait in the service's queue if nothing fits now
    #[arg(long)]
    wait: bool,
    #[command(flatten)]
    per: PerArg,
    /// Simulated GPUs to stand in for this machine's: any file that `topo` reads
    #[arg(long, value_name = "FILE")]
    topology: Option<PathBuf>,
    #[command(flatten)]
    weights: WeightsArg,
    /// Also take GPUs that other programs use, such as a desktop or an MPS server, if too few
    /// are idle
    #[arg(long, conflicts_with = "remote")]
    allow_busy: bool,
    /// The service to ask for the GPUs
    /// [default: $TIGHTKNIT_URL, or else none: they are locked on this machine]
    #[arg(long, value_name = "URL")]
    service: Option<String>,
    /// How long ranks that were told to stop may take, unless a notice sets that
    /// [default: 30 after a signal, 5 after a failure]
    #[arg(long, value_name = "SECONDS")]
    #[arg(value_parser = clap::value_parser!(u32).range(..=86_400))]
    grace_seconds: Option<u32>,
    /// The program and its arguments
    #[arg(value_name = "COMMAND", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    remote: RemoteArgs,
}

pub fn run(args: Args) -> Result<(), Failure> {
    if args.remote.remote { remote::run(args) } else { run_here(&args) }
}

/// Cleans up the job of a `run` that was killed.
pub fn guard() -> Result<(), Failure> {
    Ok(tightknit_agent::run_guard()?)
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
    let mut request = args.request.request()?;
    if args.wait {
        request.wait = Some(true);
    }
    let mut run = LocalRun::new(source, request.gpus);
    run.eligibility = eligibility;
    run.containers = request.containers.unwrap_or(1);
    run.is_per_container = args.per.per() == Per::Container;
    run.grace = args.grace_seconds.map(|seconds| Duration::from_secs(seconds.into()));
    if request.policy == Some(wire::Policy::Spread) {
        run.policy = Policy::Spread;
    }
    run.require =
        request.require.as_ref().and_then(|require| require.links).map(|links| match links {
            wire::Require::Socket => Require::Socket,
            _ => Require::Nvlink,
        });
    run.request = Some(request);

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
    match ending.problem() {
        None => Ok(()),
        Some(problem) => Err(Failure::with_code(ending.code(), problem)),
    }
}

/// Refuses the flags that are only for a run with a service, or only for one without.
fn check_flags(args: &Args) -> Result<(), Failure> {
    let has_service = args.service_url().is_some();
    let problem = if args.request.resources.are_given() {
        "only an agent runs a job with cores, memory or a part of a GPU; add --remote"
    } else if has_service && args.allow_busy {
        "a service never grants a busy GPU; leave --allow-busy out, or run without the service"
    } else if !has_service && args.request.node.is_some() {
        "--node is this machine's name at a service; add --service"
    } else if !has_service && (args.wait || args.request.needs_service()?) {
        "only a service has queues and priorities, time limits, and conditions other than nvlink \
         and socket; add --service"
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
        let node = args.request.node.clone().unwrap_or_else(process::host_name);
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
