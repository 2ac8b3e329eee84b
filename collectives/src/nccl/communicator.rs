//! One rank's NCCL communicator: starting it, calling it and aborting it.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, PoisonError, TryLockError};
use std::time::{Duration, Instant};

use super::cuda::Device;
use super::library::{Comm, Config, Status};
use super::wait::{Background, wait_for_gpu};
use crate::control::ControlPlane;
use crate::{Error, Nccl, NcclId};

/// How long a rank waits for `ncclCommAbort`. After that the communicator's memory is left to the
/// end of the process.
pub(super) const ABORT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a call may take to return by itself before the communicator is revoked.
const REVOKE_DELAY: Duration = Duration::from_millis(100);

/// A thread of the program is inside NCCL and does not return, so NCCL cannot be aborted.
pub(super) struct CallIsStuck;

pub(super) struct Communicator {
    pub nccl: &'static Nccl,
    pub device: Arc<Device>,
    /// The communicator that the operations use. Null before the start and after an abort.
    handle: AtomicPtr<c_void>,
    /// The non-blocking communicator that the start makes first. Null once the start is over.
    starter: AtomicPtr<c_void>,
    /// Held by the thread that is inside NCCL.
    call_lock: Mutex<()>,
}

impl Communicator {
    /// Starts NCCL on the GPU with this `ordinal`. `barrier` must return once every rank has
    /// called it.
    pub fn start(
        id: &NcclId,
        ordinal: usize,
        control: &ControlPlane,
        barrier: impl FnOnce() -> Result<(), Error>,
    ) -> Result<Arc<Self>, Error> {
        if std::env::var_os("NCCL_COMM_BLOCKING").is_some_and(|flag| flag == "1") {
            let problem = "is 1, with which NCCL could hang past every deadline; unset it".into();
            return Err(Error::Environment { variable: "NCCL_COMM_BLOCKING", problem });
        }
        let communicator = Arc::new(Self {
            nccl: Nccl::load()?,
            device: Arc::new(Device::open(ordinal)?),
            handle: AtomicPtr::default(),
            starter: AtomicPtr::default(),
            call_lock: Mutex::new(()),
        });
        if let Err(error) = communicator.connect(id, control, barrier) {
            communicator.discard();
            return Err(error);
        }
        Ok(communicator)
    }

    /// Starts without blocking, so that the wait can be watched. A non-blocking communicator starts
    /// a thread for every later call, though. So where NCCL can revoke, and thus free a call that
    /// is blocked, a blocking communicator is split off for the operations.
    fn connect(
        &self,
        id: &NcclId,
        control: &ControlPlane,
        barrier: impl FnOnce() -> Result<(), Error>,
    ) -> Result<(), Error> {
        let _current = self.device.enter()?;
        let size = control.size as c_int;
        let rank = control.rank as c_int;

        let mut config = Config::non_blocking();
        // SAFETY: NCCL copies the id and the config, and writes the handle before it returns.
        let status =
            unsafe { (self.nccl.init_rank)(self.starter.as_ptr(), size, *id, rank, &mut config) };
        self.wait_for_starter("ncclCommInitRankConfig", status, control)?;

        // A child that shares its parent's resources would be aborted with it.
        let shares_resources =
            std::env::var_os("NCCL_COMM_SPLIT_SHARE_RESOURCES").is_some_and(|flag| flag != "0");
        let split = match self.nccl.split {
            Some(split) if self.nccl.revoke.is_some() && !shares_resources => split,
            _ => {
                self.handle.store(self.starter.swap(null_mut(), SeqCst), SeqCst);
                return Ok(());
            }
        };

        let mut config = Config::blocking();
        // SAFETY: the starter has started. NCCL copies the config, and writes the new handle
        // atomically before the starter has settled or been aborted; `self` outlives both.
        let status =
            unsafe { split(self.starter.load(SeqCst), 0, rank, self.handle.as_ptr(), &mut config) };
        self.wait_for_starter("ncclCommSplit", status, control)?;
        wait_for_gpu(control, &"join", || Ok(!self.handle.load(SeqCst).is_null()))?;

        // No rank may end the starter while another still splits it.
        barrier()?;
        self.abort_starter();
        Ok(())
    }

    fn wait_for_starter(
        &self,
        call: &'static str,
        status: Status,
        control: &ControlPlane,
    ) -> Result<(), Error> {
        self.nccl.is_done(call, status)?;
        wait_for_gpu(control, &"join", || self.is_settled(call, self.starter.load(SeqCst)))
    }

    /// Makes NCCL calls, and returns once their work is on its stream.
    #[inline]
    pub fn call(
        &self,
        name: &'static str,
        control: &ControlPlane,
        calls: impl FnOnce(Comm) -> Status,
    ) -> Result<(), Error> {
        self.with_handle(name, |handle| self.settle(name, control, handle, calls(handle)))
    }

    /// Runs `work` with the handle, which is not aborted meanwhile.
    #[inline]
    pub fn with_handle(
        &self,
        name: &'static str,
        work: impl FnOnce(Comm) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let _in_call = self.call_lock.lock().unwrap_or_else(PoisonError::into_inner);
        let handle = self.handle.load(SeqCst);
        if handle.is_null() {
            return Err(Error::Gpu { call: name, problem: "the communicator was aborted".into() });
        }
        work(handle)
    }

    /// Waits until the call that returned `status` has put its work on the stream. Only a
    /// non-blocking communicator makes it wait.
    #[inline]
    pub fn settle(
        &self,
        name: &'static str,
        control: &ControlPlane,
        handle: Comm,
        status: Status,
    ) -> Result<(), Error> {
        let mut is_done = self.nccl.is_done(name, status)?;
        while !is_done {
            control.check(&name)?;
            std::thread::yield_now();
            is_done = self.is_settled(name, handle)?;
        }
        Ok(())
    }

    /// Reports an error of NCCL's own threads. While a call is being made, that call reports it.
    pub fn check(&self) -> Result<(), Error> {
        let Ok(_in_call) = self.call_lock.try_lock() else { return Ok(()) };
        let handle = self.handle.load(SeqCst);
        if !handle.is_null() {
            self.is_settled("an operation on NCCL", handle)?;
        }
        Ok(())
    }

    /// Ends all work, which lets the streams go on. Unlike destroying, aborting needs no peer.
    ///
    /// An abort frees what a call in progress uses, so it first waits up to `patience` for that
    /// call. It then blocks for as long as a CUDA graph that captured the communicator lives, so
    /// call it on a thread that can be left behind.
    pub fn abort(self: &Arc<Self>, patience: Duration) -> Result<(), CallIsStuck> {
        let _current = self.device.enter();
        // The starter goes first, because aborting it ends a split that may still write `handle`.
        self.abort_starter();
        let handle = self.handle.swap(null_mut(), SeqCst);
        if handle.is_null() {
            return Ok(());
        }
        if !self.call_returns_within(REVOKE_DELAY) {
            let revoking = self.start_revoke(handle);
            if !self.call_returns_within(patience) {
                return Err(CallIsStuck);
            }
            if revoking.is_some_and(|revoking| !revoking.ends_within(patience)) {
                // The program has its error, and the thread that revokes is inside NCCL.
                return Ok(());
            }
        }
        // SAFETY: no call starts on the handle after the swap, and the last one has returned.
        unsafe { (self.nccl.abort)(handle) };
        Ok(())
    }

    /// Aborts a communicator on which no operation has been called.
    pub fn discard(self: Arc<Self>) {
        let aborting = Background::spawn(move || {
            // With no call in progress, none can be stuck.
            let _ = self.abort(ABORT_TIMEOUT);
        });
        if let Ok(aborting) = aborting {
            aborting.ends_within(ABORT_TIMEOUT);
        }
    }

    fn abort_starter(&self) {
        let starter = self.starter.swap(null_mut(), SeqCst);
        if !starter.is_null() {
            // SAFETY: only the start calls the starter, and none of those calls blocks.
            unsafe { (self.nccl.abort)(starter) };
        }
    }

    /// Asks NCCL to end what is in flight, if it can. Revoking can block, so it gets a thread.
    fn start_revoke(self: &Arc<Self>, handle: Comm) -> Option<Background> {
        let revoke = self.nccl.revoke?;
        let communicator = Arc::clone(self);
        let handle = AtomicPtr::new(handle);
        let revoking = Background::spawn(move || {
            let _current = communicator.device.enter();
            // SAFETY: the handle is aborted only after this has returned. Revoking frees nothing.
            unsafe { revoke(handle.into_inner(), 0) };
        });
        revoking.ok()
    }

    fn call_returns_within(&self, patience: Duration) -> bool {
        let since = Instant::now();
        while matches!(self.call_lock.try_lock(), Err(TryLockError::WouldBlock)) {
            if since.elapsed() >= patience {
                return false;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        true
    }

    fn is_settled(&self, call: &'static str, handle: Comm) -> Result<bool, Error> {
        let mut state = 0;
        // SAFETY: the callers keep the communicator live, and NCCL writes one status.
        let status = unsafe { (self.nccl.async_error)(handle, &mut state) };
        self.nccl.is_done("ncclCommGetAsyncError", status)?;
        self.nccl.is_done(call, state)
    }
}
