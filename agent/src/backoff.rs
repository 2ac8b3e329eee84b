//! The pauses of the agent's loops, which repeat a failed call for as long as the agent runs.

use std::time::Duration;

use tightknit_client::Error as CallError;
use tightknit_client::shared::Backoff;

/// The client's back-off, with a warning for each error that differs from the one before.
pub(crate) struct LoggingBackoff {
    backoff: Backoff,
    last_error: Option<String>,
}

impl LoggingBackoff {
    pub fn new() -> Self {
        Self { backoff: Backoff::background(), last_error: None }
    }

    /// How long to pause after `action` has failed with `error`.
    pub fn pause_after(&mut self, action: &str, error: &CallError) -> Duration {
        let error = error.to_string();
        if self.last_error.as_ref() != Some(&error) {
            tracing::warn!("cannot {action}: {error}; trying again");
            self.last_error = Some(error);
        }
        self.backoff.next_pause()
    }

    pub fn longest_pause(&self) -> Duration {
        self.backoff.longest_pause()
    }

    /// Starts afresh, as after a success.
    pub fn reset(&mut self) {
        self.backoff.reset();
        self.last_error = None;
    }
}
