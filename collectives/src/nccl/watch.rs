//! Watches the work on a GPU from beside it, so that queuing it costs next to nothing.
//!
//! A thread tells the other ranks what this one has called, checks what they have, and asks NCCL
//! for errors. Once the clique has failed it aborts NCCL, so that even a program that waits for its
//! stream by its own means comes back.

use std::io::Write;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use super::communicator::{ABORT_TIMEOUT, CallIsStuck, Communicator};
use super::wait::{Background, wait_for_gpu};
use crate::Error;
use crate::control::{ControlPlane, GpuUpdate, Progress, Stopwatch};
use crate::tensor::Call;

const ROUND: Duration = Duration::from_millis(10);
/// The least time that a call gets to return from NCCL once the clique has failed. A single CUDA
/// call of the first collective can take seconds, however short the clique's timeout is.
const MIN_RETURN_TIME: Duration = Duration::from_secs(15);

/// What the program's thread has done, for the watching thread to read.
#[derive(Default)]
struct CallLog {
    /// The calls that the other ranks have not been told of yet.
    untold: Vec<Call>,
    last: Option<Call>,
    /// How often the program's thread has entered NCCL or CUDA.
    entries: u64,
    collectives: u64,
    /// Whether the program's thread is inside NCCL or CUDA.
    is_inside: bool,
    /// Whether a call has been queued since the last wait for the GPU.
    has_queued_work: bool,
    /// Whether a CUDA graph has captured a call.
    is_captured: bool,
    /// Whether this rank's GPU has done its last work.
    is_leaving: bool,
}

impl CallLog {
    /// Whether the GPU may have work of the clique. A graph is replayed without our knowledge.
    fn gpu_may_be_busy(&self) -> bool {
        self.is_inside || self.has_queued_work || self.is_captured
    }
}

pub(super) struct Watch {
    shared: Arc<Shared>,
    stop: mpsc::Sender<()>,
    thread: Background,
}

/// What the program's thread and the watching thread both use.
struct Shared {
    control: Arc<ControlPlane>,
    communicator: Arc<Communicator>,
    log: Mutex<CallLog>,
}

/// Puts a wait for the GPU under the watch, for what may outlive the clique.
pub(super) struct Deadline(Weak<Shared>);

impl Deadline {
    /// Runs `wait` under the clique's deadline. A clique that is gone holds no stream up.
    pub fn keep(&self, wait: impl FnOnce() -> Result<(), Error>) -> Result<(), Error> {
        match self.0.upgrade() {
            Some(shared) => shared.during(None, wait),
            None => wait(),
        }
    }
}

impl Watch {
    /// From here on, the watch is what aborts `communicator`.
    pub fn start(
        control: Arc<ControlPlane>,
        communicator: Arc<Communicator>,
    ) -> Result<Self, Error> {
        let shared = Arc::new(Shared { control, communicator, log: Mutex::default() });
        let (stop, stop_request) = mpsc::channel();
        let watched = Arc::clone(&shared);
        let thread = Background::spawn(move || {
            watched.watch(&stop_request);
            watched.end_communicator();
        });
        match thread {
            Ok(thread) => Ok(Self { shared, stop, thread }),
            Err(error) => {
                Arc::clone(&shared.communicator).discard();
                Err(error)
            }
        }
    }

    /// Does `work`, which makes `calls`, under the deadline.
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

    /// Records that a CUDA graph captures the next call.
    pub fn mark_captured(&self) {
        self.shared.log().is_captured = true;
    }

    /// Whether a CUDA graph has ever captured a call.
    pub fn is_captured(&self) -> bool {
        self.shared.log().is_captured
    }

    /// Waits until `is_idle` holds and the ranks that this one checks have made the same calls.
    pub fn until_idle(&self, is_idle: impl Fn() -> Result<bool, Error>) -> Result<(), Error> {
        let control = &self.shared.control;
        let call = self.shared.last_call();
        let blame = |error| control.fail_unless_explained(error, &call);
        control.check(&call)?;
        self.shared.tell_calls();
        let is_done = || Ok(is_idle()? && control.audit(Duration::ZERO, true));
        wait_for_gpu(control, &call, is_done).map_err(blame)?;
        self.shared.log().has_queued_work = false;
        // An abort, too, leaves the stream idle.
        self.shared.communicator.check().map_err(blame)?;
        control.check(&call)
    }

    /// Once the GPU has done its last work, tells the other ranks of the last calls and waits until
    /// they have all that this rank sent.
    pub fn linger(&self) {
        self.shared.log().is_leaving = true;
        self.shared.tell_calls();
        self.shared.control.linger();
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        // The thread has ended already if the clique failed.
        let _ = self.stop.send(());
        // With a graph alive the abort does not end, though it frees the GPU at once.
        let patience = if self.is_captured() { ABORT_TIMEOUT / 10 } else { ABORT_TIMEOUT };
        self.thread.ends_within(patience);
    }
}

impl Shared {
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
            log.has_queued_work = true;
            if call.partner().is_none() {
                log.collectives += 1;
            }
        }
        log.entries += 1;
        log.is_inside = true;
        drop(log);

        let outcome = work();
        self.log().is_inside = false;
        outcome.map_err(|error| self.control.fail_unless_explained(error, &self.last_call()))
    }

    /// Runs until the clique fails or is left.
    fn watch(&self, stop_request: &mpsc::Receiver<()>) {
        let mut stopwatch = Stopwatch::since(Instant::now());
        let mut entries_before = 0;
        let mut time_inside = Duration::ZERO;
        while !self.control.has_failed()
            && stop_request.recv_timeout(ROUND) == Err(RecvTimeoutError::Timeout)
        {
            let elapsed = stopwatch.lap();
            self.tell_calls();

            let log = self.log();
            let last_call = log.last.unwrap_or(Call::JOIN);
            let gpu_may_be_busy = log.gpu_may_be_busy();
            let may_be_replaying = log.is_captured && !log.is_leaving;
            if log.is_inside && log.entries == entries_before {
                time_inside += elapsed;
            } else {
                time_inside = Duration::ZERO;
            }
            entries_before = log.entries;
            drop(log);

            self.control.audit(elapsed, gpu_may_be_busy);
            if may_be_replaying {
                self.control.fail_if_rank_has_left();
            }
            if let Err(error) = self.communicator.check() {
                self.control.fail_unless_explained(error, &last_call);
            }
            if time_inside >= self.control.timeout() {
                self.control.blame_for_stuck_call(&last_call);
            }
        }
    }

    fn end_communicator(&self) {
        // An abort waits until every graph that captured the communicator is destroyed, and would
        // then free it while the process exits. With nothing to end, it is kept instead.
        if self.log().is_captured && !self.control.has_failed() {
            return;
        }
        let patience = self.control.timeout().max(MIN_RETURN_TIME);
        if let Err(CallIsStuck) = self.communicator.abort(patience) {
            self.exit_for_stuck_call(patience);
        }
    }

    /// Ends the process, which is all that is left: its call cannot be given an error, and an abort
    /// would free the memory under that call.
    fn exit_for_stuck_call(&self, waited: Duration) -> ! {
        let call = self.last_call();
        let cause = self.control.check(&call).err().unwrap_or(Error::Left);
        let message = format!(
            "error: {cause}; NCCL did not return from {call} within {} s, so this rank exits\n",
            waited.as_secs()
        );
        let _ = std::io::stderr().write_all(message.as_bytes());
        // SAFETY: `_exit` takes a number and does not return. It skips the exit handlers, of which
        // CUDA's would wait for the stuck thread.
        unsafe { nix::libc::_exit(1) }
    }

    fn tell_calls(&self) {
        self.control.tell_calls(|| {
            let mut log = self.log();
            GpuUpdate {
                calls: std::mem::take(&mut log.untold),
                progress: Progress { collectives: log.collectives, is_queued: !log.is_inside },
                is_idle: !log.gpu_may_be_busy(),
            }
        });
    }

    fn last_call(&self) -> Call {
        self.log().last.unwrap_or(Call::JOIN)
    }

    #[inline]
    fn log(&self) -> MutexGuard<'_, CallLog> {
        self.log.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
