//! Watches running ranks: passes signals on, and stops all ranks when one fails.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, raise};

use super::inbox::{Inbox, STOP_SIGNALS};
use super::process::{Process, shell_exit_code, signal_exit_code};

const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// After a rank fails, the others get this long to report the failure themselves.
const FAILURE_REPORT_TIME: Duration = Duration::from_millis(500);
/// A rank that the others have lost, and that still runs, gets this long to exit with its own code.
const BLAMED_RANK_EXIT_TIME: Duration = Duration::from_secs(5);
/// The default time between SIGTERM and SIGKILL after a rank's failure.
const GRACE_AFTER_FAILURE: Duration = Duration::from_secs(5);
/// The default time between a stop signal and SIGKILL, which is enough for a checkpoint.
const GRACE_AFTER_SIGNAL: Duration = Duration::from_secs(30);
/// Two SIGINTs within this time count as one: `timeout` and its like send a signal twice at once.
const DUPLICATE_INTERRUPT_TIME: Duration = Duration::from_millis(200);

/// How a run ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    /// Every rank exited with 0.
    Succeeded,
    /// A rank failed. This is the one that the others lost, or else the first to fail.
    Failed {
        /// The rank's number.
        rank: usize,
        /// The rank's GPU.
        gpu: usize,
        /// How the rank's process ended.
        status: ExitStatus,
    },
    /// The signal of this number came before any rank was started.
    Interrupted(i32),
}

impl Ending {
    /// The exit code as a shell gives it: the rank's own, or 128 plus the signal's number.
    pub fn code(&self) -> u8 {
        match *self {
            Self::Succeeded => 0,
            Self::Failed { status, .. } => shell_exit_code(status),
            Self::Interrupted(signal) => signal_exit_code(signal),
        }
    }
}

pub(super) struct RunningRank {
    pub rank: usize,
    pub gpu: usize,
    pub process: Process,
}

impl RunningRank {
    fn failed_with(&self, status: ExitStatus) -> Ending {
        Ending::Failed { rank: self.rank, gpu: self.gpu, status }
    }
}

/// Returns when all ranks have ended, or have been told to stop and have had their `grace`. The
/// caller kills the ranks that are left.
pub(super) fn supervise(
    ranks: &[RunningRank],
    inbox: &mut Inbox,
    grace: Option<Duration>,
) -> io::Result<Ending> {
    let mut supervisor = Supervisor {
        ranks,
        grace,
        statuses: vec![None; ranks.len()],
        failure: None,
        blamed: None,
        last_interrupt: None,
        kill_at: None,
    };
    loop {
        let now = Instant::now();
        for signal in inbox.take_signals() {
            supervisor.handle_signal(signal, now)?;
        }
        supervisor.poll_statuses(now)?;
        if let Some(rank) = inbox.take_blamed_rank() {
            supervisor.handle_blame(rank);
        }
        supervisor.stop_after_failure(now);
        if let Some(ending) = supervisor.ending(now) {
            return Ok(ending);
        }
        thread::sleep(POLL_INTERVAL);
    }
}

struct Supervisor<'a> {
    ranks: &'a [RunningRank],
    grace: Option<Duration>,
    /// How each of `ranks` ended; `None` while it runs.
    statuses: Vec<Option<ExitStatus>>,
    failure: Option<Failure>,
    /// The index in `ranks` of the rank that its peers say they have lost.
    blamed: Option<usize>,
    last_interrupt: Option<Instant>,
    /// The end of the grace. `None` until the ranks have been told to stop.
    kill_at: Option<Instant>,
}

struct Failure {
    /// When the first failed rank was seen.
    seen_at: Instant,
    /// The failure that is taken for the cause of the others.
    cause: Ending,
}

impl Supervisor<'_> {
    fn handle_signal(&mut self, signal: Signal, now: Instant) -> io::Result<()> {
        self.forward(signal);
        if signal == Signal::SIGTSTP {
            raise(Signal::SIGSTOP)?;
        }
        if STOP_SIGNALS.contains(&signal) && self.kill_at.is_none() {
            self.kill_at = Some(now + self.grace.unwrap_or(GRACE_AFTER_SIGNAL));
        }
        if signal == Signal::SIGINT {
            // A second Ctrl-C ends the grace.
            if self.last_interrupt.is_some_and(|last| now - last > DUPLICATE_INTERRUPT_TIME) {
                self.kill_at = Some(now);
            }
            self.last_interrupt = Some(now);
        }
        Ok(())
    }

    /// Sends a signal to every rank.
    fn forward(&self, signal: Signal) {
        for RunningRank { process, .. } in self.ranks {
            match signal {
                // A rank's child processes would die of these.
                Signal::SIGUSR1 | Signal::SIGUSR2 => process.signal_leader(signal),
                // A rank has no terminal, so it would ignore SIGTSTP.
                Signal::SIGTSTP => process.signal_group(Signal::SIGSTOP),
                _ => {
                    process.signal_group(signal);
                    // A suspended rank must run in order to see the signal.
                    process.signal_group(Signal::SIGCONT);
                }
            }
        }
    }

    /// Reads each rank's status, and records the first failure.
    fn poll_statuses(&mut self, now: Instant) -> io::Result<()> {
        for (status, rank) in self.statuses.iter_mut().zip(self.ranks) {
            *status = rank.process.status()?;
        }
        if self.failure.is_some() {
            return Ok(());
        }
        // Of the ranks that fail in one round, a killed one is likelier the cause than an effect.
        let was_killed =
            |status: &Option<ExitStatus>| status.is_some_and(|status| status.signal().is_some());
        let cause = match self.statuses.iter().position(was_killed) {
            Some(index) => self.failure_of(index),
            None => (0..self.ranks.len()).find_map(|index| self.failure_of(index)),
        };
        self.failure = cause.map(|cause| Failure { seen_at: now, cause });
        Ok(())
    }

    /// The failure of `ranks[index]`, if that rank has failed.
    fn failure_of(&self, index: usize) -> Option<Ending> {
        let status = self.statuses[index].filter(|status| !status.success())?;
        Some(self.ranks[index].failed_with(status))
    }

    /// Records a rank that its peers have lost, unless it runs on another machine.
    fn handle_blame(&mut self, rank: usize) {
        if let Some(index) = self.ranks.iter().position(|running| running.rank == rank) {
            self.blamed = Some(index);
        }
    }

    /// After a failure, waits a moment for its true cause to show, and then stops all ranks.
    fn stop_after_failure(&mut self, now: Instant) {
        if self.kill_at.is_some() {
            return;
        }
        let blamed_failure = self.blamed.and_then(|index| self.failure_of(index));
        let is_blamed_running = self.blamed.is_some_and(|index| self.statuses[index].is_none());
        let Some(failure) = &mut self.failure else { return };
        if let Some(cause) = blamed_failure {
            failure.cause = cause;
        }
        let wait = if is_blamed_running { BLAMED_RANK_EXIT_TIME } else { FAILURE_REPORT_TIME };
        if now >= failure.seen_at + wait {
            self.forward(Signal::SIGTERM);
            self.kill_at = Some(now + self.grace.unwrap_or(GRACE_AFTER_FAILURE));
        }
    }

    /// How the run ended, once no rank runs or the grace is over.
    fn ending(&self, now: Instant) -> Option<Ending> {
        let first_running = self.statuses.iter().position(Option::is_none);
        let is_grace_over = self.kill_at.is_some_and(|kill_at| kill_at <= now);
        if first_running.is_some() && !is_grace_over {
            return None;
        }
        if let Some(failure) = &self.failure {
            return Some(failure.cause);
        }
        let killed = ExitStatus::from_raw(Signal::SIGKILL as i32);
        Some(first_running.map_or(Ending::Succeeded, |index| self.ranks[index].failed_with(killed)))
    }
}
