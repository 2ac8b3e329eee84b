//! Who has used how much, over the last 400 days.
//!
//! An *account* counts the usage of one user, in one queue, on one GPU model. It knows its *rate*:
//! what its allocations and tenants hold right now. Whenever the rate changes, the time since the
//! last change becomes a *span* of its history. So a long allocation costs no work while it runs,
//! and the many short ones of an hour share one span.
//!
//! | File | Its job |
//! |---|---|
//! | `charges` | What each allocation and tenant adds to the rates, as the core's events change it |
//! | `book` | All accounts, and when their records are stored |
//! | `history` | The spans of one account, and how they are merged and dropped with age |
//! | `report` | Adds up the spans of a period, away from the writer |

mod book;
mod charges;
mod history;
mod report;
#[cfg(test)]
mod tests;

pub(crate) use book::UsageBook;
pub(crate) use report::{Period, Report};

const HOUR_MS: u64 = 3_600_000;
const DAY_MS: u64 = 24 * HOUR_MS;
/// For how long usage is kept: a year, and time to write the report on that year.
const KEPT_MS: u64 = 400 * DAY_MS;
