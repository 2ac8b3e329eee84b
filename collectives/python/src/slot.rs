//! Holds a Rust value for a Python object, which any thread may call at any time.

use std::sync::{Mutex, MutexGuard, TryLockError};

use pyo3::prelude::*;
use tightknit_collectives::Error;

use crate::errors::run_detached;

/// A value that one thread at a time may use, until it is taken. A second thread gets an error and
/// does not wait.
pub struct Slot<T> {
    /// What error messages call the value.
    noun: &'static str,
    value: Mutex<Option<T>>,
}

impl<T: Send> Slot<T> {
    pub fn new(noun: &'static str, value: T) -> Self {
        Self { noun, value: Mutex::new(Some(value)) }
    }

    /// Does `work` with the value, while other Python threads run.
    pub fn with<R: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut T) -> Result<R, Error> + Send,
    ) -> PyResult<R> {
        run_detached(py, || {
            let mut guard = self.lock()?;
            let value = guard.as_mut().ok_or_else(|| self.closed_error())?;
            work(value)
        })
    }

    pub fn take(&self) -> Result<T, Error> {
        self.lock()?.take().ok_or_else(|| self.closed_error())
    }

    fn lock(&self) -> Result<MutexGuard<'_, Option<T>>, Error> {
        match self.value.try_lock() {
            Ok(guard) => Ok(guard),
            Err(TryLockError::Poisoned(poisoned)) => Ok(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => {
                Err(Error::Argument(format!("another thread is using the {}", self.noun)))
            }
        }
    }

    fn closed_error(&self) -> Error {
        Error::Argument(format!("the {} is closed", self.noun))
    }
}
