//! Keeps costly requests from slowing down the others.

use std::time::Duration;

use tokio::sync::{Semaphore, SemaphorePermit};

use crate::problem::Problem;

const MAX_PERMIT_WAIT: Duration = Duration::from_secs(15);

/// Runs work that takes long on a blocking thread, away from the threads that serve requests.
pub(super) async fn run_blocking<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Problem> {
    let outcome = tokio::task::spawn_blocking(work).await;
    outcome.map_err(|_| Problem::unavailable("the request could not be finished"))
}

/// Waits for one of the few permits for a costly kind of request.
pub(super) async fn acquire(
    permits: &'static Semaphore,
) -> Result<SemaphorePermit<'static>, Problem> {
    acquire_many(permits, 1).await
}

pub(super) async fn acquire_many(
    permits: &'static Semaphore,
    count: u32,
) -> Result<SemaphorePermit<'static>, Problem> {
    match tokio::time::timeout(MAX_PERMIT_WAIT, permits.acquire_many(count)).await {
        Ok(Ok(permit)) => Ok(permit),
        _ => Err(Problem::busy("too many requests of this kind are in hand")),
    }
}
