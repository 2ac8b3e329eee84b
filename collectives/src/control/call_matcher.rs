//! Pairs this rank's GPU calls with those of one peer, in order.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::tensor::Call;

/// The GPU calls of this rank and of one peer that have yet to be paired, and what each side knows
/// of the other's GPU.
#[derive(Default)]
pub(super) struct CallMatcher {
    /// This rank's calls for which the peer has reported no counterpart yet.
    pub own: VecDeque<Call>,
    theirs: VecDeque<Call>,
    /// How long `own` has had calls and none was paired.
    pub time_ahead: Duration,
    /// How long the peer has been watched and has sent neither a call nor a heartbeat.
    pub time_silent: Duration,
    /// When this rank last sent the peer a heartbeat.
    pub last_heartbeat: Option<Instant>,
    /// Whether the peer makes no more calls.
    pub peer_is_leaving: bool,
    /// How many collectives the peer had made when it said that its GPU was idle. `None` if it has
    /// made a call since.
    pub peer_idle_after: Option<u64>,
    /// Whether the peer has been told, since this rank's last call, that this rank's GPU is idle.
    pub peer_knows_gpu_is_idle: bool,
}

/// Two calls that were paired and do not fit.
pub(super) struct Mismatch {
    pub own: Call,
    pub theirs: Call,
}

impl CallMatcher {
    pub fn handle_calls(&mut self, calls: Vec<Call>) {
        self.time_silent = Duration::ZERO;
        if !calls.is_empty() {
            self.peer_idle_after = None;
        }
        self.theirs.extend(calls);
    }

    /// Removes all the calls that have a counterpart. Fails with the first pair that does not fit.
    pub fn pair_calls(&mut self) -> Result<(), Mismatch> {
        let pairs = self.own.len().min(self.theirs.len());
        if pairs > 0 || self.own.is_empty() {
            self.time_ahead = Duration::ZERO;
        }
        for (own, theirs) in self.own.drain(..pairs).zip(self.theirs.drain(..pairs)) {
            if !own.fits(&theirs) {
                return Err(Mismatch { own, theirs });
            }
        }
        Ok(())
    }

    /// Whether this rank has made a call that the peer has not.
    pub fn is_ahead(&self) -> bool {
        !self.own.is_empty()
    }

    /// Advances the two timers. Silence counts only while the peer `is_watched`.
    pub fn count_time(&mut self, elapsed: Duration, is_watched: bool) {
        if self.is_ahead() {
            self.time_ahead += elapsed;
        }
        if is_watched {
            self.time_silent += elapsed;
        } else {
            self.time_silent = Duration::ZERO;
        }
    }
}
