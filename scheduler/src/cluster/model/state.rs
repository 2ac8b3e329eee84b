//! The states of an allocation.
//!
//! ```text
//! Queued ──▶ Granted ──▶ Expired or Preempted
//!    │          │                 │
//!    └──────────┴─────────────────┴──▶ Released
//! ```

use std::fmt;

use serde::{Deserialize, Serialize};

/// Where an allocation is in its life.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// Waiting for GPUs.
    Queued,
    /// Holding its GPUs.
    Granted,
    /// Its lease or its time ran out. Its job may still run, so it keeps its GPUs until released.
    Expired,
    /// Its notice ran out. It too keeps its GPUs until released.
    Preempted,
    /// Without GPUs, and remembered only so that a repeated request gets the same answer.
    Released,
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Queued => "queued",
            Self::Granted => "granted",
            Self::Expired => "expired",
            Self::Preempted => "preempted",
            Self::Released => "released",
        })
    }
}
