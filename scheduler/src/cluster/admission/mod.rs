//! Who is granted next: the pending queue, quotas, reservations, and preemption.
//!
//! The *pending queue* has all allocations that wait, whichever queue of the operator's tree they
//! are in. Its order is by the fair share of their queues, then by priority, then by the recent
//! usage of their users, then by age. Two things set GPUs aside for a pending allocation, and
//! together they are the *plan*:
//!
//! - A *reservation* keeps nodes for the first of the allocations that compete for them, so that
//!   small jobs cannot starve a large one.
//! - A *nomination* keeps the GPUs that preemption is clearing for the allocation that preempts.
//!
//! The plan is not stored. After a restart the scheduling cycle makes it again.
//!
//! | File | Its job |
//! |---|---|
//! | `cycle` | The scheduling cycle. Start here |
//! | `grantable` | The first allocation that can be granted |
//! | `reservation` | Who gets a reservation, and on which nodes |
//! | `preemption`, `nomination` | The way of one preemption, before and after the notices |
//! | `victims` | Which allocations to preempt |
//! | `dry_run` | Whom an allocation would preempt |
//! | `forecast` | When an allocation is expected to start |
//! | `grant` | From a placement to a granted allocation |
//! | `limits` | The maximum of each queue and user |
//! | `view` | What all the above read, and the order of service |
//! | `editor` | How the plan changes, when an event is applied |
//! | `audit` | Compares all the shortcuts with a plain scan |
//! | `plan`, `quotas`, `pending`, `entry` | The state |

mod audit;
mod cycle;
mod dry_run;
mod editor;
mod entry;
mod forecast;
mod grant;
mod grantable;
mod limits;
mod nomination;
mod pending;
mod plan;
mod preemption;
mod quotas;
mod reservation;
mod step;
mod victims;
mod view;
mod yielding;

pub(super) use editor::PlanEditor;
pub(super) use entry::PendingEntry;
pub(super) use limits::{Excess, Limit, Limits};
pub(super) use pending::PendingQueue;
pub(super) use plan::{Nomination, Plan, PlanChange, Reservation};
pub(super) use preemption::SearchBudget;
pub use quotas::{ModelLimit, QueueStatus};
pub(super) use quotas::{Quotas, UsageRecord};
pub(super) use step::Step;
pub(super) use victims::VictimIndex;
pub(super) use view::AdmissionView;
