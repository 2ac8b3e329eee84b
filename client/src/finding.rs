//! What `tightknit doctor` finds in the topologies of the registered nodes.

use serde::{Deserialize, Serialize};

/// One thing that is wrong with a node, or worth knowing.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct NodeFinding {
    /// The node's name.
    pub node: String,
    /// Whether the node's GPUs are simulated.
    pub simulated: bool,
    /// The kind of finding, such as `fewer_nvlinks`.
    pub check: String,
    /// `fault` if something is broken, or `advice` if the machine is as it was built.
    pub severity: String,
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

/// One page of `GET /v1/findings`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct FindingPage {
    /// The findings on one page of nodes, in order of their names. There may be none.
    pub items: Vec<NodeFinding>,
    /// The cursor of the next page, if there is one.
    pub next: Option<String>,
}
