//! The ledger's side of time: ticks, pauses, and the downtime before a recovery.
//!
//! A notice's deadline is stored, so recovery must know for how long the service was down. While a
//! notice runs, the ledger therefore stores the time once a second. Leases and agents' deadlines
//! are not stored, because each renewal and each report would then be a write.

use std::time::Duration;

use tightknit_scheduler::cluster::{Command, TimeLeft};
use tightknit_scheduler::jobs::JobCommand;

use super::Ledger;
use crate::context::RequestContext;
use crate::store::{Change, ClockRecord};

/// How often the time is stored. A restart lengthens a notice by at most about this much.
const ALIVE_INTERVAL: Duration = Duration::from_secs(1);

impl Ledger {
    /// Starts the timers of a recovered ledger. Notices keep what was left of them. So do leases
    /// and agents' deadlines if `time_left` is known; otherwise they start at their full length.
    /// The tests of a measurement are stopped, since their results are lost.
    pub fn resume(&mut self, time_left: Option<TimeLeft>) {
        self.postpone(self.now.saturating_sub(self.stored_alive));
        self.execute_own(Command::Resume);
        if let Some(time_left) = time_left {
            self.execute_own(Command::SetTimeLeft(time_left));
        }
        self.abandon_tests(usize::MAX);
    }

    /// Moves leases, notices and agents' deadlines on by the length of a pause that has ended.
    pub fn postpone(&mut self, pause: Duration) {
        self.execute_own(Command::Postpone(pause));
        // The moved notices and the time are one commit, or a restart would add the pause again.
        if self.cluster.has_running_notices() {
            self.store_time();
        }
    }

    /// Fires some of the deadlines that were due at `received_until`. Returns whether any was due.
    ///
    /// `received_until` is when the call that is about to run was queued. A later deadline must not
    /// fire yet, because a renewal that came in time may still be in the queue.
    pub fn tick(&mut self, received_until: Duration) -> bool {
        let is_due = self.cluster.poll_deadline().is_some_and(|due| due <= received_until);
        if is_due {
            self.execute_own(Command::TickUpTo(received_until));
        }
        let are_jobs_due = self.jobs.poll_deadline().is_some_and(|due| due <= received_until);
        if are_jobs_due {
            self.context = RequestContext::default();
            self.handle(JobCommand::Tick).expect("a tick is never refused");
        }
        is_due || are_jobs_due
    }

    /// When [`Self::tick`] is next needed.
    pub fn poll_deadline(&self) -> Option<Duration> {
        self.cluster.poll_deadline().into_iter().chain(self.jobs.poll_deadline()).min()
    }

    /// Stores the time if a notice runs and the stored time is out of date.
    pub fn note_alive(&mut self) {
        // The stored time lies ahead if the previous leader's clock did.
        let is_out_of_date = self.now.abs_diff(self.stored_alive) >= ALIVE_INTERVAL;
        if is_out_of_date && self.cluster.has_running_notices() {
            self.store_time();
        }
    }

    fn store_time(&mut self) {
        self.stored_alive = self.now;
        self.outbox.store(Change::clock(&ClockRecord { alive_ms: self.now.as_millis() as u64 }));
    }

    /// Runs a command about time, which no caller has asked for.
    fn execute_own(&mut self, command: Command) {
        self.context = RequestContext::default();
        self.execute(command).expect("no command about time is ever refused");
    }
}
