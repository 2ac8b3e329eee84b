use tightknit_client as wire;

/// Why a job did not run, or was not cleared away.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages explain the variants and their fields")]
pub enum AgentError {
    #[error("no fit: {0}")]
    NoFit(String),
    #[error("{0}")]
    BadRequest(String),
    #[error("cannot {action}: {problem}")]
    #[non_exhaustive]
    Host { action: &'static str, problem: String },
}

impl AgentError {
    /// Sorts the service's answer into no fit, bad input and all else.
    pub(crate) fn refusal(action: &'static str) -> impl Fn(wire::Error) -> Self {
        move |error| match error {
            wire::Error::Refused(problem) if problem.status == 409 => Self::NoFit(problem.detail),
            wire::Error::Refused(problem) if problem.status < 429 => {
                Self::BadRequest(problem.detail)
            }
            other => Self::host(action)(other),
        }
    }

    pub(crate) fn host<E: ToString>(action: &'static str) -> impl Fn(E) -> Self {
        move |error| Self::Host { action, problem: error.to_string() }
    }
}
