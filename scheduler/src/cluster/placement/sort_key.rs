//! The order among nodes that all fit.
//!
//! Three searches sort nodes, each by criteria of its own. So that one index serves all three,
//! each packs its criteria into a [`SortKey`], the weightiest into the highest bits. No other file
//! knows those bits.

use std::time::Duration;

use crate::Policy;
use crate::cluster::model::millis;
use crate::solver::Fragmentation;

/// The bit of `primary` that puts simulated nodes last.
const SIMULATED: u64 = 1 << 63;
/// The highest `primary` of a real node.
const MAX_KEY: u64 = SIMULATED - 1;

/// A node's place in an order. Lower is better. Keys compare by their fields, in order.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[repr(C, packed(4))] // Without padding, a vertex of a score tree takes 32 bytes.
pub(crate) struct SortKey {
    pub primary: u64,
    pub tie_break: u32,
}

/// How soon a node has room for a reservation. The fields are in the order of their weight.
pub(super) struct Readiness {
    /// When the allocations in the way must have left; `None` if nothing says so.
    pub ready: Option<Duration>,
    /// Whether an allocation on the node may never leave by itself.
    pub has_abandoned_holder: bool,
    /// How many of the `wanted_gpus` are not free yet.
    pub missing_gpus: usize,
    pub wanted_gpus: usize,
    pub holders: usize,
}

/// What preempting some victims costs. Costs compare by their fields, in order. A victim that is
/// leaving anyway adds nothing.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct PreemptionCost {
    /// The class of the victim that should least be preempted.
    pub worst: Option<VictimClass>,
    pub gpus: usize,
    /// The GPU-seconds that the victims have run.
    pub lost_work: u64,
}

/// Victims of a lower class go first: those of other queues, then those of a lower priority.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct VictimClass {
    pub is_in_same_queue: bool,
    pub priority: i32,
}

impl PreemptionCost {
    /// The cost of the victims of both.
    pub fn plus(self, other: Self) -> Self {
        Self {
            worst: self.worst.max(other.worst),
            gpus: self.gpus + other.gpus,
            lost_work: self.lost_work.saturating_add(other.lost_work),
        }
    }
}

impl VictimClass {
    /// 34 bits that sort as the classes do, and are never all zero.
    fn to_bits(self) -> u64 {
        let priority = u64::from(self.priority.abs_diff(i32::MIN)) + 1;
        flag(self.is_in_same_queue, 33) | priority
    }
}

impl SortKey {
    /// The key of every node in a search that needs no order.
    pub(super) const UNRANKED: Self = Self { primary: 0, tie_break: 0 };
    pub(super) const WORST: Self = Self { primary: u64::MAX, tie_break: u32::MAX };

    /// For a grant: real GPUs first, then by [`cost_key`], then by the solver's fragmentation.
    pub(super) fn for_grant(simulated: bool, cost_key: u64, fragmentation: Fragmentation) -> Self {
        Self { primary: simulated_bit(simulated) | cost_key, tie_break: fragmentation.to_bits() }
    }

    /// For a reservation: real GPUs first, then by readiness.
    pub(super) fn for_reservation(simulated: bool, readiness: Readiness) -> Self {
        let ready_ms = readiness.ready.map_or(MAX_KEY, millis).min(MAX_KEY);
        let missing_256ths = (256 * readiness.missing_gpus / readiness.wanted_gpus) as u64;
        let abandoned = flag(readiness.has_abandoned_holder, 24);
        let tie_break = abandoned | (missing_256ths << 8) | readiness.holders as u64;
        Self { primary: simulated_bit(simulated) | ready_ms, tie_break: tie_break as u32 }
    }

    /// For a preemption that frees some `containers`: real GPUs first, then sets as good as the
    /// empty node's, then by the cost of the preemption, with its GPUs counted per container.
    pub fn for_preemption(
        simulated: bool,
        is_worse_than_ideal: bool,
        cost: PreemptionCost,
        containers: usize,
    ) -> Self {
        const GPU_BITS: u32 = 28;
        let worst = cost.worst.map_or(0, VictimClass::to_bits);
        let gpu_16ths = (16 * cost.gpus / containers).min((1 << GPU_BITS) - 1) as u64;
        let worse = flag(is_worse_than_ideal, 62);
        Self {
            primary: simulated_bit(simulated) | worse | (worst << GPU_BITS) | gpu_16ths,
            tie_break: cost.lost_work.try_into().unwrap_or(u32::MAX - 1),
        }
    }

    pub(super) fn is_simulated(self) -> bool {
        self.primary & SIMULATED != 0
    }

    /// The cost in a key [for a grant](Self::for_grant) under this policy.
    pub(super) fn cost(self, policy: Policy) -> u64 {
        cost_key(policy, self.primary & MAX_KEY)
    }
}

/// A cost as a number that is lower the better it suits the policy. The function is its own
/// inverse.
pub(super) fn cost_key(policy: Policy, cost: u64) -> u64 {
    if policy == Policy::Spread { MAX_KEY - cost } else { cost }
}

fn simulated_bit(simulated: bool) -> u64 {
    if simulated { SIMULATED } else { 0 }
}

fn flag(is_set: bool, bit: u32) -> u64 {
    if is_set { 1 << bit } else { 0 }
}
