//! `tightknit bench` starts itself once for each rank, and rank 0 reports.

mod args;
mod csv;
mod report;

use std::time::Duration;

use tightknit_agent::bench::pin;
use tightknit_agent::{LastOutput, LocalGrant};
use tightknit_client::env;
use tightknit_collectives::{Clique, JoinOptions, Transport};

pub use args::Args;
pub use report::Report;

use crate::failure::Failure;
use crate::{input, output};

/// The ranks have deadlines of their own for every wait.
const LAUNCH_TIMEOUT: Duration = Duration::from_secs(24 * 3600);

pub fn run(args: Args) -> Result<(), Failure> {
    output::start_logging("warn");
    if args.as_rank {
        return measure(&args)?.map_or(Ok(()), |report| output::json(&report));
    }
    args.check()?;
    args.csv.as_deref().map(csv::check).transpose()?;
    let report = if args.join { measure(&args)? } else { Some(launch(&args)?) };
    let Some(report) = report else { return Ok(()) };
    report.print(args.format)?;
    args.csv.as_deref().map(|path| csv::append(path, &report)).transpose()?;
    report.check()
}

fn launch(args: &Args) -> Result<Report, Failure> {
    let grant = match args.transport() {
        Some(Transport::Nccl) => {
            let machine = tightknit_topology::discover().map_err(Failure::bad_input)?;
            input::warn(&machine.warnings);
            input::warn_of_visible_gpus(&machine.topology);
            LocalGrant::claim(&machine, args.ranks)?
        }
        _ => LocalGrant::simulated(args.ranks)?,
    };
    on_ranks(&grant.container, std::env::args_os().skip(2))
}

/// Runs `tightknit bench` with these `arguments` as each rank of `container`.
pub fn on_ranks(
    container: &tightknit_client::Container,
    arguments: impl IntoIterator<Item: AsRef<std::ffi::OsStr>>,
) -> Result<Report, Failure> {
    let arguments = Vec::from_iter(arguments);
    let command = || {
        let mut command = super::this_program("bench");
        command.arg("--as-rank").args(&arguments);
        command
    };
    let outputs =
        tightknit_agent::run_ranks(container, command, LAUNCH_TIMEOUT).map_err(Failure::failed)?;
    let report = outputs.iter().find_map(|output| super::report_in(output));
    report.ok_or_else(|| {
        let output = LastOutput(outputs.into_iter().next().unwrap_or_default());
        Failure::failed(format!("rank 0 gave no report{output}"))
    })
}

/// Rank 0 gets the report.
fn measure(args: &Args) -> Result<Option<Report>, Failure> {
    let options = JoinOptions::from_env().map_err(Failure::bad_input)?;
    let options = args.transport().into_iter().fold(options, JoinOptions::with_transport);
    let local_rank = std::env::var(env::LOCAL_RANK).ok().and_then(|rank| rank.parse().ok());
    if let Some(rank) =
        local_rank.filter(|_| args.as_rank && args.transport() != Some(Transport::Nccl))
    {
        pin(rank, args.ranks);
    }
    let mut clique = Clique::join(&options).map_err(Failure::failed)?;
    let plan = args.plan(clique.size());
    let results = args
        .bytes()
        .into_iter()
        .map(|bytes| plan.measure(&mut clique, bytes))
        .collect::<Result<_, _>>();
    let report = Report::new(args, &plan, &clique, results.map_err(Failure::failed)?);
    Ok((clique.rank() == 0).then_some(report))
}
