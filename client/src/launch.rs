//! A command that agents start on an allocation's GPUs, and its output.
//!
//! The service stores no output. An agent offers each chunk again until the reader has taken it.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

/// The body of `PUT /v1/allocations/{id}/launch`.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Launch {
    /// The program and its arguments. No shell reads them.
    pub command: Vec<String>,
    /// Variables for each rank, besides the grant's.
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    /// The folder to run in; the account's home if left out.
    pub directory: Option<String>,
    /// How long ranks that were told to stop may take.
    pub grace_seconds: Option<u32>,
}

/// Its arguments and variables may hold secrets.
impl fmt::Debug for Launch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Launch").field("program", &self.command.first()).finish_non_exhaustive()
    }
}

/// A stretch of one node's output.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Output {
    /// How many chunks came before these.
    pub first: u64,
    /// Lines of the node's ranks, each behind its rank.
    pub chunks: Vec<Chunk>,
    /// Once no more will come: how the node's ranks ended. It counts as one more chunk.
    pub exit: Option<Exit>,
}

impl Output {
    /// How many chunks a reader has taken once it has all of this.
    pub fn end(&self) -> u64 {
        self.first.saturating_add(self.chunks.len() as u64 + u64::from(self.exit.is_some()))
    }
}

/// Some output of one stream.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Chunk {
    /// Whether it is of standard error.
    pub stderr: bool,
    /// Its bytes.
    pub base64: String,
}

/// How one node's ranks ended.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Exit {
    /// As a shell gives it.
    pub code: u8,
    /// If the agent itself is the cause: what went wrong.
    pub problem: Option<String>,
}

/// How many chunks of each node the reader has taken: the body of `POST /v1/allocations/{id}/output`,
/// and, for its own node, the reply to an agent's output.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Taken {
    /// By node; 2^64 - 1 once the reader has had the node's `exit`.
    #[serde(default)]
    pub taken: BTreeMap<String, u64>,
}

/// The reply to `POST /v1/allocations/{id}/output`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Outputs {
    /// By node: output that goes beyond what was taken. It may begin before that.
    pub nodes: BTreeMap<String, Output>,
}
