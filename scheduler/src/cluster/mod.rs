//! The pure core: nodes, domains, queues, allocations and leases.
//!
//! [`Cluster::decide`] turns a command into events without changing anything, and
//! [`Cluster::apply`] changes the state by one event. After any command, [`Command::Serve`] is
//! decided and applied until it gives no more events. [`Cluster::handle`] does all of that. The
//! caller makes the events durable before it tells anyone.
//!
//! To recover, apply the last stored event of the queues, the domains, each node, its settings and health,
//! then of each allocation, and handle [`Command::Resume`]. Nothing is placed again, so a new
//! version cannot move a running job.
//!
//! Time is a [`Duration`](std::time::Duration) since an instant that stays fixed across restarts.
//!
//! `placing` finds where a demand fits, `queues` what each queue may have, and `serving` who is next.

mod account;
mod aliases; // TEMPORARY-ALIAS
mod allocation;
mod apply;
mod check;
mod command;
mod decide;
mod demand;
mod ending;
mod grant;
mod health;
pub(crate) mod names;
pub(crate) mod node;
mod owners;
pub(crate) mod placing;
mod queues;
mod reasons;
mod refusal;
mod serving;
mod state;
mod timers;

pub use account::{ExplainedRunnerUp, PlacementExplanation};
pub use aliases::*; // TEMPORARY-ALIAS
pub use allocation::{
    Allocation, Cause, Container, LostOn, Notice, PlacementInfo, RunnerUp, State,
};
pub(crate) use apply::by_node;
pub use check::BrokenInvariant;
pub use command::{Command, Event, Plan};
pub(crate) use decide::{MAX_MODELS, MAX_NODES};
pub use demand::{AllocationSpec, Conditions, Level};
pub use health::{Agent, Health, Report};
pub use names::{AllocationId, NodeName};
pub use node::{NodeAdmission, NodeSettings, NodeStatus};
pub use owners::{ExternalGang, Member, NodeCapacity, NodeFilter, Owner, Tenant};
pub use queues::{QueueStatus, Queues};
pub use reasons::WaitExplanation;
pub use refusal::Refusal;
pub use state::Cluster;
