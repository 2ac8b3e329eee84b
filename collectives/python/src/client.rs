//! The allocation calls, with JSON on Python's side.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use serde::Serialize;
use tightknit_client::Error;

use crate::errors::{raised_by_service, seconds};

#[pyclass(frozen, module = "tightknit._native")]
pub struct Client(tightknit_client::Client);

fn json<T: Serialize + Send>(
    py: Python<'_>,
    call: impl FnOnce() -> Result<T, Error> + Send,
) -> PyResult<String> {
    let reply = py.detach(call).map_err(raised_by_service)?;
    Ok(serde_json::to_string(&reply).expect("wire types have only string keys"))
}

#[pymethods]
impl Client {
    #[new]
    fn new(url: &str, timeout: f64) -> PyResult<Self> {
        Ok(Self(
            tightknit_client::Client::new(url)
                .map_err(raised_by_service)?
                .with_timeout(seconds(timeout)?),
        ))
    }

    fn allocate(
        &self,
        py: Python<'_>,
        request: &str,
        idempotency_key: Option<&str>,
    ) -> PyResult<String> {
        let request = serde_path_to_error::deserialize(
            serde_json::from_str::<serde_json::Value>(request).unwrap_or_default(),
        )
        .map_err(|error| PyValueError::new_err(format!("bad request: {error}")))?;
        json(py, || self.0.allocate(&request, idempotency_key))
    }

    fn allocation(&self, py: Python<'_>, id: &str) -> PyResult<String> {
        json(py, || self.0.allocation(id))
    }

    fn allocations(&self, py: Python<'_>, cursor: Option<&str>) -> PyResult<String> {
        json(py, || self.0.allocations(cursor))
    }

    fn renew(&self, py: Python<'_>, id: &str) -> PyResult<String> {
        json(py, || self.0.renew(id))
    }

    fn release(&self, py: Python<'_>, id: &str) -> PyResult<()> {
        py.detach(|| self.0.release(id)).map_err(raised_by_service)
    }
}
