//! The requests and replies of the Tightknit service, and a blocking client for the service.
//!
//! Requests that people write refuse unknown fields, so that a typo is an error. Replies, and what
//! agents send, ignore them, so that programs of different versions work together.
//!
//! The feature `topology`, on by default, adds the calls that send or receive a node's topology.
//!
//! ```no_run
//! use tightknit_client::{AllocationRequest, Client};
//!
//! let client = Client::new("http://127.0.0.1:7450")?;
//! let allocation = client.allocate(&AllocationRequest::new(4), Some("job-17"))?;
//! println!("{:?}", allocation.containers[0].gpus);
//! client.release(&allocation.id)?;
//! # Ok::<(), tightknit_client::Error>(())
//! ```

mod access;
mod agent;
mod allocation;
mod call;
mod capabilities;
mod clique;
mod condition_words;
mod conditions;
mod decimal;
pub mod env;
mod error;
mod event;
mod event_kind;
mod finding;
mod job;
mod job_calls;
mod launch;
mod measure;
mod node;
mod owner;
mod problem;
mod queue;
mod relay;
mod rest;
mod retry;
mod task;
mod token;
mod transport;
mod usage;

pub use access::Access;
pub use agent::Fault;
#[doc(hidden)]
pub use agent::{GpuUtilization, Report, TaskOveruse, Work};
pub use allocation::{
    Allocation, AllocationPage, AllocationRequest, Bottleneck, Container, Policy, Preemption,
    RunnerUp, State, Victim,
};
pub use clique::{JoinReply, JoinRequest, Offer};
pub use conditions::{Conditions, Level, Require};
pub use decimal::Decimal;
pub use error::Error;
pub use event::{Audit, AuditQuery, AuditTotals, Event, EventPage, Holding, Tenure};
pub use finding::{FindingPage, NodeFinding};
pub use job::{
    ArrayStatus, Attempt, AttemptEnd, Job, JobChange, JobPage, JobQuery, JobRequest, JobState,
    Overuse, Per,
};
#[doc(hidden)]
pub use launch::{Chunk, Exit, Launch, Output, Outputs, Taken};
pub use measure::{
    Figure, MeasureRequest, MeasuredNode, MeasuredRack, MeasuredTest, Measurement, NodeSpeeds,
    Speed, Verdict,
};
#[doc(hidden)]
pub use measure::{TestReport, TestResult};
pub use node::{
    LoadedDomains, MigInstance, Node, NodeChange, NodePage, NodeState, RegisteredNode, SlicedGpu,
};
#[doc(hidden)]
pub use owner::{GangRequest, Room};
pub use owner::{Owner, Pod, Tenant};
pub use problem::Problem;
pub use queue::{ModelLimit, Queue, QueueList, QueueUsage, UserUsage};
#[doc(hidden)]
pub use relay::{LogBatch, LogEvent, LogOrder, LogRequest, TerminalInput};
pub use rest::Client;
#[doc(hidden)]
pub use task::{JobTask, Task, TaskExit, TaskOptions};
pub use usage::{Usage, UsageGrouping, UsagePage, UsagePoint, UsageQuery, UsageStep};

/// What the project's other crates share with this one. It is no part of the public interface.
#[doc(hidden)]
pub mod shared {
    pub use crate::access::{key_pair, read_credentials};
    pub use crate::capabilities::Capabilities;
    pub use crate::condition_words::conditions;
    pub use crate::event_kind::EventKind;
    pub use crate::launch::StrictLaunch;
    pub use crate::relay::OpenLine;
    pub use crate::rest::all_pages;
    pub use crate::retry::{Backoff, retry_transient};
    pub use crate::token::random_token;
    pub use crate::transport::was_not_sent;
}
