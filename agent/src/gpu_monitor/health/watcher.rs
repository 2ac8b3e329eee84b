//! Feeds each GPU's tracker from NVML, on a thread of its own because a hung driver never returns.

use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::enums::event::XidError;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{EventSet, Nvml};
use tightknit_topology::probe;

use super::tracker::{GpuHealth, HealthState, HealthTracker, ProbeOutcome};
use super::xid::XidClasses;

const ROUND_PAUSE: Duration = Duration::from_millis(100);
const DRIVER_DEADLINE: Duration = Duration::from_secs(60);
const MAX_PROBE_INTERVAL: Duration = Duration::from_secs(24 * 3600);
/// So that a storm of events on one GPU cannot starve the others.
const MAX_EVENTS_A_ROUND: usize = 64;
/// NVML's number for an Xid that it does not know.
const UNKNOWN_XID: u64 = 999;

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
    /// every GPU.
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
                Ok(Some(XidEvent { gpu, xid })) => {
                    if let Some(gpu) = gpus.get_mut(gpu) {
                        let news = gpu.tracker.handle_xid(xid, classes.of(xid), now);
                        changes.extend(gpu.report(news));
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
    changes
}

struct XidEvent {
    gpu: usize,
    xid: u64,
}

struct WatchedGpu<'a> {
    nvml: &'a Nvml,
    index: u32,
    uuid: Option<String>,
    /// Each GPU has its own set, since a failure spoils a whole set and must cost only one GPU.
    events: Option<EventSet<'a>>,
    tracker: HealthTracker,
}

impl<'a> WatchedGpu<'a> {
    fn new(nvml: &'a Nvml, index: u32, probe_interval: Duration) -> Self {
        Self { nvml, index, uuid: None, events: None, tracker: HealthTracker::new(probe_interval) }
    }

    fn next_xid(&self) -> Result<Option<XidEvent>, NvmlError> {
        let Some(events) = &self.events else { return Ok(None) };
        let event = match events.wait(0) {
            Err(NvmlError::Timeout) => return Ok(None),
            event => event?,
        };
        let xid = match event.event_data {
            Some(XidError::Value(xid)) => xid,
            Some(XidError::Unknown) => UNKNOWN_XID,
            None => return Ok(None),
        };
        // The event names its GPU. One that has fallen off the bus cannot give its index, and is
        // then taken to be the GPU that this set listens to.
        let gpu = event.device.index().unwrap_or(self.index) as usize;
        Ok(Some(XidEvent { gpu, xid }))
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
            state,
            reason,
            is_latched: self.tracker.is_latched(),
        })
    }
}
