use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Refusal;

/// The longest DNS name.
pub(super) const MAX_NAME_BYTES: usize = 253;

/// A node's name: letters, digits, `.`, `_` and `-`, as in a host name.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct NodeName(pub(super) Arc<str>);

impl NodeName {
    /// Checks a name.
    pub fn new(name: &str) -> Result<Self, Refusal> {
        let valid = name.len() <= MAX_NAME_BYTES
            && name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
        if valid { Ok(Self(name.into())) } else { Err(Refusal::BadNodeName) }
    }
}

impl fmt::Display for NodeName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

/// An allocation's id. The caller makes it, since the core has no source of randomness.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct AllocationId(Arc<str>);

impl From<String> for AllocationId {
    fn from(id: String) -> Self {
        Self(id.into())
    }
}

impl fmt::Display for AllocationId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

/// Checks a user's free text, which ends up in tables, messages and logs.
pub(super) fn check_text(field: &str, text: &str) -> Result<(), Refusal> {
    if text.len() <= MAX_NAME_BYTES && !text.contains(char::is_control) {
        return Ok(());
    }
    Err(Refusal::Invalid(format!("{field} must be one line of at most {MAX_NAME_BYTES} bytes")))
}

/// Counts things in words: "1 GPU", "2 GPUs".
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Lists the first few of some names: "a, b, c and 4 more".
pub fn listed(names: impl IntoIterator<Item = impl ToString>) -> String {
    const SHOWN: usize = 5;
    let mut names = names.into_iter();
    let shown = Vec::from_iter(names.by_ref().take(SHOWN).map(|name| name.to_string())).join(", ");
    match names.count() {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}
