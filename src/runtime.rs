//! The threads of the service. Their number, and the address space that they take, do not grow
//! with the machine, so that a limit such as `ulimit -v` means the same on every machine.

use std::num::NonZero;

use tokio::runtime::{Builder, Runtime};

use crate::failure::Failure;

/// All requests end at one writer thread, which this many workers keep busy.
const MAX_WORKER_THREADS: usize = 16;
/// For parsing and other work that only computes. More work than this waits for a thread.
const MAX_BLOCKING_THREADS: usize = 32;
/// Tokio's own setting for the number of workers. It overrides ours.
const WORKER_THREADS_VARIABLE: &str = "TOKIO_WORKER_THREADS";

/// The runtime on which a service runs.
pub fn for_service() -> Result<Runtime, Failure> {
    share_one_malloc_arena();
    let mut builder = Builder::new_multi_thread();
    if std::env::var_os(WORKER_THREADS_VARIABLE).is_none() {
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
        builder.worker_threads(cores.min(MAX_WORKER_THREADS));
    }
    builder.max_blocking_threads(MAX_BLOCKING_THREADS);
    builder.enable_all().build().map_err(Failure::failed)
}

/// Keeps glibc from mapping 64 MiB for each thread. Our own memory comes from mimalloc, but every
/// thread calls `malloc` as it starts.
#[cfg(target_env = "gnu")]
#[allow(unsafe_code)]
fn share_one_malloc_arena() {
    // SAFETY: `mallopt` takes two integers, and locks the allocator while it changes the setting.
    unsafe { nix::libc::mallopt(nix::libc::M_ARENA_MAX, 1) };
}

#[cfg(not(target_env = "gnu"))]
fn share_one_malloc_arena() {}
