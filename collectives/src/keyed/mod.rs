//! Host operations that are matched by key, not by order: objects, commands and batches.
//!
//! Their messages travel on the control plane.

mod batch;
mod batch_combiner;
mod batch_source;
mod commands;
mod context;
mod encoding;
mod operation;
mod partial;

pub use batch::{Batch, BatchPlan};
pub use batch_source::Source;
pub use commands::Commands;
pub use context::{Context, Route};
