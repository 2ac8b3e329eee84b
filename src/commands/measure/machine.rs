//! Times the GPUs of this machine, and prints its topology with their speeds.

use std::path::Path;
use std::time::Duration;

use tightknit_agent::{AgentError, Eligibility, LastOutput, LocalGrant};
use tightknit_client::{TestResult, env};
use tightknit_topology::Topology;
use tightknit_topology::shared::{MEASURED_TITLE, aligned};

use super::{Format, gigabytes, html, pair_speed};
use crate::commands::local_ranks::find_report;
use crate::failure::Failure;
use crate::output::{self, counted, gpu_noun};
use crate::{input, process};

/// NCCL can take most of a minute to start on a large machine.
const RANK_TIMEOUT: Duration = Duration::from_secs(120);
const LAUNCH_TIMEOUT: Duration = Duration::from_secs(1800);

pub(super) fn measure(file: Option<&Path>, format: Format) -> Result<(), Failure> {
    let (topology, grant) = claim_gpus(file)?;
    let gpus = counted(grant.container.gpus.len(), gpu_noun(topology.is_simulated()));
    let carrier = if topology.is_simulated() { "host memory" } else { "NCCL" };
    if grant.container.gpus.len() < 2 {
        output::warn("there is only one GPU, and so no link to measure");
        return print(&topology, &format!("{gpus}, and no link to measure."), format);
    }

    output::stderr_line("measuring", format_args!("{gpus}, over {carrier}"));
    let result = run_ranks(&grant)?;
    let speed = gigabytes(result.kilobytes_per_second);
    let summary = format!("Allreduce over {gpus}, over {carrier}: {speed} GB/s of bus bandwidth.");
    print(&topology.with_speeds(&result.pairs), &summary, format)
}

/// All idle GPUs that a job could have.
fn claim_gpus(file: Option<&Path>) -> Result<(Topology, LocalGrant), Failure> {
    if let Some(path) = file {
        let topology = input::read_node(path)?.topology.into_simulated();
        let grant = LocalGrant::simulated(topology.gpu_count())?;
        return Ok((topology, grant));
    }
    let hint = "name a service with --service, or pass a FILE of GPUs to simulate";
    let machine = tightknit_topology::discover()
        .map_err(|error| Failure::bad_input(error).with_hint(hint))?;
    output::warn_all(&machine.warnings);
    let eligible = Eligibility::of(&machine).eligible(&machine.topology);
    let mut count = eligible.len().max(1);
    let grant = loop {
        match LocalGrant::claim(&machine, count) {
            Err(AgentError::NoFit(_)) if count > 1 => count -= 1,
            outcome => break outcome?,
        }
    };
    let left_out = machine.topology.gpu_count() - count;
    if left_out > 0 {
        output::warn(format_args!(
            "leaving out {}: busy, faulty or not visible",
            counted(left_out, "GPU")
        ));
    }
    Ok((machine.topology, grant))
}

fn run_ranks(grant: &LocalGrant) -> Result<TestResult, Failure> {
    let rank_command = || {
        let mut command = process::this_program("measure-rank");
        command.args(["test", "--pairs", "--print"]);
        command.env(env::TIMEOUT_SECONDS, RANK_TIMEOUT.as_secs().to_string());
        if grant.container.simulated {
            command.env_remove(env::TRANSPORT);
        } else {
            command.env(env::TRANSPORT, "nccl");
        }
        command
    };
    let outputs = tightknit_agent::run_ranks(&grant.container, rank_command, LAUNCH_TIMEOUT)
        .map_err(Failure::failed)?;
    if let Some(result) = outputs.iter().find_map(|output| find_report(output)) {
        return Ok(result);
    }
    let output = LastOutput(outputs.into_iter().next().unwrap_or_default());
    Err(Failure::failed(format!("rank 0 gave no result{output}")))
}

fn print(topology: &Topology, summary: &str, format: Format) -> Result<(), Failure> {
    match format {
        Format::Table => {
            let matrix = speed_matrix(topology);
            output::line(format_args!(
                "{}\n{MEASURED_TITLE}\n{matrix}\n{summary}",
                topology.to_table()
            ))
        }
        // The JSON is the topology's own, so that `topo`, `place` and `doctor` read it.
        Format::Json => {
            output::stderr_line("measured", summary);
            output::print(topology.to_json())
        }
        Format::Html => output::print(html::machine_page(topology, summary)),
    }
}

/// The speeds laid out as nvbandwidth does.
fn speed_matrix(topology: &Topology) -> String {
    let gpus = 0..topology.gpu_count();
    let mut header = vec![String::new()];
    header.extend(gpus.clone().map(|gpu| gpu.to_string()));
    let mut rows = vec![header];
    for from in gpus.clone() {
        let mut row = vec![from.to_string()];
        for to in gpus.clone() {
            let speed = pair_speed(topology, from, to);
            row.push(speed.map_or_else(|| "N/A".into(), |speed| format!("{speed:.3}")));
        }
        rows.push(row);
    }
    aligned(&rows)
}
