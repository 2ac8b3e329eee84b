//! Writes domains as JSON, YAML, a table or a graph.
//!
//! Names hold only letters, digits, `-`, `_` and `.`, so quotes are all the escaping they need.

use super::{Domain, Domains, hostlist};
use crate::dump::aligned;

impl Domains {
    /// One line of JSON with every name spelt out, which [`Domains::parse`] reads back.
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("the layout has only string keys") + "\n"
    }

    /// YAML with host ranges, which [`Domains::parse`] reads back.
    pub fn to_yaml(&self) -> String {
        let mut yaml = String::from("domains:\n");
        for Domain { name, level, nodes, domains } in self.iter() {
            yaml += &format!("- name: \"{name}\"\n  level: {level}\n");
            if !nodes.is_empty() {
                yaml += &format!("  nodes: \"{}\"\n", hostlist::compress(nodes).join(","));
            }
            if !domains.is_empty() {
                yaml += &format!("  domains: \"{}\"\n", hostlist::compress(domains).join(","));
            }
        }
        yaml
    }

    /// A table for people.
    pub fn to_table(&self) -> String {
        let header = ["Domain", "Level", "Own nodes", "Holds"].map(String::from);
        let mut rows = vec![header.to_vec()];
        for Domain { name, level, nodes, domains } in self.iter() {
            let members = [hostlist::compress(domains), hostlist::compress(nodes)].concat();
            let node_count = nodes.len().to_string();
            rows.push(vec![name.clone(), level.to_string(), node_count, members.join(",")]);
        }
        aligned(&rows)
    }

    /// The nesting, for Graphviz.
    pub fn to_dot(&self) -> String {
        let mut dot = String::from("digraph domains {\n  node [shape=box];\n");
        for Domain { name, level, nodes, domains } in self.iter() {
            let mut label = format!("{name}\\n{level}");
            if !nodes.is_empty() {
                label += &format!(", {} nodes", nodes.len());
            }
            dot += &format!("  \"{name}\" [label=\"{label}\"];\n");
            for inner in domains {
                dot += &format!("  \"{name}\" -> \"{inner}\";\n");
            }
        }
        dot + "}\n"
    }
}
