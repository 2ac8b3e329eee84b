//! A process for each GPU of a container, from its start to the last trace of it.

mod capture;
mod cleanup;
mod eligible;
mod local_grant;
mod local_run;
mod notice;
mod process;
mod rank_env;
mod relay;
mod remote_run;
mod retry;
mod supervise;
mod visible;

pub use capture::{LastOutput, LaunchError, run_ranks};
pub use cleanup::run_guard;
pub use eligible::{Eligibility, Exclusion};
pub use local_grant::LocalGrant;
pub use local_run::{GpuSource, LocalRun, request_for};
pub(crate) use process::die_with_parent;
pub(crate) use relay::LINE_PATIENCE_MS;
pub use remote_run::{RemoteFailure, run_remotely};
pub use supervise::Ending;
pub use visible::VisibleGpus;
