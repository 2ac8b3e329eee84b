//! GPUs of this machine with no service: who has them, and the grant that a service would give.

use std::io;

use nvml_wrapper::Nvml;
use tightknit_client::shared::random_token;
use tightknit_client::{Container, env};
use tightknit_scheduler::{GpuSet, PlaceError, Request, Solver};
use tightknit_topology::Topology;

use super::JobError;
use super::locks::{Lock, await_turn, lock_name};

/// The GPUs on which NVML sees a compute process. One that cannot be asked counts as having one.
pub(crate) fn gpus_with_processes(nvml: &Nvml, topology: &Topology) -> Vec<usize> {
    let is_busy = |&index: &usize| {
        use nvml_wrapper::error::NvmlError::{FailedToLoadSymbol, NotSupported};
        let count = nvml
            .device_by_index(index as u32)
            .and_then(|gpu| gpu.running_compute_processes_count());
        !matches!(count, Ok(0) | Err(NotSupported | FailedToLoadSymbol(_)))
    };
    (0..topology.gpu_count())
        .filter(|&index| topology.gpu(index).is_some_and(|gpu| gpu.withheld.is_none()))
        .filter(is_busy)
        .collect()
}

/// Locks the best free set for `request`, whose own `free` is ignored.
pub(super) fn claim(
    topology: &Topology,
    mut request: Request,
) -> Result<(Container, Vec<Lock>), JobError> {
    let cannot_lock = JobError::host("lock the GPUs");
    let nvml = (!topology.is_simulated()).then(Nvml::init).transpose();
    let nvml = nvml.map_err(JobError::host("ask NVML for the GPUs' processes"))?;
    let busy = nvml.map(|nvml| gpus_with_processes(&nvml, topology)).unwrap_or_default();
    let (solver, _turn) = (Solver::new(topology), await_turn().map_err(&cannot_lock)?);
    let locks = (0..topology.gpu_count()).map(|gpu| Lock::take(&lock_name(topology, gpu)));
    let mut locks: Vec<Option<Lock>> = locks.collect::<Result<_, _>>().map_err(&cannot_lock)?;
    let held = GpuSet::from_indices((0..locks.len()).filter(|&gpu| locks[gpu].is_none()))
        .unwrap_or_default();
    let busy = GpuSet::from_indices(busy).unwrap_or_default() - held;
    request.free = solver.gpus() - held - busy;
    let gpus = match solver.place(&request) {
        Ok(placement) => placement.gpus,
        Err(PlaceError::NoFit(reason)) => {
            let causes = [(held, "other runs hold"), (busy, "other processes use")];
            let causes = causes
                .iter()
                .filter(|(gpus, _)| !gpus.is_empty())
                .map(|(gpus, who)| format!("; {who} GPU {gpus}"));
            return Err(JobError::NoFit(format!("{reason}{}", String::from_iter(causes))));
        }
        Err(other) => return Err(JobError::BadRequest(other.to_string())),
    };
    let kept = gpus.iter().filter_map(|gpu| locks[gpu].take()).map(Lock::bequeath);
    let kept = kept.collect::<Result<_, _>>().map_err(&cannot_lock)?;

    let mut devices = env::Devices::default();
    (devices.gpus, devices.ring, devices.simulated) =
        (gpus.iter().collect(), solver.ring(gpus), topology.is_simulated());
    devices.uuids = gpus.iter().map(|gpu| topology.gpu(gpu)?.uuid.clone()).collect();
    let mut container = self_hosted(&devices).map_err(JobError::host("get random bytes"))?;
    container
        .env
        .insert(env::LINK_WEIGHTS.into(), devices.link_weights(|a, b| solver.weight(a, b)));
    Ok((container, kept))
}

/// Locks real GPUs that a service granted, since a run with no service does not ask it.
pub(super) fn claim_granted(topology: &Topology, gpus: &[usize]) -> Result<Vec<Lock>, JobError> {
    let cannot_lock = JobError::host("lock the GPUs");
    let _turn = await_turn().map_err(&cannot_lock)?;
    let take = |&gpu: &usize| match Lock::take(&lock_name(topology, gpu)).map_err(&cannot_lock)? {
        Some(lock) => lock.bequeath().map_err(&cannot_lock),
        None => Err(JobError::NoFit(format!(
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
    pub fn claim(topology: &Topology, gpus: usize) -> Result<Self, JobError> {
        claim(topology, Request::new(gpus, GpuSet::EMPTY))
            .map(|(container, _locks)| Self { container, _locks })
    }

    /// As many simulated GPUs as `ranks`, which nobody else needs.
    pub fn simulated(ranks: usize) -> Result<Self, JobError> {
        let mut devices = env::Devices::default();
        (devices.gpus, devices.ring, devices.simulated) =
            ((0..ranks).collect(), (0..ranks).collect(), true);
        Ok(Self {
            container: self_hosted(&devices).map_err(JobError::host("get random bytes"))?,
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
