//! Arrays as `_arrays.py` describes them.
#![allow(unsafe_code)]

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use tightknit_collectives::{DataType, Location, RawTensor};

use crate::arguments::parse_choice;
use crate::errors::clique_exception;

/// The tuple `Memory` of `_arrays.py`: the address, the length, the type, and for GPU memory the
/// stream. It is read by position, which is faster than by name.
#[derive(FromPyObject)]
pub struct ArrayMemory(usize, usize, PyBackedStr, Option<usize>);

impl ArrayMemory {
    pub fn to_tensor(&self) -> PyResult<RawTensor> {
        let Self(address, len, data_type, stream) = self;
        let data_type = parse_choice("type", DataType::ALL, data_type)?;
        let location = stream.map_or(Location::Host, Location::GpuStream);
        // SAFETY: the Python caller holds the array during the call, and has checked that it is
        // contiguous, writable if it is an output, and apart from the other array.
        let tensor = unsafe { RawTensor::new(*address as *mut _, *len, data_type, location) };
        tensor.map_err(clique_exception)
    }
}
