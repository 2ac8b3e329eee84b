//! What measuring has found of a node. It is kept apart from the topology, which an agent replaces.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tightknit_topology::{Reading, Severity, Topology};

use super::names::NodeName;
use crate::GpuSet;
use crate::cluster::words::listed;

/// The latest figures of one node.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Measurement {
    /// When the node was last tested, with or without a result, in milliseconds since 1970.
    pub tested_ms: Option<u64>,
    /// An allreduce over the node's GPUs.
    pub gpus: Option<Speed>,
    /// An allreduce with another node.
    pub network: Option<Speed>,
    /// An allreduce between the node's rack and another.
    pub uplink: Option<Speed>,
    /// The links between the node's GPUs. Simulated GPUs have none to measure.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub pairs: Vec<PairSpeed>,
    /// Why the last test gave no result.
    pub problem: Option<String>,
}

/// The bus bandwidth of an allreduce.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Speed {
    /// The best result.
    pub kilobytes_per_second: u32,
    /// The median of the node's kind at the time; `None` if there were too few.
    pub median: Option<u32>,
    /// Whether it was confirmed to be slow.
    pub is_slow: bool,
    /// When it was measured, in milliseconds since 1970.
    pub measured_ms: u64,
}

/// The indices of two GPUs, the lower first, and their bandwidth in MB/s.
pub type PairSpeed = (usize, usize, u32);

/// Which of a node's links are slow.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(default)]
pub struct SlowLinks {
    /// Those between its GPUs.
    pub gpus: bool,
    /// That to other nodes.
    pub network: bool,
    /// That of its rack to other racks.
    pub uplink: bool,
}

impl SlowLinks {
    /// The links that make the node itself slow.
    pub const OF_NODE: Self = Self { gpus: true, network: true, uplink: false };

    /// Whether no link is slow.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// The links that are in both.
    #[must_use]
    pub fn intersection(self, other: Self) -> Self {
        Self {
            gpus: self.gpus && other.gpus,
            network: self.network && other.network,
            uplink: self.uplink && other.uplink,
        }
    }

    /// The links that are in either.
    #[must_use]
    pub fn union(self, other: Self) -> Self {
        Self {
            gpus: self.gpus || other.gpus,
            network: self.network || other.network,
            uplink: self.uplink || other.uplink,
        }
    }

    /// Whether any link is in both.
    pub fn intersects(self, other: Self) -> bool {
        !self.intersection(other).is_empty()
    }
}

impl Measurement {
    /// The links that were confirmed to be slow.
    pub fn slow_links(&self) -> SlowLinks {
        let is_slow = |speed: Option<Speed>| speed.is_some_and(|speed| speed.is_slow);
        SlowLinks {
            gpus: is_slow(self.gpus),
            network: is_slow(self.network),
            uplink: is_slow(self.uplink),
        }
    }

    /// Whether the node itself is slow, whatever its rack's uplink is.
    pub fn is_slow(&self) -> bool {
        self.slow_links().intersects(SlowLinks::OF_NODE)
    }

    /// A topology with the pairs' speeds laid over it, as a P2P test is.
    pub fn laid_over(&self, topology: Topology) -> Topology {
        topology.with_speeds(&self.pairs)
    }
}

/// A node's measurement, and what follows from it and from the node's topology.
#[derive(Debug, Default)]
pub(crate) struct Measured {
    pub record: Option<Arc<Measurement>>,
    /// The index groups nodes by this, so it changes only when the node is registered again.
    pub slow_links: SlowLinks,
    /// The pairs that weigh more for their speed than their type of link does.
    slow_pairs: Vec<GpuSet>,
    doctor_faults: OnceCell<usize>,
}

impl Measured {
    pub fn new(record: Option<Arc<Measurement>>, topology: &Topology) -> Self {
        let Some(measurement) = &record else { return Self::default() };
        let mut slow_pairs = Vec::new();
        if !measurement.pairs.is_empty() {
            let measured = measurement.laid_over(topology.clone());
            for ((a, b, before), (.., after)) in topology.links().zip(measured.links()) {
                if after.weight() > before.weight() {
                    slow_pairs.push(GpuSet::one(a).with(b));
                }
            }
        }
        let slow_links = measurement.slow_links();
        Self { record, slow_links, slow_pairs, doctor_faults: OnceCell::new() }
    }

    /// Whether a container on these GPUs is slowed down within the node. Where the slow pairs are
    /// known, only a set with such a pair is.
    pub fn slows(&self, gpus: GpuSet) -> bool {
        let has_slow_pair = self.slow_pairs.iter().any(|pair| pair.is_subset(gpus));
        self.slow_links.gpus && gpus.len() > 1 && (self.slow_pairs.is_empty() || has_slow_pair)
    }

    pub fn replace_record(&mut self, record: Arc<Measurement>) {
        self.record = Some(record);
        self.doctor_faults.take();
    }

    /// The node's `topology` with its measured pairs.
    pub fn laid_over<'a>(&self, topology: &'a Topology) -> Cow<'a, Topology> {
        match &self.record {
            Some(record) if !record.pairs.is_empty() => {
                Cow::Owned(record.laid_over(topology.clone()))
            }
            _ => Cow::Borrowed(topology),
        }
    }

    /// How many faults `doctor` finds in the node's `topology` with its measured pairs.
    pub fn doctor_faults(&self, topology: &Topology) -> usize {
        *self.doctor_faults.get_or_init(|| {
            let findings = Reading::from(self.laid_over(topology).into_owned()).diagnose(None);
            findings.iter().filter(|finding| finding.severity == Severity::Fault).count()
        })
    }
}

/// What slow links did to a grant.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SlowNodes {
    /// The grant would have had these, had they not been slow.
    Avoided(Vec<SlowNode>),
    /// The grant has these, since it did not fit without a slow link.
    Taken(Vec<SlowNode>),
}

impl fmt::Display for SlowNodes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Avoided(nodes) => write!(f, "it keeps off {}", listed(nodes)),
            Self::Taken(nodes) => write!(f, "it has {}, since nothing else fitted", listed(nodes)),
        }
    }
}

/// A node, and the slow links of it that a placement would use.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SlowNode {
    /// The node's name.
    pub node: NodeName,
    /// The links.
    pub links: SlowLinks,
}

impl fmt::Display for SlowNode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cause = if self.links.gpus {
            "measured slow between its GPUs"
        } else if self.links.network {
            "measured slow to other nodes"
        } else {
            "behind a slow rack uplink"
        };
        write!(f, "{} ({cause})", self.node)
    }
}
