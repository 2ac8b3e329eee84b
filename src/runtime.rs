//! The threads of the service. Their number, and the address space that they take, do not grow
//! with the machine, so that a limit such as `ulimit -v` means the same on every machine.

use std::num::NonZero;

use tokio::runtime::{Builder, Runtime};

use crate::allocator;
use crate::failure::Failure;

/// All requests end at one writer thread, which this many workers keep busy.
const MAX_WORKER_THREADS: usize = 16;
/// For parsing and other work that only computes. More work than this waits for a thread.
const MAX_BLOCKING_THREADS: usize = 32;
/// Tokio's own setting for the number of workers. It overrides ours.
const WORKER_THREADS_VARIABLE: &str = "TOKIO_WORKER_THREADS";

/// The runtime on which a service runs.
pub fn for_service() -> Result<Runtime, Failure> {
    allocator::share_one_malloc_arena();
    let mut builder = Builder::new_multi_thread();
    if std::env::var_os(WORKER_THREADS_VARIABLE).is_none() {
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
        builder.worker_threads(cores.min(MAX_WORKER_THREADS));
    }
    builder.max_blocking_threads(MAX_BLOCKING_THREADS);
    builder.enable_all().build().map_err(Failure::failed)
}
