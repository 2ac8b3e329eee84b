//! Polls the node's GPUs on a thread of its own, so that no answer waits for the driver.

use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::thread;
use std::time::Duration;

use tightknit_agent::Gpus;
use tightknit_agent::shared::GpuMonitor;
use tightknit_topology::Weights;

use crate::device::PciAddress;
use crate::error::Error;
use crate::gpu_state::GpuState;
use crate::smi::Smi;

const MONITOR_POLL_INTERVAL: Duration = Duration::from_millis(250);

/// Watches a node's GPUs until it is dropped.
#[derive(Debug)]
pub struct GpuWatcher {
    latest: Arc<Mutex<Arc<GpuState>>>,
}

impl GpuWatcher {
    /// Reads real GPUs through NVML, or else `nvidia-smi`. `weights` replace the topology's own.
    pub fn start(gpus: Gpus, weights: Option<Weights>) -> Result<Self, Error> {
        let mut source = Source::open(gpus)?;
        let first = source.state(weights.as_ref());
        let latest = Arc::new(Mutex::new(Arc::new(first)));
        let weak_latest = Arc::downgrade(&latest);
        thread::Builder::new()
            .name("gpu-watcher".into())
            .spawn(move || keep_polling(source, weights.as_ref(), &weak_latest))?;
        Ok(Self { latest })
    }

    /// Returns the same `Arc` for as long as nothing changes.
    pub(crate) fn latest(&self) -> Arc<GpuState> {
        Arc::clone(&self.latest.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

fn keep_polling(
    mut source: Source,
    weights: Option<&Weights>,
    latest: &Weak<Mutex<Arc<GpuState>>>,
) {
    loop {
        match &mut source {
            Source::Monitor(_) => thread::sleep(MONITOR_POLL_INTERVAL),
            Source::Smi(smi) => {
                thread::sleep(smi.probe_interval);
                smi.probe();
            }
        }
        let state = source.state(weights);
        let Some(latest) = latest.upgrade() else { return };
        let mut latest = latest.lock().unwrap_or_else(PoisonError::into_inner);
        if **latest != state {
            *latest = Arc::new(state);
        }
    }
}

enum Source {
    /// The agent's monitor, which reads NVML or simulates GPUs.
    Monitor(Box<GpuMonitor>),
    Smi(Box<SmiSource>),
}

impl Source {
    fn open(gpus: Gpus) -> Result<Self, Error> {
        // Only real GPUs have a probe interval, and only for those can nvidia-smi stand in.
        let probe_interval = match gpus {
            Gpus::Real { probe_interval, .. } => Some(probe_interval),
            Gpus::Simulated { .. } => None,
        };
        let monitor_error = match GpuMonitor::start(gpus) {
            Ok(monitor) => return Ok(Self::Monitor(Box::new(monitor))),
            Err(error) => error,
        };
        let Some(probe_interval) = probe_interval else {
            return Err(monitor_error.into());
        };
        match SmiSource::open(probe_interval) {
            Ok(smi) => Ok(Self::Smi(Box::new(smi))),
            Err(problem) => Err(Error::NoGpus(format!("{problem}; through NVML: {monitor_error}"))),
        }
    }

    fn state(&mut self, weights: Option<&Weights>) -> GpuState {
        let mut state = match self {
            Self::Monitor(monitor) => poll_monitor(monitor),
            Self::Smi(smi) => smi.state.clone(),
        };
        if let Some(weights) = weights {
            state.topology = state.topology.with_weights(weights);
        }
        state
    }
}

fn poll_monitor(monitor: &mut GpuMonitor) -> GpuState {
    let faults = monitor.poll().faults;
    let faults = faults.into_iter().map(|fault| (fault.gpu, fault.reason)).collect();
    let topology = monitor.topology().clone();
    let addresses = if topology.is_simulated() {
        // Any addresses in a topology file are those of another machine.
        vec![None; topology.gpu_count()]
    } else {
        topology.gpus().map(|gpu| gpu.pci_address.as_deref().and_then(PciAddress::parse)).collect()
    };
    GpuState { topology, addresses, faults }
}

/// Stands in where NVML does not load. It reads the links once, and then only which GPUs answer.
struct SmiSource {
    smi: Smi,
    state: GpuState,
    probe_interval: Duration,
}

impl SmiSource {
    fn open(probe_interval: Duration) -> Result<Self, String> {
        let smi = Smi::find()?;
        let topology = smi.topology()?;
        let list = smi.list_gpus()?;
        let addresses: Vec<_> = (0..topology.gpu_count()).map(|gpu| list.address_of(gpu)).collect();
        let faults = list.faults(&addresses).unwrap_or_default();
        tracing::warn!("NVML cannot be used, so a GPU's Xids go unseen; nvidia-smi stands in");
        Ok(Self { smi, state: GpuState { topology, addresses, faults }, probe_interval })
    }

    /// Updates the faults, unless `nvidia-smi` says nothing about them.
    fn probe(&mut self) {
        let list = match self.smi.list_gpus() {
            Ok(list) => list,
            Err(problem) => {
                tracing::warn!("{problem}; the GPUs' health stands as it was");
                return;
            }
        };
        let Some(faults) = list.faults(&self.state.addresses) else {
            tracing::warn!("nvidia-smi names no GPU; their health stands as it was");
            return;
        };
        if faults != self.state.faults {
            tracing::warn!(?faults, "the faulty GPUs have changed");
            self.state.faults = faults;
        }
    }
}
