//! A process for each GPU of a container, from its start to the last trace of it.

mod capture;
mod eligible;
mod error;
mod job;
mod local;
mod locks;
mod notice;
mod process;
mod relay;
mod remains;
mod remote;
mod seats;
mod supervise;
mod visible;

pub use capture::{LastOutput, LaunchError, run_ranks};
pub use eligible::{Eligibility, Exclusion};
pub use error::JobError;
pub use job::{Job, Venue, request_for};
pub use local::LocalGrant;
pub(crate) use locks::locked_gpus;
pub(crate) use process::die_with_parent;
pub(crate) use relay::LINE_PATIENCE_MS;
pub use remains::guard;
pub use remote::{RemoteFailure, run_remotely};
pub use supervise::Ending;
pub use visible::VisibleGpus;
