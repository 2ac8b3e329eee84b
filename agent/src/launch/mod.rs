//! A process for each GPU of a container, from its start to the last trace of it.

mod capture;
mod job;
mod local;
mod notice;
mod process;
mod relay;
mod remains;
mod seats;
mod supervise;

pub use capture::{LaunchError, run_ranks};
pub use job::{Job, JobError, Venue};
pub use local::LocalGrant;
pub use remains::guard;
pub use supervise::Ending;

/// 128 random bits as text.
fn random_token() -> std::io::Result<String> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).map_err(std::io::Error::other)?;
    Ok(hex::encode(bytes))
}
