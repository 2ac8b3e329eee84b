//! A set of GPU indices on one node, held as a bit mask.

use std::cmp::Reverse;
use std::fmt;
use std::ops::{BitAnd, BitOr, BitOrAssign, Sub, SubAssign};
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use tightknit_topology::MAX_GPUS;

/// A set of GPU indices on one node. It prints and parses as `0,1,5`, and is a list in JSON.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct GpuSet(u128);

impl GpuSet {
    /// No GPU.
    pub const EMPTY: Self = Self(0);

    /// The indices below `count`.
    pub fn first(count: usize) -> Self {
        Self(if count >= MAX_GPUS { u128::MAX } else { (1 << count) - 1 })
    }

    /// The set of these indices; `None` if one is not below [`MAX_GPUS`].
    pub fn from_indices(indices: impl IntoIterator<Item = usize>) -> Option<Self> {
        let mut set = Self::EMPTY;
        for gpu in indices {
            if gpu >= MAX_GPUS {
                return None;
            }
            set.insert(gpu);
        }
        Some(set)
    }

    /// The number of GPUs.
    #[inline]
    pub fn len(self) -> usize {
        self.0.count_ones() as usize
    }

    /// Whether the set has no GPU.
    #[inline]
    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    /// Whether the set has this GPU.
    #[inline]
    pub fn contains(self, gpu: usize) -> bool {
        gpu < MAX_GPUS && (self.0 >> gpu) & 1 == 1
    }

    /// The indices, lowest first.
    #[inline]
    pub fn iter(self) -> impl Iterator<Item = usize> + Clone {
        let mut rest = self;
        std::iter::from_fn(move || rest.pop())
    }

    /// The set of one GPU.
    #[inline]
    pub(crate) fn one(gpu: usize) -> Self {
        Self(1 << gpu)
    }

    #[inline]
    pub(crate) fn insert(&mut self, gpu: usize) {
        *self |= Self::one(gpu);
    }

    #[inline]
    pub(crate) fn with(self, gpu: usize) -> Self {
        self | Self::one(gpu)
    }

    #[inline]
    pub(crate) fn without(self, gpu: usize) -> Self {
        self - Self::one(gpu)
    }

    #[inline]
    pub(crate) fn lowest(self) -> Option<usize> {
        if self.is_empty() { None } else { Some(self.0.trailing_zeros() as usize) }
    }

    /// Removes and returns the lowest index.
    #[inline]
    pub(crate) fn pop(&mut self) -> Option<usize> {
        let gpu = self.lowest()?;
        self.0 &= self.0 - 1;
        Some(gpu)
    }

    #[inline]
    pub(crate) fn intersects(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    #[inline]
    pub(crate) fn is_subset(self, other: Self) -> bool {
        (self - other).is_empty()
    }

    /// The GPUs for which `keep` holds.
    #[inline]
    pub(crate) fn filter(self, mut keep: impl FnMut(usize) -> bool) -> Self {
        let mut kept = Self::EMPTY;
        for gpu in self.iter() {
            if keep(gpu) {
                kept.insert(gpu);
            }
        }
        kept
    }

    /// The `count` lowest indices, or all if there are fewer.
    pub(crate) fn take_lowest(self, count: usize) -> Self {
        self.iter().take(count).fold(Self::EMPTY, Self::with)
    }

    /// Every pair once, the lower index first.
    #[inline]
    pub(crate) fn pairs(self) -> impl Iterator<Item = (usize, usize)> {
        let mut first = 0;
        let mut firsts = self;
        let mut seconds = Self::EMPTY;
        std::iter::from_fn(move || {
            if seconds.is_empty() {
                first = firsts.pop()?;
                seconds = firsts;
            }
            Some((first, seconds.pop()?))
        })
    }

    /// A key that sorts sets of one size as their index lists sort.
    #[inline]
    pub(crate) fn index_order(self) -> Reverse<u128> {
        Reverse(self.0.reverse_bits())
    }
}

impl BitOr for GpuSet {
    type Output = Self;

    #[inline]
    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitOrAssign for GpuSet {
    #[inline]
    fn bitor_assign(&mut self, other: Self) {
        self.0 |= other.0;
    }
}

impl BitAnd for GpuSet {
    type Output = Self;

    #[inline]
    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl Sub for GpuSet {
    type Output = Self;

    #[inline]
    fn sub(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}

impl SubAssign for GpuSet {
    #[inline]
    fn sub_assign(&mut self, other: Self) {
        self.0 &= !other.0;
    }
}

impl fmt::Display for GpuSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let indices: Vec<String> = self.iter().map(|gpu| gpu.to_string()).collect();
        f.pad(&indices.join(","))
    }
}

impl fmt::Debug for GpuSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{{{self}}}")
    }
}

/// A list of GPU indices could not be read.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error(
    "`{0}` is not a GPU index or range; write a list like `0,1,4-7`, with indices below {MAX_GPUS}"
)]
pub struct ParseGpuSetError(String);

/// Takes indices and ranges, separated by commas or spaces, also in the brackets of a JSON list.
impl FromStr for GpuSet {
    type Err = ParseGpuSetError;

    fn from_str(list: &str) -> Result<Self, Self::Err> {
        let items = list.trim().trim_matches(['[', ']']).split([',', ' ', '\t', '\n']);
        let mut set = Self::EMPTY;
        for item in items.filter(|item| !item.is_empty()) {
            let Some(range) = parse_range(item) else {
                return Err(ParseGpuSetError(item.escape_debug().take(40).collect()));
            };
            set |= range;
        }
        Ok(set)
    }
}

/// Reads `3` or `4-7`.
fn parse_range(item: &str) -> Option<GpuSet> {
    let (first, last) = item.split_once('-').unwrap_or((item, item));
    let first: usize = first.parse().ok()?;
    let last: usize = last.parse().ok()?;
    if first > last || last >= MAX_GPUS {
        return None;
    }
    Some(GpuSet::first(last + 1) - GpuSet::first(first))
}

impl Serialize for GpuSet {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        output.collect_seq(self.iter())
    }
}

impl<'de> Deserialize<'de> for GpuSet {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        Self::from_indices(Vec::deserialize(input)?).ok_or_else(|| {
            serde::de::Error::custom(format!("a GPU index must be below {MAX_GPUS}"))
        })
    }
}
