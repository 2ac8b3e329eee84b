//! How long to wait before a failed call is made again.

use std::time::Duration;

use tightknit_client::Error as CallError;

pub(crate) const FIRST_PAUSE: Duration = Duration::from_millis(100);
pub(crate) const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// Pauses that double, with jitter so that the agents of a cluster do not all return at once.
pub(crate) struct Backoff {
    pause: Duration,
    last_problem: Option<String>,
}

impl Backoff {
    pub fn new() -> Self {
        Self { pause: FIRST_PAUSE, last_problem: None }
    }

    pub fn after(&mut self, action: &str, error: &CallError) -> Duration {
        if self.last_problem.replace(error.to_string()) != self.last_problem {
            tracing::warn!("cannot {action}: {error}; trying again");
        }
        self.pause = (2 * self.pause).min(LONGEST_PAUSE);
        self.pause.mul_f64(0.5 + fastrand::f64() / 2.0)
    }
}
