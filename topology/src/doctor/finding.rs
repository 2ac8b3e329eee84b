//! A finding of the doctor, and the wording that all findings share.

use std::collections::BTreeSet;
use std::fmt;

use serde::Serialize;

/// Whether a finding calls for repair.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Severity {
    /// Something is broken.
    Fault,
    /// The machine is as built, but jobs on it should know.
    Advice,
}

impl fmt::Display for Severity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Fault => "fault",
            Self::Advice => "advice",
        })
    }
}

/// The kind of a finding.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Check {
    /// Two GPUs' rows disagree on their link.
    AsymmetricMatrix,
    /// A GPU has fewer NVLinks than its twins.
    FewerNvlinks,
    /// Some pairs cannot reach each other's memory.
    P2pOff,
    /// A pair measured at under half the speed of like pairs.
    SlowLink,
    /// A PCIe link has fewer lanes or an older generation than it should.
    NarrowPcie,
    /// A GPU reaches every NIC only across sockets.
    FarFromNics,
    /// A GPU is lost, or in MIG mode without an instance.
    Withheld,
    /// The node falls short of the known-good one.
    WorseThanReference,
    /// A GPU has not joined its NVLink fabric, or is unhealthy on it.
    Fabric,
    /// A GPU has bad memory that is not replaced yet, or cannot be.
    RemappedRows,
    /// The driver asks for a reset, a reboot or the like.
    RecoveryAction,
    /// NVLink spans nodes, and the machine has no IMEX channel.
    NoImexChannel,
    /// The driver does not list a GPU's processes.
    ProcessesUnlisted,
    /// The source does not say whether there is P2P, and the best sets depend on it.
    P2pUnknown,
    /// A pair measured at under half of its speed without P2P.
    P2pSlowerThanOff,
}

/// One thing that is wrong, or worth knowing.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// Its kind.
    pub check: Check,
    /// Whether it calls for repair.
    pub severity: Severity,
    /// The indices of the GPUs concerned.
    pub gpus: Vec<usize>,
    /// What was found, in a line.
    pub summary: String,
    /// What shows it.
    pub evidence: String,
    /// What it does to jobs.
    pub cost: String,
    /// What to do.
    pub fix: String,
}

impl Severity {
    /// Advice for a machine that is as it was built, and else a fault.
    pub(super) fn unless_as_built(is_as_built: bool) -> Self {
        if is_as_built { Self::Advice } else { Self::Fault }
    }
}

/// Joins the first few items, and counts the rest.
pub(super) fn listed(items: impl IntoIterator<Item = String>, separator: &str) -> String {
    const MAX_LISTED: usize = 8;
    let items: Vec<String> = items.into_iter().collect();
    let shown = items[..items.len().min(MAX_LISTED)].join(separator);
    if items.len() > MAX_LISTED {
        format!("{shown} and {} more", items.len() - MAX_LISTED)
    } else {
        shown
    }
}

/// As in `GPU0, GPU3`.
pub(super) fn named(gpus: &[usize]) -> String {
    listed(gpus.iter().map(|gpu| format!("GPU{gpu}")), ", ")
}

/// The indices in order, each once.
pub(super) fn distinct(gpus: impl IntoIterator<Item = usize>) -> Vec<usize> {
    BTreeSet::from_iter(gpus).into_iter().collect()
}
