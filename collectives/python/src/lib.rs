//! Thin bindings. The package's Python files give them names, types and documentation.

mod batch;
mod client;
mod clique;
mod errors;
mod keyed;
mod tensor;

use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, TryLockError};

use pyo3::prelude::*;
use tightknit_collectives::{Error, Nccl};

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::batch::{Batch, Source};
    #[pymodule_export]
    use super::client::Client;
    #[pymodule_export]
    use super::clique::Clique;
    #[pymodule_export]
    use super::keyed::{Commands, Context};
    #[pymodule_export]
    use super::set_package_folders;
}

/// Says where this interpreter finds packages, so that NCCL is loaded from a wheel among them.
#[pyfunction]
fn set_package_folders(folders: Vec<PathBuf>) {
    Nccl::set_python_folders(folders);
}

/// What one thread at a time may use, until it is used up.
struct Slot<T> {
    what: &'static str,
    value: Mutex<Option<T>>,
}

impl<T: Send> Slot<T> {
    fn new(what: &'static str, value: T) -> Self {
        Self { what, value: Mutex::new(Some(value)) }
    }

    /// Does `work` while other Python threads run.
    fn with<R: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut T) -> Result<R, Error> + Send,
    ) -> PyResult<R> {
        errors::waiting(py, || work(self.lock()?.as_mut().ok_or_else(|| self.used_up())?))
    }

    fn take(&self) -> Result<T, Error> {
        self.lock()?.take().ok_or_else(|| self.used_up())
    }

    fn lock(&self) -> Result<MutexGuard<'_, Option<T>>, Error> {
        match self.value.try_lock() {
            Ok(value) => Ok(value),
            Err(TryLockError::Poisoned(value)) => Ok(value.into_inner()),
            Err(TryLockError::WouldBlock) => {
                Err(Error::Argument(format!("another thread is using the {}", self.what)))
            }
        }
    }

    fn used_up(&self) -> Error {
        Error::Argument(format!("the {} is closed", self.what))
    }
}
