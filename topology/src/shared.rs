//! What the project's other crates share with this one. It is no part of the public interface.

use serde::de::DeserializeOwned;

use crate::Error;

/// A value as written, so that the name `no` is no boolean, with its line if the parser knows it.
#[derive(Debug, serde::Deserialize)]
#[serde(transparent)]
pub struct Located(serde_saphyr::Spanned<String>);

impl Located {
    /// The value, as text.
    pub fn text(&self) -> &str {
        &self.0.value
    }

    /// `line 3`, or `otherwise` in JSON, whose parser keeps no lines.
    pub fn place(&self, otherwise: impl FnOnce() -> String) -> String {
        match self.0.referenced.line() {
            0 => otherwise(),
            line => format!("line {line}"),
        }
    }
}

/// Reads JSON or YAML, however it was saved.
pub fn document<T: DeserializeOwned>(input: &[u8]) -> Result<T, Error> {
    crate::syntax::from_document(&crate::text::Text::decode(input)?)
}

/// The refusal of a value that is well formed but cannot be right.
pub fn invalid(place: impl Into<String>, problem: impl Into<String>) -> Error {
    Error::invalid(place, problem)
}

pub use crate::domains::host_names;
pub use crate::dump::aligned;
pub use crate::error::excerpt;
pub use crate::id_list::ids;
pub use crate::read::parse_tolerant;
pub use crate::text::{NOT_UTF8, REPLACED_BYTE, plain_text};

/// Reads JSON from our own programs and from the store, ignoring unknown fields.
pub mod tolerant {
    pub use crate::tolerant::{deserialize, from_json};
}
