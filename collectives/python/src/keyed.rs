//! Objects and commands, which Python has pickled.

use pyo3::prelude::*;
use serde_bytes::ByteBuf;
use tightknit_collectives::{self as native, BatchPlan, DataType, ReduceOp, Route};

use crate::arguments::{parse_choice, parse_timeout};
use crate::batch::{self, Batch, Source};
use crate::errors::{clique_exception, run_detached};
use crate::slot::Slot;

const ROUTES: &[Route] = &[Route::Chain, Route::Tree];

/// Makes serde encode each object as one string of bytes, and not as a list of numbers.
fn to_byte_bufs(objects: Vec<Vec<u8>>) -> Vec<ByteBuf> {
    objects.into_iter().map(ByteBuf::from).collect()
}

fn from_byte_bufs(lists: Vec<Vec<ByteBuf>>) -> Vec<Vec<Vec<u8>>> {
    lists.into_iter().map(|list| list.into_iter().map(ByteBuf::into_vec).collect()).collect()
}

#[pyclass(frozen, module = "tightknit._native")]
pub struct Context(pub native::Context);

#[pymethods]
impl Context {
    fn barrier(&self, py: Python<'_>, name: &str, ok: bool) -> PyResult<bool> {
        run_detached(py, || self.0.barrier(name, ok))
    }

    fn gather(
        &self,
        py: Python<'_>,
        name: &str,
        objects: Vec<Vec<u8>>,
        root: usize,
    ) -> PyResult<Option<Vec<Vec<Vec<u8>>>>> {
        run_detached(py, || {
            Ok(self.0.gather(name, &to_byte_bufs(objects), root)?.map(from_byte_bufs))
        })
    }

    fn allgather(
        &self,
        py: Python<'_>,
        name: &str,
        objects: Vec<Vec<u8>>,
    ) -> PyResult<Vec<Vec<Vec<u8>>>> {
        run_detached(py, || self.0.allgather(name, &to_byte_bufs(objects)).map(from_byte_bufs))
    }

    fn send_broadcast(
        &self,
        py: Python<'_>,
        name: &str,
        object: &[u8],
        route: &str,
    ) -> PyResult<()> {
        let route = parse_choice("route", ROUTES, route)?;
        run_detached(py, || self.0.send_broadcast(name, serde_bytes::Bytes::new(object), route))
    }

    fn broadcast(
        &self,
        py: Python<'_>,
        name: &str,
        object: Option<Vec<u8>>,
        root: usize,
        route: &str,
    ) -> PyResult<Vec<u8>> {
        let route = parse_choice("route", ROUTES, route)?;
        run_detached(py, || {
            self.0.broadcast(name, object.map(ByteBuf::from), root, route).map(ByteBuf::into_vec)
        })
    }

    fn batch_allreduce(
        &self,
        name: &str,
        shape: (usize, usize, usize),
        data_type: &str,
        op: &str,
    ) -> PyResult<(Batch, Vec<Source>)> {
        let (sources, targets, len) = shape;
        let op = parse_choice("operator", ReduceOp::ALL, op)?;
        let data_type = parse_choice("type", DataType::ALL, data_type)?;
        let plan = BatchPlan::new(sources, targets, len, op);
        batch::start(&self.0, name, plan, data_type).map_err(clique_exception)
    }
}

#[pyclass(frozen, module = "tightknit._native")]
pub struct Commands(pub Slot<native::Commands<ByteBuf>>);

#[pymethods]
impl Commands {
    fn send(&self, py: Python<'_>, command: Vec<u8>) -> PyResult<()> {
        self.0.with(py, |commands| commands.send(&command.into()))
    }

    fn receive(&self, py: Python<'_>) -> PyResult<Vec<u8>> {
        self.0.with(py, |commands| commands.receive().map(ByteBuf::into_vec))
    }

    fn poll(&self, py: Python<'_>, timeout: f64) -> PyResult<Option<Vec<u8>>> {
        let patience = parse_timeout(timeout)?;
        self.0.with(py, |commands| Ok(commands.poll(patience)?.map(ByteBuf::into_vec)))
    }
}
