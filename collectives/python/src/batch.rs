//! Batches, whose element type is known only at run time.

use pyo3::prelude::*;
use tightknit_collectives::{BatchPlan, Context, DataType, Element, Error, RawTensor, bf16, f16};

use crate::errors::run_detached;
use crate::slot::Slot;
use crate::tensor::ArrayMemory;

/// Each target's number, and the bytes of its result.
type Results = Vec<(usize, Vec<u8>)>;

#[pyclass(frozen, module = "tightknit._native")]
pub struct Batch(Slot<Box<dyn AnyBatch>>);

#[pyclass(frozen, module = "tightknit._native")]
pub struct Source {
    #[pyo3(get)]
    number: usize,
    source: Slot<Box<dyn AnySource>>,
}

/// A batch of any element type.
trait AnyBatch: Send {
    fn results(self: Box<Self>) -> Result<Results, Error>;
}

impl<T: Element> AnyBatch for tightknit_collectives::Batch<T> {
    fn results(self: Box<Self>) -> Result<Results, Error> {
        let mut results = Vec::new();
        for (target, values) in Self::results(*self)? {
            results.push((target, bytemuck::cast_slice(&values).to_vec()));
        }
        Ok(results)
    }
}

/// A source of any element type.
trait AnySource: Send {
    fn send(&mut self, message: &RawTensor) -> Result<(), Error>;
    fn finish(self: Box<Self>);
}

impl<T: Element> AnySource for tightknit_collectives::Source<T> {
    fn send(&mut self, message: &RawTensor) -> Result<(), Error> {
        Self::send(self, message)
    }

    fn finish(self: Box<Self>) {
        Self::finish(*self);
    }
}

pub fn start(
    context: &Context,
    name: &str,
    plan: BatchPlan,
    data_type: DataType,
) -> Result<(Batch, Vec<Source>), Error> {
    match data_type {
        DataType::F16 => start_with::<f16>(context, name, plan),
        DataType::Bf16 => start_with::<bf16>(context, name, plan),
        DataType::F32 => start_with::<f32>(context, name, plan),
        DataType::F64 => start_with::<f64>(context, name, plan),
        DataType::I32 => start_with::<i32>(context, name, plan),
        DataType::I64 => start_with::<i64>(context, name, plan),
        DataType::U8 => start_with::<u8>(context, name, plan),
        other => Err(Error::Argument(format!("a batch cannot have {other} values"))),
    }
}

fn start_with<T: Element>(
    context: &Context,
    name: &str,
    plan: BatchPlan,
) -> Result<(Batch, Vec<Source>), Error> {
    let (batch, sources) = context.batch_allreduce::<T>(name, plan)?;
    let sources = sources.into_iter().map(|source| Source {
        number: source.number(),
        source: Slot::new("source", Box::new(source)),
    });
    Ok((Batch(Slot::new("batch", Box::new(batch))), sources.collect()))
}

#[pymethods]
impl Batch {
    fn results(&self, py: Python<'_>) -> PyResult<Results> {
        run_detached(py, || self.0.take()?.results())
    }
}

#[pymethods]
impl Source {
    fn send(&self, py: Python<'_>, message: ArrayMemory) -> PyResult<()> {
        let message = message.to_tensor()?;
        self.source.with(py, |source| source.send(&message))
    }

    fn finish(&self, py: Python<'_>) -> PyResult<()> {
        run_detached(py, || {
            self.source.take()?.finish();
            Ok(())
        })
    }
}
