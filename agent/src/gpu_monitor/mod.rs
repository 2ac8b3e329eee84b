//! What the agent knows of its GPUs: their topology, which are faulty, which are busy, and how
//! hard they work.

mod driver;
pub mod health;
mod processes;
mod simulated;
mod snapshot;
mod utilization;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use tightknit_client::Fault;
use tightknit_topology::Topology;

use crate::error::AgentError;
use crate::gpu_locks::locked_gpus;
use driver::DriverPoller;
use health::XidClasses;
pub(crate) use processes::{GpuProcess, ProcessScan};
use snapshot::GpuSnapshot;
pub use utilization::UtilizationMeter;

/// A fault's reason is cut to this length.
const MAX_REASON_CHARS: usize = 60;

/// Which GPUs a node has.
#[derive(Debug)]
pub enum Gpus {
    /// This machine's.
    Real {
        /// What each Xid means for its GPU.
        xid_classes: XidClasses,
        /// The time between two probes of a GPU.
        probe_interval: Duration,
    },
    /// Simulated ones.
    Simulated {
        /// The GPUs and their links.
        topology: Topology,
        /// The file that says which are faulty or busy.
        state_file: Option<PathBuf>,
    },
}

impl Gpus {
    /// This machine's GPUs. Each is probed once every `probe_interval`.
    pub fn real(xid_classes: XidClasses, probe_interval: Duration) -> Self {
        Self::Real { xid_classes, probe_interval }
    }

    /// Simulated GPUs. While `state_file` exists, it makes some of them faulty or busy, as in
    /// `{faulty: [1], busy: [2]}`.
    pub fn simulated(topology: Topology, state_file: Option<PathBuf>) -> Self {
        Self::Simulated { topology, state_file }
    }
}

/// The GPUs and MIG instances that cannot be handed out.
#[derive(Debug)]
pub struct GpuStatus {
    /// The faulty GPUs, by index, each with its reason.
    pub faults: Vec<Fault>,
    /// The GPUs that have a process or are locked by a run, by index.
    pub busy: Vec<usize>,
    /// The faulty MIG instances, by UUID, each with its reason.
    pub mig_faults: BTreeMap<String, String>,
    /// The UUIDs of the MIG instances that have a process.
    pub mig_busy: Vec<String>,
}

/// Watches a node's GPUs.
pub struct GpuMonitor {
    backend: Backend,
    snapshot: GpuSnapshot,
    /// The faults of the last poll, so that only changes are logged.
    last_faults: Vec<Fault>,
    last_mig_faults: BTreeMap<String, String>,
    meter: UtilizationMeter,
}

enum Backend {
    Driver(DriverPoller),
    Simulated { state_file: Option<PathBuf> },
}

impl GpuMonitor {
    /// Starts to watch. Real GPUs are discovered first.
    pub fn start(gpus: Gpus) -> Result<Self, AgentError> {
        match gpus {
            Gpus::Real { xid_classes, probe_interval } => {
                let topology = discover()?;
                let poller = DriverPoller::start(topology.clone(), xid_classes, probe_interval)
                    .map_err(AgentError::host("start a thread"))?;
                Ok(Self::new(Backend::Driver(poller), topology))
            }
            Gpus::Simulated { topology, state_file } => {
                Ok(Self::new(Backend::Simulated { state_file }, topology.into_simulated()))
            }
        }
    }

    fn new(backend: Backend, topology: Topology) -> Self {
        Self {
            backend,
            snapshot: GpuSnapshot::new(topology),
            last_faults: Vec::new(),
            last_mig_faults: BTreeMap::new(),
            meter: UtilizationMeter::default(),
        }
    }

    /// The GPUs and their links as of the last poll.
    pub fn topology(&self) -> &Topology {
        &self.snapshot.topology
    }

    /// How hard the GPUs work. Each poll takes a sample for it.
    pub fn utilization(&self) -> UtilizationMeter {
        self.meter.clone()
    }

    /// The processes on whole GPUs as of the last poll.
    pub(crate) fn processes(&self) -> &[GpuProcess] {
        &self.snapshot.processes
    }

    /// The GPUs' status, from a check that begins after this call does.
    pub fn poll(&mut self) -> GpuStatus {
        self.poll_with_busy(&[], &[])
    }

    /// As [`Self::poll`], but these GPUs and instances count as busy whatever the driver says.
    pub(crate) fn poll_with_busy(
        &mut self,
        busy_gpus: &[usize],
        busy_instances: &[String],
    ) -> GpuStatus {
        match &self.backend {
            Backend::Driver(poller) => poller.refresh(&mut self.snapshot),
            Backend::Simulated { state_file } => {
                simulated::refresh(state_file.as_deref(), &mut self.snapshot);
            }
        }
        let gpu_count = self.topology().gpu_count();
        self.snapshot.utilization.retain(|&gpu, _| gpu < gpu_count);
        self.meter.record(&self.snapshot.utilization, Instant::now());

        let mut faults = Vec::new();
        for (&gpu, reason) in self.snapshot.faults.range(..gpu_count) {
            faults.push(Fault::new(gpu, shortened(reason)));
        }
        if faults != self.last_faults {
            tracing::warn!(?faults, "the faulty GPUs have changed");
            self.last_faults.clone_from(&faults);
        }

        let mut busy = BTreeSet::new();
        busy.extend(&self.snapshot.busy);
        busy.extend(busy_gpus);
        busy.extend(locked_gpus(self.topology()));
        GpuStatus {
            faults,
            busy: busy.range(..gpu_count).copied().collect(),
            mig_faults: self.mig_faults(),
            mig_busy: self.mig_busy(busy_instances),
        }
    }

    /// Names only instances of the topology, since the service refuses a report with any other.
    fn mig_faults(&mut self) -> BTreeMap<String, String> {
        let mut faults = BTreeMap::new();
        for instance in self.topology().mig_instances() {
            if let Some(reason) = self.snapshot.mig_faults.get(&instance.uuid) {
                faults.insert(instance.uuid.clone(), shortened(reason));
            }
        }
        if faults != self.last_mig_faults {
            tracing::warn!(?faults, "the faulty MIG instances have changed");
            self.last_mig_faults.clone_from(&faults);
        }
        faults
    }

    fn mig_busy(&self, known_busy: &[String]) -> Vec<String> {
        let uuids = self.topology().mig_instances().map(|instance| &instance.uuid);
        let is_busy =
            |uuid: &&String| self.snapshot.mig_busy.contains(uuid) || known_busy.contains(uuid);
        uuids.filter(is_busy).cloned().collect()
    }
}

fn discover() -> Result<Topology, AgentError> {
    let reading = tightknit_topology::discover().map_err(|error| {
        AgentError::BadRequest(format!(
            "{error}; to simulate GPUs, pass any `nvidia-smi topo -m` output as --topology FILE"
        ))
    })?;
    for warning in &reading.warnings {
        tracing::warn!("{warning}");
    }
    Ok(reading.topology)
}

fn shortened(reason: &str) -> String {
    reason.chars().filter(|character| !character.is_control()).take(MAX_REASON_CHARS).collect()
}
