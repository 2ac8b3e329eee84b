//! What reaches a launcher from outside: signals, and the ranks' reports of a peer that they lost.

use std::fmt::Display;
use std::fs;
use std::io::{self, Read};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixStream};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use nix::sys::signal::Signal;
use signal_hook::iterator::Signals;
use signal_hook::low_level::pipe;
use tightknit_client::env;
use tightknit_topology::MAX_GPUS;

/// The signals that ask a run to stop.
pub(super) const STOP_SIGNALS: [Signal; 4] =
    [Signal::SIGHUP, Signal::SIGINT, Signal::SIGQUIT, Signal::SIGTERM];
/// The other signals that are passed on to the ranks.
const OTHER_SIGNALS: [Signal; 4] =
    [Signal::SIGUSR1, Signal::SIGUSR2, Signal::SIGTSTP, Signal::SIGCONT];
/// The signal that ends the ranks' grace, so that they are killed at once.
pub(crate) const KILL_SIGNAL: Signal = Signal::SIGALRM;

pub(crate) struct Inbox {
    signals: Signals,
    /// Gets a byte with each signal, and whenever a child ends.
    wakeups: UnixStream,
    stop_flag: Arc<AtomicBool>,
    /// A rank that loses a peer sends the peer's rank here, in decimal.
    blame_socket: UnixDatagram,
}

impl Inbox {
    /// Installs the signal handlers, and opens the socket of the run with this id.
    pub fn open(run_id: &str) -> io::Result<Self> {
        let mut stop_signals = STOP_SIGNALS.to_vec();
        // Under `nohup`, a hang-up must stay ignored.
        if is_hangup_ignored() {
            stop_signals.retain(|&signal| signal != Signal::SIGHUP);
        }
        let stop_flag = Arc::default();
        for &signal in &stop_signals {
            signal_hook::flag::register(signal as i32, Arc::clone(&stop_flag))?;
        }

        let address = SocketAddr::from_abstract_name(env::launcher_socket(run_id))?;
        let blame_socket = UnixDatagram::bind_addr(&address)?;
        blame_socket.set_nonblocking(true)?;

        let all_signals = stop_signals.into_iter().chain(OTHER_SIGNALS).chain([KILL_SIGNAL]);
        let numbers = Vec::from_iter(all_signals.map(|signal| signal as i32));
        let signals = Signals::new(&numbers)?;
        let (wakeups, waker) = UnixStream::pair()?;
        for number in numbers.into_iter().chain([Signal::SIGCHLD as i32]) {
            pipe::register(number, waker.try_clone()?)?;
        }
        Ok(Self { signals, wakeups, stop_flag, blame_socket })
    }

    /// Returns when a signal has come or a child has ended since the last call, or after `timeout`.
    pub fn wait(&mut self, timeout: Duration) -> io::Result<()> {
        self.wakeups.set_read_timeout(Some(timeout))?;
        // The read fails when the time is up.
        let _ = self.wakeups.read(&mut [0; 256]);
        Ok(())
    }

    /// A flag that is set for good by the first stop signal. The handler itself sets the flag, so
    /// it is set before any other effect of the same Ctrl-C is seen.
    pub fn stop_flag(&self) -> Arc<AtomicBool> {
        Arc::clone(&self.stop_flag)
    }

    /// The signals that have come since the last call.
    pub fn take_signals(&mut self) -> impl Iterator<Item = Signal> {
        self.signals.pending().filter_map(|number| Signal::try_from(number).ok())
    }

    /// The number of a stop signal, if one has come. Other signals may be discarded.
    pub fn take_stop_signal(&mut self) -> Option<i32> {
        let signal = self.take_signals().find(|signal| STOP_SIGNALS.contains(signal))?;
        Some(signal as i32)
    }

    /// The rank that was last reported as lost, if any report has come since the last call.
    pub fn take_blamed_rank(&self) -> Option<usize> {
        let mut blamed = None;
        let mut message = [0; 20];
        for _ in 0..MAX_GPUS {
            let Ok(length) = self.blame_socket.recv(&mut message) else { break };
            blamed = str::from_utf8(&message[..length]).ok().and_then(|text| text.parse().ok());
        }
        blamed
    }
}

/// Whether this process was started as by `nohup`.
pub fn is_hangup_ignored() -> bool {
    is_ignored("self", Signal::SIGHUP)
}

/// Whether a process ignores a signal. Linux shows a mask in which signal 1 is the lowest bit.
pub(super) fn is_ignored(process: impl Display, signal: Signal) -> bool {
    let status = fs::read_to_string(format!("/proc/{process}/status")).unwrap_or_default();
    let Some(mask) = status.lines().find_map(|line| line.strip_prefix("SigIgn:")) else {
        return false;
    };
    let mask = u64::from_str_radix(mask.trim(), 16).unwrap_or(0);
    let bit = 1 << (signal as u64 - 1);
    mask & bit != 0
}
