//! The real-hardware suite. It is part of the binary so that it needs no cargo where it runs.

use std::fmt::Display;
use std::time::Duration;

use tightknit_agent::health::{HealthState, Watcher, XidClasses};
use tightknit_agent::{LocalGrant, RankReport};
use tightknit_client::{Container, env};
use tightknit_collectives::Nccl;
use tightknit_scheduler::Solver;
use tightknit_topology::Topology;

use super::bench;
use super::local_service::{LocalService, verify_ranks};
use crate::failure::Failure;
use crate::input::warn;
use crate::output::{self, counted, line};

pub fn run() -> Result<(), Failure> {
    output::start_logging("warn");
    let topology = tightknit_topology::discover()
        .inspect(|reading| warn(&reading.warnings))
        .map(|reading| reading.topology)
        .map_err(Failure::failed);
    let described =
        topology.as_ref().map_err(|failure| Failure::failed(&failure.message)).and_then(describe);
    let nvml_passed = report("NVML", described)? && report("health", first_health())?;
    let nccl_passed = report("NCCL id", make_id())?;
    match topology {
        Ok(topology) if nvml_passed && nccl_passed => on_nccl(&topology),
        _ => {
            line("skipped NCCL's operations: they need the checks above")?;
            Err(Failure::failed("this machine cannot run NCCL on GPUs"))
        }
    }
}

fn report(check: &str, outcome: Result<impl Display, Failure>) -> Result<bool, Failure> {
    match &outcome {
        Ok(finding) => line(format!("ok      {check}: {finding}")),
        Err(failure) => line(format!("FAILED  {check}: {}", failure.message)),
    }?;
    Ok(outcome.is_ok())
}

fn describe(topology: &Topology) -> Result<String, Failure> {
    if let Some(index) = topology.gpus().position(|gpu| gpu.uuid.is_none()) {
        return Err(Failure::failed(format!("GPU{index} gives no UUID")));
    }
    let table: String = topology
        .to_table()
        .lines()
        .map(|row| format!("\n        {row}").trim_end_matches(' ').to_owned())
        .collect();
    Ok(format!("{}{table}", counted(topology.gpu_count(), "GPU")))
}

fn first_health() -> Result<String, Failure> {
    let watcher = Watcher::start(XidClasses::default(), Duration::MAX).map_err(Failure::failed)?;
    let states = watcher.poll().map_err(Failure::failed)?;
    match states.iter().find(|health| health.state != HealthState::Healthy) {
        Some(health) => Err(Failure::failed(format!("GPU{}: {}", health.gpu, health.reason))),
        None => Ok(format!("all healthy; GPU0: {}", states[0].reason)),
    }
}

fn make_id() -> Result<String, Failure> {
    let nccl = Nccl::load().map_err(Failure::failed)?;
    let [first, second] = [(); 2].map(|()| nccl.unique_id().map_err(Failure::failed));
    if first? == second? {
        return Err(Failure::failed("two ids are the same; unset NCCL_COMM_ID"));
    }
    Ok(format!("made by NCCL {} from {}", nccl.version(), nccl.path().display()))
}

fn on_nccl(topology: &Topology) -> Result<(), Failure> {
    let service = LocalService::start(topology)?;
    // With none usable, asking for one gets the refusal that says why.
    let gpus = Solver::new(topology).usable_gpus().len().max(1);
    let container = service.allocate(gpus)?.containers.remove(0);
    let passed = report("allreduce", allreduce(&container))?
        && report("operations", sweep(&container))? & report("overhead", overhead(&container))?;
    if passed { Ok(()) } else { Err(Failure::failed("a check on NCCL failed")) }
}

fn allreduce(container: &Container) -> Result<String, Failure> {
    let reports = verify_ranks(container, "nccl", &[])?;
    let RankReport { values, transport, .. } = &reports[0].allreduce;
    Ok(format!("{values} values verified on {} over {transport}", counted(reports.len(), "rank")))
}

fn sweep(container: &Container) -> Result<String, Failure> {
    let (mut container, is_one_gpu) = (container.clone(), container.gpus.len() == 1);
    if is_one_gpu {
        let mut shared = LocalGrant::simulated(2)?.container;
        let devices = container.env.into_iter().filter(|(name, _)| name.starts_with("CUDA_"));
        // They then talk over the network, for which loopback will do.
        let settings =
            [(env::CUDA_DEVICE, "0"), ("NCCL_SOCKET_IFNAME", "lo"), ("NCCL_IB_DISABLE", "1")];
        shared.env.extend(devices.chain(settings.map(|(name, value)| (name.into(), value.into()))));
        container = shared;
    }
    let reports = verify_ranks(&container, "nccl", &["--sweep"])?;
    let place = if is_one_gpu { " that share the GPU" } else { "" };
    Ok(format!(
        "{} cases verified on {}{place}",
        reports[0].swept.unwrap_or(0),
        counted(reports.len(), "rank")
    ))
}

/// Our cost is the same for every call, so it shows most in short ones. It is reported and not
/// judged, since a check must not fail on a busy machine.
fn overhead(container: &Container) -> Result<String, Failure> {
    let timing = bench::on_ranks(
        container,
        ["allreduce", "--transport", "nccl", "--bytes", "8,64K", "--iterations", "400"],
    )?;
    timing.check()?;
    let ratios = timing.results.iter().filter_map(|result| {
        Some(format!("{:.3} at {} bytes", result.median_us / result.bare_nccl_us?, result.bytes))
    });
    Ok(format!(
        "allreduce takes, as a multiple of bare NCCL calls, {}",
        ratios.collect::<Vec<_>>().join(", ")
    ))
}
