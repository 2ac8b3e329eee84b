//! The error of the agent and of a run.

use tightknit_client::Error as CallError;

/// Why the agent cannot go on, or why a run did not start or was not cleaned up.
#[derive(Debug, thiserror::Error)]
pub enum AgentError {
    /// The GPUs that were asked for are not to be had.
    #[error("no fit: {0}")]
    NoFit(String),
    /// The input or the usage is wrong.
    #[error("{0}")]
    BadRequest(String),
    /// The signal of this number came while a run waited for its GPUs.
    #[error("a signal came before the ranks had started")]
    Interrupted(i32),
    /// This machine or the service failed.
    #[error("cannot {action}: {problem}")]
    Host {
        /// What was tried, such as `lock the GPUs`.
        action: &'static str,
        /// What went wrong.
        problem: String,
    },
}

impl AgentError {
    /// A converter for `map_err` that sorts a failed call to the service into no fit, bad input and
    /// all else.
    pub(crate) fn service(action: &'static str) -> impl Fn(CallError) -> Self {
        move |error| match error {
            CallError::Refused(problem) if problem.status == 409 => Self::NoFit(problem.detail),
            CallError::Refused(problem) if problem.status < 429 => Self::BadRequest(problem.detail),
            other => Self::cannot(action, other),
        }
    }

    /// A converter for `map_err` that makes any error a [`Self::Host`].
    pub(crate) fn host<E: ToString>(action: &'static str) -> impl Fn(E) -> Self {
        move |error| Self::cannot(action, error)
    }

    /// A [`Self::Host`].
    pub(crate) fn cannot(action: &'static str, problem: impl ToString) -> Self {
        Self::Host { action, problem: problem.to_string() }
    }
}
