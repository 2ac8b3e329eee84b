//! Groups of flags that several commands share. A command's own flags are beside its code.

mod address;
mod duration;
mod health;
mod job;
mod node;
mod placement;
mod request;
mod resources;
mod service;
mod storage;
mod timestamp;
mod topology;

pub use address::parse_address;
pub use duration::parse_seconds;
pub use health::HealthArgs;
pub use job::{CommandArgs, Export, PerArg};
pub use node::{GpuArgs, NodeNameArg};
pub use placement::PlacementArgs;
pub use request::{CONDITION_HELP, RequestArgs};
pub use service::{AccessArgs, ServiceArgs};
pub use storage::StorageArgs;
pub use timestamp::{TIME_HELP, format_span, format_time, now_ms, parse_time};
pub use topology::{DomainLabelsArg, TopologyArgs, TopologyInput, WeightsArg};
