//! The lane beside the tensors': keyed messages, and all that the ranks tell each other of failure.
//!
//! A thread of its own, the courier, reads every link all the time, so a rank answers even while
//! its program computes. The first rank to see a failure sends all a *verdict*, so that they name
//! the same culprit and not each other.

mod audit;
mod inquiry;
mod mail;
mod peer;
mod state;
mod verdict;
mod vigil;

pub(crate) use audit::{GpuNews, Progress};
pub(crate) use mail::{Key, PIECE_BYTES, Piece};
pub(crate) use verdict::Verdict;
pub(crate) use vigil::{Interrupt, Stopwatch, TICK, Vigil};

use std::fmt::Display;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token, Waker};

use crate::link::{Lineage, Link};
use crate::{Error, JoinOptions};
use peer::Frame;
use state::State;

/// How long a leaving rank waits for the others to take its last messages.
const FAREWELL_TIME: Duration = Duration::from_secs(10);
/// How long the news of a failure may lag behind its effects.
const NEWS_TIME: Duration = Duration::from_millis(500);

const WAKER: Token = Token(usize::MAX);

pub(crate) struct Post {
    pub rank: usize,
    pub size: usize,
    pub lineage: Lineage,
    interrupt: Option<Interrupt>,
    launcher: Option<String>,
    state: Mutex<State>,
    changed: Condvar,
    /// Whether there is a verdict, for those who cannot afford the lock.
    failed: AtomicBool,
    waker: Waker,
}

impl Post {
    /// `links` is by rank, with none for this rank itself.
    pub fn start(options: &JoinOptions, links: Vec<Option<Link>>) -> Result<Arc<Self>, Error> {
        let JoinOptions { rank, timeout, interrupt, launcher, .. } = options.clone();
        let start = || -> io::Result<Arc<Self>> {
            let poll = Poll::new()?;
            for (peer, link) in links.iter().enumerate() {
                let Some(link) = link else { continue };
                // Room in shared memory is announced by a byte, not by the socket's own room.
                let interest = match link {
                    Link::Shm(_) => Interest::READABLE,
                    Link::Tcp(_) => Interest::READABLE | Interest::WRITABLE,
                };
                let socket = link.socket().as_raw_fd();
                poll.registry().register(&mut SourceFd(&socket), Token(peer), interest)?;
            }
            let post = Arc::new(Self {
                rank,
                size: links.len(),
                lineage: Lineage::current(),
                interrupt,
                launcher,
                state: Mutex::new(State::new(rank, links, timeout)),
                changed: Condvar::new(),
                failed: AtomicBool::new(false),
                waker: Waker::new(poll.registry(), WAKER)?,
            });
            let shared = Arc::clone(&post);
            std::thread::Builder::new()
                .name("tightknit-post".into())
                .spawn(move || shared.courier(poll))?;
            Ok(post)
        };
        start().map_err(Error::host("start the clique's thread"))
    }

    pub fn timeout(&self) -> Duration {
        self.lock().timeout
    }

    pub fn set_timeout(&self, timeout: Duration) {
        if !self.lineage.is_forked() {
            self.lock().timeout = timeout;
        }
    }

    #[inline]
    pub fn has_failed(&self) -> bool {
        self.failed.load(Relaxed)
    }

    /// Due before any lock is taken, since a fork may have copied it locked.
    #[inline]
    pub fn check_lineage(&self) -> Result<(), Error> {
        if self.lineage.is_forked() { Err(Error::Forked) } else { Ok(()) }
    }

    /// The clique's failure, if it has one, in the words of a rank that is making `call`.
    #[inline]
    pub fn check(&self, call: &dyn Display) -> Result<(), Error> {
        self.check_lineage()?;
        if self.has_failed() {
            Err(self.lock().error(call).expect("the flag follows the verdict"))
        } else {
            Ok(())
        }
    }

    /// Ends the clique with `verdict`, unless it has one. Returns the error that stands.
    #[cold]
    pub fn declare(&self, verdict: Verdict, call: &dyn Display) -> Error {
        self.change(|state| {
            state.adopt(verdict);
            state.error(call).expect("there is a verdict now")
        })
    }

    /// Ends the clique for a fault of this rank's own, which it goes on to report as `cause`.
    pub fn fail(&self, cause: Error) -> Error {
        self.change(|state| {
            state.adopt(Verdict::Failed(self.rank));
            // The same fault can strike several ranks, and each should tell its cause.
            if matches!(state.verdict, Some(Verdict::Failed(_))) {
                state.told.take_if(|told| matches!(told, Error::RankFailed { .. }));
                state.told.get_or_insert(cause);
            }
            state.error(&"").expect("there is a verdict now")
        })
    }

    /// As `fail`, for an error that may only be how another rank's death shows.
    pub fn fail_unless_explained(&self, cause: Error, call: &dyn Display) -> Error {
        if let Err(known) = self.check(call)
            && !matches!(known, Error::RankFailed { .. })
        {
            return known;
        }
        let unexplained =
            |state: &mut State| state.verdict.is_none() && state.first_crash.is_none();
        let crash = self.wait_while(NEWS_TIME, unexplained).first_crash;
        match crash {
            Some(rank) => self.declare(Verdict::Gone(rank), call),
            None => self.fail(cause),
        }
    }

    /// Ends the clique because `peer`, whom this rank needs, has closed a link.
    #[cold]
    pub fn miss(&self, peer: usize, call: &dyn Display) -> Error {
        // It may have left over a third rank's failure, and then has said so on this lane.
        let unheard = |state: &mut State| state.verdict.is_none() && state.peers[peer].is_here();
        let crash = self.wait_while(NEWS_TIME, unheard).first_crash;
        self.declare(Verdict::Gone(crash.unwrap_or(peer)), call)
    }

    /// Says goodbye, waits until the others have all that this rank sent, and stops the courier.
    pub fn leave(&self) {
        if self.lineage.is_forked() {
            return;
        }
        let patience = if self.has_failed() { NEWS_TIME } else { FAREWELL_TIME };
        self.change(|state| state.send_to_all(&Frame::Goodbye));
        // Each answers by closing. Closing first could reset a connection with data still on it.
        drop(self.wait_while(patience, |state| state.peers.iter().any(|peer| peer.is_here())));
        self.change(State::close);
        let _ = self.waker.wake();
    }

    fn courier(&self, mut poll: Poll) {
        let mut events = Events::with_capacity(256);
        while !self.change(|state| {
            let ready = events.iter().map(|event| event.token()).filter(|&token| token != WAKER);
            state.due.extend(ready.map(|Token(peer)| peer));
            state.closed
        }) {
            match poll.poll(&mut events, None) {
                Err(error) if error.kind() != io::ErrorKind::Interrupted => {
                    self.fail(Error::host("watch the other ranks")(error));
                    return;
                }
                _ => {}
            }
        }
    }

    /// Changes the state, serves the links that this concerns, and wakes whoever waits.
    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.lock();
        let outcome = change(&mut state);
        self.publish(&mut state);
        outcome
    }

    fn publish(&self, state: &mut State) {
        state.serve_due();
        if let Some(verdict) = &state.verdict
            && !self.failed.swap(true, Relaxed)
            && let Some(launcher) = self.launcher.as_ref().filter(|_| !state.closed)
        {
            verdict.tell_launcher(launcher);
        }
        self.changed.notify_all();
    }

    fn wait_while(
        &self,
        patience: Duration,
        condition: impl FnMut(&mut State) -> bool,
    ) -> MutexGuard<'_, State> {
        let waited = self.changed.wait_timeout_while(self.lock(), patience, condition);
        waited.unwrap_or_else(PoisonError::into_inner).0
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
