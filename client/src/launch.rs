//! A command that agents start on an allocation's GPUs, and its output.
//!
//! The service stores no output. An agent offers each chunk again until the reader has taken it.
//! Before you add a field to [`Launch`], read the steps in `capabilities.rs`.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

/// A command to run once for each GPU. As the body of `PUT /v1/allocations/{id}/launch`, it may
/// have no unknown fields.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Launch {
    /// The program and its arguments. No shell reads them.
    pub command: Vec<String>,
    /// Environment variables for each rank, in addition to those of the grant.
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    /// The folder to run in; the account's home if left out.
    pub directory: Option<String>,
    /// How long ranks may take to exit after they are told to stop.
    pub grace_seconds: Option<u32>,
}

/// Shows only the program, because the arguments and variables may hold secrets.
impl fmt::Debug for Launch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Launch").field("program", &self.command.first()).finish_non_exhaustive()
    }
}

/// Reads a [`Launch`] that a person may have written, and so refuses unknown fields. A plain
/// `Launch` ignores them, since it also arrives in an agent's work and from the store.
#[derive(Deserialize)]
#[serde(transparent)]
pub struct StrictLaunch(#[serde(with = "StrictLaunchFields")] pub Launch);

/// The fields of [`Launch`] again. The derived code fails to compile if one is missing here.
#[derive(Deserialize)]
#[serde(remote = "Launch", deny_unknown_fields)]
struct StrictLaunchFields {
    command: Vec<String>,
    #[serde(default)]
    env: BTreeMap<String, String>,
    directory: Option<String>,
    grace_seconds: Option<u32>,
}

/// A run of consecutive chunks of one node's output.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Output {
    /// How many chunks came before these.
    pub first: u64,
    /// Lines from the node's ranks, each prefixed with its rank.
    pub chunks: Vec<Chunk>,
    /// How the node's ranks ended, once no more output will come. It counts as one more chunk.
    pub exit: Option<Exit>,
}

impl Output {
    /// How many chunks a reader has taken once it has all of this output.
    pub fn end(&self) -> u64 {
        let mut count = self.chunks.len() as u64;
        if self.exit.is_some() {
            count += 1;
        }
        self.first.saturating_add(count)
    }
}

/// Some bytes of standard output or standard error.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Chunk {
    /// Whether the bytes are from standard error.
    pub stderr: bool,
    /// The bytes, in Base64.
    pub base64: String,
}

/// How one node's ranks ended.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Exit {
    /// The exit code, as a shell reports it.
    pub code: u8,
    /// What went wrong, if the failure was the agent's and not the command's.
    pub problem: Option<String>,
}

/// How many chunks of each node the reader has taken. This is the body of `POST
/// /v1/allocations/{id}/output`, and the reply to an agent that offers output.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Taken {
    /// The count for each node; 2^64 - 1 once the reader has received the node's `exit`.
    #[serde(default)]
    pub taken: BTreeMap<String, u64>,
}

/// The reply to `POST /v1/allocations/{id}/output`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Outputs {
    /// New output, by node. It may begin with chunks that the reader has already taken.
    pub nodes: BTreeMap<String, Output>,
}
