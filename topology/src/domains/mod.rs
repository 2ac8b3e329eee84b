//! The domains above nodes: NVLink domains, racks and spines.

mod document;
mod dump;
mod hostlist;
mod infiniband;
mod labels;
mod slurm;

pub use hostlist::host_names;
pub use labels::{DomainLabels, LabelledDomains};

use std::collections::{HashMap, HashSet};
use std::fmt;

use petgraph::graph::{DiGraph, NodeIndex};
use serde::{Deserialize, Serialize};

use crate::error::Error;
use crate::size_limits::FieldLimit;
use crate::syntax;
use crate::text::Text;
use crate::warning::Warning;
use hostlist::ExpansionBudget;

const MAX_DOMAINS: usize = 100_000;
const DOMAIN_LIMIT: FieldLimit = FieldLimit {
    path: "domains",
    max: MAX_DOMAINS,
    entries: "domains",
    fix: "list only those that have GPUs",
};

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

/// A domain as written, with its host lists unexpanded.
struct Definition {
    /// Where the definition stands in its file, for messages.
    location: String,
    name: String,
    level: Level,
    nodes: Vec<String>,
    domains: Vec<String>,
}

impl Definition {
    fn error(&self, problem: String) -> Error {
        Error::invalid(&self.location, problem)
    }

    fn check(&self, budget: &mut ExpansionBudget) -> Result<(), String> {
        hostlist::check_name(&self.name)?;
        for list in self.nodes.iter().chain(&self.domains) {
            budget.charge(list)?;
        }
        Ok(())
    }

    /// Expands the host lists, which [`Self::check`] must have passed.
    fn expand(&self) -> Domain {
        Domain {
            name: self.name.clone(),
            level: self.level,
            nodes: hostlist::expand(&self.nodes),
            domains: hostlist::expand(&self.domains),
        }
    }
}

fn line_location(line: usize) -> String {
    format!("line {line}")
}

enum Format {
    Ibnetdiscover,
    SlurmConf,
    SlurmYaml,
    Document,
}

impl Format {
    fn of(text: &str) -> Option<Self> {
        if infiniband::is_ibnetdiscover(text) {
            Some(Self::Ibnetdiscover)
        } else if slurm::conf::is_conf(text) {
            Some(Self::SlurmConf)
        } else if syntax::has_field(text, &["domains"]) {
            Some(Self::Document)
        } else if slurm::yaml::is_yaml(text) {
            Some(Self::SlurmYaml)
        } else {
            None
        }
    }
}

/// Whether a text describes domains, in any format.
pub(crate) fn is_domains(text: &str) -> bool {
    Format::of(text).is_some()
}

impl Domains {
    /// Reads Slurm's `topology.conf` or `topology.yaml`, the output of `scontrol show topology` or
    /// of `ibnetdiscover`, or our own YAML or JSON. The format is detected.
    pub fn parse(input: &[u8]) -> Result<(Self, Vec<Warning>), Error> {
        let text = Text::decode(input)?;
        let mut warnings = Vec::new();
        let definitions = match Format::of(text.as_str()) {
            Some(Format::Ibnetdiscover) => infiniband::read(text.as_str(), &mut warnings)?,
            Some(Format::SlurmConf) => slurm::conf::read(text.as_str(), &mut warnings)?,
            Some(Format::SlurmYaml) => slurm::yaml::read(&text, &mut warnings)?,
            Some(Format::Document) | None => document::read(&text)?,
        };
        let domains = Self::from_definitions(&definitions)?;
        warnings.extend(domains.warn_of_shared_nodes());
        Ok((domains, warnings))
    }

    fn from_definitions(definitions: &[Definition]) -> Result<Self, Error> {
        if !(1..=MAX_DOMAINS).contains(&definitions.len()) {
            let problem = format!("there are {}; give 1 to {MAX_DOMAINS}", definitions.len());
            return Err(Error::invalid("domains", problem));
        }
        // Count all names before expanding any, so that a range that blows up costs nothing.
        let mut budget = ExpansionBudget::default();
        for definition in definitions {
            definition.check(&mut budget).map_err(|problem| definition.error(problem))?;
        }
        let domains: Vec<Domain> = definitions.iter().map(Definition::expand).collect();

        let nesting = nesting_graph(&domains, definitions)?;
        if let Some(position) = first_in_cycle(&nesting) {
            let definition = &definitions[position];
            let problem = format!("`{}` lies inside itself; break the cycle", definition.name);
            return Err(definition.error(problem));
        }
        Ok(Self { domains })
    }

    /// The domains, in the order of their source.
    pub fn iter(&self) -> impl Iterator<Item = &Domain> {
        self.domains.iter()
    }

    /// Warns of nodes in several domains of one level. A node with several network cards may be,
    /// but more often it is a slip.
    fn warn_of_shared_nodes(&self) -> Option<Warning> {
        let mut domain_by_node_and_level = HashMap::new();
        let mut shared_nodes = HashSet::new();
        let mut example = None;
        for domain in self.iter() {
            for node in &domain.nodes {
                let earlier = domain_by_node_and_level.insert((node, domain.level), &domain.name);
                let Some(earlier) = earlier else { continue };
                shared_nodes.insert(node);
                if example.is_none() {
                    example = Some(format!("node {node} is in both {earlier} and {}", domain.name));
                }
            }
        }
        let example = example?;
        let count = shared_nodes.len();
        Some(Warning::new(format!("{example}; nodes in several domains of one level: {count}")))
    }
}

/// A graph with a vertex for each domain and an edge to each domain that it holds. Refuses a name
/// that is defined twice or not at all, and a domain in one of the wrong level.
fn nesting_graph(domains: &[Domain], definitions: &[Definition]) -> Result<DiGraph<(), ()>, Error> {
    let mut graph = DiGraph::new();
    let mut vertices = HashMap::new();
    for definition in definitions {
        let name = &definition.name;
        let vertex = graph.add_node(());
        if vertices.insert(name, vertex).is_some() {
            let problem = format!("`{name}` is defined twice; give each its own name");
            return Err(definition.error(problem));
        }
    }
    for (position, outer) in domains.iter().enumerate() {
        let Domain { name, level, .. } = outer;
        for inner in &outer.domains {
            let Some(&inner_vertex) = vertices.get(inner) else {
                let problem = format!("`{name}` lists `{inner}`, which is not defined");
                return Err(definitions[position].error(problem));
            };
            let inner_level = domains[inner_vertex.index()].level;
            if inner_level >= *level && *level != Level::Spine {
                let problem =
                    format!("the {level} `{name}` cannot hold the {inner_level} `{inner}`");
                return Err(definitions[position].error(problem));
            }
            graph.add_edge(NodeIndex::new(position), inner_vertex, ());
        }
    }
    Ok(graph)
}

/// The position of the first domain that lies inside itself.
fn first_in_cycle(nesting: &DiGraph<(), ()>) -> Option<usize> {
    // Kosaraju's algorithm does not recurse, so a long chain cannot overflow the stack.
    let components = petgraph::algo::kosaraju_scc(nesting);
    let is_cycle = |members: &Vec<NodeIndex>| {
        members.len() > 1 || nesting.contains_edge(members[0], members[0])
    };
    components.into_iter().filter(is_cycle).flatten().map(NodeIndex::index).min()
}
