//! Arrays as `_arrays.py` describes them.
#![allow(unsafe_code)]

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use tightknit_collectives::{DataType, Location, RawTensor};

use crate::errors::{named, raised};

/// The address, the length, the type, and for GPU memory the stream.
#[derive(FromPyObject)]
pub struct Described(usize, usize, PyBackedStr, Option<usize>);

impl Described {
    pub fn tensor(&self) -> PyResult<RawTensor> {
        let Self(address, len, data_type, stream) = self;
        let (data_type, location) = (
            named("type", DataType::ALL, data_type)?,
            stream.map_or(Location::Host, Location::GpuStream),
        );
        // SAFETY: the Python caller holds the array during the call, and has checked that it is
        // contiguous, writable if it is an output, and apart from the other array.
        unsafe { RawTensor::new(*address as *mut _, *len, data_type, location) }.map_err(raised)
    }
}
