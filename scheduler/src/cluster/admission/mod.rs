//! Who is granted next: the pending queue, quotas, the reservation, and preemption.
//!
//! The *pending queue* has all allocations that wait, whichever queue of the operator's tree they
//! are in. Its order is by the fair share of their queues, then by priority, then by age. Two
//! things set GPUs aside for a pending allocation, and together they are the *plan*:
//!
//! - The *reservation* keeps nodes for the head of the pending queue, so that small jobs cannot
//!   starve a large one. There is at most one.
//! - A *nomination* keeps the GPUs that preemption is clearing for the allocation that preempts.
//!
//! The plan is not stored. After a restart the scheduling cycle makes it again.
//!
//! | File | Its job |
//! |---|---|
//! | `cycle` | The scheduling cycle. Start here |
//! | `preemption` | The way of one preemption, and when victims are searched for |
//! | `victims`, `victim_rules` | Which allocations to preempt, and which may be |
//! | `reservation` | Who gets the reservation, and on which nodes |
//! | `grant` | From a placement to a granted allocation |
//! | `limits` | The maximum of each queue and user |
//! | `view` | What all the above read, and the order of service |
//! | `plan_editor` | How the plan changes, when an event is applied |
//! | `plan`, `quotas`, `pending`, `class`, `entry`, `fit_memo` | The state |

mod class;
mod cycle;
mod entry;
mod fit_memo;
mod grant;
mod limits;
mod pending;
mod plan;
mod plan_editor;
mod preemption;
mod quotas;
mod reservation;
mod step;
mod victim_rules;
mod victims;
mod view;

pub(super) use entry::PendingEntry;
pub(super) use limits::{Excess, Limit, Limits};
pub(super) use pending::PendingQueue;
pub(super) use plan::{Nomination, Plan, PlanChange, Reservation};
pub(super) use plan_editor::PlanEditor;
pub use quotas::{ModelLimit, QueueStatus};
pub(super) use quotas::{Quotas, UsageRecord};
pub(super) use step::Step;
pub(super) use view::AdmissionView;
