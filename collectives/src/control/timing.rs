//! The control plane's time limits, and the clock that its deadlines run on.

use std::time::{Duration, Instant};

/// How often a sleeping rank wakes to check for an interrupt, a failure and its deadline.
pub(crate) const TICK: Duration = Duration::from_millis(50);
/// How long a leaving rank waits for the others to take its last messages.
pub(super) const GOODBYE_TIME: Duration = Duration::from_secs(10);
/// How long a control frame may take to arrive, and so how long the report of a failure may lag
/// behind the failure's effects.
pub(super) const DELIVERY_TIME: Duration = Duration::from_millis(500);
/// The most that one lap of a stopwatch counts. A longer lap means that this process was suspended,
/// probably with its whole job.
const LONGEST_LAP: Duration = Duration::from_secs(1);

/// Counts time, except the time in which this process was suspended. Read it about once a `TICK`.
pub(crate) struct Stopwatch {
    counted: Duration,
    last_read: Instant,
}

impl Stopwatch {
    pub fn since(start: Instant) -> Self {
        Self { counted: Duration::ZERO, last_read: start }
    }

    /// The time since the start.
    pub fn total(&mut self) -> Duration {
        self.lap();
        self.counted
    }

    /// The time since the stopwatch was last read.
    pub fn lap(&mut self) -> Duration {
        let now = Instant::now();
        let lap = now.saturating_duration_since(self.last_read).min(LONGEST_LAP);
        self.last_read = now;
        self.counted += lap;
        lap
    }
}
