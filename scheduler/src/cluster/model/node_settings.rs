//! What an operator sets on a node.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::refusal::Refusal;
use super::text::{check_labels, check_text};
use crate::resources::Amounts;

/// What an operator sets on a node. The settings outlast a new topology.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeSettings {
    /// The labels by which requests select the node.
    pub labels: BTreeMap<String, String>,
    /// Whether the node takes jobs.
    pub admission: NodeAdmission,
    /// Why the node takes no jobs, for people.
    pub note: Option<String>,
    /// The cores and memory that jobs may book. Where one is 0, the agent's report counts.
    #[serde(skip_serializing_if = "Amounts::is_none")]
    pub amounts: Amounts,
}

/// Whether a node takes jobs.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NodeAdmission {
    /// The node takes jobs.
    #[default]
    Open,
    /// The node takes no new jobs.
    Cordoned,
    /// The node takes no new jobs, and those on it have notice of this many seconds.
    Draining(u32),
}

impl NodeSettings {
    pub(in crate::cluster) fn check(&self) -> Result<(), Refusal> {
        if let Some(note) = &self.note {
            check_text("`note`", note)?;
        }
        self.amounts.check().map_err(Refusal::Invalid)?;
        check_labels(&self.labels)
    }
}
