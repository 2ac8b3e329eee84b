//! The error that ends a command, and the exit code for each library's errors.

use std::fmt::Display;

use tightknit_agent::AgentError;
use tightknit_client::{Error as ClientError, env};
use tightknit_scheduler::PlaceError;

/// Why a command did not succeed, with its exit code.
pub struct Failure {
    pub exit_code: u8,
    pub message: String,
}

impl Failure {
    /// Nothing fits, or a check failed.
    pub fn failed(message: impl Display) -> Self {
        Self::with_code(1, message)
    }

    /// The input or the usage is wrong.
    pub fn bad_input(message: impl Display) -> Self {
        Self::with_code(2, message)
    }

    /// Passes on another program's exit code.
    pub fn with_code(exit_code: u8, message: impl Display) -> Self {
        Self { exit_code, message: message.to_string() }
    }

    /// Starts the message with what failed, such as a node's name.
    pub fn with_context(self, context: impl Display) -> Self {
        Self { message: format!("{context}: {}", self.message), ..self }
    }

    /// Ends the message with what the user can do.
    pub fn with_hint(self, hint: impl Display) -> Self {
        Self { message: format!("{}; {hint}", self.message), ..self }
    }
}

impl From<AgentError> for Failure {
    fn from(error: AgentError) -> Self {
        match error {
            AgentError::BadRequest(_) => Self::bad_input(error),
            _ => Self::failed(error),
        }
    }
}

impl From<PlaceError> for Failure {
    fn from(error: PlaceError) -> Self {
        match error {
            PlaceError::NoFit(reason) => Self::failed(format!("no fit: {reason}")),
            other => Self::bad_input(other),
        }
    }
}

impl From<ClientError> for Failure {
    fn from(error: ClientError) -> Self {
        match &error {
            ClientError::Refused(problem) => match problem.status {
                // The request is valid, but the service cannot meet it at present.
                409 | 429 | 500.. => Self::failed(&problem.detail),
                _ => Self::bad_input(&problem.detail),
            },
            ClientError::Unreachable { cause, .. } => {
                Self::failed(&error).with_hint(hint_for_unreachable(cause))
            }
            ClientError::BadCall(_) => Self::bad_input(&error),
            _ => Self::failed(&error),
        }
    }
}

/// The client gives the cause only as text, so the errors of TLS are recognised by their words.
fn hint_for_unreachable(cause: &str) -> String {
    if cause.contains("not valid for name") {
        "use a name that its certificate has".into()
    } else if cause.contains("CaUsedAsEndEntity") {
        "the service's certificate must not be an authority's own".into()
    } else if cause.contains("certificate") || cause.contains("Certificate") {
        format!(
            "set {} to the service's authority, and {} and {} if it requires a certificate",
            env::CA_FILE,
            env::CERT_FILE,
            env::KEY_FILE
        )
    } else {
        "start it with `tightknit serve`, or name it with --service".into()
    }
}
