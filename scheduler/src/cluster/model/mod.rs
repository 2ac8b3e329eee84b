//! The data of the core: requests, allocations, nodes, their owners, and the settings of queues.
//!
//! Nothing here decides anything. Most of these types are stored as JSON just as they are, so
//! a field's or variant's serde name must never change, and a new field needs a default.
//!
//! - An [`AllocationSpec`] is what a user asks for. An [`Allocation`] is a spec and what came of
//!   it: its [`State`], its [`Container`]s, and its [`PlacementInfo`].
//! - A node is its topology, its [`NodeSettings`] from an operator, and its [`Health`] from an
//!   agent. Its [`Owner`] is who hands out its GPUs.
//! - [`Queues`] is the operator's tree of queues. [`RecentUsage`] is what one of them has used.
//! - A [`Refusal`] is why a command changed nothing.

mod allocation;
mod allocation_table;
mod capacity_scheduler;
mod conditions;
mod external_gang;
mod health;
mod integer;
mod limits;
mod measurement;
mod mig_health;
mod names;
mod node;
mod node_settings;
mod node_status;
mod owner;
mod placement_info;
mod preemption;
mod queue_file;
mod queues;
mod recent_usage;
mod refusal;
mod sharded_map;
mod shared_filters;
mod spec;
mod state;
mod text;
mod utilization;

pub(crate) use allocation::millis;
pub use allocation::{Allocation, Cause, Interruption, Notice};
pub(super) use allocation_table::AllocationTable;
pub(super) use conditions::is_of_model;
pub use conditions::{Conditions, Level};
pub use external_gang::{ExternalGang, Member, NodeCapacity, NodeFilter};
pub(super) use health::{AGENT_TIMEOUT, Launcher};
pub use health::{Agent, Health, Report};
pub use limits::{MAX_CONTAINERS, MAX_LABELS};
pub(super) use limits::{MAX_DOMAIN_DEPTH, MAX_PENDING, MAX_QUEUE_DEPTH};
pub(crate) use limits::{MAX_MODELS, MAX_NODES};
pub(crate) use measurement::Measured;
pub use measurement::{Measurement, PairSpeed, SlowLinks, SlowNode, SlowNodes, Speed};
pub use mig_health::{MigHealth, MigReport};
pub use names::{AllocationId, NodeName};
pub(super) use node::{Closure, Holder, Model};
pub(crate) use node::{Node, NodeId};
pub use node_settings::{NodeAdmission, NodeSettings};
pub use node_status::{InstanceStatus, NodeStatus};
pub use owner::{Owner, Tenant};
pub(crate) use placement_info::gpus_by_node;
pub use placement_info::{
    BookedSlice, Bottleneck, Container, Cost, LostOn, PlacementInfo, RunnerUp,
};
pub use preemption::Preemption;
pub use queues::Queues;
pub(super) use queues::{Amount, DEFAULT_QUEUE, QueueSettings};
pub use recent_usage::RecentUsage;
pub use refusal::{HandoverObstacle, Refusal};
pub(super) use shared_filters::SharedFilters;
pub use spec::AllocationSpec;
pub use state::State;
pub(crate) use text::check_text;
pub use utilization::{AllocationUtilization, GpuUtilization, IdleGpus, NodeUtilization};
