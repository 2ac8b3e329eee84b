//! The steps that every request passes before and after its route.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::extract::{MatchedPath, Request, State};
use axum::http::{HeaderValue, Method};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use super::forward::Forwarder;
use super::state::HttpState;
use crate::auth::{Authentication, authenticate};
use crate::context::RequestContext;
use crate::problem::{Problem, ProblemCode};
use crate::store::Lead;

const REQUEST_ID: &str = "x-request-id";
const MAX_REQUEST_ID_BYTES: usize = 64;

/// Gives a request an id, identifies its caller, dispatches it, and counts and logs the response.
pub(crate) async fn middleware(
    State(state): State<Arc<HttpState>>,
    mut request: Request,
    next: Next,
) -> Response {
    let start = Instant::now();
    let method = request.method().clone();
    let matched_path = request.extensions().get::<MatchedPath>().cloned();
    let id = request_id(&request);
    request.headers_mut().insert(REQUEST_ID, id.clone());
    let mut context = RequestContext { request_id: id.to_str().ok().map(Arc::from), caller: None };

    let security = state.security();
    let authenticator = security.authenticator.as_deref();
    let checked = authenticate(security.tokens.as_ref(), authenticator, request.headers()).await;
    let mut response = match checked {
        Ok(authentication) => {
            if let Authentication::Accepted(caller) = &authentication {
                context.caller = caller.name().map(Arc::from);
            }
            request.extensions_mut().insert(authentication);
            let dispatched = dispatch(&state, &security.forwarder, request, next);
            context.clone().scope(dispatched).await.into_response()
        }
        Err(problem) => problem.into_response(),
    };

    // `route` is the pattern, not the path, so that metrics and logs hold no text from a caller.
    let route = matched_path.as_ref().map_or("other", MatchedPath::as_str);
    let elapsed = start.elapsed();
    state.metrics.count_request(&method, route, response.status().as_u16(), elapsed);
    log_response(&context, &method, route, &response, elapsed);
    response.headers_mut().insert(REQUEST_ID, id);
    response
}

/// Runs the request's route here, or forwards the request to the leader.
async fn dispatch(
    state: &HttpState,
    forwarder: &Forwarder,
    request: Request,
    next: Next,
) -> Result<Response, Problem> {
    if let Some(guard) = &state.origin_guard {
        guard.check(request.headers())?;
    }
    // Each replica answers its own probes and metrics.
    if !request.uri().path().starts_with("/v1/") {
        return Ok(next.run(request).await);
    }
    let mut lead_changes = state.lead.clone();
    let lead = lead_changes.borrow_and_update().clone();
    match lead {
        Lead::Own(_) => Ok(next.run(request).await),
        Lead::Other(leader) => forwarder.send(request, &leader, lead_changes).await,
        Lead::Unknown(cause) => Err(Problem::unavailable(&cause)),
    }
}

/// Logs a warning for a refusal that an operator may need to act on, and the rest at debug level.
fn log_response(
    context: &RequestContext,
    method: &Method,
    route: &str,
    response: &Response,
    elapsed: Duration,
) {
    let request_id = context.request_id.as_deref();
    let by = context.caller.as_deref();
    let status = response.status().as_u16();
    let code = response.extensions().get::<ProblemCode>().map(|code| code.0);
    if matches!(status, 401 | 403 | 408 | 413 | 429 | 500..) && route != "/readyz" {
        tracing::warn!(request_id, by, %method, route, status, code, "refused");
    } else {
        let micros = elapsed.as_micros() as u64;
        tracing::debug!(request_id, by, %method, route, status, code, micros, "answered");
    }
}

/// The caller's own request id if it is safe to log, so that a request can be followed through a
/// proxy. Otherwise a new id.
fn request_id(request: &Request) -> HeaderValue {
    if let Some(id) = request.headers().get(REQUEST_ID)
        && is_safe_to_log(id.as_bytes())
    {
        return id.clone();
    }
    let id = format!("{:016x}", fastrand::u64(..));
    HeaderValue::from_str(&id).expect("hexadecimal digits are valid in a header")
}

fn is_safe_to_log(id: &[u8]) -> bool {
    (1..=MAX_REQUEST_ID_BYTES).contains(&id.len())
        && id.iter().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(byte))
}
