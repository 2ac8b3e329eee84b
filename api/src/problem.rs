//! Every refusal, as `application/problem+json`.

use axum::extract::rejection::{PathRejection, QueryRejection};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use tightknit_collectives::JoinRefusal;
use tightknit_scheduler::cluster::{Refusal, State};

/// Parsers quote their input, which can be long.
const MAX_DETAIL_CHARS: usize = 1000;

/// A refusal's code, kept with its response for the log.
#[derive(Clone, Copy)]
pub(crate) struct Code(pub &'static str);

#[derive(Debug)]
pub(crate) struct Problem {
    status: StatusCode,
    code: &'static str,
    pub detail: String,
}

impl Problem {
    pub fn new(status: StatusCode, code: &'static str, detail: impl ToString) -> Self {
        Self { status, code, detail: detail.to_string().chars().take(MAX_DETAIL_CHARS).collect() }
    }

    /// The request could not be read.
    pub fn malformed(detail: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "malformed", detail)
    }

    /// The request was read but asks for something impossible.
    pub fn invalid(detail: impl ToString) -> Self {
        Self::new(StatusCode::UNPROCESSABLE_ENTITY, "invalid", detail)
    }

    pub fn unavailable(cause: &str) -> Self {
        let detail = format!("{cause}; try again, with the same Idempotency-Key if you sent one");
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "unavailable", detail)
    }

    /// It was not taken, and may be in a moment.
    pub fn busy(cause: &str) -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, "busy", format!("{cause}; try again in a moment"))
    }

    pub fn key_reused() -> Self {
        let detail = "this Idempotency-Key was used for a different request; use a new key for each allocation";
        Self::new(StatusCode::UNPROCESSABLE_ENTITY, "key_reused", detail)
    }

    pub fn not_granted(state: State) -> Self {
        let detail = format!("the allocation is {state}, so nothing may start on it");
        Self::new(StatusCode::CONFLICT, "not_granted", detail)
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let mut body = tightknit_client::Problem::default();
        body.status = self.status.as_u16();
        body.title = self.status.canonical_reason().unwrap_or_default().into();
        (body.code, body.detail) = (self.code.into(), self.detail);
        let advice = match self.status {
            StatusCode::UNAUTHORIZED => Some([(header::WWW_AUTHENTICATE, "Bearer")]),
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
                Some([(header::RETRY_AFTER, "1")])
            }
            _ => None,
        };
        let content_type = [(header::CONTENT_TYPE, "application/problem+json")];
        (self.status, advice, content_type, axum::Extension(Code(self.code)), axum::Json(body))
            .into_response()
    }
}

impl From<Refusal> for Problem {
    fn from(refusal: Refusal) -> Self {
        let (status, code) = match refusal {
            Refusal::NoFit(_) => (StatusCode::CONFLICT, "no_fit"),
            Refusal::OverLimit(_) => (StatusCode::CONFLICT, "over_limit"),
            Refusal::QueueInUse { .. } => (StatusCode::CONFLICT, "queue_in_use"),
            Refusal::NeverFits(_) => (StatusCode::CONFLICT, "never_fits"),
            Refusal::NotGranted(..) => (StatusCode::CONFLICT, "not_granted"),
            Refusal::GpuInUse { .. } | Refusal::NodeInUse { .. } => {
                (StatusCode::CONFLICT, "gpu_in_use")
            }
            Refusal::OtherOwner { .. } => (StatusCode::CONFLICT, "other_owner"),
            Refusal::UuidTaken { .. } => (StatusCode::CONFLICT, "uuid_taken"),
            Refusal::UnknownAllocation | Refusal::UnknownNode => {
                (StatusCode::NOT_FOUND, "not_found")
            }
            Refusal::TooManyWaiting | Refusal::TooManyNodes | Refusal::TooManyModels => {
                (StatusCode::TOO_MANY_REQUESTS, "full")
            }
            _ => return Self::invalid(refusal),
        };
        Self::new(status, code, refusal)
    }
}

impl From<JoinRefusal> for Problem {
    fn from(refusal: JoinRefusal) -> Self {
        let status = match refusal {
            JoinRefusal::WrongSecret => StatusCode::FORBIDDEN,
            JoinRefusal::DuplicateRank { .. } | JoinRefusal::StaleGeneration { .. } => {
                StatusCode::CONFLICT
            }
            _ => StatusCode::UNPROCESSABLE_ENTITY,
        };
        Self::new(status, refusal.code(), refusal)
    }
}

impl From<PathRejection> for Problem {
    fn from(rejection: PathRejection) -> Self {
        Self::malformed(rejection.body_text())
    }
}

impl From<QueryRejection> for Problem {
    fn from(rejection: QueryRejection) -> Self {
        Self::malformed(
            rejection.body_text().replace("Failed to deserialize query string", "in the query"),
        )
    }
}
