//! A list of nodes: Alibaba's, or one with `name`, `gpus`, `model`, `topology`, `count` and `rack`.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use tightknit_topology::shared::excerpt;
use tightknit_topology::{Domains, MAX_GPUS, Topology};

use super::amounts::AmountColumns;
use super::table::{Column, ColumnFinder, Row, Table};
use super::{Fleet, FleetNode, TraceError, values};
use crate::cluster::{MAX_MODELS, MAX_NODES, NodeName, counted};
use crate::simulation::Machines;
use crate::simulation::peers::MAX_PEER_GPUS;

const GPU_COLUMNS: &[&str] =
    &["gpus", "gpu", "num_gpu", "num_gpus", "gpu_count", "gpu_num", "gpus_per_node", "cap_gpu"];

struct Columns {
    gpus: Column,
    name: Column,
    model: Column,
    topology: Column,
    count: Column,
    rack: Column,
    amounts: AmountColumns,
}

impl Fleet {
    /// Nodes of 8 GPUs with a built-in topology: `mesh`, `pairs`, `switch` or `pcie`.
    pub fn uniform(topology: &str, nodes: usize, machines: &Machines) -> Result<Self, TraceError> {
        let topology = topology.replace(['|', '\n'], " ");
        let list = format!("gpus|topology|count\n8|{topology}|{nodes}");
        Self::parse(list.as_bytes(), machines).map_err(|error| TraceError::whole(error.problem))
    }

    /// Reads a list of nodes.
    pub fn parse(input: &[u8], machines: &Machines) -> Result<Self, TraceError> {
        let expected = "a list of nodes needs a column `gpus`, \
                        and may have name, model, topology, count and rack";
        let table = Table::parse(input, GPU_COLUMNS, expected)?;
        let mut finder = ColumnFinder::new(&table);
        let columns = Columns {
            gpus: finder.find(GPU_COLUMNS),
            name: finder.find(&["name", "sn", "node", "host", "hostname", "machine", "node_name"]),
            model: finder.find(&["model", "gpu_model", "gpu_type"]),
            topology: finder.find(&["topology"]),
            count: finder.find(&["count", "num_nodes", "node_num"]),
            rack: finder.find(&["rack"]),
            amounts: AmountColumns::find(&mut finder),
        };
        let mut list = NodeList::default();
        let comments = table.read_rows(|row| list.read_row(row, &columns, machines))?;
        if list.nodes.is_empty() {
            return Err(TraceError::whole("no node has a GPU"));
        }
        list.check_given_models(machines)?;

        let domains = list.racks_as_domains()?;
        let mut notes = list.notes();
        if let Some(note) = finder.note_on_unused() {
            notes.push(format!("of the nodes, {note}"));
        }
        notes.extend(comments.note("nodes"));
        Ok(Self { nodes: list.nodes, domains, notes })
    }
}

/// What a row says of its nodes' hardware. Nodes of one kind share a topology.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct NodeKind {
    model: Option<String>,
    /// The name of a built-in topology.
    topology: Option<String>,
    gpus: usize,
}

impl NodeKind {
    /// The name under which the user can give a topology for this kind.
    fn lookup_name(&self) -> Option<&str> {
        self.model.as_deref().or(self.topology.as_deref())
    }

    fn assume_topology(&self, machines: &Machines) -> Result<AssumedTopology, String> {
        let lookup_name = self.lookup_name().unwrap_or_default();
        let (topology, source) =
            machines.topology(lookup_name, self.topology.as_deref(), self.gpus)?;
        let topology =
            topology.with_model(self.model.as_deref()).map_err(|error| error.to_string())?;
        let description = match &self.model {
            Some(model) => format!("{} as {source}", excerpt(model)),
            None => source.to_string(),
        };
        Ok(AssumedTopology { topology: Arc::new(topology.into_simulated()), description })
    }
}

struct AssumedTopology {
    topology: Arc<Topology>,
    /// Such as `V100 as mesh`.
    description: String,
}

/// The nodes read so far.
#[derive(Default)]
struct NodeList {
    nodes: Vec<FleetNode>,
    names: HashSet<NodeName>,
    topologies: BTreeMap<NodeKind, AssumedTopology>,
    counts_by_description: BTreeMap<String, usize>,
    names_by_rack: BTreeMap<NodeName, Vec<String>>,
    count_without_gpus: usize,
}

impl NodeList {
    fn read_row(
        &mut self,
        row: &Row,
        columns: &Columns,
        machines: &Machines,
    ) -> Result<(), String> {
        let gpus = row.required(columns.gpus, values::count)?;
        let count = row.optional(columns.count, values::count)?.unwrap_or(1);
        if gpus == 0 {
            self.count_without_gpus += count;
            return Ok(());
        }
        if gpus > MAX_GPUS
            || self.nodes.len() + count > MAX_NODES
            || self.topologies.len() > MAX_MODELS
        {
            return Err(format!(
                "the limits are {MAX_GPUS} GPUs in a node, {MAX_NODES} nodes and \
                 {MAX_MODELS} kinds of node"
            ));
        }

        let kind = NodeKind {
            model: row.checked_text(columns.model)?.map(str::to_owned),
            topology: row.text(columns.topology).map(str::to_owned),
            gpus,
        };
        let assumed = match self.topologies.entry(kind) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let assumed = entry.key().assume_topology(machines)?;
                entry.insert(assumed)
            }
        };
        *self.counts_by_description.entry(assumed.description.clone()).or_default() += count;
        let topology = Arc::clone(&assumed.topology);

        let given_name = row.optional(columns.name, parse_name)?;
        let rack = row.optional(columns.rack, parse_name)?;
        let amounts = columns.amounts.read(row)?;
        for copy in 0..count {
            let name = match &given_name {
                Some(name) if count == 1 => name.clone(),
                Some(name) => parse_name(&format!("{name}-{copy:06}"))?,
                None => parse_name(&format!("node-{:06}", self.nodes.len()))?,
            };
            if !self.names.insert(name.clone()) {
                return Err(format!("node {name} is listed twice; give each its own name"));
            }
            if let Some(rack) = &rack {
                self.names_by_rack.entry(rack.clone()).or_default().push(name.to_string());
            }
            self.nodes.push(FleetNode { name, topology: Arc::clone(&topology), amounts });
        }
        Ok(())
    }

    /// Refuses a topology that the user gave for a model which no node has.
    fn check_given_models(&self, machines: &Machines) -> Result<(), TraceError> {
        for model in machines.given_models() {
            let mut names = self.topologies.keys().filter_map(NodeKind::lookup_name);
            if !names.any(|name| name.to_lowercase() == *model) {
                return Err(TraceError::whole(format!(
                    "a topology is given for model `{}`, which no node has",
                    excerpt(model)
                )));
            }
        }
        Ok(())
    }

    fn racks_as_domains(&self) -> Result<Option<Arc<Domains>>, TraceError> {
        if self.names_by_rack.is_empty() {
            return Ok(None);
        }
        let mut topology_conf = String::new();
        for (rack, names) in &self.names_by_rack {
            topology_conf += &format!("SwitchName={rack} Nodes={}\n", names.join(","));
        }
        match Domains::parse(topology_conf.as_bytes()) {
            Ok((domains, _warnings)) => Ok(Some(Arc::new(domains))),
            Err(error) => Err(TraceError::whole(error.to_string())),
        }
    }

    fn notes(&self) -> Vec<String> {
        let mut assumed = Vec::new();
        for (description, count) in &self.counts_by_description {
            assumed.push(format!("{count} {description}"));
        }
        let mut notes = vec![format!("the nodes' topologies are assumed: {}", assumed.join(", "))];
        if self.count_without_gpus > 0 {
            let nodes = counted(self.count_without_gpus, "node");
            notes.push(format!("left out: {nodes} without a GPU"));
        }
        if self.topologies.keys().any(|kind| kind.gpus > MAX_PEER_GPUS) {
            notes.push(format!(
                "on nodes of over {MAX_PEER_GPUS} GPUs, Hadoop's and NVIDIA's rules take the \
                 lowest indices"
            ));
        }
        notes
    }
}

/// Checks the name of a node or a rack.
fn parse_name(name: &str) -> Result<NodeName, String> {
    NodeName::new(name).map_err(|refusal| refusal.to_string())
}
