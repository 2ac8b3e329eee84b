//! GPUs of this machine with no service: who has them, and the grant that a service would give.
//!
//! A GPU's lock is a name among the abstract Unix sockets. Any user can take one, it needs no file,
//! and the kernel frees it when the last process that inherited it has ended.

use std::io::{self, ErrorKind};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::{Duration, Instant};

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nvml_wrapper::Nvml;
use tightknit_client::shared::random_token;
use tightknit_client::{Container, env};
use tightknit_scheduler::{GpuSet, PlaceError, Request, Solver};
use tightknit_topology::Topology;

use super::JobError;

/// Choosing takes milliseconds, so a run that is at it for longer has been stopped.
const TURN_TIME: Duration = Duration::from_secs(30);

pub(super) struct Lock(UnixDatagram);

impl Lock {
    fn address(name: &str) -> io::Result<SocketAddr> {
        SocketAddr::from_abstract_name(format!("tightknit/{name}"))
    }

    /// `None` if another process has it.
    fn take(name: &str) -> io::Result<Option<Self>> {
        match UnixDatagram::bind_addr(&Self::address(name)?) {
            Err(error) if error.kind() == ErrorKind::AddrInUse => Ok(None),
            bound => bound.map(|socket| Some(Self(socket))),
        }
    }

    /// Has the ranks hold it too, so that it outlasts their launcher.
    fn bequeath(self) -> io::Result<Self> {
        fcntl(&self.0, FcntlArg::F_SETFD(FdFlag::empty()))?;
        Ok(self)
    }
}

/// Runs take turns, so that none takes another's look at a GPU for a claim.
fn await_turn() -> io::Result<Lock> {
    let since = Instant::now();
    while since.elapsed() < TURN_TIME {
        match Lock::take("choosing")? {
            Some(turn) => return Ok(turn),
            None => std::thread::sleep(Duration::from_millis(2)),
        }
    }
    Err(io::Error::other(format!(
        "another run has been choosing its own for {TURN_TIME:?}; resume or end it"
    )))
}

/// A simulated GPU is the same for all runs on a machine with the same links and processors.
fn lock_name(topology: &Topology, index: usize) -> String {
    let identity = match topology.gpu(index).and_then(|gpu| gpu.uuid.as_ref()) {
        Some(uuid) if !topology.is_simulated() => {
            return format!("gpu/{}", uuid.to_ascii_lowercase());
        }
        _ => (topology.links().map(|(_, _, link)| link.kind().to_string()))
            .chain(topology.gpus().map(|gpu| gpu.cpu_affinity.clone().unwrap_or_default())),
    };
    // FNV-1a, since every version must come to the same name.
    let hash =
        identity.flat_map(String::into_bytes).fold(0xCBF2_9CE4_8422_2325, |hash: u64, byte| {
            (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01B3)
        });
    format!("gpu/{hash:x}-{index}")
}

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

/// The real GPUs that a run on this machine has locked. It may not have a process on them yet.
pub(crate) fn locked_gpus(topology: &Topology) -> Vec<usize> {
    let is_locked = |&gpu: &usize| {
        let address = Lock::address(&lock_name(topology, gpu));
        address.and_then(|address| UnixDatagram::unbound()?.connect_addr(&address)).is_ok()
    };
    (0..topology.gpu_count()).filter(|_| !topology.is_simulated()).filter(is_locked).collect()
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
