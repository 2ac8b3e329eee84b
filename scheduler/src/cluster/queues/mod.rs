//! The tree of queues: `settings` as an operator writes it, and `shares` as it is used.

mod settings;
mod shares;

pub(super) use settings::DEFAULT_QUEUE;
pub use settings::Queues;
pub use shares::QueueStatus;
pub(super) use shares::{QueueId, Shares, User};
