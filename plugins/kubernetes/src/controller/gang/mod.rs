//! Gangs: asks the service for their allocations, starts their pods together, and ends them whole.
//!
//! A single pod in a queue is handled as a gang of one that is not pinned and gets no variables.
//! Start with `reconcile`, which is the loop.
//!
//! 1. The webhook gates each new pod. `request` groups the gated pods into gangs, one for each
//!    `replica` of a workload. `jobs` reads what only their Jobs know.
//! 2. `node_capacity` counts how many of a gang's pods fit on each node. The service gets that with
//!    the request, and again whenever it changes while the gang is queued.
//! 3. `table` follows each allocation, and `state` its pods. `next_action` decides from both.
//! 4. On a grant, `start` pins each pod to its node, gives it its `variables`, and lifts the gates.
//!    kube-scheduler then binds the pods, and each kubelet chooses their GPUs. A pod with claims
//!    has one more gate, which `dra` lifts once it has pinned the booked GPUs.
//! 5. When the pods have ended or been deleted, the allocation is released.
//!
//! While a gang waits for nodes and not for quota, `autoscaling` shows its pods to an autoscaler.

mod autoscaling;
mod event_dedup;
mod jobs;
mod next_action;
mod node_capacity;
mod reconcile;
mod replica;
mod request;
mod start;
mod state;
mod table;
mod variables;

pub use autoscaling::NEEDS_NODES;
pub use event_dedup::EventDedup;
pub use node_capacity::PodNeeds;
pub use reconcile::run;
pub use request::validate_member;
