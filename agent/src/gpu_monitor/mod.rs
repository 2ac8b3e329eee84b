//! What the agent knows of its GPUs: their links, their health, and which have processes.

pub mod health;
mod processes;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

use nvml_wrapper::Nvml;
use serde::Deserialize;
use tightknit_client::Fault;
use tightknit_client::shared::read_credentials;
use tightknit_topology::{Topology, shared};

use crate::error::AgentError;
use crate::gpu_locks::locked_gpus;
use health::{GpuHealth, HealthState, HealthWatcher, XidClasses};
pub(crate) use processes::ProcessScan;

const PROCESS_TIME: Duration = Duration::from_millis(500);
/// A driver that has not answered for this long vouches for no GPU.
const DRIVER_TIME: Duration = Duration::from_secs(20);
/// MIG mode and lost GPUs change the topology.
const DISCOVERY_TIME: Duration = Duration::from_secs(60);
const MAX_REASON_CHARS: usize = 60;

/// A node's GPUs.
#[derive(Debug)]
#[non_exhaustive]
pub enum Gpus {
    /// This machine's, with the classes of their Xids and the time between two probes.
    Real(XidClasses, Duration),
    /// Simulated ones. While the file exists, it makes some faulty or busy, as in `{faulty: [1], busy: [2]}`.
    Simulated(Topology, Option<PathBuf>),
}

impl Gpus {
    /// This machine's GPUs.
    pub fn real(xid_classes: XidClasses, probe_interval: Duration) -> Self {
        Self::Real(xid_classes, probe_interval)
    }

    /// Simulated GPUs.
    pub fn simulated(topology: Topology, state_file: Option<PathBuf>) -> Self {
        Self::Simulated(topology, state_file)
    }
}

/// The GPUs that cannot be handed out.
pub struct GpuStatus {
    /// The faulty GPUs.
    pub faults: Vec<Fault>,
    /// The busy GPUs.
    pub busy: Vec<usize>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct SimulatedState {
    faulty: Vec<usize>,
    busy: Vec<usize>,
}

/// What the driver said, asked on a thread of its own because a wedged one never returns.
#[derive(Clone)]
struct GpuSnapshot {
    asked: Instant,
    topology: Topology,
    faults: BTreeMap<usize, String>,
    busy: Vec<usize>,
}

/// Keeps watch on a node's GPUs.
pub struct GpuMonitor {
    sight: GpuSnapshot,
    last_faults: Vec<Fault>,
    source: Source,
}

enum Source {
    Driver(Receiver<GpuSnapshot>),
    File(Option<PathBuf>),
}

impl GpuMonitor {
    /// Starts to watch.
    pub fn start(gpus: Gpus) -> Result<Self, AgentError> {
        let unseen = |topology| GpuSnapshot {
            asked: Instant::now(),
            topology,
            faults: BTreeMap::new(),
            busy: Vec::new(),
        };
        match gpus {
            Gpus::Simulated(topology, file) => Ok(Self {
                sight: unseen(topology.into_simulated()),
                source: Source::File(file),
                last_faults: Vec::new(),
            }),
            Gpus::Real(classes, probe_interval) => {
                let hint =
                    "to simulate GPUs, pass any `nvidia-smi topo -m` output as --topology FILE";
                let reading = tightknit_topology::discover()
                    .map_err(|error| AgentError::BadRequest(format!("{error}; {hint}")))?;
                reading.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
                let (sight, (sender, sights)) = (unseen(reading.topology), mpsc::sync_channel(0));
                let first = sight.clone();
                let watch = move || watch_driver(first, &classes, probe_interval, &sender);
                thread::Builder::new()
                    .name("driver".into())
                    .spawn(watch)
                    .map_err(AgentError::host("start a thread"))?;
                Ok(Self { sight, source: Source::Driver(sights), last_faults: Vec::new() })
            }
        }
    }

    /// The GPUs and their links as of the last look.
    pub fn topology(&self) -> &Topology {
        &self.sight.topology
    }

    /// Asks for the GPUs' status.
    pub fn poll(&mut self) -> GpuStatus {
        self.look(Vec::new())
    }

    /// The faulty GPUs and the busy ones, from a look that begins now. `own` have the agent's ranks.
    pub fn look(&mut self, own: Vec<usize>) -> GpuStatus {
        let (start, all) = (Instant::now(), 0..self.sight.topology.gpu_count());
        match &self.source {
            Source::Driver(sights) => {
                // Once it is known to be wedged, it is not waited for again.
                let patience = if self.sight.asked.elapsed() > DRIVER_TIME {
                    PROCESS_TIME
                } else {
                    DRIVER_TIME
                };
                match std::iter::from_fn(|| sights.recv_timeout(patience).ok())
                    .find(|sight| sight.asked >= start)
                {
                    Some(sight) => self.sight = sight,
                    None => {
                        self.sight.faults = all
                            .clone()
                            .map(|gpu| (gpu, "the driver does not answer".into()))
                            .collect();
                        self.sight.busy = all.collect();
                    }
                }
            }
            Source::File(path) => match simulated_state(path.as_deref()) {
                Ok(SimulatedState { faulty, busy }) => {
                    self.sight.faults =
                        faulty.into_iter().map(|gpu| (gpu, "a simulated fault".into())).collect();
                    self.sight.busy = busy;
                }
                Err(problem) => self.sight.faults = all.map(|gpu| (gpu, problem.clone())).collect(),
            },
        }
        let GpuSnapshot { topology, faults, busy, .. } = &self.sight;
        let exists = |gpu: &usize| *gpu < topology.gpu_count();
        let short = |reason: &String| {
            String::from_iter(reason.chars().filter(|c| !c.is_control()).take(MAX_REASON_CHARS))
        };
        let faults = faults
            .iter()
            .filter(|(gpu, _)| exists(gpu))
            .map(|(&gpu, reason)| Fault::new(gpu, short(reason)));
        let busy = busy.iter().copied().chain(own).chain(locked_gpus(topology)).filter(exists);
        let faults = Vec::from_iter(faults);
        if faults != self.last_faults {
            tracing::warn!(?faults, "the faulty GPUs have changed");
            self.last_faults.clone_from(&faults);
        }
        GpuStatus { faults, busy: Vec::from_iter(BTreeSet::from_iter(busy)) }
    }
}

fn simulated_state(path: Option<&Path>) -> Result<SimulatedState, String> {
    let Some(path) = path.filter(|path| path.exists()) else {
        return Ok(SimulatedState::default());
    };
    let state = shared::document::<Option<SimulatedState>>(
        &read_credentials(path).map_err(|error| error.to_string())?,
    );
    state.map(Option::unwrap_or_default).map_err(|error| format!("--simulated-state: {error}"))
}

fn watch_driver(
    mut sight: GpuSnapshot,
    classes: &XidClasses,
    probe_interval: Duration,
    sights: &mpsc::SyncSender<GpuSnapshot>,
) {
    let (mut watcher, mut nvml, mut discovered) = (None, None, Instant::now());
    let mut health = BTreeMap::<usize, GpuHealth>::new();
    let mut last_doubts = Vec::new();
    loop {
        sight.asked = Instant::now();
        if discovered.elapsed() > DISCOVERY_TIME {
            let reading =
                tightknit_topology::discover().inspect_err(|error| tracing::warn!("{error}"));
            (sight.topology, discovered) =
                (reading.map_or(sight.topology, |reading| reading.topology), Instant::now());
        }
        let running = watcher
            .take()
            .map_or_else(|| HealthWatcher::start(classes.clone(), probe_interval), Ok);
        let all = 0..sight.topology.gpu_count();
        match running.and_then(|running| Ok((running.poll()?, running))) {
            Ok((changes, running)) => {
                watcher = Some(running);
                // A new watcher knows nothing of the hardware Xids that an earlier one saw.
                for change in changes {
                    if !health.get(&change.gpu).is_some_and(|known| known.is_latched) {
                        health.insert(change.gpu, change);
                    }
                }
                let unwell = health.values().filter(|gpu| gpu.state != HealthState::Healthy);
                sight.faults = unwell.map(|gpu| (gpu.gpu, gpu.reason.clone())).collect();
            }
            Err(error) => {
                sight.faults = all.clone().map(|gpu| (gpu, error.to_string())).collect();
                thread::sleep(PROCESS_TIME);
            }
        }
        nvml = nvml.filter(|_| watcher.is_some()).or_else(|| Nvml::init().ok());
        sight.busy = all.collect();
        if let Some(nvml) = &nvml {
            let scan = ProcessScan::of(nvml, &sight.topology);
            sight.busy = (scan.busy | scan.unanswered).iter().collect();
            for doubt in scan.doubts.iter().filter(|&doubt| !last_doubts.contains(doubt)) {
                tracing::warn!("{doubt}");
            }
            last_doubts = scan.doubts;
        }
        if sights.send(sight.clone()).is_err() {
            return;
        }
    }
}
