//! What the project's other crates share with this one. It is no part of the public interface.

use serde::de::DeserializeOwned;

use crate::error::Error;
use crate::syntax;
use crate::text::Text;

pub use crate::domains::{DomainLabels, LabelledDomains, host_names};
pub use crate::dump::aligned;
pub use crate::error::{excerpt, shortened};
pub use crate::id_list::ids;
pub use crate::read::{parse_host, parse_tolerant};
pub use crate::size_limits::{FieldLimit, SizeLimits};
pub use crate::smi::MEASURED_TITLE;
pub use crate::syntax::Located;
pub use crate::text::{NOT_UTF8, REPLACED_BYTE, plain_text};

/// Reads JSON from our own programs and from the store, ignoring unknown fields.
pub mod tolerant {
    pub use crate::tolerant::{deserialize, from_json};
}

/// Reads JSON or YAML that a person wrote, however it was saved.
pub fn document<T: DeserializeOwned>(input: &[u8], limits: &SizeLimits) -> Result<T, Error> {
    syntax::from_document(&Text::decode(input)?, limits)
}

/// The refusal of a value that is well formed but cannot be right.
pub fn invalid(place: impl Into<String>, problem: impl Into<String>) -> Error {
    Error::invalid(place, problem)
}
