//! Slurm's `topology.yaml`: a list of named topologies, of which one is read.

use serde::Deserialize;

use super::{SlurmTopology, Unit};
use crate::domains::{DOMAIN_LIMIT, Definition};
use crate::error::{Error, excerpt};
use crate::size_limits::{FieldLimit, SizeLimits};
use crate::syntax::{self, Located};
use crate::text::Text;
use crate::warning::Warning;

/// The switches, and the blocks, of all topologies count together.
const LIMITS: SizeLimits = SizeLimits {
    values: 5 * DOMAIN_LIMIT.max,
    fields: &[
        FieldLimit { path: "[].tree.switches", ..DOMAIN_LIMIT },
        FieldLimit { path: "[].block.blocks", ..DOMAIN_LIMIT },
    ],
};

/// Other fields are ignored: they are the kinds of topology that have no domains, such as `ring`.
#[derive(Deserialize)]
struct Entry {
    topology: Located,
    #[serde(default)]
    cluster_default: bool,
    tree: Option<Tree>,
    block: Option<Blocks>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Tree {
    switches: Vec<Switch>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Switch {
    switch: Located,
    children: Option<String>,
    nodes: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Blocks {
    #[serde(default)]
    block_sizes: Vec<u32>,
    blocks: Vec<Block>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Block {
    block: Located,
    nodes: Option<String>,
}

pub(in crate::domains) fn is_yaml(text: &str) -> bool {
    let is_list = text.lines().any(|line| line.trim_start().starts_with(['-', '[']));
    is_list && syntax::has_field(text, &["- topology", "topology"])
}

pub(in crate::domains) fn read(
    text: &Text,
    warnings: &mut Vec<Warning>,
) -> Result<Vec<Definition>, Error> {
    let entries: Vec<Entry> = syntax::from_document(text, &LIMITS)?;
    let usable = || entries.iter().filter(|entry| entry.tree.is_some() || entry.block.is_some());
    let Some(entry) = usable().find(|entry| entry.cluster_default).or(usable().next()) else {
        let problem = "none has a `tree` or a `block`; the other kinds have no racks";
        return Err(Error::invalid("topologies", problem));
    };
    if entries.len() > 1 {
        warnings.push(Warning::new(format!(
            "of {} topologies only `{}` is read; for another, pass the output of \
             `scontrol show topology NAME`",
            entries.len(),
            excerpt(entry.topology.text())
        )));
    }
    Ok(entry.to_topology()?.finish(warnings))
}

impl Entry {
    fn to_topology(&self) -> Result<SlurmTopology, Error> {
        let mut topology = SlurmTopology::default();
        let mut add = |name: &Located, unit: Unit| {
            let location = name.place(|| excerpt(name.text()));
            topology
                .add(&unit, location.clone())
                .map_err(|problem| Error::invalid(location, problem))
        };
        for Switch { switch, children, nodes } in self.tree.iter().flat_map(|tree| &tree.switches) {
            let switches = host_list(children.as_deref());
            let nodes = host_list(nodes.as_deref());
            add(switch, Unit { name: switch.text(), is_block: false, nodes, switches })?;
        }
        let Some(Blocks { block_sizes, blocks }) = &self.block else { return Ok(topology) };
        for Block { block, nodes } in blocks {
            let nodes = host_list(nodes.as_deref());
            add(block, Unit { name: block.text(), is_block: true, nodes, switches: None })?;
        }
        let location = "block_sizes";
        topology
            .set_block_sizes(block_sizes.clone(), location.into())
            .map_err(|problem| Error::invalid(location, problem))?;
        Ok(topology)
    }
}

/// An empty host list counts as none.
fn host_list(list: Option<&str>) -> Option<&str> {
    list.filter(|list| !list.is_empty())
}
