//! Reads our own YAML and JSON for domains.

use serde::{Deserialize, Deserializer};

use super::hostlist::MAX_NAMES;
use super::{DOMAIN_LIMIT, Definition, Domains, Level, MAX_DOMAINS};
use crate::error::Error;
use crate::size_limits::{FieldLimit, SizeLimits};
use crate::syntax::{self, Located};
use crate::text::Text;

/// The document, its list, and an entry's map and four fields are values besides the names.
const LIMITS: SizeLimits = SizeLimits {
    values: 2 + 5 * MAX_DOMAINS + MAX_NAMES as usize,
    fields: &[DOMAIN_LIMIT, names("domains[].nodes"), names("domains[].domains")],
};

const fn names(path: &'static str) -> FieldLimit {
    let fix = "list only the nodes that have GPUs";
    FieldLimit { path, max: MAX_NAMES as usize, entries: "names", fix }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Document {
    domains: Vec<Entry>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    name: Located,
    level: Level,
    nodes: Option<HostLists>,
    domains: Option<HostLists>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a host range such as \"n[01-16]\", or a list of them")]
enum HostLists {
    One(String),
    Many(Vec<String>),
}

pub(super) fn read(text: &Text) -> Result<Vec<Definition>, Error> {
    syntax::from_document(text, &LIMITS).map(definitions)
}

/// Reads what `Serialize` writes.
impl<'de> Deserialize<'de> for Domains {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let definitions = definitions(Document::deserialize(input)?);
        Self::from_definitions(&definitions).map_err(serde::de::Error::custom)
    }
}

fn definitions(document: Document) -> Vec<Definition> {
    let mut definitions = Vec::new();
    for (position, entry) in document.domains.into_iter().enumerate() {
        definitions.push(Definition {
            location: entry.name.place(|| format!("domains[{position}]")),
            name: entry.name.text().into(),
            level: entry.level,
            nodes: into_vec(entry.nodes),
            domains: into_vec(entry.domains),
        });
    }
    definitions
}

fn into_vec(lists: Option<HostLists>) -> Vec<String> {
    match lists {
        Some(HostLists::One(list)) => vec![list],
        Some(HostLists::Many(lists)) => lists,
        None => Vec::new(),
    }
}
