//! The service's clock.

use std::time::{Duration, Instant, SystemTime};

/// Gives the time since 1970, so that stored times stay valid across a restart. It reads the system
/// clock once and then runs steadily, so that a step of the system clock ends no lease.
pub(super) struct Clock {
    started: Instant,
    time_at_start: Duration,
}

impl Clock {
    pub fn start() -> Self {
        Self {
            started: Instant::now(),
            time_at_start: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(),
        }
    }

    pub fn at(&self, instant: Instant) -> Duration {
        self.time_at_start + (instant - self.started)
    }

    pub fn now(&self) -> Duration {
        self.at(Instant::now())
    }
}
