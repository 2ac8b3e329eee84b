//! The domains above nodes: NVLink domains, racks and spines.

mod document;
mod hosts;
mod slurm;

pub use hosts::host_names;

use std::collections::{HashMap, HashSet};
use std::fmt;

use petgraph::graph::{DiGraph, NodeIndex};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Warning};
use crate::syntax;
use crate::text::Text;
use hosts::Allowance;

const MAX_DOMAINS: usize = 100_000;

/// How near the nodes of a domain are to each other, nearest first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Level {
    /// Joined by multi-node NVLink.
    Nvlink,
    /// Under one leaf switch.
    Rack,
    /// Under a switch above the leaves. Spines may nest.
    Spine,
}

impl fmt::Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Nvlink => "nvlink",
            Self::Rack => "rack",
            Self::Spine => "spine",
        })
    }
}

/// A named group of nodes and of smaller domains.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Domain {
    /// Its name.
    pub name: String,
    /// How near its nodes are.
    pub level: Level,
    /// The nodes directly in it.
    pub nodes: Vec<String>,
    /// The names of the domains directly in it.
    pub domains: Vec<String>,
}

/// A cluster's domains. They form no cycle, but as in a fat tree one may lie in several others.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Domains {
    domains: Vec<Domain>,
}

/// A domain as written, with its host ranges unexpanded.
struct Draft {
    /// Where it stands, for messages.
    place: String,
    name: String,
    level: Level,
    nodes: Vec<String>,
    domains: Vec<String>,
}

pub(crate) fn is_domains(text: &str) -> bool {
    slurm::is_slurm(text) || syntax::has_field(text, &["domains"])
}

impl Domains {
    /// Reads Slurm's `topology.conf`, or our own YAML or JSON. The format is detected.
    pub fn parse(input: &[u8]) -> Result<(Self, Vec<Warning>), Error> {
        let text = Text::decode(input)?;
        let mut warnings = Vec::new();
        let drafts = if slurm::is_slurm(text.as_str()) {
            slurm::read(text.as_str(), &mut warnings)
        } else {
            document::read(&text)
        }?;
        let domains = Self::from_drafts(&drafts)?;
        warnings.extend(domains.warn_of_shared_nodes());
        Ok((domains, warnings))
    }

    fn from_drafts(drafts: &[Draft]) -> Result<Self, Error> {
        if !(1..=MAX_DOMAINS).contains(&drafts.len()) {
            return Err(Error::invalid(
                "domains",
                format!("there are {}; give 1 to {MAX_DOMAINS}", drafts.len()),
            ));
        }
        // Counting comes first, so that a range that blows up costs nothing.
        let mut allowance = Allowance::default();
        for draft in drafts {
            let mut lists = draft.nodes.iter().chain(&draft.domains);
            hosts::check_name(&draft.name)
                .and_then(|()| lists.try_for_each(|list| allowance.take(list)))
                .map_err(|problem| Error::invalid(&draft.place, problem))?;
        }
        let domain = |draft: &Draft| Domain {
            name: draft.name.clone(),
            level: draft.level,
            nodes: hosts::expand(&draft.nodes),
            domains: hosts::expand(&draft.domains),
        };
        let domains = Self { domains: drafts.iter().map(domain).collect() };
        domains
            .check_nesting()
            .map_err(|(at, problem)| Error::invalid(&drafts[at].place, problem))?;
        Ok(domains)
    }

    /// The domains, in the order of their source.
    pub fn iter(&self) -> impl Iterator<Item = &Domain> {
        self.domains.iter()
    }

    /// The error gives the position of the domain at fault.
    fn check_nesting(&self) -> Result<(), (usize, String)> {
        let mut positions = HashMap::new();
        let mut graph = DiGraph::<(), ()>::new();
        for (at, Domain { name, .. }) in self.iter().enumerate() {
            graph.add_node(());
            if positions.insert(name, at).is_some() {
                return Err((at, format!("`{name}` is defined twice; give each its own name")));
            }
        }
        for (at, Domain { name, level, domains, .. }) in self.iter().enumerate() {
            for inner in domains {
                let &inner_at = positions
                    .get(inner)
                    .ok_or((at, format!("`{name}` lists `{inner}`, which is not defined")))?;
                let inner_level = self.domains[inner_at].level;
                if inner_level >= *level && *level != Level::Spine {
                    return Err((
                        at,
                        format!("the {level} `{name}` cannot hold the {inner_level} `{inner}`"),
                    ));
                }
                graph.add_edge(NodeIndex::new(at), NodeIndex::new(inner_at), ());
            }
        }
        // Kosaraju's algorithm does not recurse, so a long chain cannot overflow the stack.
        let is_cycle = |members: &Vec<NodeIndex>| {
            members.len() > 1 || graph.contains_edge(members[0], members[0])
        };
        match petgraph::algo::kosaraju_scc(&graph).into_iter().filter(is_cycle).flatten().min() {
            Some(member) => Err((
                member.index(),
                format!(
                    "`{}` lies inside itself; break the cycle",
                    self.domains[member.index()].name
                ),
            )),
            None => Ok(()),
        }
    }

    /// A node with several network cards may be in several domains, but more often it is a slip.
    fn warn_of_shared_nodes(&self) -> Option<Warning> {
        let mut homes = HashMap::new();
        let mut shared = HashSet::new();
        let mut example = None;
        for domain in self.iter() {
            for node in &domain.nodes {
                if let Some(other) = homes.insert((node, domain.level), &domain.name) {
                    shared.insert(node);
                    example.get_or_insert_with(|| {
                        format!("node {node} is in both {other} and {}", domain.name)
                    });
                }
            }
        }
        Some(Warning::new(format!(
            "{}; nodes in several domains of one level: {}",
            example?,
            shared.len()
        )))
    }
}
