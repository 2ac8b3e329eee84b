//! The real-hardware suite. It is part of the binary so that it needs no cargo where it runs.

use std::fmt::Display;
use std::time::Duration;

use tightknit_agent::health::{HealthState, Watcher, XidClasses};
use tightknit_agent::{Eligibility, Exclusion, LocalGrant, RankReport};
use tightknit_client::{Container, env};
use tightknit_collectives::Nccl;
use tightknit_scheduler::Solver;
use tightknit_topology::{Reading, Topology};

use super::bench;
use super::local_service::{LocalService, verify_ranks};
use crate::failure::Failure;
use crate::input;
use crate::output::{self, counted, line};

pub fn run() -> Result<(), Failure> {
    output::start_logging("warn");
    let reading = tightknit_topology::discover();
    let described = match &reading {
        Ok(reading) => {
            input::warn(&reading.warnings);
            input::warn_of_visible_gpus(&reading.topology);
            describe(&reading.topology)
        }
        Err(error) => Err(Failure::failed(error)),
    };
    let nvml_passed = report("NVML", described)? && report("health", first_health())?;
    let nccl_passed = report("NCCL id", make_id())?;
    match reading {
        Ok(reading) if nvml_passed && nccl_passed => on_nccl(&reading),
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

fn on_nccl(reading: &Reading) -> Result<(), Failure> {
    let topology = &reading.topology;
    let eligibility = Eligibility::of(reading);
    let exclusions = eligibility.exclusions(topology);
    let gpus = Solver::new(topology).usable_gpus() & eligibility.eligible(topology);
    if gpus.is_empty() && !exclusions.is_empty() {
        return Err(Failure::failed(format!("no GPU is left{}", Exclusion::explain(&exclusions))));
    }
    let service = LocalService::start(topology)?;
    service.exclude(&exclusions)?;
    // With none usable, asking for one gets the refusal that says why.
    let container = service.allocate(gpus.len().max(1))?.containers.remove(0);

    let mut passed = report("allreduce", allreduce(&container))?;
    if passed {
        passed &= report("one rank", sweep_one_rank(&container))?;
        passed &= report("operations", sweep(&container))?;
        passed &= report("overhead", overhead(&container))?;
    }
    if passed { Ok(()) } else { Err(Failure::failed("a check on NCCL failed")) }
}

fn allreduce(container: &Container) -> Result<String, Failure> {
    let reports = verify_ranks(container, "nccl", &[])?;
    let RankReport { values, transport, .. } = &reports[0].allreduce;
    Ok(format!("{values} values verified on {} over {transport}", counted(reports.len(), "rank")))
}

/// NCCL has kernels of their own for a communicator of one rank.
fn sweep_one_rank(container: &Container) -> Result<String, Failure> {
    let reports = verify_ranks(&on_first_gpu(container, 1)?, "nccl", &["--sweep"])?;
    Ok(format!("{} cases verified alone", reports[0].swept.unwrap_or(0)))
}

fn sweep(container: &Container) -> Result<String, Failure> {
    let is_one_gpu = container.gpus.len() == 1;
    let container = if is_one_gpu { on_first_gpu(container, 2)? } else { container.clone() };
    let reports = verify_ranks(&container, "nccl", &["--sweep"])?;
    let place = if is_one_gpu { " that share the GPU" } else { "" };
    Ok(format!(
        "{} cases verified on {}{place}",
        reports[0].swept.unwrap_or(0),
        counted(reports.len(), "rank")
    ))
}

/// A container of `ranks` ranks that all use the first GPU of `granted`.
fn on_first_gpu(granted: &Container, ranks: usize) -> Result<Container, Failure> {
    let mut container = LocalGrant::simulated(ranks)?.container;
    for (name, value) in &granted.env {
        if name.starts_with("CUDA_") {
            container.env.insert(name.clone(), value.clone());
        }
    }
    // Ranks that share a GPU talk over the network, for which loopback will do.
    let settings =
        [(env::CUDA_DEVICE, "0"), ("NCCL_SOCKET_IFNAME", "lo"), ("NCCL_IB_DISABLE", "1")];
    for (name, value) in settings {
        container.env.insert(name.into(), value.into());
    }
    Ok(container)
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
