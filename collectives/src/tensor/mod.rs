//! Operations on tensors: what they are called with, and what they mean.

mod buffer;
mod call;
mod collective;
mod memory;
mod operations;

pub use buffer::Buffer;
pub use collective::Collective;
pub use memory::{Location, RawTensor, Tensor};

pub(crate) use call::{Action, Call};
pub(crate) use memory::{GpuSpan, Place};
