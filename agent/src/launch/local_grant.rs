//! GPUs of this machine with no service: who has them, and the grant that a service would give.

use std::io;

use nvml_wrapper::Nvml;
use tightknit_client::shared::random_token;
use tightknit_client::{Container, env};
use tightknit_scheduler::{GpuSet, PlaceError, Request, Solver};
use tightknit_topology::{Reading, Topology};

use super::eligible::{Eligibility, Exclusion};
use crate::error::AgentError;
use crate::gpu_locks::Lock;
use crate::gpu_monitor::ProcessScan;

/// Locks the best free set for `request`, whose own `free` is ignored.
pub(super) fn claim(
    topology: &Topology,
    request: Request,
    eligibility: Eligibility,
) -> Result<LocalGrant, AgentError> {
    let cannot_lock = AgentError::host("lock the GPUs");
    let processes = scan_processes(topology)?;
    let solver = Solver::new(topology);

    // Every lock that is free is taken, and those of the GPUs that are not chosen are dropped.
    let _selection = Lock::await_selection().map_err(&cannot_lock)?;
    let mut locks = Vec::new();
    for gpu in 0..topology.gpu_count() {
        locks.push(Lock::try_gpu(topology, gpu).map_err(&cannot_lock)?);
    }
    let held_by_others = (0..locks.len()).filter(|&gpu| locks[gpu].is_none());
    let held_by_others = GpuSet::from_indices(held_by_others).unwrap_or_default();
    let gpus = choose(topology, &solver, request, eligibility, held_by_others, &processes)?;
    let mut kept_locks = Vec::new();
    for lock in gpus.iter().filter_map(|gpu| locks[gpu].take()) {
        kept_locks.push(lock.make_inheritable().map_err(&cannot_lock)?);
    }

    let mut devices = env::Devices::default();
    devices.gpus = gpus.iter().collect();
    devices.ring = solver.ring(gpus);
    devices.simulated = topology.is_simulated();
    devices.uuids = gpus.iter().map(|gpu| topology.gpu(gpu)?.uuid.clone()).collect();
    let mut container =
        self_hosted_container(&devices).map_err(AgentError::host("get random bytes"))?;
    let link_weights = devices.link_weights(|a, b| solver.weight(a, b));
    container.env.insert(env::LINK_WEIGHTS.into(), link_weights);
    Ok(LocalGrant { container, locks: kept_locks })
}

fn scan_processes(topology: &Topology) -> Result<ProcessScan, AgentError> {
    if topology.is_simulated() {
        return Ok(ProcessScan::default());
    }
    let nvml = Nvml::init().map_err(AgentError::host("ask NVML for the GPUs' processes"))?;
    Ok(ProcessScan::of(&nvml, topology))
}

/// The best set of idle GPUs, or where that is allowed and needed, of busy ones too.
fn choose(
    topology: &Topology,
    solver: &Solver,
    mut request: Request,
    eligibility: Eligibility,
    held_by_others: GpuSet,
    processes: &ProcessScan,
) -> Result<GpuSet, AgentError> {
    let eligible = eligibility.eligible(topology);
    let unheld = eligible - held_by_others;
    let mut exclusions = eligibility.exclusions(topology);
    exclusions.push(Exclusion { gpus: eligible & held_by_others, cause: "other runs hold" });

    request.free = unheld - processes.busy - processes.unanswered;
    let mut placement = solver.place(&request);
    if !eligibility.allow_busy {
        let unanswered = unheld & processes.unanswered;
        let cause = "the driver does not list the processes of";
        exclusions.push(Exclusion { gpus: unanswered, cause });
        exclusions.push(Exclusion { gpus: unheld & processes.busy, cause: "other processes use" });
    } else if placement.is_err() {
        request.free = unheld;
        placement = solver.place(&request);
    }
    match placement {
        Ok(placement) => Ok(placement.gpus),
        Err(PlaceError::NoFit(reason)) => {
            let mut message = format!("{reason}{}", Exclusion::explain(&exclusions));
            if !eligibility.allow_busy && !(unheld & processes.busy).is_empty() {
                message += "; if that is only a desktop or an MPS server, `run --allow-busy` \
                            shares the GPU with it";
            }
            Err(AgentError::NoFit(message))
        }
        Err(other) => Err(AgentError::BadRequest(other.to_string())),
    }
}

/// Locks the whole, real GPUs that a service granted, to keep off them the runs that ask no service.
pub(crate) fn lock_granted(
    topology: &Topology,
    containers: &[Container],
) -> Result<Vec<Lock>, AgentError> {
    // A lock is for one holder, and the GPU of a slice has several.
    let is_whole =
        |container: &&Container| container.gpu_fraction.is_none() && container.mig_uuid.is_none();
    let real_containers =
        containers.iter().filter(is_whole).filter(|container| !container.simulated);
    let gpus: Vec<usize> = real_containers.flat_map(|container| container.gpus.clone()).collect();
    if topology.is_simulated() || gpus.is_empty() {
        return Ok(Vec::new());
    }
    let cannot_lock = AgentError::host("lock the GPUs");
    let _selection = Lock::await_selection().map_err(&cannot_lock)?;
    let mut locks = Vec::new();
    for gpu in gpus {
        let Some(lock) = Lock::try_gpu(topology, gpu).map_err(&cannot_lock)? else {
            return Err(AgentError::NoFit(format!(
                "the service granted GPU {gpu}, which a run that did not ask it holds"
            )));
        };
        locks.push(lock.make_inheritable().map_err(&cannot_lock)?);
    }
    Ok(locks)
}

/// A container whose rank 0 hosts its clique. The grant holds its GPUs until it is dropped.
pub struct LocalGrant {
    /// What to start the ranks with.
    pub container: Container,
    pub(super) locks: Vec<Lock>,
}

impl LocalGrant {
    /// The cheapest `gpus` free GPUs of this machine.
    pub fn claim(machine: &Reading, gpus: usize) -> Result<Self, AgentError> {
        let request = Request::new(gpus, GpuSet::EMPTY);
        claim(&machine.topology, request, Eligibility::of(machine))
    }

    /// As many simulated GPUs as `ranks`. They need no locks.
    pub fn simulated(ranks: usize) -> Result<Self, AgentError> {
        let mut devices = env::Devices::default();
        devices.gpus = (0..ranks).collect();
        devices.ring = (0..ranks).collect();
        devices.simulated = true;
        let container =
            self_hosted_container(&devices).map_err(AgentError::host("get random bytes"))?;
        Ok(Self { container, locks: Vec::new() })
    }
}

/// A container of these devices whose ranks meet at rank 0, on an abstract Unix socket.
fn self_hosted_container(devices: &env::Devices) -> io::Result<Container> {
    let mut container = Container::default();
    container.gpus = devices.gpus.clone();
    container.simulated = devices.simulated;
    for (name, value) in devices.variables() {
        container.env.insert(name.into(), value);
    }
    container.env.insert(env::ROOT.into(), format!("@tightknit/{}", random_token()?));
    container.env.insert(env::CLIQUE_SIZE.into(), devices.gpus.len().to_string());
    container.env.insert(env::CLIQUE_SECRET.into(), random_token()?);
    Ok(container)
}
