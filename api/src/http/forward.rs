//! A replica that does not lead passes each request to the one that does.

use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderValue, header};
use axum::response::Response;
use futures_util::StreamExt;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use tokio::sync::watch;

use crate::problem::Problem;
use crate::store::Lead;

const FORWARDED: &str = "tightknit-forwarded";
const CONNECT_TIME: Duration = Duration::from_secs(3);
/// Under the time after which the leader closes an idle connection.
const IDLE_TIME: Duration = Duration::from_secs(10);
/// Over the longest that the leader takes: a long poll, and then its writer's deadline.
const REPLY_TIME: Duration = Duration::from_secs(120);

pub(super) struct Forwarder(Client<HttpsConnector<HttpConnector>, Body>);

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
            .wrap_connector(tcp);
        Self(
            Client::builder(TokioExecutor::new())
                .pool_idle_timeout(IDLE_TIME)
                .pool_timer(TokioTimer::new())
                .build(connector),
        )
    }

    /// Gives up as soon as `lead` changes, since a paused leader would never answer.
    pub async fn send(
        &self,
        mut request: Request,
        leader: &str,
        mut lead: watch::Receiver<Lead>,
    ) -> Result<Response, Problem> {
        if request.headers_mut().insert(FORWARDED, HeaderValue::from_static("1")).is_some() {
            return Err(Problem::unavailable("the replicas do not yet agree on their leader"));
        }
        for name in [header::HOST, header::ORIGIN, header::CONNECTION] {
            request.headers_mut().remove(name);
        }
        let path = request.uri().path_and_query().map_or("/", |path| path.as_str());
        *request.uri_mut() = format!("{leader}{path}")
            .parse()
            .map_err(|_| Problem::malformed("the path cannot be passed on"))?;
        let response = tokio::select! {
            response = self.0.request(request) => response.map_err(|error| {
                let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
                Problem::unavailable(&format!("the leader at {leader} cannot be reached: {}", causes.last().unwrap_or(&error)))
            })?,
            _ = lead.changed() => return Err(Problem::unavailable("the leader has changed")),
            () = tokio::time::sleep(REPLY_TIME) => return Err(Problem::unavailable("the leader did not answer in time")),
        };
        let until_change = async move { drop(lead.changed().await) };
        Ok(response.map(|body| {
            Body::from_stream(Body::new(body).into_data_stream().take_until(until_change))
        }))
    }
}
