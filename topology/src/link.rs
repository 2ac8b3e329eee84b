//! The types of link between two devices of a node, their names and their order.

use std::cmp::{Ordering, Reverse};
use std::fmt;
use std::num::NonZeroU8;
use std::str::FromStr;

use crate::error::{Error, excerpt};
use crate::limits::MAX_NVLINKS;

/// How two devices of one node are connected. The order runs from the best link to the worst.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum LinkType {
    /// `NV1`, `NV2`, …: this many NVLinks, direct or through NVSwitch.
    NvLink(NonZeroU8),
    /// `PIX`: one PCIe switch.
    SingleSwitch,
    /// `PXB`: several PCIe switches.
    MultiSwitch,
    /// `PHB`: the same CPU socket, under one host bridge.
    HostBridge,
    /// `NODE`: the same CPU socket, under different host bridges.
    SameSocket,
    /// `SYS`, or `SOC` on old drivers: across CPU sockets.
    CrossSocket,
}

impl LinkType {
    pub(crate) const PCIE: [Self; 5] = [
        Self::SingleSwitch,
        Self::MultiSwitch,
        Self::HostBridge,
        Self::SameSocket,
        Self::CrossSocket,
    ];

    /// The type for `count` NVLinks; `None` for 0 and for more than 200.
    pub fn nvlink(count: u8) -> Option<Self> {
        if count > MAX_NVLINKS {
            return None;
        }
        NonZeroU8::new(count).map(Self::NvLink)
    }

    /// Lists the types, best first: `NV18` down to `NV1`, then the PCIe paths.
    /// Higher NVLink counts are valid too.
    pub fn all() -> impl Iterator<Item = Self> {
        (1..=18).rev().filter_map(Self::nvlink).chain(Self::PCIE)
    }

    /// The number of NVLinks; 0 for a PCIe path.
    pub fn nvlinks(self) -> u8 {
        match self {
            Self::NvLink(count) => count.get(),
            _ => 0,
        }
    }

    /// Whether the path stays within PCIe switches, so that both ends share one uplink to the CPU.
    pub(crate) fn is_under_switch(self) -> bool {
        matches!(self, Self::SingleSwitch | Self::MultiSwitch)
    }

    /// The type in words, such as "2 NVLinks".
    pub(crate) fn description(self) -> String {
        match self {
            Self::NvLink(NonZeroU8::MIN) => "1 NVLink".into(),
            Self::NvLink(count) => format!("{count} NVLinks"),
            Self::SingleSwitch => "one PCIe switch".into(),
            Self::MultiSwitch => "several PCIe switches".into(),
            Self::HostBridge => "same CPU socket, one host bridge".into(),
            Self::SameSocket => "same CPU socket, several host bridges".into(),
            Self::CrossSocket => "across CPU sockets".into(),
        }
    }

    /// Reads `NV4`, or Hadoop's `P2PLINKNVLINK4`.
    fn parse_nvlink(upper_case_name: &str) -> Option<Self> {
        let hadoop_count = upper_case_name.strip_prefix("P2PLINKNVLINK");
        let count = hadoop_count.or_else(|| upper_case_name.strip_prefix("NV"))?;
        if !count.bytes().all(|byte| byte.is_ascii_digit()) {
            return None;
        }
        Self::nvlink(count.parse().ok()?)
    }

    /// Sorts by the number of NVLinks, the most first, and then by the PCIe path.
    fn sort_key(self) -> (Reverse<u8>, Option<usize>) {
        (Reverse(self.nvlinks()), Self::PCIE.iter().position(|&path| path == self))
    }
}

impl Ord for LinkType {
    fn cmp(&self, other: &Self) -> Ordering {
        self.sort_key().cmp(&other.sort_key())
    }
}

impl PartialOrd for LinkType {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

/// Prints the `nvidia-smi` label.
impl fmt::Display for LinkType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NvLink(count) => f.pad(&format!("NV{count}")),
            Self::SingleSwitch => f.pad("PIX"),
            Self::MultiSwitch => f.pad("PXB"),
            Self::HostBridge => f.pad("PHB"),
            Self::SameSocket => f.pad("NODE"),
            Self::CrossSocket => f.pad("SYS"),
        }
    }
}

/// Hadoop's name for both `PHB` and `NODE`.
pub(crate) const HADOOP_SAME_SOCKET: &str = "P2PLINKSAMECPUSOCKET";

/// Parses an `nvidia-smi` label or one of Hadoop's names, in any case.
impl FromStr for LinkType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        match name.trim().to_ascii_uppercase().as_str() {
            "PIX" | "P2PLINKSINGLESWITCH" => Ok(Self::SingleSwitch),
            "PXB" | "P2PLINKMULTISWITCH" => Ok(Self::MultiSwitch),
            "PHB" => Ok(Self::HostBridge),
            "NODE" | HADOOP_SAME_SOCKET => Ok(Self::SameSocket),
            "SYS" | "SOC" | "P2PLINKCROSSCPUSOCKET" => Ok(Self::CrossSocket),
            other => Self::parse_nvlink(other).ok_or_else(|| Error::UnknownLabel(excerpt(name))),
        }
    }
}

/// A link type as its source spelt it, so that a dump of an old machine still says `SOC`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Label {
    pub kind: LinkType,
    spelt_soc: bool,
}

impl Label {
    /// Parses one cell of a matrix; `None` is the `X` of the diagonal.
    pub fn parse_cell(cell: &str) -> Result<Option<Self>, Error> {
        let cell = cell.trim();
        if cell.eq_ignore_ascii_case("X") {
            return Ok(None);
        }
        Ok(Some(Self { kind: cell.parse()?, spelt_soc: cell.eq_ignore_ascii_case("SOC") }))
    }
}

impl From<LinkType> for Label {
    fn from(kind: LinkType) -> Self {
        Self { kind, spelt_soc: false }
    }
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.spelt_soc { f.pad("SOC") } else { self.kind.fmt(f) }
    }
}
