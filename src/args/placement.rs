//! The flags that say which set of GPUs a job gets on its node.

use tightknit_scheduler::{Policy, Require};

#[derive(clap::Args)]
pub struct PlacementArgs {
    /// Take the best-connected GPUs, or the worst-connected
    #[arg(long, value_enum, ignore_case = true, default_value_t = PolicyArg::Pack)]
    policy: PolicyArg,
    /// Refuse any set that does not meet this condition
    #[arg(long, value_enum, ignore_case = true)]
    require: Option<RequireArg>,
}

impl PlacementArgs {
    pub fn policy(&self) -> Policy {
        match self.policy {
            PolicyArg::Pack => Policy::Pack,
            PolicyArg::Spread => Policy::Spread,
        }
    }

    pub fn require(&self) -> Option<Require> {
        self.require.map(|require| match require {
            RequireArg::Nvlink => Require::Nvlink,
            RequireArg::Socket => Require::Socket,
        })
    }
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum PolicyArg {
    /// The set with the lowest link cost
    Pack,
    /// The set with the highest link cost
    Spread,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum RequireArg {
    /// The set is connected over NVLink
    Nvlink,
    /// No pair's link crosses CPU sockets
    Socket,
}
