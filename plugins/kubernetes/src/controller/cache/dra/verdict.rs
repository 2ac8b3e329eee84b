//! What a pod's claims ask for.

use std::sync::Arc;

use super::selectors::Selectors;

#[derive(Debug, Clone, PartialEq)]
pub enum Verdict {
    /// The claims hold no whole GPU of NVIDIA's driver.
    NoGpus,
    /// The claims may take GPUs, and for this reason their number is unknown.
    Uncountable(String),
    Gpus(GpuNeed),
}

#[derive(Debug, Clone, PartialEq)]
pub struct GpuNeed {
    pub count: usize,
    /// Which GPUs will do, as far as we can tell.
    pub selectors: Arc<Selectors>,
    /// The request that a copy of its claim can pin, or why there is none.
    pub target: Result<PinTarget, String>,
    /// Whether the pod also claims the IMEX channel of a ComputeDomain. A node has one such
    /// channel to give.
    pub has_compute_domain: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub struct PinTarget {
    /// The entry of the pod's `resourceClaims`.
    pub entry: String,
    /// The request's position in the claim.
    pub request: usize,
}
