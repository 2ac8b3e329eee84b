//! The stored records of usage. `crate::usage` says how they add up.

use std::ops::{AddAssign, SubAssign};

use serde::{Deserialize, Serialize};

use super::backend::Change;
use super::records::{USAGE_ACCOUNT, USAGE_WEEK};

/// Stands for an account in the store's keys, which must hold no text from a user.
pub(crate) type AccountNumber = u64;

/// Whose usage an account counts. A name that is unknown, or does not apply, is empty.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct AccountKey {
    pub user: String,
    pub queue: String,
    pub model: String,
    pub simulated: bool,
}

/// The part of an account that changes with each release.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct AccountRecord {
    pub key: AccountKey,
    /// All that the account had used by this time is in its spans.
    pub as_of_ms: u64,
    /// The last span, which may still grow. The others are in the records of the weeks.
    pub latest: Option<Span>,
}

/// The spans of one account that ended in one week, oldest first.
pub(crate) struct WeekRecord {
    pub account: AccountNumber,
    /// Counted from 1970.
    pub week: u64,
    pub spans: Vec<Span>,
}

/// Amounts that are held, or those times milliseconds.
///
/// They are whole numbers, which a float adds exactly, and unlike an integer never overflows.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) struct Amounts {
    pub milli_gpus: f64,
    pub millicores: f64,
    pub memory_mib: f64,
}

impl Amounts {
    pub fn times(self, factor: f64) -> Self {
        Self {
            milli_gpus: self.milli_gpus * factor,
            millicores: self.millicores * factor,
            memory_mib: self.memory_mib * factor,
        }
    }

    pub fn is_zero(self) -> bool {
        self == Self::default()
    }
}

impl AddAssign for Amounts {
    fn add_assign(&mut self, other: Self) {
        self.milli_gpus += other.milli_gpus;
        self.millicores += other.millicores;
        self.memory_mib += other.memory_mib;
    }
}

impl SubAssign for Amounts {
    fn sub_assign(&mut self, other: Self) {
        *self += other.times(-1.0);
    }
}

/// What an account used between two times. It is stored as an array, since there are many.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(from = "SpanArray", into = "SpanArray")]
pub(crate) struct Span {
    pub from_ms: u64,
    pub until_ms: u64,
    pub used: Amounts,
}

type SpanArray = (u64, u64, f64, f64, f64);

impl From<SpanArray> for Span {
    fn from((from_ms, until_ms, milli_gpus, millicores, memory_mib): SpanArray) -> Self {
        Self { from_ms, until_ms, used: Amounts { milli_gpus, millicores, memory_mib } }
    }
}

impl From<Span> for SpanArray {
    fn from(Span { from_ms, until_ms, used }: Span) -> Self {
        (from_ms, until_ms, used.milli_gpus, used.millicores, used.memory_mib)
    }
}

/// Reads the part of a week's key after the slash: the account's number, and the week.
pub(super) fn parse_week_name(name: &str) -> Option<(AccountNumber, u64)> {
    let (account, week) = name.split_once('-')?;
    Some((account.parse().ok()?, week.parse().ok()?))
}

impl Change {
    pub fn usage_account(account: AccountNumber, record: Option<&AccountRecord>) -> Self {
        Self::put_or_remove(format!("{USAGE_ACCOUNT}/{account}"), record)
    }

    pub fn usage_week(account: AccountNumber, week: u64, spans: Option<&Vec<Span>>) -> Self {
        Self::put_or_remove(format!("{USAGE_WEEK}/{account}-{week}"), spans)
    }
}
