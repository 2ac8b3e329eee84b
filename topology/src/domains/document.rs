//! Our own YAML and JSON for domains, and the dumps.

use serde::Deserialize;

use super::{Domain, Domains, Draft, Level, hosts};
use crate::dump;
use crate::error::Error;
use crate::shared::Located;
use crate::syntax;
use crate::text::Text;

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
    nodes: Option<Lists>,
    domains: Option<Lists>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a host range such as \"n[01-16]\", or a list of them")]
enum Lists {
    One(String),
    Many(Vec<String>),
}

pub(super) fn read(text: &Text) -> Result<Vec<Draft>, Error> {
    syntax::from_document(text).map(drafts)
}

/// Reads what `Serialize` writes.
impl<'de> Deserialize<'de> for Domains {
    fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let drafts = drafts(Document::deserialize(input)?);
        Self::from_drafts(&drafts).map_err(serde::de::Error::custom)
    }
}

fn drafts(document: Document) -> Vec<Draft> {
    let lists = |lists| match lists {
        Some(Lists::One(list)) => vec![list],
        Some(Lists::Many(lists)) => lists,
        None => Vec::new(),
    };
    let draft = |(at, entry): (usize, Entry)| Draft {
        place: entry.name.place(|| format!("domains[{at}]")),
        name: entry.name.text().into(),
        level: entry.level,
        nodes: lists(entry.nodes),
        domains: lists(entry.domains),
    };
    document.domains.into_iter().enumerate().map(draft).collect()
}

// Names hold only letters, digits, `-`, `_` and `.`, so quotes are all the escaping that they need.
impl Domains {
    /// One line of JSON with every name spelt out, which [`Domains::parse`] reads back.
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("the layout has only string keys") + "\n"
    }

    /// YAML with host ranges, which [`Domains::parse`] reads back.
    pub fn to_yaml(&self) -> String {
        let list = |field, names: &[String]| match names {
            [] => String::new(),
            _ => format!("  {field}: \"{}\"\n", hosts::compress(names).join(",")),
        };
        let entry = |Domain { name, level, nodes, domains }: &Domain| {
            format!(
                "- name: \"{name}\"\n  level: {level}\n{}{}",
                list("nodes", nodes),
                list("domains", domains)
            )
        };
        format!("domains:\n{}", self.iter().map(entry).collect::<String>())
    }

    /// A table for people.
    pub fn to_table(&self) -> String {
        let row = |Domain { name, level, nodes, domains }: &Domain| {
            let members = [hosts::compress(domains), hosts::compress(nodes)].concat();
            vec![name.clone(), level.to_string(), nodes.len().to_string(), members.join(",")]
        };
        let header = ["Domain", "Level", "Own nodes", "Holds"].map(String::from).to_vec();
        dump::aligned(&[header].into_iter().chain(self.iter().map(row)).collect::<Vec<_>>())
    }

    /// The nesting, for Graphviz.
    pub fn to_dot(&self) -> String {
        let statements = |Domain { name, level, nodes, domains }: &Domain| {
            let edges: String =
                domains.iter().map(|inner| format!("  \"{name}\" -> \"{inner}\";\n")).collect();
            let count =
                if nodes.is_empty() { String::new() } else { format!(", {} nodes", nodes.len()) };
            format!("  \"{name}\" [label=\"{name}\\n{level}{count}\"];\n{edges}")
        };
        format!(
            "digraph domains {{\n  node [shape=box];\n{}}}\n",
            self.iter().map(statements).collect::<String>()
        )
    }
}
