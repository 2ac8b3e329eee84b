//! Objects and commands, which Python has pickled.

use pyo3::prelude::*;
use serde_bytes::ByteBuf;
use tightknit_collectives::{self as native, BatchPlan, DataType, ReduceOp, Route};

use crate::Slot;
use crate::batch::{self, Batch, Source};
use crate::errors::{named, raised, seconds, waiting};

const ROUTES: &[Route] = &[Route::Chain, Route::Tree];

fn wrapped(objects: Vec<Vec<u8>>) -> Vec<ByteBuf> {
    objects.into_iter().map(ByteBuf::from).collect()
}

fn unwrapped(lists: Vec<Vec<ByteBuf>>) -> Vec<Vec<Vec<u8>>> {
    lists.into_iter().map(|list| list.into_iter().map(ByteBuf::into_vec).collect()).collect()
}

#[pyclass(frozen, module = "tightknit._native")]
pub struct Context(pub native::Context);

#[pymethods]
impl Context {
    fn barrier(&self, py: Python<'_>, name: &str, ok: bool) -> PyResult<bool> {
        waiting(py, || self.0.barrier(name, ok))
    }

    fn gather(
        &self,
        py: Python<'_>,
        name: &str,
        objects: Vec<Vec<u8>>,
        root: usize,
    ) -> PyResult<Option<Vec<Vec<Vec<u8>>>>> {
        waiting(py, || Ok(self.0.gather(name, &wrapped(objects), root)?.map(unwrapped)))
    }

    fn allgather(
        &self,
        py: Python<'_>,
        name: &str,
        objects: Vec<Vec<u8>>,
    ) -> PyResult<Vec<Vec<Vec<u8>>>> {
        waiting(py, || self.0.allgather(name, &wrapped(objects)).map(unwrapped))
    }

    fn send_broadcast(
        &self,
        py: Python<'_>,
        name: &str,
        object: &[u8],
        route: &str,
    ) -> PyResult<()> {
        let route = named("route", ROUTES, route)?;
        waiting(py, || self.0.send_broadcast(name, serde_bytes::Bytes::new(object), route))
    }

    fn broadcast(
        &self,
        py: Python<'_>,
        name: &str,
        object: Option<Vec<u8>>,
        root: usize,
        route: &str,
    ) -> PyResult<Vec<u8>> {
        let route = named("route", ROUTES, route)?;
        waiting(py, || {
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
        let plan = BatchPlan::new(shape.0, shape.1, shape.2, named("operator", ReduceOp::ALL, op)?);
        batch::start(&self.0, name, plan, named("type", DataType::ALL, data_type)?).map_err(raised)
    }
}

#[pyclass(frozen, module = "tightknit._native")]
pub struct Commands(pub(crate) Slot<native::Commands<ByteBuf>>);

#[pymethods]
impl Commands {
    fn send(&self, py: Python<'_>, command: Vec<u8>) -> PyResult<()> {
        self.0.with(py, |commands| commands.send(&command.into()))
    }

    fn receive(&self, py: Python<'_>) -> PyResult<Vec<u8>> {
        self.0.with(py, |commands| commands.receive().map(ByteBuf::into_vec))
    }

    fn poll(&self, py: Python<'_>, timeout: f64) -> PyResult<Option<Vec<u8>>> {
        let patience = seconds(timeout)?;
        self.0.with(py, |commands| Ok(commands.poll(patience)?.map(ByteBuf::into_vec)))
    }
}
