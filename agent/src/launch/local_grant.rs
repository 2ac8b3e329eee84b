//! GPUs of this machine with no service: who has them, and the grant that a service would give.

use std::io;

use nvml_wrapper::Nvml;
use tightknit_client::shared::random_token;
use tightknit_client::{Container, env};
use tightknit_scheduler::{GpuSet, PlaceError, Request, Solver};
use tightknit_topology::{Reading, Topology};

use super::eligible::{Eligibility, Exclusion};
use crate::error::AgentError;
use crate::gpu_locks::{Lock, await_turn, lock_name};
use crate::gpu_monitor::ProcessScan;

/// Locks the best free set for `request`, whose own `free` is ignored.
pub(super) fn claim(
    topology: &Topology,
    request: Request,
    eligibility: Eligibility,
) -> Result<(Container, Vec<Lock>), AgentError> {
    let cannot_lock = AgentError::host("lock the GPUs");
    let processes = scan_processes(topology)?;
    let solver = Solver::new(topology);

    // Every lock that is free is taken, and those of the GPUs that are not chosen are dropped.
    let _turn = await_turn().map_err(&cannot_lock)?;
    let mut locks = Vec::new();
    for gpu in 0..topology.gpu_count() {
        locks.push(Lock::take(&lock_name(topology, gpu)).map_err(&cannot_lock)?);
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
    let mut container = self_hosted(&devices).map_err(AgentError::host("get random bytes"))?;
    let link_weights = devices.link_weights(|a, b| solver.weight(a, b));
    container.env.insert(env::LINK_WEIGHTS.into(), link_weights);
    Ok((container, kept_locks))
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

/// Locks real GPUs that a service granted, since a run with no service does not ask it.
pub(super) fn claim_granted(topology: &Topology, gpus: &[usize]) -> Result<Vec<Lock>, AgentError> {
    let cannot_lock = AgentError::host("lock the GPUs");
    let _turn = await_turn().map_err(&cannot_lock)?;
    let take = |&gpu: &usize| match Lock::take(&lock_name(topology, gpu)).map_err(&cannot_lock)? {
        Some(lock) => lock.make_inheritable().map_err(&cannot_lock),
        None => Err(AgentError::NoFit(format!(
            "the service granted GPU {gpu}, which a run that did not ask it holds"
        ))),
    };
    gpus.iter().map(take).collect()
}

/// A container whose rank 0 hosts its clique. It holds its GPUs until it is dropped.
#[non_exhaustive]
pub struct LocalGrant {
    /// What to start the ranks with.
    pub container: Container,
    _locks: Vec<Lock>,
}

impl LocalGrant {
    /// The cheapest `gpus` free GPUs of this machine.
    pub fn claim(machine: &Reading, gpus: usize) -> Result<Self, AgentError> {
        let request = Request::new(gpus, GpuSet::EMPTY);
        let (container, locks) = claim(&machine.topology, request, Eligibility::of(machine))?;
        Ok(Self { container, _locks: locks })
    }

    /// As many simulated GPUs as `ranks`, which nobody else needs.
    pub fn simulated(ranks: usize) -> Result<Self, AgentError> {
        let mut devices = env::Devices::default();
        (devices.gpus, devices.ring, devices.simulated) =
            ((0..ranks).collect(), (0..ranks).collect(), true);
        Ok(Self {
            container: self_hosted(&devices).map_err(AgentError::host("get random bytes"))?,
            _locks: Vec::new(),
        })
    }
}

fn self_hosted(devices: &env::Devices) -> io::Result<Container> {
    let clique = [
        (env::ROOT, format!("@tightknit/{}", random_token()?)),
        (env::CLIQUE_SIZE, devices.gpus.len().to_string()),
        (env::CLIQUE_SECRET, random_token()?),
    ];
    let mut container = Container::default();
    (container.gpus, container.simulated) = (devices.gpus.clone(), devices.simulated);
    container.env = devices
        .variables()
        .into_iter()
        .chain(clique)
        .map(|(name, value)| (name.into(), value))
        .collect();
    Ok(container)
}
