//! The calls about jobs, allocations, queues and usage, with JSON on Python's side.

use std::time::Duration;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tightknit_client::{
    AllocationRequest, Error, JobChange, JobQuery, JobRequest, JobState, UsageQuery,
};

use crate::arguments::parse_timeout;
use crate::errors::service_exception;

#[pyclass(frozen, module = "tightknit._native")]
pub struct Client(tightknit_client::Client);

/// Makes `call` while other Python threads run, and gives its reply as JSON.
fn call_for_json<T: Serialize + Send>(
    py: Python<'_>,
    call: impl FnOnce() -> Result<T, Error> + Send,
) -> PyResult<String> {
    let reply = py.detach(call).map_err(service_exception)?;
    Ok(serde_json::to_string(&reply).expect("wire types have only string keys"))
}

fn parse_request<T: DeserializeOwned>(request: &str) -> PyResult<T> {
    // Text that is not JSON becomes null, which the next step refuses.
    let json: serde_json::Value = serde_json::from_str(request).unwrap_or_default();
    serde_path_to_error::deserialize(json)
        .map_err(|error| PyValueError::new_err(format!("bad request: {error}")))
}

#[pymethods]
impl Client {
    #[new]
    fn new(url: &str, timeout: f64) -> PyResult<Self> {
        let client = tightknit_client::Client::new(url).map_err(service_exception)?;
        Ok(Self(client.with_timeout(parse_timeout(timeout)?)))
    }

    fn allocate(
        &self,
        py: Python<'_>,
        request: &str,
        idempotency_key: Option<&str>,
    ) -> PyResult<String> {
        let request: AllocationRequest = parse_request(request)?;
        call_for_json(py, || self.0.allocate(&request, idempotency_key))
    }

    fn dry_run(&self, py: Python<'_>, request: &str) -> PyResult<String> {
        let request: AllocationRequest = parse_request(request)?;
        call_for_json(py, || self.0.dry_run(&request))
    }

    fn queues(&self, py: Python<'_>) -> PyResult<String> {
        call_for_json(py, || self.0.queues())
    }

    fn usage(&self, py: Python<'_>, query: &str) -> PyResult<String> {
        let query: UsageQuery = parse_request(query)?;
        call_for_json(py, || self.0.usage(&query))
    }

    fn allocation(&self, py: Python<'_>, id: &str) -> PyResult<String> {
        call_for_json(py, || self.0.allocation(id))
    }

    fn allocations(&self, py: Python<'_>, cursor: Option<&str>) -> PyResult<String> {
        call_for_json(py, || self.0.allocations(cursor))
    }

    fn renew(&self, py: Python<'_>, id: &str) -> PyResult<String> {
        call_for_json(py, || self.0.renew(id))
    }

    fn release(&self, py: Python<'_>, id: &str) -> PyResult<()> {
        py.detach(|| self.0.release(id)).map_err(service_exception)
    }

    fn submit(
        &self,
        py: Python<'_>,
        request: &str,
        idempotency_key: Option<&str>,
    ) -> PyResult<String> {
        let request: JobRequest = parse_request(request)?;
        call_for_json(py, || self.0.submit(&request, idempotency_key))
    }

    fn job(&self, py: Python<'_>, id: &str) -> PyResult<String> {
        call_for_json(py, || self.0.job(id))
    }

    fn jobs(&self, py: Python<'_>, query: &str) -> PyResult<String> {
        let query: JobQuery = parse_request(query)?;
        if query.state == Some(JobState::Unknown) {
            let problem = "`state` must be queued, running, succeeded, failed or cancelled";
            return Err(PyValueError::new_err(problem));
        }
        call_for_json(py, || self.0.jobs(&query))
    }

    fn await_job_end(&self, py: Python<'_>, id: &str, seconds: u64) -> PyResult<String> {
        // The caller repeats the call itself, and handles signals in between.
        let client = self.0.clone().with_retry_time(Duration::ZERO);
        call_for_json(py, || client.await_job_end(id, Duration::from_secs(seconds)))
    }

    fn logs(&self, py: Python<'_>, id: &str, attempt: Option<usize>) -> PyResult<Vec<u8>> {
        py.detach(|| self.0.logs(id, attempt)).map_err(service_exception)
    }

    fn cancel(&self, py: Python<'_>, id: &str) -> PyResult<()> {
        py.detach(|| self.0.cancel(id)).map_err(service_exception)
    }

    fn set_priority(&self, py: Python<'_>, id: &str, priority: i32) -> PyResult<String> {
        let mut change = JobChange::default();
        change.priority = Some(priority);
        call_for_json(py, || self.0.change_job(id, &change))
    }
}
