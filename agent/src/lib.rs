//! A node's side of Tightknit: watching its GPUs' health, and starting and checking a grant's ranks.
//!
//! Which GPUs they get is the scheduler's decision, and what they do is `tightknit-collectives`.

mod exercise;
pub mod health;
mod launch;

pub use exercise::{RankReport, bench, sweep, verify_allreduce};
pub use launch::{Ending, Job, JobError, LaunchError, LocalGrant, Venue, guard, run_ranks};
