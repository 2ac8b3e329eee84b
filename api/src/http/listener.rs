//! Accepts connections, within limits on their number and on how long each may stall.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::http::header;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use super::state::HttpState;
use crate::problem::Problem;
use crate::shutdown::Shutdown;

/// The time limit for a TLS handshake, for a request's headers, and between two requests.
const HEADER_TIME: Duration = Duration::from_secs(15);
const MAX_HEADER_BYTES: usize = 64 << 10;
/// The kernel drops a peer that has vanished, or takes none of a reply, for this long.
const STALL_TIME: Duration = Duration::from_secs(30);
/// How many connections past the limit get a 503 at one time. Any more are just closed.
const MAX_REFUSALS: usize = 128;
/// How long a connection past the limit stays open to receive its 503.
const REFUSAL_TIME: Duration = Duration::from_secs(2);
/// File descriptors that are kept for the store, etcd, and the connections that get a 503.
const SPARE_FILES: u64 = 256;
/// The pause after `accept` fails, as it does when the process is out of file descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Raises the limit on open files, and returns how many of the `wanted` connections fit in it.
pub(crate) fn connection_limit(wanted: usize) -> usize {
    let Ok((soft_limit, hard_limit)) = getrlimit(Resource::RLIMIT_NOFILE) else { return wanted };
    let files = match setrlimit(Resource::RLIMIT_NOFILE, hard_limit, hard_limit) {
        Ok(()) => hard_limit,
        Err(_) => soft_limit,
    };
    // A follower needs two files for a connection: one for the caller and one for the leader.
    let possible = files.saturating_sub(SPARE_FILES) / 2;
    let possible = usize::try_from(possible).unwrap_or(usize::MAX);
    wanted.min(possible).max(1)
}

/// Serves up to `limit` connections. Returns once the service is stopping and all have ended.
pub(crate) async fn serve(
    listener: TcpListener,
    router: Router,
    state: Arc<HttpState>,
    limit: usize,
) {
    // A semaphore counts no higher than this on a 32-bit machine.
    let limit = limit.min(u32::MAX as usize / 8);
    let slots = Arc::new(Semaphore::new(limit));
    let refusal_slots = Arc::new(Semaphore::new(MAX_REFUSALS));
    let refusing_router = refusing_router(limit);

    while let Some(stream) = accept(&listener, &state.shutdown).await {
        if let Ok(slot) = Arc::clone(&slots).try_acquire_owned() {
            spawn_connection(stream, router.clone(), Arc::clone(&state), slot, Duration::MAX);
            continue;
        }
        state.metrics.turned_away.inc();
        if let Ok(slot) = Arc::clone(&refusal_slots).try_acquire_owned() {
            let router = refusing_router.clone();
            spawn_connection(stream, router, Arc::clone(&state), slot, REFUSAL_TIME);
        }
    }
    drop(listener);
    // Every slot is free once the last connection has ended.
    let _ = slots.acquire_many(limit as u32).await;
}

/// Answers every request with a 503, and closes the connection.
fn refusing_router(limit: usize) -> Router {
    Router::new().fallback(move || async move {
        let cause = format!("the service has {limit} connections, which is its limit");
        ([(header::CONNECTION, "close")], Problem::unavailable(&cause))
    })
}

/// The next connection, or `None` once the service is stopping.
async fn accept(listener: &TcpListener, shutdown: &Shutdown) -> Option<TcpStream> {
    loop {
        let accepted = tokio::select! {
            () = shutdown.requested() => return None,
            accepted = listener.accept() => accepted,
        };
        match accepted {
            Ok((stream, _peer)) => return Some(stream),
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}

/// Serves a connection in a task of its own for at most `lifetime`, and then frees its slot.
fn spawn_connection(
    stream: TcpStream,
    router: Router,
    state: Arc<HttpState>,
    slot: OwnedSemaphorePermit,
    lifetime: Duration,
) {
    tokio::spawn(async move {
        state.metrics.connections.inc();
        let _ = timeout(lifetime, serve_connection(stream, router, &state)).await;
        state.metrics.connections.dec();
        drop(slot);
    });
}

async fn serve_connection(stream: TcpStream, router: Router, state: &HttpState) {
    // The connection works without these options, so a failure to set them is ignored.
    let socket = SockRef::from(&stream);
    let _ = socket.set_tcp_user_timeout(Some(STALL_TIME));
    let _ = socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(STALL_TIME));

    let Some(acceptor) = state.security().acceptor.clone() else {
        return serve_http(stream, router, &state.shutdown).await;
    };
    match timeout(HEADER_TIME, acceptor.accept(stream)).await {
        Ok(Ok(stream)) => serve_http(stream, router, &state.shutdown).await,
        Ok(Err(error)) => tracing::debug!("a TLS handshake failed: {error}"),
        Err(_) => tracing::debug!("a TLS handshake took too long"),
    }
}

/// Answers requests until the peer leaves. On shutdown, finishes the request that is in progress.
async fn serve_http(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    router: Router,
    shutdown: &Shutdown,
) {
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(HEADER_TIME).max_buf_size(MAX_HEADER_BYTES);
    let connection = http.serve_connection(TokioIo::new(stream), TowerToHyperService::new(router));
    let mut connection = std::pin::pin!(connection);
    tokio::select! {
        biased;
        _ = connection.as_mut() => return,
        () = shutdown.requested() => connection.as_mut().graceful_shutdown(),
    }
    let _ = connection.await;
}
