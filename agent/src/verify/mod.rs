//! Checks a clique with operations whose right result every rank can work out for itself.

mod allreduce;
mod case;
mod objects;
mod sweep;
mod tensors;

pub use allreduce::{RankReport, verify_allreduce};
pub(crate) use case::PreparedOperation;
pub(crate) use objects::{ListLength, ObjectCase};
pub use sweep::{SweepReport, verify_all_operations};
pub(crate) use tensors::TensorCase;
