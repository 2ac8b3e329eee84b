//! Feeds each GPU's tracker from NVML, on a thread of its own because a hung driver never returns.

use std::collections::BTreeMap;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{EventSet, Nvml};
use tightknit_topology::probe::{self, MigDevice, XidEvent};

use super::tracker::{GpuHealth, HealthState, HealthTracker, ProbeOutcome};
use super::xid::{XidClass, XidClasses};

const ROUND_PAUSE: Duration = Duration::from_millis(100);
const DRIVER_DEADLINE: Duration = Duration::from_secs(60);
const MAX_PROBE_INTERVAL: Duration = Duration::from_secs(24 * 3600);
/// So that a storm of events on one GPU cannot starve the others.
const MAX_EVENTS_A_ROUND: usize = 64;

/// NVML is missing, has failed or has stopped answering.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("cannot watch the GPUs: {0}; check that `nvidia-smi` works on this machine")]
pub struct WatchError(String);

type Round = Result<Vec<GpuHealth>, WatchError>;

/// Watches this machine's GPUs until it is dropped.
#[derive(Debug)]
pub struct HealthWatcher {
    rounds: mpsc::Receiver<Round>,
}

impl HealthWatcher {
    /// Starts watching. Each GPU is probed once every `probe_interval`, which is at most a day.
    pub fn start(classes: XidClasses, probe_interval: Duration) -> Result<Self, WatchError> {
        let (sender, rounds) = mpsc::sync_channel(1);
        let run = move || {
            if let Err(error) = watch(&classes, probe_interval.min(MAX_PROBE_INTERVAL), &sender) {
                let _ = sender.send(Err(error));
            }
        };
        thread::Builder::new()
            .name("gpu-health".into())
            .spawn(run)
            .map_err(|error| WatchError(error.to_string()))?;
        Ok(Self { rounds })
    }

    /// The changes of the next tenth of a second, often none. The first call gives the state of
    /// every GPU. A MIG instance is mentioned only once an Xid has named it.
    pub fn poll(&self) -> Result<Vec<GpuHealth>, WatchError> {
        let silence = |_| {
            WatchError(format!(
                "NVML has ended or gave no answer within {} s",
                DRIVER_DEADLINE.as_secs()
            ))
        };
        self.rounds.recv_timeout(DRIVER_DEADLINE).map_err(silence)?
    }
}

fn watch(
    classes: &XidClasses,
    probe_interval: Duration,
    sender: &mpsc::SyncSender<Round>,
) -> Result<(), WatchError> {
    let failure = |error: NvmlError| WatchError(error.to_string());
    let nvml = Nvml::init().map_err(failure)?;
    let count = nvml.device_count().map_err(failure)?;
    if count == 0 {
        return Err(WatchError("the driver counts 0 GPUs".into()));
    }
    let mut gpus: Vec<WatchedGpu> =
        (0..count).map(|index| WatchedGpu::new(&nvml, index, probe_interval)).collect();
    let epoch = Instant::now();
    loop {
        let changes = run_round(&mut gpus, classes, epoch.elapsed());
        if sender.send(Ok(changes)).is_err() {
            // The watcher has been dropped.
            return Ok(());
        }
        thread::sleep(ROUND_PAUSE);
    }
}

/// Takes in the events that have come, then makes the probes that are due.
fn run_round(gpus: &mut [WatchedGpu], classes: &XidClasses, now: Duration) -> Vec<GpuHealth> {
    let mut changes = Vec::new();
    for listener in 0..gpus.len() {
        for _ in 0..MAX_EVENTS_A_ROUND {
            match gpus[listener].next_xid() {
                Ok(None) => break,
                Ok(Some(event)) => {
                    // A GPU that cannot give its index is taken to be the one that is listened to.
                    let index = event.gpu.map_or(listener, |index| index as usize);
                    if let Some(gpu) = gpus.get_mut(index) {
                        changes.extend(gpu.handle_xid(&event, classes.of(event.xid), now));
                    }
                }
                Err(error) => {
                    let gpu = &mut gpus[listener];
                    // The next probe that is answered subscribes again.
                    gpu.events = None;
                    let outcome = ProbeOutcome::NoAnswer(error.to_string());
                    let news = gpu.tracker.handle_probe(outcome, now);
                    changes.extend(gpu.report(news));
                }
            }
        }
    }
    for gpu in gpus.iter_mut().filter(|gpu| gpu.tracker.wants_probe(now)) {
        let outcome = gpu.probe().unwrap_or_else(|error| ProbeOutcome::NoAnswer(error.to_string()));
        let news = gpu.tracker.handle_probe(outcome, now);
        changes.extend(gpu.report(news));
    }
    for gpu in gpus {
        changes.extend(gpu.probe_instances(now));
    }
    changes
}

struct WatchedGpu<'a> {
    nvml: &'a Nvml,
    index: u32,
    uuid: Option<String>,
    /// Each GPU has its own set, since a failure spoils a whole set and must cost only one GPU.
    events: Option<EventSet<'a>>,
    tracker: HealthTracker,
    /// The MIG instances that an Xid has named, by UUID.
    instances: BTreeMap<String, HealthTracker>,
    probe_interval: Duration,
}

impl<'a> WatchedGpu<'a> {
    fn new(nvml: &'a Nvml, index: u32, probe_interval: Duration) -> Self {
        Self {
            nvml,
            index,
            uuid: None,
            events: None,
            tracker: HealthTracker::new(probe_interval),
            instances: BTreeMap::new(),
            probe_interval,
        }
    }

    fn next_xid(&self) -> Result<Option<XidEvent>, NvmlError> {
        let Some(events) = &self.events else { return Ok(None) };
        probe::next_xid(self.nvml, events)
    }

    /// Counts an Xid against the MIG instances that it names, or else against the whole GPU.
    fn handle_xid(&mut self, event: &XidEvent, class: XidClass, now: Duration) -> Vec<GpuHealth> {
        let uuids = event.gpu_instance.map(|id| self.uuids_within(id)).unwrap_or_default();
        if uuids.is_empty() {
            let news = self.tracker.handle_xid(event.xid, class, now);
            return Vec::from_iter(self.report(news));
        }
        let mut changes = Vec::new();
        for uuid in uuids {
            let healthy = HealthTracker::healthy(self.probe_interval);
            let tracker = self.instances.entry(uuid.clone()).or_insert(healthy);
            tracker.driver_reports_recovery = self.tracker.driver_reports_recovery;
            let news = tracker.handle_xid(event.xid, class, now);
            changes.extend(news.map(|reason| self.instance_health(uuid, reason)));
        }
        changes
    }

    /// The instances within one GPU instance. They share its memory, and so its faults.
    fn uuids_within(&self, gpu_instance: u32) -> Vec<String> {
        let mut devices = self.mig_devices().unwrap_or_default();
        devices.retain(|device| device.gpu_instance() == Some(gpu_instance));
        devices.into_iter().map(|device| device.uuid).collect()
    }

    fn mig_devices(&self) -> Result<Vec<MigDevice<'a>>, NvmlError> {
        probe::mig_devices(&self.nvml.device_by_index(self.index)?)
    }

    /// Probes the suspect instances that have been quiet for long enough.
    fn probe_instances(&mut self, now: Duration) -> Vec<GpuHealth> {
        let mut due = Vec::new();
        for (uuid, tracker) in &self.instances {
            if tracker.state() != HealthState::Healthy && tracker.wants_probe(now) {
                due.push(uuid.clone());
            }
        }
        let mut changes = Vec::new();
        for uuid in due {
            let outcome = match self.mig_devices() {
                Ok(devices) if devices.iter().any(|device| device.uuid == uuid) => {
                    ProbeOutcome::Well
                }
                Ok(_) => ProbeOutcome::NoAnswer("the instance is gone".into()),
                Err(error) => ProbeOutcome::NoAnswer(error.to_string()),
            };
            let tracker = self.instances.get_mut(&uuid);
            let news = tracker.and_then(|tracker| tracker.handle_probe(outcome, now));
            changes.extend(news.map(|reason| self.instance_health(uuid, reason)));
        }
        changes
    }

    /// The state of an instance that has a tracker.
    fn instance_health(&self, mig_uuid: String, reason: String) -> GpuHealth {
        let tracker = &self.instances[&mig_uuid];
        GpuHealth {
            gpu: self.index as usize,
            uuid: self.uuid.clone(),
            mig_uuid: Some(mig_uuid),
            state: tracker.state(),
            reason,
            is_latched: tracker.is_latched(),
        }
    }

    /// Asks for what only a working GPU can answer and for the driver's faults, and subscribes to
    /// the GPU's Xids if need be.
    fn probe(&mut self) -> Result<ProbeOutcome, NvmlError> {
        let device = self.nvml.device_by_index(self.index)?;
        self.uuid = Some(device.uuid()?);
        match device.memory_info() {
            Ok(_) => {}
            Err(NvmlError::NotSupported | NvmlError::NoPermission) => {}
            Err(NvmlError::FailedToLoadSymbol(_)) => {}
            Err(error) => return Err(error),
        }
        if self.events.is_none()
            && let Ok(set) = self.nvml.create_event_set()
        {
            self.events = device.register_events(EventTypes::CRITICAL_XID_ERROR, set).ok();
        }
        self.tracker.driver_reports_recovery = probe::reports_recovery_action(&device);
        Ok(match probe::driver_faults(&device).first() {
            Some(&gravest) => ProbeOutcome::Fault(gravest),
            None => ProbeOutcome::Well,
        })
    }

    /// The GPU's state, if the tracker had `news`.
    fn report(&self, news: Option<String>) -> Option<GpuHealth> {
        let mut reason = news?;
        let state = self.tracker.state();
        if state == HealthState::Healthy && self.events.is_none() {
            reason += "; its Xids cannot be watched, so only probes are used";
        }
        Some(GpuHealth {
            gpu: self.index as usize,
            uuid: self.uuid.clone(),
            mig_uuid: None,
            state,
            reason,
            is_latched: self.tracker.is_latched(),
        })
    }
}
