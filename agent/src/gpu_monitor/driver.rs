//! Snapshots of real GPUs, taken on a thread of their own because a hung driver never returns.

use std::collections::BTreeMap;
use std::io;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

use nvml_wrapper::Nvml;
use tightknit_topology::Topology;

use super::health::{GpuHealth, HealthState, HealthWatcher, WatchError, XidClasses};
use super::processes::{InstanceScan, ProcessScan, processes_on};
use super::snapshot::GpuSnapshot;

/// A driver that has not answered for this long is hung, and all GPUs count as faulty and busy.
const DRIVER_TIMEOUT: Duration = Duration::from_secs(20);
/// How long a poll waits for a driver that is known to be hung.
const HUNG_DRIVER_TIMEOUT: Duration = Duration::from_millis(500);
/// The pause before a health watcher that has failed is replaced.
const WATCHER_RESTART_PAUSE: Duration = Duration::from_millis(500);
/// How often the topology is discovered again, since MIG mode and lost GPUs change it.
const DISCOVERY_INTERVAL: Duration = Duration::from_secs(60);
/// The same while a MIG instance is missing.
const STALE_DISCOVERY_INTERVAL: Duration = Duration::from_secs(2);

/// The monitor's end of the driver thread. The thread ends when this is dropped.
pub(super) struct DriverPoller {
    snapshots: Receiver<GpuSnapshot>,
}

impl DriverPoller {
    pub fn start(
        topology: Topology,
        xid_classes: XidClasses,
        probe_interval: Duration,
    ) -> io::Result<Self> {
        // The channel has no buffer, so the thread asks the driver only as often as it is polled.
        let (sender, snapshots) = mpsc::sync_channel(0);
        thread::Builder::new()
            .name("driver".into())
            .spawn(move || DriverThread::new(topology, xid_classes, probe_interval).run(&sender))?;
        Ok(Self { snapshots })
    }

    /// Replaces `snapshot` with one that is begun after this call is.
    pub fn refresh(&self, snapshot: &mut GpuSnapshot) {
        let called_at = Instant::now();
        let is_hung = snapshot.started_at.elapsed() > DRIVER_TIMEOUT;
        let timeout = if is_hung { HUNG_DRIVER_TIMEOUT } else { DRIVER_TIMEOUT };
        while let Ok(received) = self.snapshots.recv_timeout(timeout) {
            if received.started_at >= called_at {
                *snapshot = received;
                return;
            }
        }
        snapshot.mark_all_faulty("the driver does not answer");
        snapshot.mark_all_busy();
    }
}

struct DriverThread {
    xid_classes: XidClasses,
    probe_interval: Duration,
    snapshot: GpuSnapshot,
    last_discovery: Instant,
    is_topology_stale: bool,
    /// The UUIDs of the snapshot's MIG instances that the last discovery did not find.
    missing_instances: Vec<String>,
    /// `None` at first, and after the watcher has failed.
    watcher: Option<HealthWatcher>,
    /// The health of each GPU by index, and of its MIG instances by UUID. It outlives the watchers.
    health: BTreeMap<(usize, Option<String>), GpuHealth>,
    /// The handle through which processes are listed.
    nvml: Option<Nvml>,
    /// The warnings of the last scan for processes, so that each is logged once.
    last_warnings: Vec<String>,
}

impl DriverThread {
    fn new(topology: Topology, xid_classes: XidClasses, probe_interval: Duration) -> Self {
        Self {
            xid_classes,
            probe_interval,
            snapshot: GpuSnapshot::new(topology),
            last_discovery: Instant::now(),
            is_topology_stale: false,
            missing_instances: Vec::new(),
            watcher: None,
            health: BTreeMap::new(),
            nvml: None,
            last_warnings: Vec::new(),
        }
    }

    fn run(mut self, snapshots: &SyncSender<GpuSnapshot>) {
        loop {
            self.snapshot.started_at = Instant::now();
            self.update_topology();
            if let Err(error) = self.update_faults() {
                self.snapshot.mark_all_faulty(&error.to_string());
                thread::sleep(WATCHER_RESTART_PAUSE);
                // The driver may have been reloaded, which spoils this handle too.
                self.nvml = None;
            }
            self.update_busy();
            self.update_utilization();
            if snapshots.send(self.snapshot.clone()).is_err() {
                return;
            }
        }
    }

    fn update_topology(&mut self) {
        let is_stale = self.is_topology_stale || !self.missing_instances.is_empty();
        let interval = if is_stale { STALE_DISCOVERY_INTERVAL } else { DISCOVERY_INTERVAL };
        if self.last_discovery.elapsed() <= interval {
            return;
        }
        match tightknit_topology::discover() {
            Ok(reading) => self.accept_if_sure(reading.topology),
            Err(error) => tracing::warn!("{error}"),
        }
        self.last_discovery = Instant::now();
    }

    /// Takes over a discovered topology. One failed call hides all MIG instances of a GPU, and a
    /// missing instance ends its job. So two discoveries in a row must miss the same ones.
    fn accept_if_sure(&mut self, found: Topology) {
        let known = self.snapshot.topology.mig_instances().map(|instance| &instance.uuid);
        let is_missing = |uuid: &&String| found.mig_instances().all(|each| each.uuid != **uuid);
        let missing = Vec::from_iter(known.filter(is_missing).cloned());
        if missing.is_empty() || missing == self.missing_instances {
            self.snapshot.topology = found;
            self.missing_instances.clear();
        } else {
            self.missing_instances = missing;
        }
    }

    /// Polls the health watcher. A watcher that fails is dropped, and the next call starts another.
    fn update_faults(&mut self) -> Result<(), WatchError> {
        let watcher = match self.watcher.take() {
            Some(watcher) => watcher,
            None => {
                // A new watcher would never call healthy an instance that no Xid has named since.
                self.health.retain(|_, health| health.mig_uuid.is_none() || health.is_latched);
                HealthWatcher::start(self.xid_classes.clone(), self.probe_interval)?
            }
        };
        let changes = watcher.poll()?;
        self.watcher = Some(watcher);

        for change in changes {
            // A new watcher knows nothing of the hardware Xids that an earlier one saw.
            let device = (change.gpu, change.mig_uuid.clone());
            let is_latched = self.health.get(&device).is_some_and(|known| known.is_latched);
            if !is_latched {
                self.health.insert(device, change);
            }
        }
        self.snapshot.faults.clear();
        self.snapshot.mig_faults.clear();
        for health in self.health.values().filter(|health| health.state != HealthState::Healthy) {
            let reason = health.reason.clone();
            match &health.mig_uuid {
                Some(uuid) => self.snapshot.mig_faults.insert(uuid.clone(), reason),
                None => self.snapshot.faults.insert(health.gpu, reason),
            };
        }
        Ok(())
    }

    /// Samples each GPU's utilization. NVML has none for a GPU in MIG mode.
    fn update_utilization(&mut self) {
        let Some(nvml) = &self.nvml else { return };
        self.snapshot.utilization.clear();
        for gpu in 0..self.snapshot.topology.gpu_count() {
            let device = nvml.device_by_index(gpu as u32);
            if let Ok(rates) = device.and_then(|device| device.utilization_rates()) {
                self.snapshot.utilization.insert(gpu, rates.gpu.min(100) as u8);
            }
        }
    }

    /// Scans the GPUs for processes. Without NVML, every GPU counts as busy.
    fn update_busy(&mut self) {
        if self.nvml.is_none() {
            self.nvml = Nvml::init().ok();
        }
        let Some(nvml) = &self.nvml else {
            self.snapshot.mark_all_busy();
            return;
        };
        let scan = ProcessScan::of(nvml, &self.snapshot.topology);
        self.snapshot.busy = (scan.busy | scan.unanswered).iter().collect();
        self.snapshot.processes = processes_on(nvml, scan.busy);
        let instances = InstanceScan::of(nvml, &self.snapshot.topology);
        self.snapshot.mig_busy = instances.busy;
        self.is_topology_stale = instances.is_topology_stale;

        let warnings = [scan.warnings, instances.warnings].concat();
        for warning in &warnings {
            if !self.last_warnings.contains(warning) {
                tracing::warn!("{warning}");
            }
        }
        self.last_warnings = warnings;
    }
}
