//! Watches running ranks: passes signals on, and stops all when one fails.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, raise};
use signal_hook::iterator::Signals;
use tightknit_client::env;
use tightknit_topology::MAX_GPUS;

use super::process::Process;

pub(super) const ROUND: Duration = Duration::from_millis(10);
/// After a rank fails, the others get this long to report it themselves.
const LAST_WORDS: Duration = Duration::from_millis(500);
/// The rank whose loss made them fail gets this long to exit with its own code.
const LEAVING_TIME: Duration = Duration::from_secs(5);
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
    /// This rank did not: the one that the others lost, or else the first.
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

/// What reaches a launcher from outside: signals, and word from the ranks of which one they have lost.
pub(super) struct Inbox {
    signals: Signals,
    blame: UnixDatagram,
    /// Set by the handler itself, so that it is there before any effect of the same Ctrl-C.
    pub was_told_to_end: Arc<AtomicBool>,
}

impl Inbox {
    pub fn open(run_id: &str) -> io::Result<Self> {
        // Under `nohup`, a hang-up must stay ignored.
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        let ignored = status
            .lines()
            .find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
        let under_nohup = ignored.unwrap_or(0) >> (Signal::SIGHUP as u64 - 1) & 1 == 1;
        let ending =
            ENDING.into_iter().filter(|&signal| !(under_nohup && signal == Signal::SIGHUP));
        let was_told_to_end = Arc::default();
        for signal in ending.clone() {
            signal_hook::flag::register(signal as i32, Arc::clone(&was_told_to_end))?;
        }
        let blame = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(
            env::launcher_socket(run_id),
        )?)?;
        blame.set_nonblocking(true)?;
        Ok(Self {
            signals: Signals::new(ending.chain(OTHERS).map(|signal| signal as i32))?,
            blame,
            was_told_to_end,
        })
    }

    /// A signal that asks to end, if one has come since the last look.
    pub fn ending_signal(&mut self) -> Option<i32> {
        self.signals.pending().find(|&signal| ENDING.iter().any(|&ending| ending as i32 == signal))
    }

    fn lost_rank(&self) -> Option<usize> {
        let mut number = [0; 20];
        let next = || {
            self.blame
                .recv(&mut number)
                .ok()
                .map(|len| str::from_utf8(&number[..len]).ok()?.parse().ok())
        };
        std::iter::from_fn(next).take(MAX_GPUS).last()?
    }
}

/// Returns when all ranks have ended, or have had their `grace`. `ranks` has each one's GPU.
pub(super) fn supervise(
    first_rank: usize,
    ranks: &[(usize, Process)],
    inbox: &mut Inbox,
    grace: Option<Duration>,
) -> io::Result<Ending> {
    let send = |signal| ranks.iter().for_each(|(_, process)| process.signal(signal));
    let failed = |rank: usize, status| Ending::Failed {
        rank: first_rank + rank,
        gpu: ranks[rank].0,
        status,
    };
    let (mut first_failure, mut lost, mut last_interrupt, mut kill_at) =
        (None, None, None::<Instant>, None);
    loop {
        let now = Instant::now();
        for signal in inbox.signals.pending().filter_map(|number| Signal::try_from(number).ok()) {
            pass_on(signal, ranks)?;
            if ENDING.contains(&signal) {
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
        let failure =
            |rank: usize| Some((rank, statuses[rank].filter(|status| !status.success())?));
        // Of those seen in one round, one that was killed is likelier the cause than the effect.
        let earliest = (0..ranks.len())
            .filter_map(failure)
            .min_by_key(|(_, status)| status.signal().is_none());
        first_failure =
            first_failure.or(earliest.map(|(rank, status)| (now, failed(rank, status))));
        lost = inbox
            .lost_rank()
            .and_then(|rank| rank.checked_sub(first_rank))
            .filter(|&rank| rank < ranks.len())
            .or(lost);
        if let Some((since, ending)) = first_failure.as_mut().filter(|_| kill_at.is_none()) {
            *ending = lost.and_then(failure).map_or(*ending, |(rank, status)| failed(rank, status));
            let is_leaving = lost.is_some_and(|rank| statuses[rank].is_none());
            if now >= *since + if is_leaving { LEAVING_TIME } else { LAST_WORDS } {
                send(Signal::SIGTERM);
                send(Signal::SIGCONT);
                kill_at = Some(now + grace.unwrap_or(GRACE_AFTER_FAILURE));
            }
        }
        let otherwise = match statuses.iter().position(Option::is_none) {
            None => Ending::Succeeded,
            Some(rank) if kill_at.is_some_and(|at| at <= now) => {
                failed(rank, ExitStatus::from_raw(Signal::SIGKILL as i32))
            }
            Some(_) => {
                std::thread::sleep(ROUND);
                continue;
            }
        };
        return Ok(first_failure.map_or(otherwise, |(_, ending)| ending));
    }
}

fn pass_on(signal: Signal, ranks: &[(usize, Process)]) -> io::Result<()> {
    for (_, process) in ranks {
        match signal {
            // A rank's helpers would die of these.
            Signal::SIGUSR1 | Signal::SIGUSR2 => process.signal_alone(signal),
            // With no terminal of its own, a rank would ignore it.
            Signal::SIGTSTP => process.signal(Signal::SIGSTOP),
            // A stopped rank must go on in order to see it.
            _ => [signal, Signal::SIGCONT].into_iter().for_each(|signal| process.signal(signal)),
        }
    }
    if signal == Signal::SIGTSTP {
        raise(Signal::SIGSTOP)?;
    }
    Ok(())
}
