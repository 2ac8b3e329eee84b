//! Cores and host memory.

use std::ops::{Add, AddAssign, Sub, SubAssign};

use serde::{Deserialize, Serialize};

/// Cores and host memory. For a request 0 books none, and for a node it means unknown.
///
/// The arithmetic saturates, since a node can turn out to have less than is booked on it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Amounts {
    /// Thousandths of a core.
    pub millicpus: u64,
    /// The host's memory.
    pub host_memory_mib: u64,
}

impl Amounts {
    /// No cores and no memory.
    pub const NONE: Self = Self { millicpus: 0, host_memory_mib: 0 };

    /// The most of a node or a container: a million cores, and a pebibyte.
    pub const LIMIT: Self = Self { millicpus: 1_000_000_000, host_memory_mib: 1 << 30 };

    /// Whether both amounts are 0.
    pub fn is_none(&self) -> bool {
        *self == Self::NONE
    }

    /// Each amount, or the other's where it is 0.
    #[must_use]
    pub fn or(self, other: Self) -> Self {
        self.zip(other, |own, other| if own == 0 { other } else { own })
    }

    /// Each amount so many times.
    #[must_use]
    pub fn times(self, count: usize) -> Self {
        self.zip(self, |own, _| own.saturating_mul(count as u64))
    }

    /// Whether neither amount is more than the other's.
    pub(crate) fn is_within(self, other: Self) -> bool {
        self.millicpus <= other.millicpus && self.host_memory_mib <= other.host_memory_mib
    }

    /// How many times `each` fits; `usize::MAX` if it is none.
    pub(crate) fn count_of(self, each: Self) -> usize {
        let counts = self.zip(each, |own, each| own.checked_div(each).unwrap_or(u64::MAX));
        counts.millicpus.min(counts.host_memory_mib).try_into().unwrap_or(usize::MAX)
    }

    /// The larger of the two shares of a `whole`. An amount that the whole lacks does not count.
    pub(crate) fn dominant_share_of(self, whole: Self) -> f64 {
        let share = |own: u64, whole: u64| if whole == 0 { 0.0 } else { own as f64 / whole as f64 };
        let of_cores = share(self.millicpus, whole.millicpus);
        of_cores.max(share(self.host_memory_mib, whole.host_memory_mib))
    }

    /// Combines each amount with the other's.
    pub(crate) fn zip(self, other: Self, combine: impl Fn(u64, u64) -> u64) -> Self {
        Self {
            millicpus: combine(self.millicpus, other.millicpus),
            host_memory_mib: combine(self.host_memory_mib, other.host_memory_mib),
        }
    }

    /// Checks both amounts against [`Self::LIMIT`].
    pub(crate) fn check(self) -> Result<(), String> {
        if self.millicpus > Self::LIMIT.millicpus {
            return Err(format!("`cpus` is over the limit of {}", Self::LIMIT.millicpus / 1000));
        }
        if self.host_memory_mib > Self::LIMIT.host_memory_mib {
            let limit = Self::LIMIT.host_memory_mib;
            return Err(format!("`host_memory_mib` is over the limit of {limit}"));
        }
        Ok(())
    }

    /// A number of cores in thousandths, rounded up; `None` if it is negative or no number.
    pub fn millicpus_of(cpus: f64) -> Option<u64> {
        // The small term keeps a product such as 1100.0000000000002 from being rounded up.
        let millicpus = (cpus * 1000.0 - 1e-6).ceil() as u64;
        (cpus >= 0.0).then_some(millicpus.max(u64::from(cpus > 0.0)))
    }
}

impl Add for Amounts {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.zip(other, u64::saturating_add)
    }
}

impl AddAssign for Amounts {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl Sub for Amounts {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.zip(other, u64::saturating_sub)
    }
}

impl SubAssign for Amounts {
    fn sub_assign(&mut self, other: Self) {
        *self = *self - other;
    }
}
