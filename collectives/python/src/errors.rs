//! Turns errors, and Ctrl-C during a wait, into Python's exceptions.

use std::cell::Cell;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use tightknit_collectives::Error;

pyo3::import_exception!(tightknit.errors, CliqueError);
pyo3::import_exception!(tightknit.errors, ServiceError);

thread_local! {
    /// What a signal handler raised during this thread's wait.
    static INTERRUPTION: Cell<Option<PyErr>> = const { Cell::new(None) };
}

/// Runs Python's signal handlers, and says whether one raised an exception.
pub fn is_interrupted() -> bool {
    let Some(Err(exception)) = Python::try_attach(|py| py.check_signals()) else { return false };
    INTERRUPTION.set(Some(exception));
    true
}

/// Does `work` while other Python threads run. If a signal handler interrupted the work, the
/// handler's exception is raised in place of the work's error.
pub fn run_detached<T: Send>(
    py: Python<'_>,
    work: impl FnOnce() -> Result<T, Error> + Send,
) -> PyResult<T> {
    py.detach(work).map_err(|error| match INTERRUPTION.take() {
        Some(exception) => exception,
        None => clique_exception(error),
    })
}

pub fn clique_exception(error: Error) -> PyErr {
    match error {
        Error::Argument(problem) => PyValueError::new_err(problem),
        Error::Environment { .. } => PyValueError::new_err(error.to_string()),
        error => CliqueError::new_err((error.to_string(), error.culprit())),
    }
}

pub fn service_exception(error: tightknit_client::Error) -> PyErr {
    match error {
        tightknit_client::Error::BadCall(problem) => PyValueError::new_err(problem),
        tightknit_client::Error::Refused(problem) => {
            ServiceError::new_err((problem.detail, problem.status, problem.code))
        }
        error => ServiceError::new_err(error.to_string()),
    }
}
