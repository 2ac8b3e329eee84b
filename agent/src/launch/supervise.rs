//! Watches running ranks: passes signals on, and stops all ranks when one fails.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant, SystemTime};

use nix::sys::signal::{Signal, raise};

use super::inbox::{Inbox, KILL_SIGNAL, STOP_SIGNALS, is_ignored};
use super::process::{Process, shell_exit_code, signal_exit_code};

/// How exactly deadlines are kept. A signal, or a rank's end, is seen at once.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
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
        /// Whether the others lost the rank while it still ran, so that it had to be stopped.
        had_stalled: bool,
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

    /// What went wrong, in words; `None` if nothing did.
    pub fn problem(&self) -> Option<String> {
        match *self {
            Self::Succeeded => None,
            Self::Failed { rank, gpu, had_stalled: true, .. } => {
                Some(format!("rank {rank} on GPU {gpu} did not answer the others, and was stopped"))
            }
            Self::Failed { rank, gpu, status, .. } => {
                Some(format!("rank {rank} on GPU {gpu} ended with {status}"))
            }
            Self::Interrupted(_) => Some("a signal came before the ranks had started".into()),
        }
    }
}

/// How ranks that were told to stop are killed.
pub(crate) struct StopRule {
    /// How long they may take. By default that is 30 s after a signal, and 5 s after a failure.
    pub grace: Option<Duration>,
    /// While this is set, SIGTERM starts no grace: its sender follows it with [`KILL_SIGNAL`].
    pub has_outside_deadline: Arc<AtomicBool>,
}

/// How a run ended, with what is needed to compare that with the endings on other nodes.
pub(crate) struct Verdict {
    pub ending: Ending,
    /// The rank that its peers say they have lost. It may run on another node.
    pub lost_rank: Option<usize>,
    /// When the first rank failed.
    pub failed_at: Option<SystemTime>,
    /// Whether a signal from outside ended the run, and neither a failure nor the end of its work.
    pub was_stopped: bool,
}

pub(crate) struct RunningRank {
    pub rank: usize,
    pub gpu: usize,
    pub process: Process,
}

impl RunningRank {
    fn failed_with(&self, status: ExitStatus) -> Ending {
        Ending::Failed { rank: self.rank, gpu: self.gpu, status, had_stalled: false }
    }
}

/// Returns when all ranks have ended, or have been told to stop and have had their grace. The
/// caller kills the ranks that are left. `each_round` is called at least ten times a second.
pub(crate) fn supervise(
    ranks: &[RunningRank],
    inbox: &mut Inbox,
    rule: &StopRule,
    mut each_round: impl FnMut(),
) -> io::Result<Verdict> {
    let mut supervisor = Supervisor {
        ranks,
        rule,
        statuses: vec![None; ranks.len()],
        failure: None,
        lost_rank: None,
        stalled: None,
        last_interrupt: None,
        is_stopping: false,
        was_stopped: false,
        kill_at: None,
    };
    loop {
        let now = Instant::now();
        // A rank that has ended before a signal is passed on was not stopped by it.
        supervisor.poll_statuses(now)?;
        for signal in inbox.take_signals() {
            supervisor.handle_signal(signal, now)?;
        }
        if let Some(rank) = inbox.take_blamed_rank() {
            supervisor.lost_rank = Some(rank);
        }
        supervisor.stop_after_failure(now);
        if let Some(ending) = supervisor.ending(now) {
            return Ok(supervisor.verdict(ending));
        }
        each_round();
        inbox.wait(POLL_INTERVAL)?;
    }
}

struct Supervisor<'a> {
    ranks: &'a [RunningRank],
    rule: &'a StopRule,
    /// How each of `ranks` ended; `None` while it runs.
    statuses: Vec<Option<ExitStatus>>,
    failure: Option<Failure>,
    /// The rank that its peers say they have lost.
    lost_rank: Option<usize>,
    /// The index in `ranks` of that rank, if it still ran when the ranks were stopped for its loss.
    stalled: Option<usize>,
    last_interrupt: Option<Instant>,
    /// Whether the ranks have been told to stop.
    is_stopping: bool,
    was_stopped: bool,
    /// The end of the grace.
    kill_at: Option<Instant>,
}

struct Failure {
    /// When the first failed rank was seen.
    seen_at: Instant,
    /// The same by the clock, which other nodes share.
    time: SystemTime,
    /// The failure that is taken for the cause of the others.
    cause: Ending,
}

impl Supervisor<'_> {
    fn handle_signal(&mut self, signal: Signal, now: Instant) -> io::Result<()> {
        if signal == KILL_SIGNAL {
            self.was_stopped |= self.failure.is_none() && self.running().next().is_some();
            self.is_stopping = true;
            self.kill_at = Some(now);
            return Ok(());
        }
        if STOP_SIGNALS.contains(&signal) {
            self.begin_stop(signal, now);
        }
        self.forward(signal);
        if signal == Signal::SIGTSTP {
            raise(Signal::SIGSTOP)?;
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

    fn begin_stop(&mut self, signal: Signal, now: Instant) {
        // Ranks that ignore the signal may yet finish their work.
        let is_heeded = self.running().any(|rank| !is_ignored(rank.process.group(), signal));
        self.was_stopped |= is_heeded && self.failure.is_none();
        // A failure that came first is still waiting for its own stop, with a shorter grace.
        self.is_stopping |= is_heeded && self.failure.is_none();
        if signal != Signal::SIGTERM || !self.rule.has_outside_deadline.load(Relaxed) {
            self.kill_at.get_or_insert(now + self.rule.grace.unwrap_or(GRACE_AFTER_SIGNAL));
        }
    }

    fn running(&self) -> impl Iterator<Item = &RunningRank> {
        let with_status = self.ranks.iter().zip(&self.statuses);
        with_status.filter(|(_, status)| status.is_none()).map(|(rank, _)| rank)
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
        self.failure = cause.map(|cause| Failure { seen_at: now, time: SystemTime::now(), cause });
        Ok(())
    }

    /// The failure of `ranks[index]`, if that rank has failed.
    fn failure_of(&self, index: usize) -> Option<Ending> {
        let status = self.statuses[index].filter(|status| !status.success())?;
        Some(self.ranks[index].failed_with(status))
    }

    /// After a failure, waits a moment for its true cause to show, and then stops all ranks.
    fn stop_after_failure(&mut self, now: Instant) {
        if self.is_stopping {
            return;
        }
        let blamed = self.ranks.iter().position(|running| Some(running.rank) == self.lost_rank);
        let blamed_failure = blamed.and_then(|index| self.failure_of(index));
        let blamed_running = blamed.filter(|&index| self.statuses[index].is_none());
        let is_blamed_running = blamed_running.is_some();
        let Some(failure) = &mut self.failure else { return };
        if let Some(cause) = blamed_failure {
            failure.cause = cause;
        }
        let wait = if is_blamed_running { BLAMED_RANK_EXIT_TIME } else { FAILURE_REPORT_TIME };
        if now >= failure.seen_at + wait {
            self.forward(Signal::SIGTERM);
            self.is_stopping = true;
            self.stalled = blamed_running;
            self.kill_at.get_or_insert(now + self.rule.grace.unwrap_or(GRACE_AFTER_FAILURE));
        }
    }

    /// How the run ended, once no rank runs or the grace is over.
    fn ending(&self, now: Instant) -> Option<Ending> {
        let first_running = self.statuses.iter().position(Option::is_none);
        let is_grace_over = self.kill_at.is_some_and(|kill_at| kill_at <= now);
        if first_running.is_some() && !is_grace_over {
            return None;
        }
        let killed = ExitStatus::from_raw(Signal::SIGKILL as i32);
        if let Some(index) = self.stalled {
            let RunningRank { rank, gpu, .. } = self.ranks[index];
            let status = self.statuses[index].filter(|status| !status.success()).unwrap_or(killed);
            return Some(Ending::Failed { rank, gpu, status, had_stalled: true });
        }
        if let Some(failure) = &self.failure {
            return Some(failure.cause);
        }
        Some(first_running.map_or(Ending::Succeeded, |index| self.ranks[index].failed_with(killed)))
    }

    fn verdict(&self, ending: Ending) -> Verdict {
        Verdict {
            ending,
            lost_rank: self.lost_rank,
            failed_at: self.failure.as_ref().map(|failure| failure.time),
            was_stopped: self.was_stopped,
        }
    }
}
