//! Errors as Python's exceptions, and Ctrl-C during a wait.

use std::cell::Cell;
use std::time::Duration;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use tightknit_collectives::Error;

pyo3::import_exception!(tightknit.errors, CliqueError);
pyo3::import_exception!(tightknit.errors, ServiceError);

thread_local! {
    /// What a signal handler raised during this thread's wait.
    static INTERRUPTION: Cell<Option<PyErr>> = const { Cell::new(None) };
}

pub fn is_interrupted() -> bool {
    let Some(Err(raised)) = Python::try_attach(|py| py.check_signals()) else { return false };
    INTERRUPTION.set(Some(raised));
    true
}

/// Does `work` while other Python threads run.
pub fn waiting<T: Send>(
    py: Python<'_>,
    work: impl FnOnce() -> Result<T, Error> + Send,
) -> PyResult<T> {
    py.detach(work).map_err(|error| INTERRUPTION.take().unwrap_or_else(|| raised(error)))
}

pub fn raised(error: Error) -> PyErr {
    match error {
        Error::Argument(problem) => PyValueError::new_err(problem),
        Error::Environment { .. } => PyValueError::new_err(error.to_string()),
        error => CliqueError::new_err((error.to_string(), error.culprit())),
    }
}

pub fn raised_by_service(error: tightknit_client::Error) -> PyErr {
    match error {
        tightknit_client::Error::BadCall(problem) => PyValueError::new_err(problem),
        tightknit_client::Error::Refused(problem) => {
            ServiceError::new_err((problem.detail, problem.status, problem.code))
        }
        error => ServiceError::new_err(error.to_string()),
    }
}

/// The item of `all` that is written as `name`.
pub fn named<T: ToString + Copy>(what: &str, all: &[T], name: &str) -> PyResult<T> {
    all.iter().copied().find(|item| item.to_string() == name).ok_or_else(|| {
        let names = Vec::from_iter(all.iter().map(T::to_string)).join(", ");
        PyValueError::new_err(format!("the {what} is {name:?}; it must be one of {names}"))
    })
}

pub fn seconds(seconds: f64) -> PyResult<Duration> {
    let invalid = |_| {
        PyValueError::new_err(format!(
            "the timeout is {seconds}; give a finite number of seconds, not negative"
        ))
    };
    Duration::try_from_secs_f64(seconds).map_err(invalid)
}
