//! Serves the extender, the webhooks and the audit's metrics.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tightknit_api::TlsConfig;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

use crate::Error;

const MAX_CONNECTIONS: usize = 4096;
const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
/// Go's client drops an idle connection after 90 s, and does not repeat a POST on one that we drop first.
const IDLE_TIME: Duration = Duration::from_secs(120);
const REQUEST_TIME: Duration = Duration::from_secs(30);

pub struct Port {
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
}

impl Port {
    pub async fn open(address: SocketAddr, tls: Option<&TlsConfig>) -> Result<Self, Error> {
        let tls = tls.map(tightknit_api::shared::tls_server).transpose();
        let tls = tls.map_err(|error| Error::Settings(error.to_string()))?;
        let listener = TcpListener::bind(address).await.map_err(|error| {
            Error::Settings(format!("cannot listen on {address}: {error}; give another port"))
        })?;
        Ok(Self { listener, tls: tls.map(|config| Arc::new(config).into()) })
    }

    pub async fn serve(self, router: Router) -> Infallible {
        let router = router.layer(axum::middleware::from_fn(within_deadline));
        let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        loop {
            let stream = match self.listener.accept().await {
                Ok((stream, _)) => stream,
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    sleep(Duration::from_secs(1)).await;
                    continue;
                }
            };
            let Ok(place) = Arc::clone(&places).try_acquire_owned() else {
                tracing::warn!("closed a new connection, since {MAX_CONNECTIONS} are open");
                continue;
            };
            let (tls, router, _) = (self.tls.clone(), router.clone(), stream.set_nodelay(true));
            tokio::spawn(async move {
                match tls {
                    None => converse(stream, router).await,
                    Some(tls) => match timeout(HANDSHAKE_TIME, tls.accept(stream)).await {
                        Ok(Ok(stream)) => converse(stream, router).await,
                        Ok(Err(error)) => tracing::warn!("a TLS handshake failed: {error}"),
                        Err(_) => {}
                    },
                }
                drop(place);
            });
        }
    }
}

async fn within_deadline(
    request: axum::extract::Request,
    next: axum::middleware::Next,
) -> Result<axum::response::Response, axum::http::StatusCode> {
    timeout(REQUEST_TIME, next.run(request)).await.or(Err(axum::http::StatusCode::REQUEST_TIMEOUT))
}

async fn converse(stream: impl AsyncRead + AsyncWrite + Unpin, router: Router) {
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(IDLE_TIME);
    let _ = http.serve_connection(TokioIo::new(stream), TowerToHyperService::new(router)).await;
}
