//! One rank's NCCL communicator: starting it, calling it and aborting it.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, PoisonError, TryLockError};
use std::time::{Duration, Instant};

use super::cuda::Device;
use super::library::{Comm, Config, Status};
use super::watch::wait_for_gpu;
use crate::post::Post;
use crate::{Error, Nccl, NcclId};

/// How long an abort waits for a call in progress.
const CALL_GRACE: Duration = Duration::from_secs(1);

pub(super) struct Communicator {
    pub nccl: &'static Nccl,
    pub device: Arc<Device>,
    /// Null before the start and after an abort.
    handle: AtomicPtr<c_void>,
    in_use: Mutex<()>,
}

impl Communicator {
    /// Starts without blocking, so that the wait can be watched. A non-blocking communicator starts
    /// a thread for every later call, though. So where NCCL can revoke, and thus free a call that is
    /// blocked, a blocking one is split off.
    pub fn start(
        id: &NcclId,
        ordinal: usize,
        post: &Post,
        agree: impl FnOnce() -> Result<(), Error>,
    ) -> Result<Arc<Self>, Error> {
        if std::env::var_os("NCCL_COMM_BLOCKING").is_some_and(|flag| flag == "1") {
            let problem = "is 1, with which NCCL could hang past every deadline; unset it".into();
            return Err(Error::Environment { variable: "NCCL_COMM_BLOCKING", problem });
        }
        let (nccl, device) = (Nccl::load()?, Arc::new(Device::open(ordinal)?));
        let _current = device.enter()?;
        let empty = || {
            Arc::new(Self {
                nccl,
                device: Arc::clone(&device),
                handle: AtomicPtr::default(),
                in_use: Mutex::new(()),
            })
        };
        // In this order, so that aborting the first has ended the split before the second is freed.
        let blocking = empty();
        let first = empty();
        let (size, rank) = (post.size as c_int, post.rank as c_int);
        let await_start = |call, status| {
            nccl.is_done(call, status)?;
            wait_for_gpu(post, &"join", || first.is_settled(call, first.handle.load(SeqCst)))
        };
        // SAFETY: NCCL copies the id and the config, and writes the handle before it returns.
        await_start("ncclCommInitRankConfig", unsafe {
            (nccl.init_rank)(first.handle.as_ptr(), size, *id, rank, &mut Config::new(false))
        })?;
        // A child that shares its parent's resources would be aborted with it.
        let shares =
            std::env::var_os("NCCL_COMM_SPLIT_SHARE_RESOURCES").is_some_and(|flag| flag != "0");
        let Some(split) = nccl.split.filter(|_| nccl.revoke.is_some() && !shares) else {
            return Ok(first);
        };
        // SAFETY: the first has started; NCCL copies the config, and writes the new handle atomically
        // before the first has settled or been aborted.
        await_start("ncclCommSplit", unsafe {
            split(
                first.handle.load(SeqCst),
                0,
                rank,
                blocking.handle.as_ptr(),
                &mut Config::new(true),
            )
        })?;
        wait_for_gpu(post, &"join", || Ok(!blocking.handle.load(SeqCst).is_null()))?;
        // No rank may end the first while another still splits it.
        agree().map(|()| blocking)
    }

    /// Makes NCCL calls, and returns once their work is on its stream.
    #[inline]
    pub fn call(
        &self,
        name: &'static str,
        post: &Post,
        calls: impl FnOnce(Comm) -> Status,
    ) -> Result<(), Error> {
        let _in_use = self.in_use.lock().unwrap_or_else(PoisonError::into_inner);
        let handle = self.handle.load(SeqCst);
        if handle.is_null() {
            return Err(Error::Gpu { call: name, problem: "the communicator was aborted".into() });
        }
        let mut is_done = self.nccl.is_done(name, calls(handle))?;
        while !is_done {
            post.check(&name)?;
            std::thread::yield_now();
            is_done = self.is_settled(name, handle)?;
        }
        Ok(())
    }

    /// Reports an error of NCCL's own threads. During a call, that call does.
    pub fn check(&self) -> Result<(), Error> {
        let Ok(_in_use) = self.in_use.try_lock() else { return Ok(()) };
        match self.handle.load(SeqCst) {
            handle if handle.is_null() => Ok(()),
            handle => self.is_settled("an operation on NCCL", handle).map(drop),
        }
    }

    /// Ends all work, which lets the streams go on. Unlike destroying, it needs no peer.
    pub fn abort(&self) {
        let handle = self.handle.swap(null_mut(), SeqCst);
        if handle.is_null() {
            return;
        }
        let _current = self.device.enter();
        if !self.is_left_within(CALL_GRACE / 10)
            && let Some(revoke) = self.nccl.revoke
        {
            // SAFETY: the handle is live. Revoking ends what is in flight, and frees nothing.
            unsafe { revoke(handle, 0) };
        }
        if !self.is_left_within(CALL_GRACE) {
            tracing::error!("a call does not come back from NCCL; aborting it may crash this rank");
        }
        // SAFETY: no call starts on the handle after the swap, and the last has come back. If it has
        // not, NCCL gives no guarantee, but the only other course is to hang for ever.
        unsafe { (self.nccl.abort)(handle) };
    }

    fn is_left_within(&self, patience: Duration) -> bool {
        let since = Instant::now();
        while matches!(self.in_use.try_lock(), Err(TryLockError::WouldBlock)) {
            if since.elapsed() >= patience {
                return false;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        true
    }

    fn is_settled(&self, call: &'static str, handle: Comm) -> Result<bool, Error> {
        let mut status = 0;
        // SAFETY: the callers keep the communicator live, and NCCL writes one status.
        self.nccl.is_done("ncclCommGetAsyncError", unsafe {
            (self.nccl.async_error)(handle, &mut status)
        })?;
        self.nccl.is_done(call, status)
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        self.abort();
    }
}
