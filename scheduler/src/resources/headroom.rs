//! The room on a node, or the needs of a container, in a few numbers that an index can compare.

use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;

use super::{Amounts, GpuShare, Slice};

/// The room on a node, or the needs of a container. A container whose needs are not
/// [within](Self::is_within) a node's room does not fit there; one whose needs are may fit.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Headroom {
    pub amounts: Amounts,
    /// The largest fraction on one GPU.
    pub share: GpuShare,
    /// The most memory in one fraction.
    pub gpu_memory_mib: u32,
    /// A bit for each MIG profile. Several profiles can have the same one.
    pub profiles: u64,
}

impl Headroom {
    /// Room for anything.
    pub const UNLIMITED: Self = Self {
        amounts: Amounts { millicpus: u64::MAX, host_memory_mib: u64::MAX },
        share: GpuShare::WHOLE,
        gpu_memory_mib: u32::MAX,
        profiles: u64::MAX,
    };

    pub fn needed_for(slice: Option<&Slice>, amounts: Amounts) -> Self {
        let mut needs = Self { amounts, ..Self::default() };
        match slice {
            Some(fraction @ Slice::Thousandths(_)) => {
                needs.share = fraction.share_of(None).unwrap_or_default();
            }
            Some(Slice::MemoryMib(memory_mib)) => needs.gpu_memory_mib = *memory_mib,
            Some(Slice::Mig(profile)) => needs.profiles = Self::bit_of(profile),
            None => {}
        }
        needs
    }

    pub fn bit_of(profile: &str) -> u64 {
        1 << (FxBuildHasher.hash_one(profile) % 64)
    }

    pub fn is_within(&self, other: &Self) -> bool {
        self.amounts.is_within(other.amounts)
            && self.share <= other.share
            && self.gpu_memory_mib <= other.gpu_memory_mib
            && self.profiles & !other.profiles == 0
    }

    /// The least of each number.
    pub fn least(self, other: Self) -> Self {
        Self {
            amounts: self.amounts.zip(other.amounts, u64::min),
            share: self.share.min(other.share),
            gpu_memory_mib: self.gpu_memory_mib.min(other.gpu_memory_mib),
            profiles: self.profiles & other.profiles,
        }
    }

    /// The most of each number.
    pub fn most(self, other: Self) -> Self {
        Self {
            amounts: self.amounts.zip(other.amounts, u64::max),
            share: self.share.max(other.share),
            gpu_memory_mib: self.gpu_memory_mib.max(other.gpu_memory_mib),
            profiles: self.profiles | other.profiles,
        }
    }
}
