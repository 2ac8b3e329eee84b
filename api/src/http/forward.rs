//! Forwards a request from a follower to the leader.

use std::error::Error;
use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderValue, header};
use axum::response::Response;
use futures_util::StreamExt;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use socket2::SockRef;
use tokio::net::TcpStream;
use tokio::sync::watch;
use tower::util::MapResponse;

use crate::problem::Problem;
use crate::store::Lead;

/// The header that marks a forwarded request, so that no request is forwarded twice.
const FORWARDED: &str = "tightknit-forwarded";
const CONNECT_TIME: Duration = Duration::from_secs(3);
/// How long an idle connection to the leader is reused. The leader closes one after 15 s.
const IDLE_TIME: Duration = Duration::from_secs(10);
/// The time limit for the leader's reply. It exceeds a long poll plus the writer's deadline.
const REPLY_TIME: Duration = Duration::from_secs(120);

type Connection = TokioIo<TcpStream>;
type TcpConnector = MapResponse<HttpConnector, fn(Connection) -> Connection>;

pub(super) struct Forwarder {
    client: Client<HttpsConnector<TcpConnector>, Body>,
}

impl Forwarder {
    pub fn new(tls: rustls::ClientConfig) -> Self {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(CONNECT_TIME));
        let connector = HttpsConnectorBuilder::new()
            .with_tls_config(tls)
            .https_or_http()
            .enable_http1()
            .wrap_connector(TcpConnector::new(tcp, reset_on_close));
        let client = Client::builder(TokioExecutor::new())
            .pool_idle_timeout(IDLE_TIME)
            .pool_timer(TokioTimer::new())
            .build(connector);
        Self { client }
    }

    /// Sends a request to the replica at the URL `leader`, and streams the reply back. Gives up as
    /// soon as `lead` changes, since a paused leader would never answer.
    pub async fn send(
        &self,
        mut request: Request,
        leader: &str,
        mut lead: watch::Receiver<Lead>,
    ) -> Result<Response, Problem> {
        readdress(&mut request, leader)?;
        let outcome = tokio::select! {
            outcome = self.client.request(request) => outcome,
            _ = lead.changed() => return Err(Problem::unavailable("the leader has changed")),
            () = tokio::time::sleep(REPLY_TIME) => {
                return Err(Problem::unavailable("the leader did not answer in time"));
            }
        };
        let response = outcome.map_err(|error| {
            let cause = root_cause(&error);
            Problem::unavailable(&format!("the leader at {leader} cannot be reached: {cause}"))
        })?;

        let (head, body) = response.into_parts();
        let lead_changes = async move {
            let _ = lead.changed().await;
        };
        let data = Body::new(body).into_data_stream().take_until(lead_changes);
        Ok(Response::from_parts(head, Body::from_stream(data)))
    }
}

/// Makes the kernel discard what a connection has not delivered when it is closed.
///
/// Otherwise a request that was given up during a partition would reach the leader afterwards. It
/// could then be granted GPUs, although the caller's retry had been refused.
fn reset_on_close(connection: Connection) -> Connection {
    if let Err(error) = SockRef::from(connection.inner()).set_linger(Some(Duration::ZERO)) {
        tracing::warn!("cannot set SO_LINGER on a connection to the leader: {error}");
    }
    connection
}

/// Turns a request that this replica received into one for the leader.
fn readdress(request: &mut Request, leader: &str) -> Result<(), Problem> {
    let headers = request.headers_mut();
    if headers.contains_key(FORWARDED) {
        return Err(Problem::unavailable("the replicas do not yet agree on their leader"));
    }
    headers.insert(FORWARDED, HeaderValue::from_static("1"));
    for name in [header::HOST, header::ORIGIN, header::CONNECTION] {
        headers.remove(name);
    }
    let path = request.uri().path_and_query().map_or("/", |path| path.as_str());
    let uri = format!("{leader}{path}").parse();
    *request.uri_mut() = uri.map_err(|_| Problem::malformed("the path cannot be passed on"))?;
    Ok(())
}

fn root_cause<'a>(mut error: &'a (dyn Error + 'static)) -> &'a (dyn Error + 'static) {
    while let Some(source) = error.source() {
        error = source;
    }
    error
}
