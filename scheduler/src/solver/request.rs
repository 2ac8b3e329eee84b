//! The solver's public question and answers.

use serde::{Deserialize, Serialize};

use crate::GpuSet;

/// Which end of the cost scale a job wants.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Policy {
    /// The cheapest set, for jobs whose GPUs talk to each other.
    #[default]
    Pack,
    /// The costliest set, for jobs whose GPUs each want their own path to the host.
    Spread,
}

/// A condition without which a set does not fit at all.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Require {
    /// The set is connected over NVLink.
    Nvlink,
    /// No pair's link crosses CPU sockets. An NVLink bypasses them.
    Socket,
}

/// What one job asks of one node.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Request {
    /// How many GPUs.
    pub gpus: usize,
    /// The GPUs to choose from.
    pub free: GpuSet,
    /// Free GPUs that the set must have.
    pub include: GpuSet,
    /// Pack or spread.
    pub policy: Policy,
    /// A condition on the set's links.
    pub require: Option<Require>,
}

impl Request {
    /// Asks for the cheapest `gpus` of the `free` ones.
    pub fn new(gpus: usize, free: GpuSet) -> Self {
        Self { gpus, free, include: GpuSet::EMPTY, policy: Policy::Pack, require: None }
    }

    /// Checks that the request makes sense on a node with the `existing` GPUs.
    pub(super) fn check(&self, existing: GpuSet) -> Result<(), BadRequest> {
        if self.gpus == 0 {
            return Err(BadRequest::ZeroGpus);
        }
        if let Some(gpu) = ((self.free | self.include) - existing).lowest() {
            return Err(BadRequest::NoSuchGpu { gpu, count: existing.len() });
        }
        if let Some(gpu) = (self.include - self.free).lowest() {
            return Err(BadRequest::IncludedGpuNotFree { gpu });
        }
        let included = self.include.len();
        if included > self.gpus {
            return Err(BadRequest::TooManyIncluded { included, gpus: self.gpus });
        }
        Ok(())
    }
}

/// The set that a job gets.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Placement {
    /// The chosen GPUs.
    pub gpus: GpuSet,
    /// The sum of the weights of their pairs.
    pub cost: u64,
    /// Whether no set can have a better cost. If so, both bounds equal the cost.
    pub optimal: bool,
    /// The best set for the policy costs at least this.
    pub lower_bound: u64,
    /// The best set for the policy costs at most this.
    pub upper_bound: u64,
}

/// Why a request got no set.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PlaceError {
    /// The request makes no sense on this node, whatever is free.
    #[error(transparent)]
    BadRequest(#[from] BadRequest),
    /// The request is sound but does not fit. This is an ordinary outcome.
    #[error(transparent)]
    NoFit(#[from] NoFit),
}

/// A request that makes no sense.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages explain the variants and their fields")]
pub enum BadRequest {
    #[error("the request is for 0 GPUs; ask for at least 1")]
    ZeroGpus,
    #[error("GPU {gpu} does not exist; this node has GPUs 0 to {}", count - 1)]
    #[non_exhaustive]
    NoSuchGpu { gpu: usize, count: usize },
    #[error("GPU {gpu} must be included but is not free; add it to the free set")]
    #[non_exhaustive]
    IncludedGpuNotFree { gpu: usize },
    #[error("{included} GPUs must be included in a set of {gpus}; include fewer or ask for more")]
    #[non_exhaustive]
    TooManyIncluded { included: usize, gpus: usize },
}

/// Why a sound request does not fit.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages explain the variants and their fields")]
pub enum NoFit {
    #[error("too few free GPUs: {gpus} wanted, {free} free")]
    #[non_exhaustive]
    TooFewFree { gpus: usize, free: usize },
    #[error("the set would need one of GPUs {withheld}, which are withheld (in MIG mode or lost)")]
    #[non_exhaustive]
    Withheld { withheld: GpuSet },
    #[error(
        "no {gpus} of the {free} free GPUs{} are connected over NVLink",
        with_included(*.included)
    )]
    #[non_exhaustive]
    NoNvlinkSet { gpus: usize, free: usize, included: usize },
    #[error(
        "no {gpus} of the {free} free GPUs{} avoid a link across sockets",
        with_included(*.included)
    )]
    #[non_exhaustive]
    NoSocketSet { gpus: usize, free: usize, included: usize },
    #[error(
        "no set that meets the requirement was found within the step budget, though one may exist"
    )]
    Undecided,
    #[doc(hidden)]
    #[error("the pod would get the cheapest set, {gpus}, which misses the requirement")]
    CheapestMisses { gpus: GpuSet },
}

fn with_included(included: usize) -> String {
    if included == 0 {
        String::new()
    } else {
        format!(", with the {included} that must be included,")
    }
}
