//! The control plane's state behind its lock, and the ways in which a clique ends.

use std::fmt::Display;
use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use mio::Waker;

use super::failure::Failure;
use super::frames::Frame;
use super::peer::Peer;
use super::state::State;
use super::timing::{DELIVERY_TIME, GOODBYE_TIME};
use crate::Error;
use crate::link::{ForkDetector, Link};
use crate::options::{Interrupt, JoinOptions};

/// One rank's end of the control plane, which all of its threads share.
pub(crate) struct ControlPlane {
    pub rank: usize,
    pub size: usize,
    pub fork_detector: ForkDetector,
    interrupt: Option<Interrupt>,
    launcher_socket: Option<String>,
    state: Mutex<State>,
    state_changed: Condvar,
    /// Whether the state has a failure. The data path reads this, since it cannot afford the lock.
    has_failed: AtomicBool,
    io_thread_waker: Waker,
}

impl ControlPlane {
    pub(super) fn new(
        options: &JoinOptions,
        links: Vec<Option<Link>>,
        io_thread_waker: Waker,
    ) -> Self {
        Self {
            rank: options.rank,
            size: links.len(),
            fork_detector: ForkDetector::new(),
            interrupt: options.interrupt.clone(),
            launcher_socket: options.launcher_socket.clone(),
            state: Mutex::new(State::new(options.rank, links, options.timeout)),
            state_changed: Condvar::new(),
            has_failed: AtomicBool::new(false),
            io_thread_waker,
        }
    }

    pub fn timeout(&self) -> Duration {
        self.lock().timeout
    }

    pub fn set_timeout(&self, timeout: Duration) {
        if !self.fork_detector.is_forked() {
            self.lock().timeout = timeout;
        }
    }

    #[inline]
    pub fn has_failed(&self) -> bool {
        self.has_failed.load(Relaxed)
    }

    /// Fails in a forked child. Call it before taking a lock, which a fork can copy as locked.
    #[inline]
    pub fn check_not_forked(&self) -> Result<(), Error> {
        if self.fork_detector.is_forked() { Err(Error::Forked) } else { Ok(()) }
    }

    /// Fails if the clique has failed, with the error for a thread that is making `call`.
    #[inline]
    pub fn check(&self, call: &dyn Display) -> Result<(), Error> {
        self.check_not_forked()?;
        if self.has_failed() {
            return Err(self.lock().error(call).expect("the flag is set after the failure"));
        }
        Ok(())
    }

    /// Ends the clique if the program wants to give up waiting, as after Ctrl-C.
    pub fn check_interrupt(&self) -> Result<(), Error> {
        match &self.interrupt {
            Some(is_interrupted) if is_interrupted() => Err(self.fail(Error::Interrupted)),
            _ => Ok(()),
        }
    }

    /// Ends the clique with `failure`, unless it has ended. Returns the error for the failure that
    /// stands.
    #[cold]
    pub fn declare(&self, failure: Failure, call: &dyn Display) -> Error {
        self.update(|state| {
            state.adopt(failure);
            state.error(call).expect("a failure was just adopted")
        })
    }

    /// Ends the clique for an error of this rank's own. This rank goes on returning `cause`, and
    /// the others return `Error::RankFailed`.
    pub fn fail(&self, cause: Error) -> Error {
        self.update(|state| {
            state.adopt(Failure::Failed(self.rank));
            // The same fault can strike several ranks, and each should return its own cause.
            if matches!(state.failure, Some(Failure::Failed(_)))
                && matches!(state.returned_error, None | Some(Error::RankFailed { .. }))
            {
                state.returned_error = Some(cause);
            }
            state.error(&"").expect("a failure was just adopted")
        })
    }

    /// As `fail`, for an error that may only be the effect of another rank's death.
    pub fn fail_unless_explained(&self, cause: Error, call: &dyn Display) -> Error {
        if let Err(known) = self.check(call)
            && !matches!(known, Error::RankFailed { .. })
        {
            return known;
        }
        let is_unexplained =
            |state: &mut State| state.failure.is_none() && state.first_crash.is_none();
        let first_crash = self.wait_while(DELIVERY_TIME, is_unexplained).first_crash;
        match first_crash {
            Some(rank) => self.declare(Failure::Gone(rank), call),
            None => self.fail(cause),
        }
    }

    /// Ends the clique because `peer`, which this rank needs for `call`, has closed a link.
    #[cold]
    pub fn fail_for_closed_link(&self, peer: usize, call: &dyn Display) -> Error {
        // If the peer left because a third rank failed, its control link is about to say so.
        let may_yet_explain =
            |state: &mut State| state.failure.is_none() && state.peers[peer].is_connected();
        let first_crash = self.wait_while(DELIVERY_TIME, may_yet_explain).first_crash;
        self.declare(Failure::Gone(first_crash.unwrap_or(peer)), call)
    }

    /// Says goodbye, waits until the others have all that this rank sent, and stops the I/O thread.
    pub fn leave(&self) {
        if self.fork_detector.is_forked() {
            return;
        }
        let time_limit = if self.has_failed() { DELIVERY_TIME } else { GOODBYE_TIME };
        self.update(|state| state.send_to_all(&Frame::Goodbye));
        // Each peer answers by closing. Closing first could reset a connection with data on it.
        let any_is_connected = |state: &mut State| state.peers.iter().any(Peer::is_connected);
        drop(self.wait_while(time_limit, any_is_connected));
        self.update(State::leave);
        let _ = self.io_thread_waker.wake();
    }

    /// Changes the state, and then publishes the change.
    pub(super) fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.lock();
        let outcome = change(&mut state);
        self.publish(&mut state);
        outcome
    }

    /// Serves the links that are ready, announces a new failure, and wakes the waiting threads.
    pub(super) fn publish(&self, state: &mut State) {
        state.serve_ready_peers();
        if let Some(failure) = &state.failure {
            let was_known = self.has_failed.swap(true, Relaxed);
            if !was_known && !state.has_left {
                self.tell_launcher(failure);
            }
        }
        self.state_changed.notify_all();
    }

    /// Tells `tightknit run` which rank was lost.
    fn tell_launcher(&self, failure: &Failure) {
        if let Some(socket_name) = &self.launcher_socket
            && let Failure::Gone(rank) | Failure::Failed(rank) | Failure::Stalled(rank) = failure
        {
            // A launcher that is not told blames the first rank to exit.
            let _ = send_datagram(socket_name, rank.to_string().as_bytes());
        }
    }

    /// Waits while `condition` holds, for at most `time_limit`. Returns the locked state.
    pub(super) fn wait_while(
        &self,
        time_limit: Duration,
        condition: impl FnMut(&mut State) -> bool,
    ) -> MutexGuard<'_, State> {
        let waited = self.state_changed.wait_timeout_while(self.lock(), time_limit, condition);
        let (state, _timed_out) = waited.unwrap_or_else(PoisonError::into_inner);
        state
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Sends to an abstract Unix socket, without blocking.
fn send_datagram(socket_name: &str, bytes: &[u8]) -> io::Result<()> {
    let socket = UnixDatagram::unbound()?;
    socket.set_nonblocking(true)?;
    socket.send_to_addr(bytes, &SocketAddr::from_abstract_name(socket_name)?)?;
    Ok(())
}
