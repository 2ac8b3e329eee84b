//! Measuring the cluster. Speeds are bus bandwidths in KB/s, and times are milliseconds since 1970.

use serde::{Deserialize, Serialize};
use ureq::http::Method;

use crate::call::{Call, escaped};
use crate::{Client, Error};

/// The body of `POST /v1/measurements`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct MeasureRequest {
    /// The nodes to measure; all if left out.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub nodes: Vec<String>,
    /// The queue of the tests' jobs; the service's `--measure-queue` if left out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub queue: Option<String>,
    /// After how long a test counts as hung; 240 if left out, or 60 on simulated GPUs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout_seconds: Option<u32>,
}

/// One measurement of some nodes, while it runs and once it has ended.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Measurement {
    /// The measurement's id.
    pub id: String,
    /// Whether it has ended. `nodes`, `racks` and `tests` are empty until then.
    pub ended: bool,
    /// Why it ended before it had judged, if it did.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub problem: Option<String>,
    /// How many rounds have begun.
    pub rounds: usize,
    /// How many tests the last of those rounds has.
    pub tests_in_round: usize,
    /// How many of those tests have ended.
    pub tests_ended: usize,
    /// The GPU time that the tests have taken.
    pub gpu_seconds: u64,
    /// The nodes that were asked for, in order of name.
    pub nodes: Vec<MeasuredNode>,
    /// The racks whose uplinks were tested.
    pub racks: Vec<MeasuredRack>,
    /// Every test, round by round.
    pub tests: Vec<MeasuredTest>,
}

/// What a measurement has found of one node.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct MeasuredNode {
    /// The node's name.
    pub name: String,
    /// Whether the node is now marked slow, by this measurement or an earlier one.
    pub slow: bool,
    /// The nodes that it is compared with, such as `8 × NVIDIA H100`.
    pub kind: String,
    /// Whether its GPUs are simulated, so that host memory was timed and not NCCL.
    pub simulated: bool,
    /// The node's rack or NVLink domain.
    pub rack: Option<String>,
    /// The allreduce over its own GPUs.
    pub gpus: Figure,
    /// The allreduce with another node.
    pub network: Figure,
    /// Why a test failed, or why the node was left out.
    pub problem: Option<String>,
}

/// What a measurement has found of a rack's uplink.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct MeasuredRack {
    /// The rack's name.
    pub name: String,
    /// Whether the uplink was found to be slow.
    pub slow: bool,
    /// The allreduce with a node of another rack.
    pub uplink: Figure,
    /// Whether that is much slower than one within a rack. A network may be built that way.
    pub slower_than_within: bool,
}

/// A link's best result beside the median of its kind.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Figure {
    /// What is concluded.
    pub verdict: Verdict,
    /// The best result.
    pub kilobytes_per_second: Option<u32>,
    /// The median of its kind.
    pub median: Option<u32>,
}

/// What is concluded of one link.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Verdict {
    /// It keeps up with the median of its kind.
    Fine,
    /// It does not, and a repeat has confirmed that.
    Slow,
    /// Its figure is low, and no repeat has confirmed it.
    Unconfirmed,
    /// Too few of its kind have a figure to compare with.
    TooFew,
    /// Its tests failed or hung.
    Failed,
    /// It has had no test.
    #[default]
    Untested,
    /// A verdict that a newer service has and this client does not.
    #[serde(other)]
    Unknown,
}

/// One allreduce of a measurement.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct MeasuredTest {
    /// The test's round, from 1.
    pub round: usize,
    /// Its one or two nodes.
    pub nodes: Vec<String>,
    /// Its job, which has its logs.
    pub job: Option<String>,
    /// Its result.
    pub kilobytes_per_second: Option<u32>,
    /// Why it has none.
    pub problem: Option<String>,
}

/// The stored figures of a node.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct NodeSpeeds {
    /// When the node was last tested, with or without a result.
    pub tested_ms: Option<u64>,
    /// The allreduce over its own GPUs.
    pub gpus: Option<Speed>,
    /// The allreduce with another node.
    pub network: Option<Speed>,
    /// The allreduce between its rack and another.
    pub uplink: Option<Speed>,
    /// Why its last test gave no result.
    pub problem: Option<String>,
}

/// One stored figure.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Speed {
    /// The best result.
    pub kilobytes_per_second: u32,
    /// The median of the node's kind at the time, unless there were too few.
    pub median: Option<u32>,
    /// Whether it was confirmed to be slow.
    pub slow: bool,
    /// When it was measured.
    pub measured_ms: u64,
}

/// What the ranks of one test have timed.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct TestResult {
    /// The allreduce over all ranks.
    pub kilobytes_per_second: u32,
    /// Two GPUs' indices, the lower first, and their MB/s: three numbers for each pair.
    #[cfg_attr(feature = "openapi", schema(value_type = Vec<Vec<u32>>))]
    pub pairs: Vec<(usize, usize, u32)>,
}

/// The body of `PUT /v1/cliques/{name}/result`.
#[derive(Clone, Default, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct TestReport {
    /// The secret of the test's clique.
    pub secret: String,
    /// What the ranks have timed.
    pub result: TestResult,
}

impl Client {
    /// Starts a measurement. Only one that was asked for runs at a time.
    pub fn measure(&self, request: &MeasureRequest) -> Result<Measurement, Error> {
        self.create("measurements", request, None)
    }

    /// A measurement as it stands. The service keeps the last few, until it restarts.
    pub fn measurement(&self, id: &str) -> Result<Measurement, Error> {
        self.fetch(Call::new(Method::GET, format!("measurements/{}", escaped(id))))
    }

    /// Stops a measurement, which then stores nothing.
    pub fn cancel_measurement(&self, id: &str) -> Result<(), Error> {
        self.send(Call::new(Method::DELETE, format!("measurements/{}", escaped(id))))
    }

    /// For rank 0 of a test: hands in the result.
    #[doc(hidden)]
    pub fn report_test(&self, clique: &str, report: &TestReport) -> Result<(), Error> {
        self.send(
            Call::new(Method::PUT, format!("cliques/{}/result", escaped(clique))).json(report),
        )
    }
}
