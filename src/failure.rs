use std::fmt::Display;
use std::process::ExitCode;

use tightknit_agent::JobError;
use tightknit_scheduler::PlaceError;

use crate::output;

/// Why a command did not succeed, with its exit code.
pub struct Failure {
    code: u8,
    pub message: String,
}

impl From<JobError> for Failure {
    fn from(error: JobError) -> Self {
        match error {
            JobError::BadRequest(_) => Self::bad_input(error),
            _ => Self::failed(error),
        }
    }
}

impl Failure {
    /// Nothing fits, or a check failed.
    pub fn failed(message: impl Display) -> Self {
        Self { code: 1, message: message.to_string() }
    }

    /// The input or the usage is wrong.
    pub fn bad_input(message: impl Display) -> Self {
        Self { code: 2, message: message.to_string() }
    }

    /// Another program's exit code, passed on.
    pub fn with_code(code: u8, message: impl Display) -> Self {
        Self { code, message: message.to_string() }
    }

    /// Says what it is about.
    pub fn about(self, subject: impl Display) -> Self {
        Self { message: format!("{subject}: {}", self.message), ..self }
    }

    pub fn report(self) -> ExitCode {
        output::remark("error", &self.message);
        ExitCode::from(self.code)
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
