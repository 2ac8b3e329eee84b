//! Refusals and errors as HTTP responses, in `application/problem+json`.

use axum::extract::rejection::{PathRejection, QueryRejection};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use tightknit_collectives::JoinRefusal;
use tightknit_scheduler::cluster::{Refusal, State};
use tightknit_scheduler::jobs::JobRefusal;

/// A longer detail is cut off. Parsers quote their input, which can be long.
pub(crate) const MAX_DETAIL_CHARS: usize = 1000;
const MAKING_WAY: &str = "the tests of a measurement have yet to leave the GPUs";

/// The codes that the OpenAPI document lists. A test compares them with docs/service.md.
pub(crate) const CODES: &[&str] = &[
    "agent_too_old",
    "busy",
    "duplicate_rank",
    "events_gone",
    "forbidden",
    "foreign_origin",
    "full",
    "gpu_in_use",
    "instance_in_use",
    "invalid",
    "key_reused",
    "launched",
    "malformed",
    "measuring",
    "never_fits",
    "no_fit",
    "no_launcher",
    "node_changed",
    "not_found",
    "not_granted",
    "other_owner",
    "over_limit",
    "queue_in_use",
    "stale_generation",
    "too_large",
    "too_slow",
    "unauthenticated",
    "unavailable",
    "uuid_taken",
    "wrong_method",
    "wrong_secret",
    "wrong_size",
];

/// A problem's code, attached to its response so that the middleware can log it.
#[derive(Clone, Copy)]
pub(crate) struct ProblemCode(pub &'static str);

/// Why a request failed. docs/service.md lists the codes.
#[derive(Debug)]
pub struct Problem {
    status: StatusCode,
    code: &'static str,
    pub(crate) detail: String,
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

    pub fn not_found(detail: impl ToString) -> Self {
        Self::new(StatusCode::NOT_FOUND, "not_found", detail)
    }

    /// The request does not suit the current state.
    pub fn conflict(code: &'static str, detail: impl ToString) -> Self {
        Self::new(StatusCode::CONFLICT, code, detail)
    }

    /// A limit on the number of some kind of thing is reached.
    pub fn full(detail: impl ToString) -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, "full", detail)
    }

    /// The service cannot answer now. The request may or may not have taken effect.
    pub fn unavailable(cause: &str) -> Self {
        let detail = format!("{cause}; try again, with the same Idempotency-Key if you sent one");
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "unavailable", detail)
    }

    /// The request was not accepted, but may be in a moment.
    pub fn busy(cause: &str) -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, "busy", format!("{cause}; try again in a moment"))
    }

    /// Tests of a measurement hold what the request needs, and are being stopped.
    pub(crate) fn making_way() -> Self {
        Self::busy(MAKING_WAY)
    }

    pub(crate) fn is_making_way(&self) -> bool {
        self.detail.starts_with(MAKING_WAY)
    }

    /// The events that a reader needs next are lost.
    pub fn events_gone(detail: impl ToString) -> Self {
        Self::new(StatusCode::GONE, "events_gone", detail)
    }

    pub fn key_reused() -> Self {
        let detail = "this Idempotency-Key was used for a different request; use a new key for \
                      each allocation or job";
        Self::new(StatusCode::UNPROCESSABLE_ENTITY, "key_reused", detail)
    }

    pub fn not_granted(state: State) -> Self {
        let detail = format!("the allocation is {state}, so nothing may start on it");
        Self::conflict("not_granted", detail)
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let mut body = tightknit_client::Problem::default();
        body.status = self.status.as_u16();
        body.title = self.status.canonical_reason().unwrap_or_default().into();
        body.code = self.code.into();
        body.detail = self.detail;

        let extra_header = match self.status {
            StatusCode::UNAUTHORIZED => Some([(header::WWW_AUTHENTICATE, "Bearer")]),
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
                Some([(header::RETRY_AFTER, "1")])
            }
            _ => None,
        };
        let content_type = [(header::CONTENT_TYPE, "application/problem+json")];
        let code = axum::Extension(ProblemCode(self.code));
        (self.status, extra_header, content_type, code, axum::Json(body)).into_response()
    }
}

impl From<Refusal> for Problem {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::NoFit(..) => Self::conflict("no_fit", refusal),
            Refusal::OverLimit(..) => Self::conflict("over_limit", refusal),
            Refusal::QueueInUse { .. } => Self::conflict("queue_in_use", refusal),
            Refusal::NeverFits(..) => Self::conflict("never_fits", refusal),
            Refusal::NotGranted(..) => Self::conflict("not_granted", refusal),
            Refusal::GpuInUse { .. } | Refusal::NodeInUse { .. } => {
                Self::conflict("gpu_in_use", refusal)
            }
            Refusal::InstanceInUse { .. } => Self::conflict("instance_in_use", refusal),
            Refusal::OtherOwner { .. } => Self::conflict("other_owner", refusal),
            Refusal::UuidTaken { .. } => Self::conflict("uuid_taken", refusal),
            Refusal::UnknownAllocation | Refusal::UnknownNode => Self::not_found(refusal),
            Refusal::TooManyWaiting | Refusal::TooManyNodes | Refusal::TooManyModels => {
                Self::full(refusal)
            }
            Refusal::Invalid(..) | Refusal::BadNodeName | Refusal::IdTaken(..) => {
                Self::invalid(refusal)
            }
        }
    }
}

impl From<JobRefusal> for Problem {
    fn from(refusal: JobRefusal) -> Self {
        match refusal {
            JobRefusal::Cluster(refusal) => refusal.into(),
            JobRefusal::UnknownJob(_) => Self::not_found(refusal),
            JobRefusal::TooMany { .. } => Self::full(refusal),
        }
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
        let text = rejection.body_text();
        Self::malformed(text.replace("Failed to deserialize query string", "in the query"))
    }
}
