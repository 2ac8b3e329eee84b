//! What the ranks of a measurement do. `tightknit_scheduler::measure` plans and judges the tests.

mod check;
mod timing;

pub use check::{SlowNode, check_nodes};
pub use timing::{time_allreduce, time_pairs};
