//! `tightknit selftest`: checks NVML and NCCL on this machine's real GPUs.
//!
//! This suite is part of the binary so that it needs no cargo where it runs. Each check returns
//! the text of its line.

use std::time::Duration;

use tightknit_agent::health::{HealthState, HealthWatcher, XidClasses};
use tightknit_agent::{Eligibility, Exclusion, LocalGrant, VisibleGpus};
use tightknit_client::{Container, env};
use tightknit_collectives::Nccl;
use tightknit_scheduler::Solver;
use tightknit_topology::Reading;

use super::bench;
use super::local_ranks::verify_ranks;
use super::local_service::LocalService;
use crate::failure::Failure;
use crate::logging;
use crate::output::{self, counted, line};

pub fn run() -> Result<(), Failure> {
    logging::start_for_warnings();
    let reading = tightknit_topology::discover();
    let nvml_outcome = match &reading {
        Ok(reading) => check_topology(reading),
        Err(error) => Err(Failure::failed(error)),
    };
    let mut passed = print_check("NVML", nvml_outcome)?;
    if passed && let Ok(reading) = &reading {
        passed = print_check("health", check_health(reading))?;
    }
    passed &= print_check("NCCL id", check_nccl_id())?;
    match reading {
        Ok(reading) if passed => run_nccl_checks(&reading),
        _ => {
            line("skipped NCCL's operations: they need the checks above")?;
            Err(Failure::failed("this machine cannot run NCCL on GPUs"))
        }
    }
}

/// Prints a check's line, and returns whether the check passed.
fn print_check(name: &str, outcome: Result<String, Failure>) -> Result<bool, Failure> {
    match &outcome {
        Ok(text) => line(format!("ok      {name}: {text}"))?,
        Err(failure) => line(format!("FAILED  {name}: {}", failure.message))?,
    }
    Ok(outcome.is_ok())
}

fn check_topology(reading: &Reading) -> Result<String, Failure> {
    let topology = &reading.topology;
    output::warn_all(&reading.warnings);
    output::warn_all(&VisibleGpus::inherited(topology).warnings);
    if let Some(index) = topology.gpus().position(|gpu| gpu.uuid.is_none()) {
        return Err(Failure::failed(format!("GPU{index} gives no UUID")));
    }
    let mut text = counted(topology.gpu_count(), "GPU");
    for row in topology.to_table().lines() {
        text += format!("\n        {row}").trim_end_matches(' ');
    }
    Ok(text)
}

/// Judges the GPUs that `CUDA_VISIBLE_DEVICES` leaves, since no later check uses another.
fn check_health(reading: &Reading) -> Result<String, Failure> {
    let visible = VisibleGpus::inherited(&reading.topology).gpus;
    let watcher =
        HealthWatcher::start(XidClasses::default(), Duration::MAX).map_err(Failure::failed)?;
    // The first poll gives the state of every GPU.
    let mut states = watcher.poll().map_err(Failure::failed)?;
    states.retain(|health| visible.contains(health.gpu));
    if let Some(health) = states.iter().find(|health| health.state != HealthState::Healthy) {
        return Err(Failure::failed(format!("GPU{}: {}", health.gpu, health.reason)));
    }
    let Some(first) = states.first() else { return Ok("no GPU is visible".into()) };
    let hides_none = visible.len() == reading.topology.gpu_count();
    let judged = if hides_none { "all" } else { "all visible GPUs are" };
    Ok(format!("{judged} healthy; GPU{}: {}", first.gpu, first.reason))
}

fn check_nccl_id() -> Result<String, Failure> {
    let nccl = Nccl::load().map_err(Failure::failed)?;
    let first = nccl.unique_id().map_err(Failure::failed)?;
    let second = nccl.unique_id().map_err(Failure::failed)?;
    if first == second {
        return Err(Failure::failed("two ids are the same; unset NCCL_COMM_ID"));
    }
    Ok(format!("made by NCCL {} from {}", nccl.version(), nccl.path().display()))
}

/// Allocates every eligible GPU from a private service, and runs ranks on them.
fn run_nccl_checks(reading: &Reading) -> Result<(), Failure> {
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

    let mut passed = print_check("allreduce", check_allreduce(&container))?;
    if passed {
        passed &= print_check("one rank", check_one_rank(&container))?;
        passed &= print_check("operations", check_operations(&container))?;
        passed &= print_check("overhead", measure_overhead(&container))?;
    }
    if passed { Ok(()) } else { Err(Failure::failed("a check on NCCL failed")) }
}

fn check_allreduce(container: &Container) -> Result<String, Failure> {
    let reports = verify_ranks(container, "nccl", &[])?;
    let ranks = counted(reports.len(), "rank");
    let first = &reports[0].allreduce;
    Ok(format!("{} values verified on {ranks} over {}", first.values, first.transport))
}

/// Verifies every operation on one rank alone, for which NCCL has separate kernels.
fn check_one_rank(container: &Container) -> Result<String, Failure> {
    let reports = verify_ranks(&on_first_gpu(container, 1)?, "nccl", &["--sweep"])?;
    Ok(format!("{} cases verified alone", reports[0].swept.unwrap_or(0)))
}

/// Verifies every operation among several ranks. If there is only one GPU, two ranks share it.
fn check_operations(container: &Container) -> Result<String, Failure> {
    let is_one_gpu = container.gpus.len() == 1;
    let container = if is_one_gpu { on_first_gpu(container, 2)? } else { container.clone() };
    let reports = verify_ranks(&container, "nccl", &["--sweep"])?;
    let cases = reports[0].swept.unwrap_or(0);
    let ranks = counted(reports.len(), "rank");
    let sharing = if is_one_gpu { " that share the GPU" } else { "" };
    Ok(format!("{cases} cases verified on {ranks}{sharing}"))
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

/// Times short allreduces beside bare NCCL calls. Our overhead is the same for every call, so it
/// shows most in short ones. The ratio is not judged, since a check must not fail on a busy
/// machine.
fn measure_overhead(container: &Container) -> Result<String, Failure> {
    let arguments = ["allreduce", "--transport", "nccl", "--bytes", "8,64K", "--iterations", "400"];
    let report = bench::run_on_container(container, &arguments)?;
    report.check_verified()?;
    let mut ratios = Vec::new();
    for result in &report.results {
        if let Some(bare_us) = result.bare_nccl_us {
            ratios.push(format!("{:.3} at {} bytes", result.median_us / bare_us, result.bytes));
        }
    }
    Ok(format!("allreduce takes, as a multiple of bare NCCL calls, {}", ratios.join(", ")))
}
