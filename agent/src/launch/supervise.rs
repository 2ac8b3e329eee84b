//! Watches running ranks: passes signals on, and stops all when one fails.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, raise};
use signal_hook::iterator::Signals;

use super::process::Process;

pub(super) const ROUND: Duration = Duration::from_millis(10);
/// After a rank fails, the others get this long to report it themselves.
const LAST_WORDS: Duration = Duration::from_millis(500);
/// The time between SIGTERM and SIGKILL after a failure, and after a signal: time for a checkpoint.
const GRACE_AFTER_FAILURE: Duration = Duration::from_secs(5);
const GRACE_AFTER_SIGNAL: Duration = Duration::from_secs(30);
const ENDING: [Signal; 4] = [Signal::SIGHUP, Signal::SIGINT, Signal::SIGQUIT, Signal::SIGTERM];
const OTHERS: [Signal; 4] = [Signal::SIGUSR1, Signal::SIGUSR2, Signal::SIGTSTP, Signal::SIGCONT];

/// How a job ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the names explain the fields")]
pub enum Ending {
    /// Every rank exited with 0.
    Succeeded,
    /// This rank was the first that did not.
    #[non_exhaustive]
    Failed { rank: usize, gpu: usize, status: ExitStatus },
    /// This signal came before any rank was started.
    Interrupted(i32),
}

impl Ending {
    /// The exit code as a shell gives it: the rank's own, or 128 plus its signal.
    pub fn code(&self) -> u8 {
        (match *self {
            Self::Succeeded => 0,
            Self::Failed { status, .. } => {
                status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1)
            }
            Self::Interrupted(signal) => 128 + signal,
        }) as u8
    }
}

pub(super) fn catch_signals() -> io::Result<Signals> {
    // Under `nohup`, a hang-up must stay ignored.
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    let under_nohup = ignored.unwrap_or(0) >> (Signal::SIGHUP as u64 - 1) & 1 == 1;
    let caught = ENDING
        .into_iter()
        .chain(OTHERS)
        .filter(|&signal| !(under_nohup && signal == Signal::SIGHUP));
    Signals::new(caught.map(|signal| signal as i32))
}

/// A signal that asks to end, if one has come.
pub(super) fn ending_signal(signals: &mut Signals) -> Option<i32> {
    signals.pending().find(|&signal| ENDING.iter().any(|&ending| ending as i32 == signal))
}

/// Returns when all ranks have ended, or have had their `grace`. `ranks` has each one's GPU.
pub(super) fn supervise(
    ranks: &[(usize, Process)],
    signals: &mut Signals,
    grace: Option<Duration>,
) -> io::Result<Ending> {
    let send = |signal| ranks.iter().for_each(|(_, process)| process.signal(signal));
    let (mut ending, mut last_interrupt) = (Ending::Succeeded, None::<Instant>);
    let (mut terminate_at, mut kill_at) = (None, None);
    loop {
        let now = Instant::now();
        for signal in signals.pending().filter_map(|number| Signal::try_from(number).ok()) {
            send(signal);
            if signal == Signal::SIGTSTP {
                raise(Signal::SIGSTOP)?;
            } else if ENDING.contains(&signal) {
                // A stopped rank would not see it.
                send(Signal::SIGCONT);
                kill_at.get_or_insert(now + grace.unwrap_or(GRACE_AFTER_SIGNAL));
            }
            // A second Ctrl-C means now. `timeout` and its like send one signal twice at once.
            if signal == Signal::SIGINT
                && last_interrupt.replace(now).is_some_and(|last| now - last > 20 * ROUND)
            {
                kill_at = Some(now);
            }
        }
        let statuses =
            ranks.iter().map(|(_, process)| process.status()).collect::<io::Result<Vec<_>>>()?;
        let failures = statuses
            .iter()
            .enumerate()
            .filter_map(|(rank, status)| Some((rank, status.filter(|status| !status.success())?)));
        // Of those seen in one round, one that was killed is likelier the cause than the effect.
        if let (Ending::Succeeded, Some((rank, status))) =
            (ending, failures.min_by_key(|(_, status)| status.signal().is_none()))
        {
            ending = Ending::Failed { rank, gpu: ranks[rank].0, status };
            if kill_at.is_none() {
                (terminate_at, kill_at) = (
                    Some(now + LAST_WORDS),
                    Some(now + LAST_WORDS + grace.unwrap_or(GRACE_AFTER_FAILURE)),
                );
            }
        }
        if terminate_at.take_if(|at| *at <= now).is_some() {
            send(Signal::SIGTERM);
            send(Signal::SIGCONT);
        }
        match statuses.iter().position(Option::is_none) {
            None => return Ok(ending),
            Some(rank) if kill_at.is_some_and(|at| at <= now) => {
                let killed = Ending::Failed {
                    rank,
                    gpu: ranks[rank].0,
                    status: ExitStatus::from_raw(Signal::SIGKILL as i32),
                };
                return Ok(if ending == Ending::Succeeded { killed } else { ending });
            }
            Some(_) => std::thread::sleep(ROUND),
        }
    }
}
