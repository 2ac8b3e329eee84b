//! `tightknit bench`: times a collective operation.
//!
//! The command starts itself once for each rank, with `--as-rank`, and prints rank 0's report. With
//! `--join` it starts nothing, and is itself one rank.

mod args;
mod csv;
mod report;

use std::ffi::{OsStr, OsString};
use std::time::Duration;

use tightknit_agent::bench::pin_to_cpu;
use tightknit_agent::{LastOutput, LocalGrant, VisibleGpus};
use tightknit_client::{Container, env};
use tightknit_collectives::{Clique, JoinOptions, Transport};

pub use args::Args;
pub use report::Report;

use super::local_ranks::find_report;
use crate::failure::Failure;
use crate::{logging, output, process};

/// A last resort, since the ranks have deadlines of their own for every wait.
const LAUNCH_TIMEOUT: Duration = Duration::from_secs(24 * 3600);

pub fn run(args: Args) -> Result<(), Failure> {
    logging::start_for_warnings();
    if args.as_rank {
        if let Some(report) = join_and_measure(&args)? {
            output::json(&report)?;
        }
        return Ok(());
    }

    args.check()?;
    if let Some(path) = &args.csv {
        csv::check(path)?;
    }
    let report = if args.join { join_and_measure(&args)? } else { Some(launch_ranks(&args)?) };
    let Some(report) = report else { return Ok(()) };
    report.print(args.format)?;
    if let Some(path) = &args.csv {
        csv::append(path, &report)?;
    }
    report.check_verified()
}

/// Starts the ranks on this machine, with this command's own arguments. Only NCCL needs real GPUs.
fn launch_ranks(args: &Args) -> Result<Report, Failure> {
    let grant = if args.transport() == Some(Transport::Nccl) {
        let machine = tightknit_topology::discover().map_err(Failure::bad_input)?;
        output::warn_all(&machine.warnings);
        output::warn_all(&VisibleGpus::inherited(&machine.topology).warnings);
        LocalGrant::claim(&machine, args.ranks)?
    } else {
        LocalGrant::simulated(args.ranks)?
    };
    // The first two are `tightknit bench`.
    let arguments: Vec<OsString> = std::env::args_os().skip(2).collect();
    run_on_container(&grant.container, &arguments)
}

/// Runs `tightknit bench` with these `arguments` as each rank of `container`.
pub fn run_on_container(
    container: &Container,
    arguments: &[impl AsRef<OsStr>],
) -> Result<Report, Failure> {
    let rank_command = || {
        let mut command = process::this_program("bench");
        command.arg("--as-rank").args(arguments);
        command
    };
    let outputs = tightknit_agent::run_ranks(container, rank_command, LAUNCH_TIMEOUT)
        .map_err(Failure::failed)?;
    if let Some(report) = outputs.iter().find_map(|output| find_report(output)) {
        return Ok(report);
    }
    let output = LastOutput(outputs.into_iter().next().unwrap_or_default());
    Err(Failure::failed(format!("rank 0 gave no report{output}")))
}

/// Joins the clique that the environment names, and times each size. Only rank 0 gets a report.
fn join_and_measure(args: &Args) -> Result<Option<Report>, Failure> {
    let mut options = JoinOptions::from_env().map_err(Failure::bad_input)?;
    if let Some(transport) = args.transport() {
        options = options.with_transport(transport);
    }
    if args.as_rank
        && args.transport() != Some(Transport::Nccl)
        && let Some(local_rank) = local_rank()
    {
        pin_to_cpu(local_rank, args.ranks);
    }

    let mut clique = Clique::join(&options).map_err(Failure::failed)?;
    let plan = args.plan(clique.size());
    let mut results = Vec::new();
    for bytes in args.sizes() {
        results.push(plan.measure(&mut clique, bytes).map_err(Failure::failed)?);
    }
    if clique.rank() != 0 {
        return Ok(None);
    }
    Ok(Some(Report::new(args.operation_name(), &plan, &clique, results)))
}

fn local_rank() -> Option<usize> {
    std::env::var(env::LOCAL_RANK).ok()?.parse().ok()
}
