//! Chooses the GPUs of pods that have claims, over NVIDIA's driver for dynamic resource allocation.
//!
//! kube-scheduler allocates by first fit, and a claim's spec cannot be edited. So we give it a
//! *copy* of the claim, with one more selector that admits only the chosen GPUs. It stays the only
//! allocator: a wrong choice of ours can delay a pod, and never gives a GPU twice.
//!
//! 1. The webhook gates each new pod with claims. Kubernetes makes the *original* claim even so.
//! 2. `judge` reads the claims, and finds the request that a copy can pin. From then on `gang`
//!    treats the pod like any other with GPUs.
//! 3. `planner` chooses a `candidate` node and a set, or for a pod with a grant only the set.
//! 4. `next_step` decides, and `action` acts: create the copy, point the pod's status at it,
//!    lift the gate, and delete the original once the pod is bound.
//! 5. If another claim gets one of the GPUs first, steps 3 and 4 are repeated with a new copy.
//!
//! `reconcile` is the loop. `fallback` undoes our work when the controller is down or uninstalled.

mod action;
mod candidate;
mod claim_api;
mod fallback;
mod judge;
mod next_step;
mod planner;
mod pod_claims;
mod progress;
mod reconcile;
#[cfg(test)]
mod tests;

pub use fallback::{DraFallback, fall_back_to_first_fit};
pub use judge::Judge;
pub use reconcile::run;
