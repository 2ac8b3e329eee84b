//! Replays jobs on the real core and a virtual clock, under our placement rule or another's.
//!
//! Every rule has the same pending queue, reservation and backfill, so only the choice of GPUs
//! differs.
//!
//! ```
//! use tightknit_scheduler::simulation::{Fleet, Machines, Rule, Simulation, Synthetic};
//!
//! let fleet = Fleet::uniform("mesh", 4, &Machines::default())?;
//! let jobs = Synthetic::new(200, 7).jobs(&fleet);
//! let outcome = Simulation::new(&fleet, &jobs).run(Rule::Tightknit, |_| {});
//! assert_eq!(outcome.placed, 200);
//! # Ok::<(), tightknit_scheduler::simulation::TraceError>(())
//! ```

mod baselines;
mod machines;
mod outcome;
pub mod peers;
mod replay;
mod synthetic;
mod trace;

pub use baselines::Rule;
pub use machines::Machines;
pub use outcome::{Outcome, Sample, Waits};
pub use replay::Simulation;
pub use synthetic::{JobSize, Synthetic};
pub use trace::{Fleet, Jobs, MAX_TRACE_BYTES, TraceError};
