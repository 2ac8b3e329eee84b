//! The roles that a token can have.

use std::fmt;

use serde::{Deserialize, Serialize};

/// What a token allows.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Role {
    /// May read everything except secrets.
    Reader,
    /// May read, and hold allocations in the token's name and queues.
    User,
    /// May register and report the node that has the token's name.
    Node,
    /// May do everything.
    Admin,
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Reader => "reader",
            Self::User => "user",
            Self::Node => "node",
            Self::Admin => "admin",
        })
    }
}
