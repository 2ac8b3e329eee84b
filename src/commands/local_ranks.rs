//! Starts this program as the ranks of a container on this machine, and reads their reports.

use std::cell::Cell;
use std::time::Duration;

use serde::de::DeserializeOwned;
use tightknit_agent::LastOutput;
use tightknit_client::{Container, env};

use super::rank::Report;
use crate::failure::Failure;
use crate::process;

/// NCCL can take most of a minute to start on a large machine. A rank gives up before the launcher
/// does, since the rank can name the cause.
const RANK_TIMEOUT: Duration = Duration::from_secs(120);
const LAUNCH_TIMEOUT: Duration = Duration::from_secs(480);

/// Runs `tightknit rank` with `arguments` for each GPU of `container` over `transport`, and checks
/// what each reports. The reports are in the order of the container's GPUs.
pub fn verify_ranks(
    container: &Container,
    transport: &str,
    arguments: &[&str],
) -> Result<Vec<Report>, Failure> {
    let started = Cell::new(0);
    let rank_command = || {
        let mut command = process::this_program("rank");
        command.args(arguments);
        command.env(env::TRANSPORT, transport);
        command.env(env::TIMEOUT_SECONDS, RANK_TIMEOUT.as_secs().to_string());
        // NCCL lets ranks share a GPU if it takes them to be on different hosts.
        if container.env.contains_key(env::CUDA_DEVICE) {
            command.env("NCCL_HOSTID", format!("tightknit-{}", started.get()));
        }
        started.set(started.get() + 1);
        command
    };
    let outputs = tightknit_agent::run_ranks(container, rank_command, LAUNCH_TIMEOUT)
        .map_err(Failure::failed)?;

    let mut reports = Vec::new();
    for (output, rank) in outputs.iter().zip(container.env[env::RANKS].split(',')) {
        match find_report::<Report>(output) {
            Some(report) if is_right(&report, rank, outputs.len()) => reports.push(report),
            _ => {
                let output = LastOutput(output.clone());
                let problem = format!("rank {rank} did not report a right result{output}");
                return Err(Failure::failed(problem));
            }
        }
    }
    Ok(reports)
}

fn is_right(report: &Report, rank: &str, clique_size: usize) -> bool {
    let allreduce = &report.allreduce;
    allreduce.verified && allreduce.rank.to_string() == rank && allreduce.size == clique_size
}

/// A rank's report is the JSON that ends one of its lines. NCCL and its plugins log to the same
/// output, and may leave a line of theirs unfinished before the report.
pub fn find_report<T: DeserializeOwned>(output: &str) -> Option<T> {
    for line in output.lines() {
        for (start, _) in line.match_indices('{') {
            if let Ok(report) = serde_json::from_str(&line[start..]) {
                return Some(report);
            }
        }
    }
    None
}
