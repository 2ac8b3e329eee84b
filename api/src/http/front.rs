//! What every request passes before its route.

use std::sync::Arc;
use std::time::Instant;

use axum::extract::{MatchedPath, Request, State};
use axum::http::HeaderValue;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use tokio_rustls::TlsAcceptor;

use super::forward::Forwarder;
use super::tls;
use crate::auth::{Tokens, Voucher};
use crate::problem::{Code, Problem};
use crate::routes::App;
use crate::store::Lead;
use crate::{Config, Error};

const REQUEST_ID: &str = "x-request-id";
const MAX_REQUEST_ID_BYTES: usize = 64;

/// What the files of tokens and certificates held when they were last read.
pub(crate) struct Credentials {
    tokens: Tokens,
    voucher: Option<Arc<dyn Voucher>>,
    pub acceptor: Option<TlsAcceptor>,
    forwarder: Forwarder,
}

impl Credentials {
    pub fn load(config: &Config) -> Result<Self, Error> {
        Ok(Self {
            tokens: Tokens::load(config.tokens_file.as_deref())?,
            voucher: config.voucher.clone(),
            acceptor: config
                .tls
                .as_ref()
                .map(tls::server)
                .transpose()?
                .map(|tls| Arc::new(tls).into()),
            forwarder: Forwarder::new(tls::client(config.tls.as_ref())?),
        })
    }
}

/// The request on whose behalf a task works, for the events that it leads to.
#[derive(Clone, Default)]
pub(crate) struct Context {
    pub request_id: Option<Arc<str>>,
    pub by: Option<Arc<str>>,
}

tokio::task_local! {
    static CONTEXT: Context;
}

impl Context {
    pub fn current() -> Self {
        CONTEXT.try_with(Self::clone).unwrap_or_default()
    }
}

pub(crate) async fn front(State(app): State<App>, mut request: Request, next: Next) -> Response {
    let (start, id) = (Instant::now(), request_id(&request));
    let (method, route) =
        (request.method().clone(), request.extensions().get::<MatchedPath>().cloned());
    let credentials = app.credentials();
    let checked = credentials.tokens.authenticate(request.headers());
    let checked = checked.or_vouched_by(credentials.voucher.as_deref(), request.headers()).await;
    let by = checked
        .as_ref()
        .ok()
        .and_then(|checked| checked.0.as_ref().ok()?.name().map(Arc::<str>::from));
    request.headers_mut().insert(REQUEST_ID, id.clone());
    let context = Context { request_id: id.to_str().ok().map(Into::into), by };

    let pass_on = async {
        request.extensions_mut().insert(checked?);
        app.origin_guard.iter().try_for_each(|guard| guard.check(request.headers()))?;
        let mut lead = app.lead.clone();
        let current = lead.borrow_and_update().clone();
        match current {
            _ if !request.uri().path().starts_with("/v1/") => Ok(next.run(request).await),
            Lead::Own(_) => Ok(next.run(request).await),
            Lead::Other(leader) => credentials.forwarder.send(request, &leader, lead).await,
            Lead::Unknown(cause) => Err(Problem::unavailable(&cause)),
        }
    };
    let mut response = CONTEXT.scope(context.clone(), pass_on).await.into_response();

    // The route is its pattern, so neither the metrics nor the log hold a caller's text.
    let (route, status) =
        (route.as_ref().map_or("other", MatchedPath::as_str), response.status().as_u16());
    app.metrics.count_request(&method, route, status, start.elapsed());
    let (request_id, by) = (context.request_id.as_deref(), context.by.as_deref());
    let code = response.extensions().get::<Code>().map(|code| code.0);
    match status {
        401 | 403 | 408 | 413 | 429 | 500.. if route != "/readyz" => {
            tracing::warn!(request_id, by, %method, route, status, code, "refused")
        }
        _ => {
            tracing::debug!(request_id, by, %method, route, status, code, micros = start.elapsed().as_micros() as u64, "answered")
        }
    }
    response.headers_mut().insert(REQUEST_ID, id);
    response
}

/// The caller's own, if it is plain, so that a request can be followed through a proxy.
fn request_id(request: &Request) -> HeaderValue {
    let is_plain = |id: &&HeaderValue| {
        (1..=MAX_REQUEST_ID_BYTES).contains(&id.len())
            && id
                .as_bytes()
                .iter()
                .all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(byte))
    };
    let fresh =
        || HeaderValue::from_str(&format!("{:016x}", fastrand::u64(..))).expect("it is ASCII");
    request.headers().get(REQUEST_ID).filter(is_plain).cloned().unwrap_or_else(fresh)
}
