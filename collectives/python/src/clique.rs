//! Joining, and the operations on arrays.

use std::collections::HashMap;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use tightknit_collectives::{self as native, Collective, JoinOptions, ReduceOp};

use crate::arguments::{parse_choice, parse_timeout};
use crate::errors::{clique_exception, is_interrupted, run_detached};
use crate::keyed::{Commands, Context};
use crate::slot::Slot;
use crate::tensor::ArrayMemory;

/// A clique, with copies of its fixed properties, which can thus be read during another thread's
/// call.
#[pyclass(frozen, module = "tightknit._native")]
pub struct Clique {
    clique: Slot<native::Clique>,
    #[pyo3(get)]
    rank: usize,
    #[pyo3(get)]
    size: usize,
    #[pyo3(get)]
    generation: u64,
    #[pyo3(get)]
    transport: String,
    #[pyo3(get)]
    description: String,
    #[pyo3(get)]
    device: Option<usize>,
    #[pyo3(get)]
    nccl_id: Option<Vec<u8>>,
    /// A context from which to make others without borrowing the clique.
    any_context: native::Context,
}

impl From<native::Clique> for Clique {
    fn from(clique: native::Clique) -> Self {
        Self {
            rank: clique.rank(),
            size: clique.size(),
            generation: clique.generation(),
            transport: clique.transport().to_string(),
            description: clique.to_string(),
            device: clique.gpu_ordinal(),
            nccl_id: clique.nccl_id().map(|id| id.as_bytes().to_vec()),
            any_context: clique.context(""),
            clique: Slot::new("clique", clique),
        }
    }
}

#[pymethods]
impl Clique {
    #[new]
    fn join(py: Python<'_>, variables: HashMap<String, String>) -> PyResult<Self> {
        let options = JoinOptions::from_variables(|name| variables.get(name).cloned())
            .map_err(clique_exception)?;
        let options = options.with_interrupt(is_interrupted);
        let clique = run_detached(py, || native::Clique::join(&options))?;
        Ok(clique.into())
    }

    fn rejoin(&self, py: Python<'_>) -> PyResult<Self> {
        let clique = run_detached(py, || self.clique.take()?.rejoin())?;
        Ok(clique.into())
    }

    /// Leaves the clique. Does nothing if it is closed, or if another thread is in a call.
    fn close(&self, py: Python<'_>) {
        py.detach(|| drop(self.clique.take()));
    }

    fn set_timeout(&self, py: Python<'_>, timeout: f64) -> PyResult<()> {
        let timeout = parse_timeout(timeout)?;
        self.clique.with(py, |clique| {
            clique.set_timeout(timeout);
            Ok(())
        })
    }

    fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
        self.clique.with(py, native::Clique::synchronize)
    }

    fn run(
        &self,
        py: Python<'_>,
        name: &str,
        op: &str,
        root: usize,
        input: Option<ArrayMemory>,
        output: ArrayMemory,
    ) -> PyResult<()> {
        let op = parse_choice("operator", ReduceOp::ALL, op)?;
        let collective = match name {
            "allreduce" => Collective::Allreduce(op),
            "reduce" => Collective::Reduce(op, root),
            "broadcast" => Collective::Broadcast(root),
            "allgather" => Collective::Allgather,
            "gather" => Collective::Gather(root),
            "scatter" => Collective::Scatter(root),
            "reduce_scatter" => Collective::ReduceScatter(op),
            "all_to_all" => Collective::AllToAll,
            _ => return Err(PyValueError::new_err(format!("{name:?} is no collective"))),
        };
        let input = input.map(|input| input.to_tensor()).transpose()?;
        let mut output = output.to_tensor()?;
        self.clique.with(py, |clique| match &input {
            Some(input) => clique.run_into(collective, input, &mut output),
            None => clique.run(collective, &mut output),
        })
    }

    fn send(&self, py: Python<'_>, data: ArrayMemory, to: usize) -> PyResult<()> {
        let data = data.to_tensor()?;
        self.clique.with(py, |clique| clique.send(&data, to))
    }

    fn receive(&self, py: Python<'_>, data: ArrayMemory, source: usize) -> PyResult<()> {
        let mut data = data.to_tensor()?;
        self.clique.with(py, |clique| clique.receive(&mut data, source))
    }

    fn send_receive(
        &self,
        py: Python<'_>,
        input: ArrayMemory,
        to: usize,
        output: ArrayMemory,
        source: usize,
    ) -> PyResult<()> {
        let input = input.to_tensor()?;
        let mut output = output.to_tensor()?;
        self.clique.with(py, |clique| clique.send_receive(&input, to, &mut output, source))
    }

    fn context(&self, name: &str) -> Context {
        Context(self.any_context.renamed(name))
    }

    fn commands(&self, py: Python<'_>) -> PyResult<Commands> {
        let commands = self.clique.with(py, |clique| clique.commands())?;
        Ok(Commands(Slot::new("queue of commands", commands)))
    }
}
