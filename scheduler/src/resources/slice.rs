//! A part of one GPU: what a request asks for, and how much of the GPU that is.

use std::fmt;
use std::ops::{Add, Sub};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// One GPU or one core, in thousandths.
pub const MILLI: usize = 1000;

/// The part of one GPU that a container asks for.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Slice {
    /// 1 to 999 thousandths of a GPU.
    Thousandths(u16),
    /// The fraction of a GPU that has this much of its memory.
    MemoryMib(u32),
    /// An existing MIG instance of this profile.
    Mig(Arc<str>),
}

impl Slice {
    /// A fraction in thousandths, rounded down; `None` unless it is over 0 and under 1.
    pub fn of_fraction(fraction: f64) -> Option<Self> {
        // The small term keeps a product such as 289.99999999999994 from being rounded down.
        let thousandths = (fraction * 1000.0 + 1e-6) as u16;
        (fraction > 0.0 && fraction < 1.0).then_some(Self::Thousandths(thousandths.clamp(1, 999)))
    }

    /// The share of a GPU with this memory; `None` for a MIG instance, or if the GPU is not known
    /// to have enough memory.
    pub(crate) fn share_of(&self, gpu_memory_mib: Option<u32>) -> Option<GpuShare> {
        match *self {
            Self::Thousandths(thousandths) => Some(GpuShare::of(thousandths.into(), MILLI as u64)),
            Self::MemoryMib(wanted) => {
                let whole = gpu_memory_mib.filter(|&whole| whole >= wanted)?;
                Some(GpuShare::of(wanted.into(), whole.into()))
            }
            Self::Mig(_) => None,
        }
    }

    pub(crate) fn mig_profile(&self) -> Option<&str> {
        match self {
            Self::Mig(profile) => Some(profile),
            Self::Thousandths(_) | Self::MemoryMib(_) => None,
        }
    }
}

/// Completes "a container of …".
impl fmt::Display for Slice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Thousandths(part) => write!(f, "{} of a GPU", f64::from(*part) / 1000.0),
            Self::MemoryMib(memory_mib) => write!(f, "{memory_mib} MiB of a GPU"),
            Self::Mig(profile) => write!(f, "MIG profile {profile}"),
        }
    }
}

/// A part of one GPU, in billionths.
///
/// A part is rounded down, so that thirds and sixteenths of a GPU's memory fill it exactly. That
/// cannot overbook: a GPU has at most 1,000 slices, whose roundings stay below 1 MiB of 1 TB.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct GpuShare(u32);

impl GpuShare {
    /// Nothing of a GPU.
    pub const NONE: Self = Self(0);
    /// All of a GPU.
    pub const WHOLE: Self = Self(1_000_000_000);
    const THOUSANDTH: Self = Self(1_000_000);

    /// The share `part / whole`, but at least a thousandth and at most all.
    pub fn of(part: u64, whole: u64) -> Self {
        let billionths = u128::from(part) * u128::from(Self::WHOLE.0) / u128::from(whole.max(1));
        Self(billionths.clamp(Self::THOUSANDTH.0.into(), Self::WHOLE.0.into()) as u32)
    }

    /// The share so many times.
    #[must_use]
    pub fn times(self, count: usize) -> Self {
        Self(self.0.saturating_mul(count.try_into().unwrap_or(u32::MAX)))
    }

    /// The share in thousandths, rounded down.
    pub fn thousandths(self) -> usize {
        (self.0 / Self::THOUSANDTH.0) as usize
    }

    /// The most memory whose share of a GPU with `whole_mib` is at most this one.
    pub fn of_memory(self, whole_mib: u32) -> u32 {
        let next_share = u64::from(self.0) + 1;
        let below = (next_share * u64::from(whole_mib)).saturating_sub(1);
        (below / u64::from(Self::WHOLE.0)) as u32
    }

    /// How many times another share fits into this one.
    pub(crate) fn count_of(self, each: Self) -> usize {
        self.0.checked_div(each.0).unwrap_or(0) as usize
    }
}

impl Add for GpuShare {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl Sub for GpuShare {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_of_memory_fit_together_just_if_the_memory_does() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let whole = rng.u32(4000..300_000);
            let count = rng.u32(1..=64);
            for each in [whole / count, whole / count + 1] {
                let Some(share) = Slice::MemoryMib(each).share_of(Some(whole)) else { continue };
                assert_eq!(share.of_memory(whole), each);
                let fits = share.times(count as usize) <= GpuShare::WHOLE;
                assert_eq!(fits, each * count <= whole, "{count} of {each} in {whole}");
            }
        }
    }

    #[test]
    fn a_fraction_is_read_to_thousandths() {
        for thousandths in 1..1000 {
            let fraction = f64::from(thousandths) / 1000.0;
            assert_eq!(Slice::of_fraction(fraction), Some(Slice::Thousandths(thousandths)));
        }
        assert_eq!(Slice::of_fraction(1.0 / 6.0), Some(Slice::Thousandths(166)));
        for refused in [0.0, 1.0, 1.5, -0.5, f64::NAN, f64::INFINITY] {
            assert_eq!(Slice::of_fraction(refused), None);
        }
    }
}
