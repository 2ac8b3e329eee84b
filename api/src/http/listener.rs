//! Accepts connections, within limits on their number and on how long each may dawdle.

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
use tokio::sync::Semaphore;
use tokio::time::timeout;

use crate::problem::Problem;
use crate::routes::App;

/// For a TLS handshake, for a request's headers, and between two requests.
const HEADER_TIME: Duration = Duration::from_secs(15);
const MAX_HEADER_BYTES: usize = 64 << 10;
/// A peer that takes none of a reply for this long, or has vanished, is dropped by the kernel.
const STALL_TIME: Duration = Duration::from_secs(30);
/// Past the limit, this many connections at a time are told so. Any more are just closed.
const MAX_REFUSALS: usize = 128;
const REFUSAL_TIME: Duration = Duration::from_secs(2);
/// For the store, etcd, and those refusals.
const SPARE_FILES: u64 = 256;

/// Raises the limit on open files, and gives the connections that it has room for. A replica may
/// need a second file for each.
pub(crate) fn connection_limit(wanted: usize) -> usize {
    let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE) else { return wanted };
    let files = setrlimit(Resource::RLIMIT_NOFILE, hard, hard).map_or(soft, |()| hard);
    wanted.min((files.saturating_sub(SPARE_FILES) / 2).try_into().unwrap_or(usize::MAX)).max(1)
}

/// Returns once the service is stopping and all connections have ended.
pub(crate) async fn serve(listener: TcpListener, router: Router, app: App, limit: usize) {
    let limit = limit.min(u32::MAX as usize / 8);
    let (places, refusals) =
        (Arc::new(Semaphore::new(limit)), Arc::new(Semaphore::new(MAX_REFUSALS)));
    let refuse = Router::new().fallback(move || async move {
        (
            [(header::CONNECTION, "close")],
            Problem::unavailable(&format!(
                "the service has {limit} connections, which is its limit"
            )),
        )
    });
    loop {
        let stream = tokio::select! {
            () = app.stopping() => break,
            accepted = listener.accept() => match accepted {
                Ok((stream, _)) => stream,
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    tokio::time::sleep(Duration::from_millis(100)).await;
                    continue;
                }
            },
        };
        let (permit, router, lifetime) = match Arc::clone(&places).try_acquire_owned() {
            Ok(permit) => (Ok(permit), &router, Duration::MAX),
            Err(_) => {
                app.metrics.turned_away.inc();
                (Arc::clone(&refusals).try_acquire_owned(), &refuse, REFUSAL_TIME)
            }
        };
        let (Ok(permit), router, app) = (permit, router.clone(), app.clone()) else { continue };
        tokio::spawn(async move {
            app.metrics.connections.inc();
            let _ = timeout(lifetime, connect(stream, router, &app)).await;
            app.metrics.connections.dec();
            drop(permit);
        });
    }
    drop(listener);
    let _ = places.acquire_many(limit as u32).await;
}

async fn connect(stream: TcpStream, router: Router, app: &App) {
    let socket = SockRef::from(&stream);
    let keepalive = TcpKeepalive::new().with_time(STALL_TIME);
    let _ = socket.set_tcp_user_timeout(Some(STALL_TIME)).and(socket.set_tcp_keepalive(&keepalive));
    let Some(acceptor) = app.credentials().acceptor.clone() else {
        return converse(stream, router, app).await;
    };
    match timeout(HEADER_TIME, acceptor.accept(stream)).await {
        Ok(Ok(stream)) => converse(stream, router, app).await,
        Ok(Err(error)) => tracing::debug!("a TLS handshake failed: {error}"),
        Err(_) => tracing::debug!("a TLS handshake took too long"),
    }
}

async fn converse(stream: impl AsyncRead + AsyncWrite + Unpin, router: Router, app: &App) {
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(HEADER_TIME).max_buf_size(MAX_HEADER_BYTES);
    let mut connection = std::pin::pin!(
        http.serve_connection(TokioIo::new(stream), TowerToHyperService::new(router))
    );
    tokio::select! {
        biased;
        _ = connection.as_mut() => return,
        () = app.stopping() => connection.as_mut().graceful_shutdown(),
    }
    let _ = connection.await;
}
