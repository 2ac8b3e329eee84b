//! The pure core: nodes, domains, queues, allocations and leases.
//!
//! [`Cluster::decide`] turns a [`Command`] into [`Event`]s without changing anything, and
//! [`Cluster::apply`] changes the state by one event. [`Cluster::handle`] is the one loop around
//! both, which the service, the simulator and the tests all run. Its caller makes the events
//! durable before it tells anyone.
//!
//! Time is a [`Duration`](std::time::Duration) since an instant that stays fixed across restarts.
//!
//! # Layers
//!
//! Each layer uses only those below it.
//!
//! | Module | Its job |
//! |---|---|
//! | `handle`, `decide`, `apply`, `check` | Commands and events on the [`Cluster`] of `state` |
//! | `idle` | GPUs that are held but do no work |
//! | `explain` | Typed reasons, and their wording |
//! | `admission` | Who is next: the pending queue, quotas, reservations and preemption |
//! | `placement` | Where a request fits best |
//! | `model` | The data: specs, allocations, nodes and queues |
//! | [`resources`](crate::resources) | What of a node is free |
//!
//! # The way of one allocation
//!
//! 1. [`Command::Allocate`] reaches `decide::allocations`, which checks the spec.
//! 2. `admission::grant` checks the limits, and whether the newcomer may use reserved GPUs.
//! 3. `placement` finds the best nodes, and each node's solver the best GPUs.
//! 4. The result is one [`Event::Allocation`]: granted, or else queued. A request that cannot wait
//!    gets a [`Refusal`] from `explain` instead.
//! 5. After this and each later command, the scheduling cycle in `admission::cycle` sees whether a
//!    queued allocation can be granted. If none can, `admission::preemption` searches for victims.
//!
//! # Recovery
//!
//! Apply the last stored event of the queues, the domains, each node, its settings and its health,
//! and then of each allocation. Then call [`Cluster::check`], and handle [`Command::Postpone`] with
//! the downtime, and [`Command::Resume`]. Nothing is placed again, so a new version cannot move a
//! running job.
//!
//! Apply each queue's last [`Event::RecentUsage`] after the queues and before the allocations.

mod admission;
mod apply;
mod check;
mod command;
mod decide;
mod event;
mod explain;
mod handle;
mod idle;
mod measured;
mod model;
mod multiset;
mod placement;
mod room_tree;
mod state;
mod timers;
mod words;

pub use admission::{ModelLimit, QueueStatus};
pub use check::BrokenInvariant;
pub use command::{Command, TimeLeft};
pub use event::{Event, OpaquePlanChange};
pub use explain::{ExplainedRunnerUp, PlacementExplanation, WaitExplanation};
pub use model::{
    Agent, Allocation, AllocationId, AllocationSpec, BookedSlice, Bottleneck, Cause, Conditions,
    Container, Cost, ExternalGang, HandoverObstacle, Health, InstanceStatus, Level, LostOn, Member,
    MigHealth, MigReport, NodeAdmission, NodeCapacity, NodeFilter, NodeName, NodeSettings,
    NodeStatus, Notice, Owner, PlacementInfo, Preemption, Queues, RecentUsage, Refusal, Report,
    RunnerUp, State, Tenant,
};
pub use model::{AllocationUtilization, GpuUtilization, IdleGpus, Interruption, NodeUtilization};
#[doc(hidden)]
pub use model::{MAX_CONTAINERS, MAX_LABELS};
pub use model::{Measurement, PairSpeed, SlowLinks, SlowNode, SlowNodes, Speed};
pub use state::Cluster;
pub use words::{counted, listed};

// For the jobs, which lie above the allocations.
pub(crate) use model::{check_text, millis};

// For the simulator, which puts other rules of placement in the place of ours.
pub(crate) use model::{MAX_MODELS, MAX_NODES, Node, NodeId, gpus_by_node};
pub(crate) use placement::{Access, Chooser, DomainId, Inventory, NodeCount, NodeQuery};
