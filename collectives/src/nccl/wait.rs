//! Waits with a deadline for what NCCL and CUDA do without one.

use std::fmt::Display;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use crate::Error;
use crate::control::{ControlPlane, TICK, Watchdog};

const SPIN_TIME: Duration = Duration::from_millis(1);
const LONGEST_SLEEP: Duration = Duration::from_micros(500);

/// Polls `is_ready` until it holds, the clique fails or the deadline passes.
pub(super) fn wait_for_gpu(
    control: &ControlPlane,
    call: &dyn Display,
    is_ready: impl Fn() -> Result<bool, Error>,
) -> Result<(), Error> {
    let since = Instant::now();
    let mut next_tick = TICK;
    let mut watchdog = None;
    while !is_ready()? {
        control.check(call)?;
        let waited = since.elapsed();
        if waited < SPIN_TIME {
            thread::yield_now();
        } else if waited < next_tick {
            // The sleep is short beside the wait so far, so oversleeping adds about a hundredth.
            thread::sleep((waited / 100).min(LONGEST_SLEEP));
        } else {
            next_tick = waited + TICK;
            let watchdog =
                watchdog.get_or_insert_with(|| Watchdog::new(control, since, Vec::new(), call));
            watchdog.tick()?;
        }
    }
    Ok(())
}

/// A thread for work that may block inside NCCL for ever. It is waited for only up to a deadline,
/// and is then left behind.
pub(super) struct Background {
    /// Nothing is sent. The channel closes when the work ends. The mutex makes this `Sync`, which a
    /// `Clique` must be.
    ended: Mutex<mpsc::Receiver<()>>,
}

impl Background {
    pub fn spawn(work: impl FnOnce() + Send + 'static) -> Result<Self, Error> {
        let (running, ended) = mpsc::channel();
        let body = move || {
            work();
            drop(running);
        };
        let thread = thread::Builder::new().name("tightknit-nccl".into()).spawn(body);
        thread.map_err(Error::host("start the clique's thread"))?;
        Ok(Self { ended: Mutex::new(ended) })
    }

    pub fn ends_within(&self, patience: Duration) -> bool {
        let ended = self.ended.lock().unwrap_or_else(PoisonError::into_inner);
        ended.recv_timeout(patience) == Err(RecvTimeoutError::Disconnected)
    }
}
