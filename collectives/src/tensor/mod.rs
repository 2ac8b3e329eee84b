//! What operations on tensors are called with, and what they mean.

mod call;
mod collective;
mod memory;

pub use collective::Collective;
pub use memory::{Location, RawTensor, Tensor};

pub(crate) use call::{Action, Call};
pub(crate) use memory::{GpuSpan, Memory, Place, View};
