//! Identifies a request's caller: by the token file first, and then by another system.

use std::fmt::Debug;
use std::pin::Pin;
use std::sync::Arc;

use axum::http::{HeaderMap, header};

use super::caller::{Authentication, Caller, Identity};
use super::role::Role;
use super::tokens::Tokens;
use crate::problem::Problem;

/// The name and role of a token's holder, or `None` if the token is not valid. An error says why
/// the token cannot be checked now.
pub type Identification = Result<Option<(String, Role)>, String>;

/// Checks tokens that another system has issued, such as those of Kubernetes service accounts. The
/// service asks it about each token that is not in the token file.
pub trait Authenticator: Debug + Send + Sync {
    /// Finds out who holds a token. It must answer within a few seconds.
    fn identify<'a>(
        &'a self,
        token: &'a str,
    ) -> Pin<Box<dyn Future<Output = Identification> + Send + 'a>>;
}

/// Checks a request's bearer token. `tokens` is `None` at a service that has no token file. Fails
/// only if the authenticator cannot answer.
pub(crate) async fn authenticate(
    tokens: Option<&Tokens>,
    authenticator: Option<&dyn Authenticator>,
    headers: &HeaderMap,
) -> Result<Authentication, Problem> {
    let Some(tokens) = tokens else {
        return Ok(Authentication::Accepted(Caller::Anonymous));
    };
    let Some(token) = bearer_token(headers) else {
        return Ok(Authentication::Rejected("this service needs a token"));
    };
    if let Some(identity) = tokens.identify(token) {
        return Ok(Authentication::Accepted(Caller::Known(identity)));
    }
    if let Some(authenticator) = authenticator {
        let identification = authenticator.identify(token).await;
        if let Some((name, role)) = identification.map_err(|cause| Problem::unavailable(&cause))? {
            let identity = Identity { name, role, queues: Vec::new() };
            return Ok(Authentication::Accepted(Caller::Known(Arc::new(identity))));
        }
    }
    Ok(Authentication::Rejected(
        "the token is unknown or revoked (the service reads new ones on SIGHUP)",
    ))
}

fn bearer_token(headers: &HeaderMap) -> Option<&str> {
    let authorization = headers.get(header::AUTHORIZATION)?.to_str().ok()?;
    let (scheme, token) = authorization.split_once(' ')?;
    if scheme.eq_ignore_ascii_case("bearer") { Some(token.trim()) } else { None }
}
