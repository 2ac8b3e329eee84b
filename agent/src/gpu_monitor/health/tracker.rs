//! One GPU's health, as a state machine with no I/O.

use std::time::Duration;

use serde::Serialize;
use tightknit_topology::probe::DriverFault;

use super::xid::XidClass;

/// Whether a GPU may be handed out.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum HealthState {
    /// It may.
    Healthy,
    /// Not until it answers a probe.
    Suspect,
    /// Not until it has been reset or repaired, or its fabric has.
    Faulty,
}

/// A GPU's state, and why.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct GpuHealth {
    /// Its index.
    pub gpu: usize,
    /// Its UUID, if it has ever answered.
    pub uuid: Option<String>,
    /// Given if this is the health of one MIG instance of the GPU: that instance's UUID.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mig_uuid: Option<String>,
    /// Its state.
    pub state: HealthState,
    /// What led to it.
    pub reason: String,
    /// Whether a hardware Xid is the reason. No probe clears that, and a new watcher cannot see it.
    #[serde(skip)]
    pub is_latched: bool,
}

/// What a probe of a GPU found.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum ProbeOutcome {
    Well,
    /// The GPU did not answer, for this reason.
    NoAnswer(String),
    /// The GPU answered, and the driver says that it must not be used.
    Fault(DriverFault),
}

/// Each `handle_*` returns the reason if there is news to report.
pub(super) struct HealthTracker {
    state: HealthState,
    /// Whether a hardware Xid has made the state final.
    is_latched: bool,
    /// What the last probe found; `None` before the first.
    last_outcome: Option<ProbeOutcome>,
    /// Whether the last probe that was answered found the driver to report recovery actions.
    pub driver_reports_recovery: bool,
    probe_interval: Duration,
    next_probe: Duration,
}

impl HealthTracker {
    /// A GPU is suspect until its first probe.
    pub fn new(probe_interval: Duration) -> Self {
        Self {
            state: HealthState::Suspect,
            is_latched: false,
            last_outcome: None,
            driver_reports_recovery: false,
            probe_interval,
            next_probe: Duration::ZERO,
        }
    }

    /// A MIG instance is healthy until an Xid names it.
    pub fn healthy(probe_interval: Duration) -> Self {
        let last_outcome = Some(ProbeOutcome::Well);
        Self { state: HealthState::Healthy, last_outcome, ..Self::new(probe_interval) }
    }

    pub fn state(&self) -> HealthState {
        self.state
    }

    pub fn is_latched(&self) -> bool {
        self.is_latched
    }

    pub fn wants_probe(&self, now: Duration) -> bool {
        !self.is_latched && now >= self.next_probe
    }

    pub fn handle_xid(&mut self, xid: u64, class: XidClass, now: Duration) -> Option<String> {
        let is_hardware = match class {
            XidClass::Ignore => return None,
            XidClass::Transient => false,
            XidClass::Hardware => true,
            XidClass::DriverDecides => !self.driver_reports_recovery,
        };
        if self.is_latched {
            return None;
        }
        // A GPU that keeps raising Xids must not flap, so it needs a quiet interval first.
        self.next_probe = now + self.probe_interval;
        if is_hardware {
            self.is_latched = true;
            self.state = HealthState::Faulty;
        } else if self.state == HealthState::Healthy {
            self.state = HealthState::Suspect;
        } else {
            return None;
        }
        Some(format!("Xid {xid}"))
    }

    pub fn handle_probe(&mut self, outcome: ProbeOutcome, now: Duration) -> Option<String> {
        if self.is_latched {
            return None;
        }
        self.next_probe = now + self.probe_interval;
        let (state, reason) = match &outcome {
            ProbeOutcome::Well => (HealthState::Healthy, "it answered a probe".into()),
            ProbeOutcome::NoAnswer(cause) => (HealthState::Suspect, cause.clone()),
            ProbeOutcome::Fault(fault) => (HealthState::Faulty, fault.to_string()),
        };
        let is_first = self.last_outcome.is_none();
        let is_other_fault =
            state == HealthState::Faulty && self.last_outcome.as_ref() != Some(&outcome);
        let is_news = is_first || is_other_fault || state != self.state;
        self.state = state;
        self.last_outcome = Some(outcome);
        is_news.then_some(reason)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    const INTERVAL: Duration = Duration::from_secs(10);

    #[derive(Debug, Clone)]
    enum Input {
        Xid(XidClass),
        Probe(ProbeOutcome),
    }

    fn input() -> impl Strategy<Value = Input> {
        prop_oneof![
            1 => Just(Input::Xid(XidClass::Hardware)),
            4 => Just(Input::Xid(XidClass::Transient)),
            4 => Just(Input::Xid(XidClass::DriverDecides)),
            5 => Just(Input::Xid(XidClass::Ignore)),
            5 => Just(Input::Probe(ProbeOutcome::NoAnswer("lost".into()))),
            5 => Just(Input::Probe(ProbeOutcome::Fault(DriverFault::RowRemapPending))),
            25 => Just(Input::Probe(ProbeOutcome::Well)),
        ]
    }

    proptest! {
        #![proptest_config(Config {
            rng_seed: RngSeed::Fixed(7450),
            failure_persistence: None,
            ..Config::default()
        })]

        #[test]
        fn a_gpu_is_healthy_only_after_a_quiet_interval_and_never_after_a_hardware_fault(
            driver_reports_recovery: bool,
            steps in prop::collection::vec((input(), 0u64..8), 0..80),
        ) {
            let mut tracker = HealthTracker::new(INTERVAL);
            tracker.driver_reports_recovery = driver_reports_recovery;
            let mut now = Duration::ZERO;
            tracker.handle_probe(ProbeOutcome::Well, now);
            let mut quiet_from = INTERVAL;
            let mut is_broken = false;
            for (input, seconds) in steps {
                now += Duration::from_secs(seconds);
                let before = tracker.state();
                let was_broken = is_broken;
                let (news, expected) = match input {
                    Input::Xid(XidClass::Ignore) => {
                        (tracker.handle_xid(13, XidClass::Ignore, now), before)
                    }
                    Input::Xid(class) => {
                        is_broken |= class == XidClass::Hardware;
                        is_broken |= class == XidClass::DriverDecides && !driver_reports_recovery;
                        quiet_from = now + INTERVAL;
                        let is_out = before != HealthState::Healthy;
                        let expected = if is_out { before } else { HealthState::Suspect };
                        (tracker.handle_xid(79, class, now), expected)
                    }
                    Input::Probe(outcome) => {
                        prop_assert_eq!(tracker.wants_probe(now), !is_broken && now >= quiet_from);
                        if !tracker.wants_probe(now) {
                            continue;
                        }
                        quiet_from = now + INTERVAL;
                        let expected = match outcome {
                            ProbeOutcome::Well => HealthState::Healthy,
                            ProbeOutcome::NoAnswer(_) => HealthState::Suspect,
                            ProbeOutcome::Fault(_) => HealthState::Faulty,
                        };
                        (tracker.handle_probe(outcome, now), expected)
                    }
                };
                let expected = if is_broken { HealthState::Faulty } else { expected };
                prop_assert_eq!(tracker.state(), expected);
                prop_assert_eq!(news.is_some(), expected != before || is_broken != was_broken);
            }
        }
    }
}
