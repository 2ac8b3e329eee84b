//! `tightknit measure-rank`: one rank of a measurement. Only our own programs start it.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use tightknit_agent::measure::{self, SlowNode};
use tightknit_client::{Client, Container, TestReport, TestResult, env};
use tightknit_collectives::{Clique, JoinOptions};
use tightknit_scheduler::jobs::SLOW_NODE_EXIT_CODE;

use super::gigabytes;
use crate::commands::local_ranks::find_report;
use crate::failure::Failure;
use crate::{logging, output, process};

/// A last resort, since the ranks have deadlines of their own for every wait.
const CHECK_TIMEOUT: Duration = Duration::from_secs(1800);
/// The exit codes of a shell for a command that is not found, and one that cannot be run.
const NOT_FOUND: u8 = 127;
const NOT_EXECUTABLE: u8 = 126;

#[derive(clap::Subcommand)]
pub enum Action {
    /// Time an allreduce, and hand the result to the service
    Test {
        /// Time each pair of GPUs too
        #[arg(long)]
        pairs: bool,
        /// Print the result instead
        #[arg(long)]
        print: bool,
    },
    /// Check a job's nodes, and then become its command
    Check {
        /// This node's name
        #[arg(long)]
        own_node: String,
        /// Start a rank for each GPU of the container
        #[arg(long)]
        container: bool,
        /// The job's command; without one, the verdict is printed
        #[arg(last = true)]
        command: Vec<OsString>,
    },
}

#[derive(serde::Serialize, serde::Deserialize)]
struct CheckReport {
    slow_nodes: Vec<SlowNode>,
}

pub fn run(action: Action) -> Result<(), Failure> {
    logging::start_for_warnings();
    match action {
        Action::Test { pairs, print } => test(pairs, print),
        Action::Check { own_node, container, command } => {
            let report = if container { check_container(&own_node)? } else { check(&own_node)? };
            match command.split_first() {
                Some((program, arguments)) => start_job(&report, &own_node, program, arguments),
                None => output::json(&report),
            }
        }
    }
}

fn join() -> Result<Clique, Failure> {
    let options = JoinOptions::from_env().map_err(Failure::bad_input)?;
    Clique::join(&options).map_err(Failure::failed)
}

fn variable(name: &str) -> Result<String, Failure> {
    std::env::var(name).map_err(|_| Failure::bad_input(format!("{name} is not set")))
}

/// The GPUs of this process's container, by local index.
fn container_gpus() -> Result<Vec<usize>, Failure> {
    let list = variable(env::GPUS)?;
    let gpus = list.split(',').map(str::parse).collect::<Result<_, _>>();
    gpus.map_err(|_| Failure::bad_input(format!("{} is not a list of GPUs", env::GPUS)))
}

fn own_gpu() -> Result<usize, Failure> {
    let gpus = container_gpus()?;
    let local_index = variable(env::LOCAL_RANK)?.parse::<usize>().ok();
    let gpu = local_index.and_then(|index| gpus.get(index).copied());
    gpu.ok_or_else(|| Failure::bad_input(format!("{} names no GPU", env::LOCAL_RANK)))
}

fn test(with_pairs: bool, is_printed: bool) -> Result<(), Failure> {
    let mut clique = join()?;
    let mut result = TestResult::default();
    result.kilobytes_per_second = measure::time_allreduce(&mut clique).map_err(Failure::failed)?;
    if with_pairs {
        result.pairs = measure::time_pairs(&mut clique, own_gpu()?).map_err(Failure::failed)?;
    }
    let is_first = clique.rank() == 0;
    // NCCL logs as it ends. Only the end of a rank's output is kept, so the result comes after.
    drop(clique);
    if !is_first {
        return Ok(());
    }
    if is_printed {
        return output::json(&result);
    }

    output::line(format_args!("allreduce: {} GB/s", gigabytes(result.kilobytes_per_second)))?;
    let mut report = TestReport::default();
    report.secret = variable(env::CLIQUE_SECRET)?;
    report.result = result;
    Ok(Client::new(&variable(env::URL)?)?.report_test(&variable(env::CLIQUE)?, &report)?)
}

fn check(own_node: &str) -> Result<CheckReport, Failure> {
    let slow_nodes = measure::check_nodes(&mut join()?, own_node)
        .map_err(|error| Failure::failed(error).with_context("the check of the job's nodes"))?;
    Ok(CheckReport { slow_nodes })
}

/// For a job with one process in each container, whose clique still has a rank for each GPU.
fn check_container(own_node: &str) -> Result<CheckReport, Failure> {
    let mut container = Container::default();
    container.gpus = container_gpus()?;
    for (name, value) in std::env::vars_os() {
        if let (Ok(name), Ok(value)) = (name.into_string(), value.into_string()) {
            container.env.insert(name, value);
        }
    }
    let rank_command = || {
        let mut command = process::this_program("measure-rank");
        command.args(["check", &format!("--own-node={own_node}")]);
        command
    };
    let outputs = tightknit_agent::run_ranks(&container, rank_command, CHECK_TIMEOUT)
        .map_err(Failure::failed)?;
    let report = outputs.iter().find_map(|output| find_report(output));
    report.ok_or_else(|| Failure::failed("the check of the job's nodes gave no verdict"))
}

/// Becomes the job's command, unless a node is slow. Then only that node's processes fail, so that
/// the service knows which node to keep the job off.
fn start_job(
    report: &CheckReport,
    own_node: &str,
    program: &OsString,
    arguments: &[OsString],
) -> Result<(), Failure> {
    if let Some(own) = report.slow_nodes.iter().find(|node| node.name == own_node) {
        let best = gigabytes(own.best);
        let median = gigabytes(own.median);
        let message = format!("{own_node} is slow: {best} GB/s, where the median is {median}");
        return Err(Failure::with_code(SLOW_NODE_EXIT_CODE, message));
    }
    if !report.slow_nodes.is_empty() {
        return Ok(());
    }
    let error = Command::new(program).args(arguments).exec();
    let code =
        if error.kind() == std::io::ErrorKind::NotFound { NOT_FOUND } else { NOT_EXECUTABLE };
    Err(Failure::with_code(code, format!("cannot run {}: {error}", program.display())))
}
