//! The HTTP server of the extender, the webhooks and the audit's metrics.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::middleware::{self, Next};
use axum::response::Response;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tightknit_api::TlsConfig;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

use crate::error::Error;

const MAX_CONNECTIONS: usize = 4096;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long an idle connection stays open. Go's client drops one after 90 s, and does not repeat a
/// POST on a connection that we drop first.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
const PAUSE_AFTER_ACCEPT_ERROR: Duration = Duration::from_secs(1);

pub struct HttpServer {
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
}

impl HttpServer {
    pub async fn bind(address: SocketAddr, tls: Option<&TlsConfig>) -> Result<Self, Error> {
        let tls = tls.map(tls_acceptor).transpose()?;
        let listener = TcpListener::bind(address).await.map_err(|error| {
            Error::Settings(format!("cannot listen on {address}: {error}; give another port"))
        })?;
        Ok(Self { listener, tls })
    }

    pub async fn serve(self, router: Router) -> Infallible {
        let router = router.layer(middleware::from_fn(limit_request_time));
        let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        loop {
            let stream = match self.listener.accept().await {
                Ok((stream, _)) => stream,
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    sleep(PAUSE_AFTER_ACCEPT_ERROR).await;
                    continue;
                }
            };
            let Ok(permit) = Arc::clone(&permits).try_acquire_owned() else {
                tracing::warn!("closed a new connection, since {MAX_CONNECTIONS} are open");
                continue;
            };
            let tls = self.tls.clone();
            let router = router.clone();
            tokio::spawn(async move {
                serve_connection(stream, tls, router).await;
                drop(permit);
            });
        }
    }
}

fn tls_acceptor(config: &TlsConfig) -> Result<TlsAcceptor, Error> {
    match tightknit_api::shared::tls_server(config) {
        Ok(server) => Ok(Arc::new(server).into()),
        Err(error) => Err(Error::Settings(error.to_string())),
    }
}

async fn limit_request_time(request: Request, next: Next) -> Result<Response, StatusCode> {
    timeout(REQUEST_TIMEOUT, next.run(request)).await.map_err(|_| StatusCode::REQUEST_TIMEOUT)
}

async fn serve_connection(stream: TcpStream, tls: Option<TlsAcceptor>, router: Router) {
    let _ = stream.set_nodelay(true);
    let Some(tls) = tls else {
        return serve_requests(stream, router).await;
    };
    match timeout(HANDSHAKE_TIMEOUT, tls.accept(stream)).await {
        Ok(Ok(stream)) => serve_requests(stream, router).await,
        Ok(Err(error)) => tracing::warn!("a TLS handshake failed: {error}"),
        Err(_) => {}
    }
}

async fn serve_requests(stream: impl AsyncRead + AsyncWrite + Unpin, router: Router) {
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT);
    let _ = http.serve_connection(TokioIo::new(stream), TowerToHyperService::new(router)).await;
}
