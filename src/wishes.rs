//! The flags by which a job chooses among sets.

use tightknit_scheduler::{Policy, Require};

/// What a job may ask of its set.
#[derive(clap::Args)]
pub struct Wishes {
    /// Which end of the cost scale to take
    #[arg(long, value_enum, ignore_case = true, default_value_t = PolicyArg::Pack)]
    policy: PolicyArg,
    /// Refuse any set without this
    #[arg(long, value_enum, ignore_case = true)]
    require: Option<RequireArg>,
}

impl Wishes {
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
    /// The cheapest set
    Pack,
    /// The costliest set
    Spread,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum RequireArg {
    /// The set is connected over NVLink
    Nvlink,
    /// No pair's link crosses CPU sockets
    Socket,
}
