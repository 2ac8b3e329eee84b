//! What passes through the service's relay: logs from the nodes, and keys to a job's terminal.
//!
//! Agents only ever call the service. So a reader's request becomes a [`LogOrder`] in each node's
//! work, the agents answer with a series of [`LogBatch`]es, and the reader gets those as
//! [`LogEvent`]s. A position in a log is an *offset*, which only the agent interprets.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::Chunk;

/// The body of `POST /v1/jobs/{id}/output`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct LogRequest {
    /// The attempt's number; the last attempt if left out.
    pub attempt: Option<usize>,
    /// Whether to go on until the attempt's tasks have ended.
    pub follow: bool,
    /// For each node, the `next_offset` of the last event that the reader has.
    pub offsets: BTreeMap<String, u64>,
    /// The nodes whose log the reader has to its end.
    #[cfg_attr(feature = "openapi", schema(value_type = Vec<String>))]
    pub finished: BTreeSet<String>,
}

/// One line of the reply to `POST /v1/jobs/{id}/output`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct LogEvent {
    /// The node that the output is from.
    pub node: String,
    /// The output.
    pub batch: LogBatch,
}

/// Some output of one task.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(default)]
#[non_exhaustive]
pub struct LogBatch {
    /// The output. A batch without any shows that the node is still there.
    pub chunks: Vec<Chunk>,
    /// Where the next batch begins.
    pub next_offset: u64,
    /// Whether this is the last batch.
    pub finished: bool,
    /// Whether the node has no log of the task.
    pub missing: bool,
}

/// Asks an agent to send a task's log.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct LogOrder {
    /// Names the reader in `PUT /v1/nodes/{name}/logs/{stream}`.
    pub stream: String,
    /// The task's allocation.
    pub allocation: String,
    /// Where to begin.
    pub offset: u64,
    /// Whether to go on until the task has ended.
    pub follow: bool,
}

/// Keys for a job's terminal, and the size of its window.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(default)]
#[non_exhaustive]
pub struct TerminalInput {
    /// Rises with each input, from 1, so that one which is sent again is typed only once.
    pub sequence: u64,
    /// The keys, in Base64; at most 2,048 bytes.
    pub base64: String,
    /// The window's height; 0 leaves the size as it is.
    pub rows: u16,
    /// The window's width.
    pub columns: u16,
}

impl TerminalInput {
    /// The most bytes of keys in one input. With it, an input fits in one write to a pipe.
    pub const MAX_BYTES: usize = 2048;
}

/// Keeps the lines of several nodes apart in an output that they share.
#[derive(Debug, Default)]
pub struct OpenLine {
    /// The node whose line has begun and not ended.
    node: Option<String>,
}

impl OpenLine {
    /// A node's next bytes as they should be written: after a line break, if another node's line is
    /// open.
    pub fn continued_by(&mut self, node: &str, mut bytes: Vec<u8>) -> Vec<u8> {
        if bytes.is_empty() {
            return bytes;
        }
        if self.node.as_deref().is_some_and(|owner| owner != node) {
            bytes.insert(0, b'\n');
        }
        self.node = if bytes.ends_with(b"\n") { None } else { Some(node.into()) };
        bytes
    }
}
