//! Watches the work on a GPU from beside it, so that queuing it costs next to nothing.
//!
//! A thread tells the other ranks what this one has called, checks what they have, and asks NCCL for
//! errors. Once the clique has failed it aborts NCCL, so that even a program that waits for its
//! stream by its own means comes back.

use std::fmt::Display;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::communicator::Communicator;
use crate::Error;
use crate::post::{Post, Progress, Stopwatch, TICK, Vigil};
use crate::tensor::Call;

const ROUND: Duration = Duration::from_millis(10);
const SPIN_TIME: Duration = Duration::from_millis(1);
const LONGEST_NAP: Duration = Duration::from_micros(500);

#[derive(Default)]
struct Log {
    untold: Vec<Call>,
    last: Option<Call>,
    made: u64,
    collectives: u64,
    /// Whether the program's thread is inside NCCL or CUDA.
    is_inside: bool,
    /// Whether there may be work on the GPU.
    is_busy: bool,
}

pub(super) struct Watch {
    shared: Arc<Shared>,
    thread: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
}

/// Puts a wait for the GPU under the watch, for what may outlive the clique.
pub(super) struct Deadline(Weak<Shared>);

impl Deadline {
    /// Once the clique is gone, NCCL is aborted and holds nothing up.
    pub fn keep(&self, wait: impl FnOnce() -> Result<(), Error>) -> Result<(), Error> {
        match self.0.upgrade() {
            Some(shared) => shared.during(None, wait),
            None => wait(),
        }
    }
}

struct Shared {
    post: Arc<Post>,
    communicator: Arc<Communicator>,
    log: Mutex<Log>,
}

impl Watch {
    pub fn start(post: Arc<Post>, communicator: Arc<Communicator>) -> Result<Self, Error> {
        let shared = Arc::new(Shared { post, communicator, log: Mutex::default() });
        let (watched, (alive, dropped)) = (Arc::clone(&shared), mpsc::channel());
        let thread = thread::Builder::new()
            .name("tightknit-nccl".into())
            .spawn(move || watched.watch(&dropped));
        Ok(Self {
            shared,
            thread: Some((alive, thread.map_err(Error::host("start the clique's thread"))?)),
        })
    }

    #[inline]
    pub fn during(
        &self,
        calls: impl IntoIterator<Item = Call>,
        work: impl FnOnce() -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.shared.during(calls, work)
    }

    pub fn deadline(&self) -> Deadline {
        Deadline(Arc::downgrade(&self.shared))
    }

    /// Waits until `is_idle` holds and the ranks that this one checks have made the same calls.
    pub fn until_idle(&self, is_idle: impl Fn() -> Result<bool, Error>) -> Result<(), Error> {
        let (post, call) = (&self.shared.post, self.shared.last_call());
        post.check(&call)?;
        self.shared.tell();
        let is_done = || Ok(is_idle()? && post.audit(Duration::ZERO, true));
        wait_for_gpu(post, &call, is_done)
            .map_err(|error| post.fail_unless_explained(error, &call))?;
        self.shared.log().is_busy = false;
        // An abort, too, leaves the stream idle.
        self.shared
            .communicator
            .check()
            .map_err(|error| post.fail_unless_explained(error, &call))?;
        post.check(&call)
    }

    pub fn tell(&self) {
        self.shared.tell();
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        if let Some((alive, thread)) = self.thread.take() {
            drop(alive);
            let _ = thread.join();
        }
    }
}

impl Shared {
    /// Does `work`, which makes `calls`, under the deadline.
    #[inline]
    fn during(
        &self,
        calls: impl IntoIterator<Item = Call>,
        work: impl FnOnce() -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut log = self.log();
        for call in calls {
            log.untold.push(call);
            log.last = Some(call);
            log.collectives += u64::from(call.partner().is_none());
        }
        (log.made, log.is_inside, log.is_busy) = (log.made + 1, true, true);
        drop(log);
        let outcome = work();
        self.log().is_inside = false;
        outcome.map_err(|error| self.post.fail_unless_explained(error, &self.last_call()))
    }

    fn last_call(&self) -> Call {
        self.log().last.unwrap_or(Call::JOIN)
    }

    fn watch(&self, dropped: &mpsc::Receiver<()>) {
        let (mut rounds, mut last_made, mut stuck) =
            (Stopwatch::since(Instant::now()), 0, Duration::ZERO);
        while !self.post.has_failed()
            && dropped.recv_timeout(ROUND) == Err(RecvTimeoutError::Timeout)
        {
            let elapsed = rounds.lap();
            self.tell();
            let Log { last, made, is_inside, is_busy, .. } = *self.log();
            let last = last.unwrap_or(Call::JOIN);
            self.post.audit(elapsed, is_busy);
            if let Err(error) = self.communicator.check() {
                self.post.fail_unless_explained(error, &last);
            }
            stuck = (stuck + elapsed)
                * u32::from(is_inside && std::mem::replace(&mut last_made, made) == made);
            if stuck >= self.post.timeout() {
                self.post.blame_for_stuck_call(&last);
            }
        }
        self.communicator.abort();
    }

    fn tell(&self) {
        self.post.tell_calls(|| {
            let mut log = self.log();
            let progress = Progress { collectives: log.collectives, is_queued: !log.is_inside };
            (std::mem::take(&mut log.untold), progress)
        });
    }

    #[inline]
    fn log(&self) -> MutexGuard<'_, Log> {
        self.log.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Polls `is_ready` until it holds, the clique fails or the deadline passes.
pub(super) fn wait_for_gpu(
    post: &Post,
    call: &dyn Display,
    is_ready: impl Fn() -> Result<bool, Error>,
) -> Result<(), Error> {
    let (since, mut next_tick, mut vigil) = (Instant::now(), TICK, None);
    while !is_ready()? {
        post.check(call)?;
        match since.elapsed() {
            waited if waited < SPIN_TIME => thread::yield_now(),
            // Short beside the wait so far, so that oversleeping adds about a hundredth.
            waited if waited < next_tick => thread::sleep((waited / 100).min(LONGEST_NAP)),
            waited => {
                next_tick = waited + TICK;
                vigil.get_or_insert_with(|| Vigil::new(post, since, Vec::new(), call)).tick()?;
            }
        }
    }
    Ok(())
}
