//! What one run of the scheduling cycle decides.

use super::plan::PlanChange;
use crate::cluster::model::Allocation;

/// What one run of the scheduling cycle decides.
pub(crate) enum Step {
    /// A pending allocation is granted, and then stands like this.
    Grant(Allocation),
    /// The allocation with sequence number `nominee` loses its nomination, and another is granted.
    GrantInstead { nominee: u64, granted: Allocation },
    /// Only the plan changes.
    Replan(PlanChange),
    /// Some victims get notice, and then stand like this. The plan changes with them.
    Preempt { victims: Vec<Allocation>, change: PlanChange },
    /// Some allocations lose their notice, and then stand like this.
    Spare(Vec<Allocation>),
}
